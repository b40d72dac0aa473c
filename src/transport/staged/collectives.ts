// Runs a call in pieces through scratch memory, for buffers that a transport cannot reach.
import type { Sized } from "../../core/bind";
import { Call, FROM_ROOT, GATHERS, SCATTERS } from "../../core/call";
import { complete, type Operation, Procedure, type Steps } from "../../core/operation";
import { clip, MiB, roundDown } from "../../core/size";
import { type Device, DeviceArray, type Stream, type UseOrder } from "../../cuda/internal";
import { RankBuffers, type Transport } from "../transport";

/** Scratch memory in equal slots. Pieces take turns in them, so that copies overlap the transport's work. */
export class Scratch implements Disposable {
  readonly slotBytes: number;
  readonly isPinned: boolean;
  /** What a transport sees as the buffer that holds a piece. */
  readonly array: Sized;
  readonly #memory: Disposable & { readonly address: number; readonly order: UseOrder };

  constructor(device: Device, where: "pinned" | "gpu", slots: number, slotBytes: number) {
    const pinned = where === "pinned" ? device.allocPinned("uint8", slots * slotBytes) : undefined;
    this.#memory = pinned ?? DeviceArray.scratch(device, slots * slotBytes);
    this.array = pinned?.array ?? (this.#memory as DeviceArray);
    this.isPinned = pinned !== undefined;
    this.slotBytes = slotBytes;
  }

  slot(i: number): number {
    return this.#memory.address + i * this.slotBytes;
  }

  useOn(stream: Stream): void {
    this.#memory.order.startOn(stream);
  }

  [Symbol.dispose](): void {
    this.#memory[Symbol.dispose]();
  }
}

/** An input and an output for each of two pieces. */
const SLOTS = 4;
const SLOT_BYTES = { pinned: 4 * MiB, gpu: 8 * MiB };

/**
 * GPU buffers through pinned memory around a host transport; host arrays through GPU memory around NCCL; or GPU
 * memory that cannot be exported, through some that can.
 */
export class StagedTransport implements Transport {
  readonly name: string;
  readonly #rank: number;
  readonly #inner: Transport;
  readonly #scratch: Scratch;

  /** `inner` works on memory of the kind `where`, and is not closed with this. */
  constructor(
    device: Device,
    rank: number,
    where: "pinned" | "gpu",
    inner: Transport,
    name = "staged",
    slotBytes = SLOT_BYTES[where],
  ) {
    this.name = name;
    this.#rank = rank;
    this.#inner = inner;
    this.#scratch = new Scratch(device, where, SLOTS, slotBytes);
  }

  load(call: Call): void {
    this.#inner.load?.(call);
  }

  start(call: Call, buffers: RankBuffers): Operation {
    return new Procedure(this.#run(call, buffers, ArrayBuffer.isView(buffers.input ?? buffers.output)));
  }

  /** Whether these are the buffers of one of its pieces. */
  holds({ input }: RankBuffers): boolean {
    return input === this.#scratch.array;
  }

  close(): void {
    this.#scratch[Symbol.dispose]();
  }

  *#run(call: Call, { inputAddress, outputAddress, stream }: RankBuffers, isOnHost: boolean): Steps {
    const [rank, scratch] = [this.#rank, this.#scratch];
    const blocks = (trait: number): number[] => (call.has(trait) ? [...Array(call.size).keys()] : [call.root]);
    const count = roundDown(scratch.slotBytes / (call.has(SCATTERS | GATHERS) ? call.size : 1), 16) / call.type.bytes;
    const pieces = Math.ceil(call.count / count);
    const skipped = (k: number): number => k * count * call.type.bytes;
    const keepsInput =
      call.has(FROM_ROOT) && !call.has(SCATTERS) && rank === call.root && inputAddress === outputAddress;
    const copyIn = (k: number): Call => {
      const piece = new Call(call.size).setToPiece(call, k * count, count);
      for (const to of blocks(SCATTERS)) {
        const source = inputAddress + call.inputOffset(rank, to) + skipped(k);
        stream.copy(scratch.slot(k % 2) + piece.inputOffset(rank, to), source, piece.bytesBetween(rank, to));
      }
      return piece;
    };

    scratch.useOn(stream);
    // The driver copies ordinary host memory only once the stream is ready, and waits for that with no deadline.
    if (isOnHost) yield* stream.passed();
    let next = copyIn(0);
    for (let k = 0; k < pieces; k++) {
      const piece = next;
      if (scratch.isPinned) yield* stream.passed();
      if (k + 1 < pieces) next = copyIn(k + 1);
      const staged = {
        input: scratch.array,
        output: scratch.array,
        stream,
        inputAddress: scratch.slot(k % 2),
        outputAddress: scratch.slot(2 + (k % 2)),
      };
      yield* complete(this.#inner.start(piece, Object.assign(new RankBuffers(), staged)));
      if (isOnHost) yield* stream.passed();
      for (const from of keepsInput ? [] : blocks(GATHERS)) {
        const target = outputAddress + call.outputOffset(from, rank) + skipped(k);
        stream.copy(target, staged.outputAddress + piece.outputOffset(from, rank), piece.bytesBetween(from, rank));
      }
    }
    if (isOnHost) yield* stream.passed();
  }
}

/** The same for one end of a transfer, with a scratch of two slots. `move` sends or receives a piece in a slot. */
export function* stageTransfer(
  scratch: Scratch,
  stream: Stream,
  sends: boolean,
  address: number,
  bytes: number,
  move: (slot: number, bytes: number) => Steps,
): Steps {
  const size = (k: number): number => clip(k * scratch.slotBytes, scratch.slotBytes, bytes);
  const own = (k: number): number => address + k * scratch.slotBytes;
  scratch.useOn(stream);
  yield* stream.passed();
  if (sends) stream.copy(scratch.slot(0), own(0), size(0));
  for (let k = 0; size(k) > 0; k++) {
    if (!sends) yield* move(scratch.slot(k % 2), size(k));
    yield* stream.passed();
    if (sends) stream.copy(scratch.slot((k + 1) % 2), own(k + 1), size(k + 1));
    else stream.copy(own(k), scratch.slot(k % 2), size(k));
    if (sends) yield* move(scratch.slot(k % 2), size(k));
  }
  yield* stream.passed();
}
