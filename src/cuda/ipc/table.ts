import { hostname } from "node:os";
import { BuncclError, usageError } from "../../core/error";
import { collectedViewOf, mapShared } from "../../host/memory";
import { isAlive } from "../../host/process";
import { SharedFile } from "../../host/shared-file";

export const HANDLE_BYTES = 64;

// Slot 0 has the table's nonce and its count of retirements. Each other slot has an export's generation while it is
// live, its size and CUDA's handle, and then the processes that have it open.
const SLOT_BYTES = 512;
const SLOT_WORDS = SLOT_BYTES / 4;
const [NONCE, RETIREMENTS] = [0, 2];
const [GENERATION, BYTES, HANDLE, IMPORTERS] = [0, 2, 16, 32];

/** Pages are taken only as slots are used. */
export const SLOTS = 65_536;
const TABLE_BYTES = SLOTS * SLOT_BYTES;

/** Where a process keeps its table. The nonce tells it from that of a later process with the same number. */
export interface TablePlace {
  readonly pid: number;
  readonly fd: number;
  readonly nonce: number;
}

/** One export. A slot is used again under a new generation, so a stale reference never finds other memory. */
export interface Reference extends TablePlace {
  readonly slot: number;
  readonly generation: number;
}

let own: ExportTable | undefined;

/**
 * What one process has exported, in memory that its importers map. An importer signs in before it opens a handle, and
 * out after closing it. The exporter frees nothing while anyone who is signed in lives.
 */
export class ExportTable {
  readonly place: TablePlace;
  readonly #words: Int32Array;
  readonly #numbers: Float64Array;

  static own(): ExportTable {
    if (!own) {
      const file = SharedFile.create(TABLE_BYTES);
      const nonce = Number(crypto.getRandomValues(new BigUint64Array(1))[0]! >> 12n);
      own = new ExportTable(file, { pid: process.pid, fd: file.fd, nonce });
      own.#numbers[NONCE / 2] = nonce;
    }
    return own;
  }

  static open({ pid, fd, nonce }: TablePlace): ExportTable {
    if (own?.place.nonce === nonce) return own;
    let cause: unknown;
    try {
      using file = SharedFile.open(pid, fd);
      const table = file.bytes === TABLE_BYTES ? new ExportTable(file, { pid, fd, nonce }) : undefined;
      if (table && table.#numbers[NONCE / 2] === nonce) return table;
    } catch (error) {
      cause = error;
    }
    throw new BuncclError(
      "unavailable",
      `Process ${pid}, which exported this, has ended, or is not one of this user's on ${hostname()}.`,
      { cause },
    );
  }

  private constructor(file: SharedFile, place: TablePlace) {
    this.place = place;
    this.#words = new Int32Array(collectedViewOf(mapShared(0, TABLE_BYTES, file.fd, 0), TABLE_BYTES, TABLE_BYTES));
    this.#numbers = new Float64Array(this.#words.buffer);
  }

  /** It changes whenever an export is retired. */
  get retirements(): number {
    return this.#words[RETIREMENTS]!;
  }

  publish(slot: number, generation: number, handle: Uint8Array, bytes: number): void {
    this.handleOf(slot).set(handle);
    this.#numbers[(slot * SLOT_WORDS + BYTES) / 2] = bytes;
    Atomics.store(this.#words, slot * SLOT_WORDS + GENERATION, generation);
  }

  retire(slot: number): void {
    Atomics.store(this.#words, slot * SLOT_WORDS + GENERATION, 0);
    Atomics.add(this.#words, RETIREMENTS, 1);
  }

  isLive(slot: number, generation: number): boolean {
    return Atomics.load(this.#words, slot * SLOT_WORDS + GENERATION) === generation;
  }

  handleOf(slot: number): Uint8Array {
    return new Uint8Array(this.#words.buffer, slot * SLOT_BYTES + 4 * HANDLE, HANDLE_BYTES);
  }

  bytesOf(slot: number): number {
    return this.#numbers[(slot * SLOT_WORDS + BYTES) / 2]!;
  }

  /** Returns the function that signs out. Each side writes and then reads, so one of them sees the other. */
  signIn(slot: number, generation: number): () => void {
    const importers = this.#importersOf(slot);
    const claim = (): number =>
      importers.findIndex((_, i) => Atomics.compareExchange(importers, i, 0, process.pid) === 0);
    let entry = claim();
    if (entry < 0 && this.hasImporters(slot)) entry = claim();
    if (entry < 0)
      throw new BuncclError("unavailable", `${importers.length} processes have this open, which is the limit.`);
    const signOut = (): void => void Atomics.store(importers, entry, 0);
    if (this.isLive(slot, generation)) return signOut;
    signOut();
    throw this.closedError();
  }

  closedError(): BuncclError {
    return usageError(`Process ${this.place.pid} has closed what it exported.`);
  }

  /** It also strikes out those that have died. */
  hasImporters(slot: number): boolean {
    const importers = this.#importersOf(slot);
    for (const i of importers.keys()) {
      const pid = Atomics.load(importers, i);
      if (pid !== 0 && !isAlive(pid)) Atomics.compareExchange(importers, i, pid, 0);
    }
    return importers.some((_, i) => Atomics.load(importers, i) !== 0);
  }

  #importersOf(slot: number): Int32Array {
    return this.#words.subarray(slot * SLOT_WORDS + IMPORTERS, (slot + 1) * SLOT_WORDS);
  }
}
