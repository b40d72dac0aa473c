// The file: Chrome's trace events, with a process for each rank and a thread for each row of a track.
import { closeSync, rmSync, writeFileSync } from "node:fs";
import { note, onFile, show, showRanks, usageError } from "../../core/error";
import { createNew } from "../../core/new-file";
import { MiB } from "../../core/size";
import type { Alignment } from "./clock";
import { eventsOf, type LoggedEvent, NONE, type ProcessTrace } from "./log";
import { CALLS } from "./probe";

/** Where a timeline was written, and how many events it has and lacks, over all its ranks. */
export interface SavedTrace {
  /** The name asked for or, if that was taken, the first free one of NAME.0, NAME.1 and so on. */
  readonly path: string;
  readonly events: number;
  /** Those past the limit, and those that CUPTI lost. */
  readonly dropped: number;
}

export function noteTrace({ path, events }: SavedTrace): void {
  note(`Wrote a trace of ${events} events to ${path}. Open it at ui.perfetto.dev.`);
}

/** What the file says of each rank. */
interface Summary {
  readonly rank: number;
  readonly host: string;
  readonly events: number;
  readonly pastLimit: number;
  readonly lostByCupti: number;
  readonly clockErrorMicroseconds: number;
  readonly hostOnly: string | undefined;
}

let hasToldOfLack = false;

/** Takes one rank at a time, so that it never holds them all. */
export class Timeline implements Disposable {
  readonly #fd: number;
  readonly #path: string;
  readonly #origin: number;
  readonly #ranks: Summary[] = [];
  #text = '{"displayTimeUnit":"ns","traceEvents":[';
  #separator = "\n";
  /** Perfetto takes processes and threads from one range of numbers, in which 0 is special. */
  #lastId = 0;
  #isFinished = false;

  /** Times are counted from `origin`. */
  constructor(file: string, origin: number) {
    if (typeof file !== "string" || file === "")
      throw usageError(`A trace needs a file's name, but got ${show(file)}.`);
    ({ fd: this.#fd, path: this.#path } = createNew(file));
    this.#origin = origin;
  }

  add(part: ProcessTrace, { shift, error }: Alignment): void {
    const { rank, host, dropped, lost, lack } = part;
    const events = eventsOf(part);
    const pid = ++this.#lastId;
    const describe = (name: string, args: object, tid?: number): void => this.#put({ ph: "M", pid, tid, name, args });
    describe("process_name", { name: `rank ${rank} (${host})` });
    describe("process_sort_index", { sort_index: rank });
    // Whole nanoseconds, so that rounding cannot push an event out of the one that holds it.
    const timeOf = (time: number): number => Math.round(time + shift - this.#origin);

    const tracks = [...Map.groupBy(events, ({ label }) => label.track)].sort(byTrack);
    for (const [track, all] of tracks) {
      // Perfetto puts a number after each name, which is why no name ends in one.
      for (const [i, row] of rowsOf(all).entries()) {
        const tid = ++this.#lastId;
        describe("thread_name", { name: i === 0 ? track : `${track} (${i + 1})` }, tid);
        describe("thread_sort_index", { sort_index: tid }, tid);
        for (const { label, start, end, bytes, number, outcome } of row) {
          const args = {
            ...(bytes !== NONE && { bytes }),
            ...(number !== NONE && { [label.category === "step" ? "chunk" : "call"]: number }),
            ...label.args,
            ...outcome,
          };
          const [ts, dur] = [timeOf(start) / 1e3, (timeOf(end) - timeOf(start)) / 1e3];
          this.#put({ ph: "X", pid, tid, cat: label.category, name: label.name, ts, dur, args });
        }
      }
    }
    this.#ranks.push({
      rank,
      host,
      events: events.length,
      pastLimit: dropped,
      lostByCupti: lost,
      clockErrorMicroseconds: Math.round(error) / 1e3,
      hostOnly: lack,
    });
  }

  /** Ends the file, and tells the user what it lacks. */
  finish(): SavedTrace {
    const ranks = this.#ranks;
    const sum = (key: "events" | "pastLimit" | "lostByCupti"): number => ranks.reduce((n, rank) => n + rank[key], 0);
    const [events, pastLimit, lost] = [sum("events"), sum("pastLimit"), sum("lostByCupti")];
    const dropped = pastLimit + lost;
    this.#text += `\n],"otherData":${JSON.stringify({ events, dropped, ranks })}}\n`;
    this.#flush();
    this.#isFinished = true;

    if (pastLimit > 0) note(`The trace dropped ${pastLimit} events past its limit. Raise that, or trace less.`);
    if (lost > 0) {
      note(
        `The trace dropped ${lost} kernels and copies that CUPTI had no room for, or that were still running. ` +
          "Raise its limit or its buffer scale, or wait for the GPU before it ends.",
      );
    }
    const lacking = ranks.filter(({ hostOnly }) => hostOnly);
    if (lacking.length > 0 && !hasToldOfLack) {
      const where = lacking.length < ranks.length ? ` for ${showRanks(lacking.map(({ rank }) => rank))}` : "";
      note(`The trace has host events only${where}: ${lacking[0]!.hostOnly}`);
      hasToldOfLack = true;
    }
    return { path: this.#path, events, dropped };
  }

  /** A file that was not finished cannot be opened, so it is removed. */
  [Symbol.dispose](): void {
    closeSync(this.#fd);
    if (!this.#isFinished) rmSync(this.#path, { force: true });
  }

  #put(event: object): void {
    this.#text += this.#separator + JSON.stringify(event);
    this.#separator = ",\n";
    if (this.#text.length > MiB) this.#flush();
  }

  #flush(): void {
    onFile(`Cannot write ${show(this.#path)}`, () => writeFileSync(this.#fd, this.#text));
    this.#text = "";
  }
}

const collator = new Intl.Collator("en", { numeric: true });

/** Calls come first, and GPUs last. */
function byTrack([a]: [string, unknown], [b]: [string, unknown]): number {
  const placeOf = (track: string): number => (track === CALLS ? 0 : track.startsWith("GPU") ? 2 : 1);
  return placeOf(a) - placeOf(b) || collator.compare(a, b);
}

/** A thread's events must nest, so those that overlap otherwise go to further rows. */
function rowsOf(events: LoggedEvent[]): LoggedEvent[][] {
  const rows: { readonly events: LoggedEvent[]; readonly open: LoggedEvent[] }[] = [];
  for (const event of events.sort((a, b) => a.start - b.start || b.end - a.end)) {
    let row = rows.find(({ open }) => {
      while (open.length > 0 && open.at(-1)!.end <= event.start) open.pop();
      const outer = open.at(-1);
      return !outer || (outer.label.holds && outer.end >= event.end);
    });
    if (!row) {
      row = { events: [], open: [] };
      rows.push(row);
    }
    row.events.push(event);
    row.open.push(event);
  }
  return rows.map((row) => row.events);
}
