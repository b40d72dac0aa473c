import { writeSync } from "node:fs";
import { BuncclError, hasCode, usageError } from "../../core/error";
import { machineName } from "../../host/machine";
import { collectedViewOf, mapShared } from "../../host/memory";
import { isAlive, pidNamespace } from "../../host/process";
import { type FilePlace, SharedFile } from "../../host/shared-file";

export const HANDLE_BYTES = 64;

// Slot 0 has the table's count of retirements, and its owner's PID namespace. Each other slot has an export's generation while it is
// live, its size, its value and GPU in the owner's process, CUDA's handle, and then the keys of those who have it open.
const SLOT_BYTES = 512;
const SLOT_WORDS = SLOT_BYTES / 4;
const [RETIREMENTS, PID_NAMESPACE] = [0, 2];
const [GENERATION, ORDINAL, BYTES, VALUE, UNFREED, HANDLE, IMPORTERS] = [0, 1, 2, 4, 6, 16, 32];

/** Pages are taken only as slots are used. */
export const SLOTS = 65_536;
const TABLE_BYTES = SLOTS * SLOT_BYTES;

/** Where a process keeps its table. */
export type TablePlace = FilePlace;

/** One export. A slot is used again under a new generation, so a stale reference never finds other memory. */
export interface Reference extends TablePlace {
  readonly slot: number;
  readonly generation: number;
}

/** An export as its own process knows it. */
export interface Original {
  /** The memory's first address, or the `cudaEvent_t`. */
  readonly value: number;
  readonly ordinal: number;
}

let own: { readonly table: ExportTable; readonly file: SharedFile } | undefined;

/**
 * What one process has exported, in memory that its importers map. An importer signs in before it opens a handle, and
 * out after closing it. The exporter frees nothing while anyone who is signed in lives.
 *
 * An importer signs with its PID, which lasts until the driver has torn down its context. In another PID namespace that
 * would name some other process, so there it locks a byte of the file, and signs with that byte's negated number. The
 * kernel drops the lock with the mapping.
 */
export class ExportTable {
  readonly place: TablePlace;
  readonly #words: Int32Array;
  readonly #numbers: Float64Array;
  readonly #key: number;

  static own(): ExportTable {
    if (!own) {
      // Anyone may be sent a token, and open it while this thread is busy.
      SharedFile.serve();
      const file = SharedFile.create(TABLE_BYTES);
      writeSync(file.fd, Float64Array.of(pidNamespace()), 0, 8, 4 * PID_NAMESPACE);
      own = { table: new ExportTable(file), file };
    }
    return own.table;
  }

  static open(place: TablePlace, timeout?: number): ExportTable {
    if (own?.table.place.id === place.id) return own.table;
    using file = openFile(place, timeout);
    return new ExportTable(file);
  }

  private constructor(file: SharedFile) {
    this.place = file.place;
    this.#words = new Int32Array(collectedViewOf(mapShared(0, TABLE_BYTES, file.fd, 0), TABLE_BYTES, TABLE_BYTES));
    this.#numbers = new Float64Array(this.#words.buffer);
    this.#key = this.#sharesPids ? process.pid : -lockAnyByte(file);
  }

  get #sharesPids(): boolean {
    return this.#numbers[PID_NAMESPACE / 2] === pidNamespace();
  }

  /** It changes whenever an export is retired. This read orders nothing. */
  get retirements(): number {
    return this.#words[RETIREMENTS]!;
  }

  /** The same, after which `isLive` is false for every export that it counts. */
  acquireRetirements(): number {
    return Atomics.load(this.#words, RETIREMENTS);
  }

  publish(slot: number, generation: number, handle: Uint8Array, bytes: number, { value, ordinal }: Original): void {
    this.#words[slot * SLOT_WORDS + ORDINAL] = ordinal;
    this.#numbers[(slot * SLOT_WORDS + VALUE) / 2] = value;
    this.handleOf(slot).set(handle);
    this.#numbers[(slot * SLOT_WORDS + BYTES) / 2] = bytes;
    Atomics.store(this.#words, slot * SLOT_WORDS + GENERATION, generation);
  }

  retire(slot: number): void {
    Atomics.store(this.#words, slot * SLOT_WORDS + GENERATION, 0);
    Atomics.add(this.#words, RETIREMENTS, 1);
  }

  /** A thread may end before another has let go of its memory. So whichever of them is the last then frees it. */
  leaveToLast(slot: number, generation: number): void {
    Atomics.store(this.#words, slot * SLOT_WORDS + UNFREED, generation);
  }

  /** Whether the caller is that one. */
  isLast(slot: number, generation: number): boolean {
    if (!this.#isUnused(slot)) return false;
    return Atomics.compareExchange(this.#words, slot * SLOT_WORDS + UNFREED, generation, 0) === generation;
  }

  isLive(slot: number, generation: number): boolean {
    return Atomics.load(this.#words, slot * SLOT_WORDS + GENERATION) === generation;
  }

  handleOf(slot: number): Uint8Array {
    return new Uint8Array(this.#words.buffer, slot * SLOT_BYTES + 4 * HANDLE, HANDLE_BYTES);
  }

  /** CUDA refuses to open a handle in the process that made it, so its threads use this. */
  originalOf(slot: number): Original | undefined {
    if (this.place.pid !== process.pid || !this.#sharesPids) return undefined;
    return {
      value: this.#numbers[(slot * SLOT_WORDS + VALUE) / 2]!,
      ordinal: this.#words[slot * SLOT_WORDS + ORDINAL]!,
    };
  }

  bytesOf(slot: number): number {
    return this.#numbers[(slot * SLOT_WORDS + BYTES) / 2]!;
  }

  /** Returns the function that signs out. Each side writes and then reads, so one of them sees the other. */
  signIn(slot: number, generation: number): () => void {
    const importers = this.#importersOf(slot);
    const claim = (): number =>
      importers.findIndex((_, i) => Atomics.compareExchange(importers, i, 0, this.#key) === 0);
    let entry = claim();
    if (entry < 0) {
      this.hasImporters(slot);
      entry = claim();
    }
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
    using opened = this === own?.table ? undefined : openFile(this.place);
    for (const i of importers.keys()) {
      const key = Atomics.load(importers, i);
      const hasDied = key < 0 ? !(opened ?? own!.file).isLocked(-key) : key > 0 && this.#sharesPids && !isAlive(key);
      if (hasDied) Atomics.compareExchange(importers, i, key, 0);
    }
    return !this.#isUnused(slot);
  }

  #isUnused(slot: number): boolean {
    return this.#importersOf(slot).every((_, i, importers) => Atomics.load(importers, i) === 0);
  }

  #importersOf(slot: number): Int32Array {
    return this.#words.subarray(slot * SLOT_WORDS + IMPORTERS, (slot + 1) * SLOT_WORDS);
  }
}

function openFile(place: TablePlace, timeout?: number): SharedFile {
  try {
    return SharedFile.open(place, timeout);
  } catch (cause) {
    if (!hasCode(cause, "unavailable")) throw cause;
    throw new BuncclError(
      "unavailable",
      `Process ${place.pid}, which exported this, has ended, or is not one of this user's on ${machineName()}.`,
      { cause },
    );
  }
}

function lockAnyByte(file: SharedFile): number {
  for (;;) {
    const byte = crypto.getRandomValues(new Uint32Array(1))[0]! >>> 1 || 1;
    if (file.lock(byte)) return byte;
  }
}
