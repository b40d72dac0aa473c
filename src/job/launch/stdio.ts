import { isUtf8 } from "node:buffer";
import { fstatSync } from "node:fs";
import { MiB } from "../../core/size";

/** A longer line is passed on in pieces. */
const LONGEST_LINE = 64 * MiB;
/** How long a finished job's pipe may be silent before it is taken to be held open by a stray child. */
const LINGER_MS = 250;
/** After this much silence, the start of a line may be a prompt. */
const PROMPT_MS = 100;
/** How long other output waits for the rest of a line that has been shown in part. */
const PATIENCE_MS = 2000;

const [NEWLINE, RETURN] = [10, 13];

type Stream = NodeJS.WriteStream & { readonly fd: number };

/** One rank's standard output or error. */
export interface Source {
  readonly from: ReadableStream<Uint8Array>;
  readonly to: Stream;
  /** Whether the rank can be waiting for an answer, so that an unfinished line must be shown. */
  readonly prompts: boolean;
  /** Each piece first waits for this. */
  readonly gate?: () => Promise<unknown> | undefined;
}

/** Resolves at the end of a line whose start has been written. Others give up on it only once. */
type OpenLine = PromiseWithResolvers<void>;

/** A file or terminal. Both outputs often go to the same one. */
class Destination {
  open: OpenLine | undefined;
  /** Who wrote last, if that was text that did not end its line. */
  unfinishedBy: Source | undefined;
  /** Whether a newline has been added. The last unfinished line then gets one like the rest. */
  hasParted = false;
  hasFailed = false;
}

/** Merges the ranks' output, whole lines at a time. It adds only a newline where two writers' text would run together. */
export class StdioForwarder {
  readonly #onFailure: (error: NodeJS.ErrnoException, to: Stream) => void;
  readonly #destinations = new Map<Stream, Destination>();
  /** One queue for both outputs, because they are often the same pipe. */
  #queue: Promise<void> = Promise.resolve();
  readonly #copies: Promise<void>[] = [];
  /** Each reader that is waiting for input, and since when. */
  readonly #idle = new Map<Pick<ReadableStreamDefaultReader, "cancel">, number>();

  /** `onFailure` hears of the first write to each destination that fails. */
  constructor(onFailure: (error: NodeJS.ErrnoException, to: Stream) => void) {
    this.#onFailure = onFailure;
    const byFile = new Map<string, Destination>();
    for (const to of [process.stdout, process.stderr]) {
      // A failed write is reported to its callback too.
      to.on("error", () => {});
      const { dev, ino } = fstatSync(to.fd);
      this.#destinations.set(to, byFile.getOrInsert(`${dev}:${ino}`, new Destination()));
    }
  }

  /** Resolves when all of the source is out. */
  add(source: Source): Promise<void> {
    this.#copies.push(this.#copy(source));
    return this.#copies.at(-1)!;
  }

  /** Writes a line of the launcher's own. */
  say(line: string): Promise<void> {
    return this.#write(process.stderr, Buffer.from(`${line}\n`), undefined, false);
  }

  /** Call once every rank has ended. Resolves when all their output is out. */
  async finish(): Promise<void> {
    const reaper = setInterval(() => {
      for (const [reader, since] of this.#idle) if (performance.now() - since > LINGER_MS) reader.cancel();
    }, LINGER_MS);
    await Promise.all(this.#copies);
    clearInterval(reaper);
    for (const [to, { hasParted, unfinishedBy }] of this.#destinations)
      if (hasParted && unfinishedBy) void this.#write(to, Buffer.alloc(0), undefined, false);
    await this.#queue;
  }

  async #copy(source: Source): Promise<void> {
    const reader = source.from.getReader();
    const destination = this.#destinations.get(source.to)!;
    let held: Uint8Array[] = [];
    let heldBytes = 0;
    let isText = true;
    /** This source's line that has been shown in part. */
    let line: OpenLine | undefined;

    const closeLine = (): void => {
      if (destination.open === line) destination.open = undefined;
      line?.resolve();
      line = undefined;
    };
    const flush = async (more: Uint8Array = new Uint8Array()): Promise<void> => {
      const data = Buffer.concat([...held, more]);
      [held, heldBytes] = [[], 0];
      for (let open = destination.open; open && open !== line; open = destination.open) {
        // While a slow reader holds up the start of that line, its end cannot come.
        await this.#queue;
        if (!(await settlesWithin(open.promise, PATIENCE_MS)) && destination.open === open)
          destination.open = undefined;
      }
      isText &&= !data.includes(0) && isUtf8(data);
      const isWhole = data.at(-1) === NEWLINE || data.at(-1) === RETURN;
      const written = this.#write(source.to, data, source, isText && !isWhole);
      if (isWhole) closeLine();
      else if (!line) destination.open = line = Promise.withResolvers();
      await written;
    };

    for (;;) {
      const reading = reader.read();
      if (source.prompts && heldBytes > 0 && !(await settlesWithin(reading, PROMPT_MS))) await flush();
      this.#idle.set(reader, performance.now());
      const { value } = await reading;
      this.#idle.delete(reader);
      if (!value) break;
      await source.gate?.();

      const lineEnd = Math.max(value.lastIndexOf(NEWLINE), value.lastIndexOf(RETURN)) + 1;
      const end = lineEnd === 0 && heldBytes > LONGEST_LINE ? value.length : lineEnd;
      if (end > 0) await flush(value.subarray(0, end));
      held.push(value.subarray(end));
      heldBytes += value.length - end;
    }
    if (heldBytes > 0) await flush();
    closeLine();
  }

  #write(to: Stream, data: Buffer, source: Source | undefined, isUnfinishedText: boolean): Promise<void> {
    const destination = this.#destinations.get(to)!;
    const runsOn = destination.unfinishedBy !== undefined && destination.unfinishedBy !== source;
    const bytes = runsOn ? Buffer.concat([Buffer.of(NEWLINE), data]) : data;
    destination.hasParted ||= runsOn;
    destination.unfinishedBy = isUnfinishedText ? source : undefined;
    this.#queue = this.#queue.then(async () => {
      const error = await new Promise<Error | null | undefined>((done) => to.write(bytes, done));
      if (!error || destination.hasFailed) return;
      destination.hasFailed = true;
      this.#onFailure(error, to);
    });
    return this.#queue;
  }
}

export async function settlesWithin(event: Promise<unknown> | undefined, milliseconds: number): Promise<boolean> {
  const { promise, resolve } = Promise.withResolvers<false>();
  const timer = setTimeout(resolve, milliseconds, false);
  const result = await Promise.race([event, promise]);
  clearTimeout(timer);
  return result !== false;
}
