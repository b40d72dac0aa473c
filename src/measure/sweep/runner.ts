import { closeSync, existsSync, openSync, readFileSync } from "node:fs";
import { heeded, onSignals, withHangupIgnored } from "../../host/process";
import { settlesWithin } from "../../job/launch/stdio";

const ENDING_SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;
/** How long a command has after SIGTERM, and again after SIGKILL. mpirun needs some of it to end its ranks. */
const GRACE_MS = 3000;

export interface RunOptions {
  /** Added to this process's. A variable that is undefined is taken out. */
  readonly env?: Readonly<Record<string, string | undefined>> | undefined;
  /** In seconds. By default there is none. */
  readonly deadline?: number;
}

/** How a command ended. */
export interface Ending {
  /** Undefined if it missed its deadline. */
  readonly status: number | undefined;
  /** Its output and its errors. */
  readonly said: string;
  readonly seconds: number;
}

/** Runs commands one at a time, each with a log, and passes on the signals that should end them. */
export class CommandRunner implements Disposable {
  isInterrupted = false;
  #child: Bun.Subprocess | undefined;
  readonly #listeners = onSignals(heeded(ENDING_SIGNALS), (signal) => {
    this.isInterrupted = true;
    this.#child?.kill(signal);
  });

  /** A log that exists is added to. */
  async run(cmd: readonly string[], log: string, { env, deadline }: RunOptions = {}): Promise<Ending> {
    const [earlier, start] = [existsSync(log) ? Bun.file(log).size : 0, performance.now()];
    const output = openSync(log, "a");
    const child = Bun.spawn({
      cmd: withHangupIgnored(cmd),
      env: { ...process.env, ...env },
      stdio: ["ignore", output, output],
    });
    this.#child = child;
    const isInTime = deadline === undefined || (await settlesWithin(child.exited, 1000 * deadline));
    const status = isInTime ? await child.exited : undefined;
    if (status === undefined) await end(child);
    closeSync(output);
    const said = readFileSync(log).subarray(earlier).toString();
    return { status, said, seconds: (performance.now() - start) / 1000 };
  }

  [Symbol.dispose](): void {
    this.#listeners[Symbol.dispose]();
  }
}

/** A process that is stuck in the driver may outlast even SIGKILL, and is then left behind. */
async function end(child: Bun.Subprocess): Promise<void> {
  for (const signal of ["SIGTERM", "SIGKILL"] as const) {
    child.kill(signal);
    if (await settlesWithin(child.exited, GRACE_MS)) return;
  }
  child.unref();
}
