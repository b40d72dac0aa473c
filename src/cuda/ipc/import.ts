import { CUDART, libcudart } from "../../../ffi/cudart";
import { readAddress } from "../../../ffi/struct";
import { usageError } from "../../core/error";
import type { Device } from "../device";
import { addReclaimer, freeSafely, type Reclaimer, reclaim, removeReclaimer } from "../release";
import { cudart } from "../runtime";
import { ExportTable, type Reference, type TablePlace } from "./table";

/** Each export is opened once for each GPU, however many views there are of it. */
const imports = new Map<string, Import>();

/** An export that this process has open. It counts its users. */
export class Import {
  readonly reference: Reference;
  /** The memory's first address, or the `cudaEvent_t`. */
  readonly value: number;
  readonly bytes: number;
  readonly #close: () => void;
  #users = 0;

  static open(
    device: Device,
    kind: "array" | "event",
    reference: Reference,
    table = ExportTable.open(reference),
    isPeers = false,
  ): Import {
    const original = table.isLive(reference.slot, reference.generation) ? table.originalOf(reference.slot) : undefined;
    if (original && isPeers) device.enableAccessTo(original.ordinal);
    else if (original && original.ordinal !== device.ordinal)
      throw usageError(`This process exported that ${kind} from GPU ${original.ordinal}. Open it on the same GPU.`);
    const key = [reference.id, reference.slot, reference.generation, device.ordinal].join();
    if (!table.isLive(reference.slot, reference.generation)) throw table.closedError();
    const opened = imports.getOrInsertComputed(key, () => new Import(device, kind, reference, table, key));
    opened.#users++;
    return opened;
  }

  private constructor(device: Device, kind: "array" | "event", reference: Reference, table: ExportTable, key: string) {
    const { slot, generation } = reference;
    const { ordinal } = device;
    const signOut = table.signIn(slot, generation);
    const own = table.originalOf(slot);
    try {
      device.activate();
      const handle = table.handleOf(slot);
      this.value =
        own?.value ??
        readAddress((out) =>
          kind === "event"
            ? cudart.cudaIpcOpenEventHandle(out, handle)
            : cudart.cudaIpcOpenMemHandle(out, handle, CUDART.cudaIpcMemLazyEnablePeerAccess),
        );
    } catch (error) {
      signOut();
      throw error;
    }
    this.reference = reference;
    this.bytes = table.bytesOf(slot);

    const name = kind === "event" ? "cudaEventDestroy" : "cudaIpcCloseMemHandle";
    this.#close = () => {
      imports.delete(key);
      freeSafely(name, () => {
        const status = own ? 0 : libcudart.raw.cudaSetDevice(ordinal) || libcudart.raw[name](this.value);
        signOut();
        return own && table.isLast(slot, generation) ? libcudart.raw.cudaFree(this.value) : status;
      });
      if (own) reclaim();
    };
  }

  /** The caller has waited for its own work on it. */
  release(): void {
    if (--this.#users === 0) this.#close();
  }
}

/** One peer's memory, mapped on first use and kept until the peer frees it. */
export class PeerMemory implements Reclaimer, Disposable {
  readonly #device: Device;
  readonly #table: ExportTable;
  readonly #bySlot = new Map<number, Import>();
  #retirements = 0;

  constructor(device: Device, place: TablePlace, timeout: number) {
    this.#device = device;
    this.#table = ExportTable.open(place, timeout);
    addReclaimer(this, true);
  }

  /** Where an export starts in this process. A slot is not used again until this side has let go of it. */
  addressOf(slot: number, generation: number): number {
    const cached = this.#bySlot.get(slot);
    if (cached?.reference.generation === generation) return cached.value;
    const opened = this.#open(slot, generation);
    this.#bySlot.set(slot, opened);
    return opened.value;
  }

  /** The same for memory that stays mapped until the result is disposed, even if the peer has closed it. */
  hold({ slot, generation }: Reference): Disposable & { readonly address: number } {
    const opened = this.#open(slot, generation);
    return { address: opened.value, [Symbol.dispose]: () => opened.release() };
  }

  isDue(): boolean {
    return this.#retirements !== this.#table.retirements;
  }

  reclaim(): void {
    this.#retirements = this.#table.acquireRetirements();
    this.#release(({ slot, generation }) => !this.#table.isLive(slot, generation));
  }

  [Symbol.dispose](): void {
    removeReclaimer(this);
    this.#release(() => true);
  }

  #open(slot: number, generation: number): Import {
    return Import.open(this.#device, "array", { ...this.#table.place, slot, generation }, this.#table, true);
  }

  #release(isOver: (reference: Reference) => boolean): void {
    for (const [slot, opened] of this.#bySlot) {
      if (isOver(opened.reference) && this.#bySlot.delete(slot)) opened.release();
    }
  }
}
