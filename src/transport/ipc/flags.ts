import { type Device, type MemoryOps, onDemand, pin, pinnedAddressOn, unpin } from "../../cuda/internal";
import { STATUS } from "../../cuda/kernels/peers";
import { wholePages } from "../../host/memory";
import type { SharedState } from "../../job/control/shared-state";
import { FIRST_FLAG, FLAG_BYTES, FLAG_KINDS, flagBytes } from "./flag-layout";
import { lateRanksIn } from "./status";

const offsetOf = (kind: number, raiser: number): number => FIRST_FLAG + (raiser * FLAG_KINDS + kind) * FLAG_BYTES;

/**
 * The words through which the processes of one machine hold up and release each other's streams. They are in shared
 * host memory, so giving up is a plain store that needs no GPU, and no peer. Ranks are numbered within the machine.
 * No data of the host's rides on a flag that a GPU reads, so the host needs no barrier towards the GPU.
 */
export class Flags implements Disposable {
  readonly #device: Device;
  readonly #shared: SharedState;
  readonly #offset: number;
  /** By rank, where the GPU sees the areas that have been pinned. */
  readonly #onDevice = new Map<number, number>();

  /** Each area starts `offset` bytes into its rank's part, on a page of its own. */
  constructor(device: Device, shared: SharedState, offset: number) {
    this.#device = device;
    this.#shared = shared;
    this.#offset = offset;
  }

  /** The GPU's address for the flag that `raiser` raises and `owner` waits for. */
  addressOf(kind: number, owner: number, raiser: number): number {
    return this.#areaOf(owner) + offsetOf(kind, raiser);
  }

  /** What makes a stream meet all the peers' streams. A rank raises a flag again only after a meeting of another kind. */
  barrier(kind: number): MemoryOps {
    const { rank, size } = this.#shared;
    const peers = [...Array(size).keys()].filter((peer) => peer !== rank);
    return new (onDemand.memoryOps().MemoryOps)(
      peers.map((peer) => this.addressOf(kind, peer, rank)),
      peers.map((peer) => this.addressOf(kind, rank, peer)),
    );
  }

  /** For a flag that only hosts use, as a count. */
  store(kind: number, owner: number, count: number): void {
    Atomics.store(this.#shared.words, this.#wordAt(owner, offsetOf(kind, this.#shared.rank)), count);
  }

  load(kind: number, raiser: number): number {
    return Atomics.load(this.#shared.words, this.#wordAt(this.#shared.rank, offsetOf(kind, raiser)));
  }

  get statusAddress(): number {
    return this.#areaOf(0);
  }

  /** The ranks that a kernel has given up on, or undefined if nobody has given up. */
  lateRanks(): number[] | undefined {
    const { words, size } = this.#shared;
    const status = this.#wordAt(0, 0);
    return words[status + STATUS.abort] === 0 ? undefined : lateRanksIn(words, status, size);
  }

  /** Makes every rank's kernels return, and releases this rank's streams, now and from now on. */
  abort(): void {
    const { words, rank, size } = this.#shared;
    Atomics.store(words, this.#wordAt(0, 0) + STATUS.abort, 1);
    for (let i = 0; i < size * FLAG_KINDS; i++)
      Atomics.store(words, this.#wordAt(rank, FIRST_FLAG + i * FLAG_BYTES) + 1, 1);
  }

  [Symbol.dispose](): void {
    for (const rank of this.#onDevice.keys()) unpin(() => this.#shared.addressIn(rank, this.#offset));
    this.#onDevice.clear();
  }

  #wordAt(rank: number, bytes: number): number {
    return this.#shared.parts[rank]! + (this.#offset + bytes) / 4;
  }

  #areaOf(rank: number): number {
    return this.#onDevice.getOrInsertComputed(rank, () => {
      const address = this.#shared.addressIn(rank, this.#offset);
      this.#device.activate();
      pin(address, wholePages(flagBytes(this.#shared.size)));
      return pinnedAddressOn(this.#device, address);
    });
  }
}
