// Checks that may hang or crash run in another process, which can be killed.
import { join } from "node:path";
import { copyPairs } from "./copy-pairs";
import type { Reading } from "./links";

/** For starting MPI, or opening a GPU. */
const START_MS = 60_000;

/** A bundled program has no file from which to start another process, short of running all of itself again. */
export const canProbe = import.meta.file === "probes.ts";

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

/** The same answers from this process, where nothing can end a copy that hangs. */
function probeHere(pairs: readonly (readonly [number, number])[]): Pick<Probe, "next"> & Disposable {
  const answers = copyPairs(pairs);
  return { next: async () => answers.next().value, [Symbol.dispose]: () => void answers.return(undefined) };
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
    const rest = pairs.slice(readings.length);
    using probe = canProbe ? new Probe("pairs", JSON.stringify(rest)) : probeHere(rest);
    do {
      const opened = await probe.next<true>(START_MS);
      readings.push(opened === true ? await probe.next<Reading>(deadline) : { ...opened, isUntried: true });
    } while (readings.length < pairs.length && !("error" in readings.at(-1)!));
  }
  return readings;
}
