// A library under test, as worker processes that sleep until they are given an order. That lets several libraries
// take turns every few milliseconds, and so meet the same machine.
//
// Each worker connects to a Unix socket and sends its pid. For each line "PATTERN BYTES ITERATIONS" it runs the
// float32 collective, and answers "MICROSECONDS_PER_CALL WRONG_ELEMENTS".
import { once } from "node:events";
import { createServer, type Socket } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";

const DEADLINE_MS = 60_000;

export interface Entry {
  readonly name: string;
  /** `bunccl` is compared with the fastest `peer`, and with each `reference` by itself. */
  readonly role: "bunccl" | "peer" | "reference";
  /** How many workers will connect. */
  readonly workers: number;
  commands(socket: string): string[][];
  readonly environment?: Readonly<Record<string, string>>;
}

interface Worker {
  readonly socket: Socket;
  readonly lines: AsyncIterator<string>;
}

export class Contender implements AsyncDisposable {
  readonly entry: Entry;
  readonly #workers: Worker[] = [];
  readonly #processes: Bun.Subprocess[] = [];

  constructor(entry: Entry) {
    this.entry = entry;
  }

  async start(folder: string): Promise<void> {
    const { workers, environment } = this.entry;
    const path = join(folder, crypto.randomUUID().slice(0, 8));
    const server = createServer((socket) => {
      socket.on("error", () => {});
      this.#workers.push({ socket, lines: createInterface({ input: socket })[Symbol.asyncIterator]() });
    }).listen(path);
    server.unref();
    await once(server, "listening");
    for (const cmd of this.entry.commands(path)) {
      this.#processes.push(Bun.spawn({ cmd, env: { ...process.env, ...environment }, stdio: ["ignore", 2, 2] }));
    }
    while (this.#workers.length < workers) await this.#guard(once(server, "connection"));
    server.close();
    await this.#answers();
  }

  /** The microseconds per call on the slowest rank. A wrong result throws. */
  async time(pattern: string, bytes: number, iterations: number): Promise<number> {
    for (const { socket } of this.#workers) socket.write(`${pattern} ${bytes} ${iterations}\n`);
    const answers = await this.#answers();
    if (answers.some(([, wrong]) => wrong !== 0)) throw new Error(`${this.entry.name}: wrong ${pattern} of ${bytes} B`);
    return Math.max(...answers.map(([microseconds]) => microseconds!));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    for (const { socket } of this.#workers) socket.destroy();
    const timer = setTimeout(() => {
      for (const child of this.#processes) child.kill();
    }, 5000);
    await Promise.all(this.#processes.map((child) => child.exited));
    clearTimeout(timer);
  }

  async #answers(): Promise<number[][]> {
    const lines = await this.#guard(Promise.all(this.#workers.map(({ lines }) => lines.next())));
    if (lines.some(({ done }) => done)) throw new Error(`${this.entry.name} ended early`);
    return lines.map(({ value }) => (value as string).split(" ").map(Number));
  }

  async #guard<T>(work: Promise<T>): Promise<T> {
    const { promise: failure, reject } = Promise.withResolvers<never>();
    const start = performance.now();
    const timer = setInterval(() => {
      if (this.#processes.some((child) => child.exitCode !== null)) reject(new Error(`${this.entry.name} ended early`));
      if (performance.now() - start > DEADLINE_MS) reject(new Error(`${this.entry.name} did not answer`));
    }, 1000);
    return await Promise.race([work, failure]).finally(() => clearInterval(timer));
  }
}
