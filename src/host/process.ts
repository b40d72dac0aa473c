import { readFileSync, statSync } from "node:fs";
import { attempt } from "../core/error";

/** Whether one of this user's processes has that number. */
export const isAlive = (pid: number): boolean => attempt(() => process.kill(pid, 0)) ?? false;

/** Whether this process's group is the one that its terminal sends Ctrl-C to. */
export function isInForeground(): boolean {
  const [, , group, , , foreground] = readFileSync("/proc/self/stat", "utf8").replace(/.*\) /s, "").split(" ");
  return group === foreground;
}

let startedIgnoringHangup: boolean | undefined;

/** Whether this process was started as by `nohup`. */
function ignoresHangup(): boolean {
  // The mask's lowest bit is SIGHUP's.
  startedIgnoringHangup ??= /^SigIgn:.*[13579bdf]$/m.test(readFileSync("/proc/self/status", "utf8"));
  return startedIgnoringHangup;
}

/** Those of the signals that may be listened for. A listener for SIGHUP would undo `nohup`. */
export function heeded<Signal extends NodeJS.Signals>(signals: readonly Signal[]): Signal[] {
  return signals.filter((signal) => signal !== "SIGHUP" || !ignoresHangup());
}

/** Listens until the result is disposed. */
export function onSignals(signals: readonly NodeJS.Signals[], listener: (signal: NodeJS.Signals) => void): Disposable {
  const stack = new DisposableStack();
  for (const signal of signals) stack.adopt(process.on(signal, listener), () => process.off(signal, listener));
  return stack;
}

/** Makes a child inherit `nohup`. Bun starts every child with all signals at their defaults. */
export function withHangupIgnored(command: readonly string[]): string[] {
  return ignoresHangup() ? ["/bin/sh", "-c", 'trap "" HUP; exec "$@"', "sh", ...command] : [...command];
}

/** A number that is the same in processes of one kernel whose PIDs mean the same. */
export function pidNamespace(): number {
  return statSync("/proc/self/ns/pid", { throwIfNoEntry: false })?.ino ?? 0;
}
