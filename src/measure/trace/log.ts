// A process's events, in one block of memory that is complete after every write. A launcher that shares the block can
// therefore read it however the process ends.
import { hostname } from "node:os";
import { MiB } from "../../core/size";
import { now } from "./clock";

/** What many events have in common. */
export interface Label {
  readonly track: string;
  readonly name: string;
  readonly category: "call" | "step" | "span" | "kernel" | "copy" | "fill";
  /** Whether other events of its track can be drawn inside it. */
  readonly holds?: boolean;
  readonly args?: object;
}

/** One process's trace. */
export interface ProcessTrace {
  readonly rank: number;
  readonly host: string;
  /** Events that never finished end here. */
  readonly endedAt: number;
  readonly dropped: number;
  /** Records that CUPTI lost. */
  readonly lost: number;
  /** Why it has no events of the GPU, if it was meant to. */
  readonly lack: string | undefined;
  readonly records: Float64Array;
  /** A line of JSON for each note. */
  readonly notes: string;
}

export interface LoggedEvent {
  readonly label: Label;
  readonly start: number;
  readonly end: number;
  readonly bytes: number;
  /** Which call of its communicator it is, or which chunk of its step. */
  readonly number: number;
  /** What was known only at its end. */
  readonly outcome: object | undefined;
}

/** For an event that was dropped, a note that found no room, and a field that does not apply. */
export const NONE = -1;

const [COUNT, INLINE_BYTES, DROPPED, LOST, LACK, RANK, ENDED_AT, HEADER] = [0, 1, 2, 3, 4, 5, 6, 8];
const [START, END, LABEL, BYTES, NUMBER, OUTCOME, RECORD] = [0, 1, 2, 3, 4, 5, 6];
const NOTES_ROOM = 16 * MiB;
/** Kept for the reason that GPU events are missing. */
const LAST_NOTE_ROOM = 2 ** 16;

export class Log {
  readonly #header: Float64Array;
  readonly #records: Float64Array;
  readonly #notes: Buffer;
  readonly #numbers = new Map<string, number>();
  readonly #limit: number;
  #most: number;
  #notesRoom = NOTES_ROOM - LAST_NOTE_ROOM;

  /** Pages cost nothing until they are used. */
  static bytesFor(limit: number): number {
    return 8 * (HEADER + 2 * limit * RECORD) + NOTES_ROOM;
  }

  /** New memory holds zeros. */
  constructor(memory: ArrayBuffer, limit: number) {
    this.#header = new Float64Array(memory, 0, HEADER);
    this.#records = new Float64Array(memory, 8 * HEADER, 2 * limit * RECORD);
    this.#notes = Buffer.from(memory, 8 * HEADER + this.#records.byteLength, NOTES_ROOM);
    this.#limit = this.#most = limit;
  }

  /** Notes which of the job's ranks this process is. */
  setRank(rank: number): void {
    this.#header[RANK] = rank + 1;
  }

  /** Stores a label or an outcome once, and returns its number, which is never 0. */
  note(value: Label | object): number {
    const line = `${JSON.stringify(value)}\n`;
    const known = this.#numbers.get(line);
    if (known) return known;
    const used = this.#header[INLINE_BYTES]!;
    if (used + Buffer.byteLength(line) > this.#notesRoom) return NONE;
    this.#header[INLINE_BYTES] = used + this.#notes.write(line, used);
    return this.#numbers.getOrInsert(line, this.#numbers.size + 1);
  }

  /** Returns the event, for `end`. */
  begin(label: number, bytes = NONE, number = NONE, start = now()): number {
    const event = this.#header[COUNT]!;
    if (event >= this.#most || label === NONE) {
      this.#header[DROPPED]!++;
      return NONE;
    }
    const [records, at] = [this.#records, event * RECORD];
    records[at + START] = start;
    records[at + LABEL] = label;
    records[at + BYTES] = bytes;
    records[at + NUMBER] = number;
    this.#header[COUNT] = event + 1;
    return event;
  }

  end(event: number, outcome = NONE, end = now()): void {
    if (event === NONE) return;
    this.#records[event * RECORD + OUTCOME] = outcome;
    this.#records[event * RECORD + END] = end;
  }

  /** The GPU's events come last, and have a limit of their own. */
  turnToGpu(): void {
    this.#most = this.#header[COUNT]! + this.#limit;
  }

  close(lost: number, lack: string | undefined): void {
    this.#notesRoom = NOTES_ROOM;
    this.#header[LOST] = lost;
    if (lack) this.#header[LACK] = this.note({ lack });
    this.#header[ENDED_AT] = now();
  }

  /** A copy. `rank` serves if no call has told the rank, and `endedAt` if the log was never closed. */
  read(rank: number, endedAt = now()): ProcessTrace {
    const header = this.#header;
    const notes = this.#notes.toString("utf8", 0, header[INLINE_BYTES]);
    return {
      rank: header[RANK] ? header[RANK] - 1 : rank,
      host: hostname(),
      endedAt: header[ENDED_AT] || endedAt,
      dropped: header[DROPPED]!,
      lost: header[LOST]!,
      lack: header[LACK]! > 0 ? JSON.parse(notes.split("\n")[header[LACK]! - 1]!).lack : undefined,
      records: this.#records.slice(0, header[COUNT]! * RECORD),
      notes,
    };
  }
}

export function eventsOf({ records, notes, endedAt }: ProcessTrace): LoggedEvent[] {
  const values = notes.split("\n").map((line) => line && JSON.parse(line));
  return Array.from({ length: records.length / RECORD }, (_, event): LoggedEvent => {
    const field = (offset: number): number => records[event * RECORD + offset]!;
    return {
      label: values[field(LABEL) - 1],
      start: field(START),
      end: field(END) || endedAt,
      bytes: field(BYTES),
      number: field(NUMBER),
      outcome: field(END) ? values[field(OUTCOME) - 1] : { unfinished: true },
    };
  });
}
