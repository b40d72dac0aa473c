// Checks that may hang or crash run in another process, which can be killed.
import { join } from "node:path";
import type { Reading } from "./links";

/** For starting MPI, or opening a GPU. */
const START_MS = 60_000;

interface Failed {
  readonly error: string;
}

class Probe implements Disposable {
  readonly #child: Bun.Subprocess<"ignore", "ignore", "pipe">;
  readonly #answers: unknown[] = [];
  #wake = (): void => {};

  constructor(...args: string[]) {
    this.#child = Bun.spawn({
      cmd: [process.execPath, join(import.meta.dir, "probe.ts"), ...args],
      stdio: ["ignore", "ignore", "pipe"],
      ipc: (answer) => this.#hear(answer),
      onDisconnect: async () => {
        const [status, said] = await Promise.all([this.#child.exited, new Response(this.#child.stderr).text()]);
        this.#hear({ error: `The check ended with status ${status}. ${said.trim().slice(0, 400)}` });
      },
    });
  }

  /** Its next answer, or why there is none. */
  async next<T>(milliseconds: number): Promise<T | Failed> {
    const timer = setTimeout(
      () => this.#hear({ error: `It did not finish within ${milliseconds / 1000} s.` }),
      milliseconds,
    );
    while (this.#answers.length === 0) await new Promise<void>((resolve) => (this.#wake = resolve));
    clearTimeout(timer);
    return this.#answers.shift() as T | Failed;
  }

  /** A process that is stuck in the driver may not die at once, so it is not waited for. */
  [Symbol.dispose](): void {
    this.#child.kill("SIGKILL");
    this.#child.unref();
  }

  #hear(answer: unknown): void {
    this.#answers.push(answer);
    this.#wake();
  }
}

export async function askProbe<T>(question: "mpi"): Promise<T | Failed> {
  using probe = new Probe(question);
  return await probe.next<T>(START_MS);
}

/** Copies from the first GPU of each pair to the second. After a failure, a fresh process takes the rest. */
export async function probeGpuPairs(
  pairs: readonly (readonly [number, number])[],
  deadline: number,
): Promise<Reading[]> {
  const readings: Reading[] = [];
  while (readings.length < pairs.length) {
    using probe = new Probe("pairs", JSON.stringify(pairs.slice(readings.length)));
    do {
      const opened = await probe.next<true>(START_MS);
      readings.push(opened === true ? await probe.next<Reading>(deadline) : { ...opened, isUntried: true });
    } while (readings.length < pairs.length && !("error" in readings.at(-1)!));
  }
  return readings;
}
