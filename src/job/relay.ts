import { MiB } from "../core/size";

/** A longer line is passed on in pieces. */
const LONGEST_LINE = 64 * MiB;
/** How long a finished job's pipe may be silent before it is taken to be held open by a stray child. */
const LINGER_MS = 250;

const [NEWLINE, RETURN] = [10, 13];

/** Merges the ranks' output, whole lines at a time. */
export class Relay {
  readonly #onBroken: () => void;
  /** One queue for both outputs, because they are often the same pipe. */
  #queue: Promise<void> = Promise.resolve();
  readonly #copies: Promise<void>[] = [];
  /** Each reader that is waiting for input, and since when. */
  readonly #idle = new Map<Pick<ReadableStreamDefaultReader, "cancel">, number>();

  /** `onBroken` is called when nobody reads the output any more. */
  constructor(onBroken: () => void) {
    this.#onBroken = onBroken;
    // A failed write is reported to its callback too.
    for (const to of [process.stdout, process.stderr]) to.on("error", () => {});
  }

  /** Resolves when all of `from` is out. Each piece first waits for `gate`. */
  add(
    from: ReadableStream<Uint8Array>,
    to: NodeJS.WriteStream,
    gate?: () => Promise<unknown> | undefined,
  ): Promise<void> {
    this.#copies.push(this.#copy(from, to, gate));
    return this.#copies.at(-1)!;
  }

  write(to: NodeJS.WriteStream, data: Uint8Array | string): Promise<void> {
    this.#queue = this.#queue.then(async () => {
      if (await new Promise((done) => to.write(data, done))) this.#onBroken();
    });
    return this.#queue;
  }

  /** Call once every rank has ended. Resolves when all their output is out. */
  async finish(): Promise<void> {
    const sweep = setInterval(() => {
      for (const [reader, since] of this.#idle) if (performance.now() - since > LINGER_MS) reader.cancel();
    }, LINGER_MS);
    await Promise.all(this.#copies);
    clearInterval(sweep);
  }

  async #copy(
    from: ReadableStream<Uint8Array>,
    to: NodeJS.WriteStream,
    gate?: () => Promise<unknown> | undefined,
  ): Promise<void> {
    const reader = from.getReader();
    let held: Uint8Array[] = [];
    let heldBytes = 0;
    for (;;) {
      this.#idle.set(reader, performance.now());
      const { value } = await reader.read();
      this.#idle.delete(reader);
      if (!value) break;
      await gate?.();

      const lineEnd = Math.max(value.lastIndexOf(NEWLINE), value.lastIndexOf(RETURN)) + 1;
      const end = lineEnd === 0 && heldBytes > LONGEST_LINE ? value.length : lineEnd;
      if (end > 0) {
        await this.write(to, Buffer.concat([...held, value.subarray(0, end)]));
        [held, heldBytes] = [[], 0];
      }
      held.push(value.subarray(end));
      heldBytes += value.length - end;
    }
    if (heldBytes > 0) await this.write(to, Buffer.concat([...held, Buffer.of(NEWLINE)]));
  }
}
