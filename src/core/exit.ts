// What bunccl does as the process ends.
import { readFileSync } from "node:fs";

/** Communicators close before the things that they run over. */
const STAGES = ["communicators", "connections", "memory"] as const;

const actions = new Map(STAGES.map((stage) => [stage, new Set<(status: number) => void>()]));
let isListening = false;

/** Runs `action` at exit, with the status so far. Returns a function that cancels it. */
export function atExit(stage: (typeof STAGES)[number], action: (status: number) => void): () => void {
  if (!isListening) listen();
  isListening = true;
  actions.get(stage)!.add(action);
  return () => void actions.get(stage)!.delete(action);
}

function listen(): void {
  process.on("exit", runActions);
  // `bun test` runs exit listeners only once node:test has been used. `process.argv` leaves the command out, and a
  // script's own argument of that name does no harm.
  if (Bun.isMainThread && readFileSync("/proc/self/cmdline", "utf8").includes("\0test\0"))
    require("node:test").mock.fn();
}

function runActions(initialStatus: number): void {
  let status = initialStatus;
  for (const action of actions.values().flatMap((stage) => [...stage].reverse())) {
    try {
      action(status);
    } catch (error) {
      console.error(error);
      status ||= 1;
      process.exitCode = status;
    }
  }
}
