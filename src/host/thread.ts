import { BuncclError } from "../core/error";

const START_MS = 60_000;

/**
 * Runs a script on a thread that does not keep the process alive. The script has `shared`, and calls `ready()` once it
 * has loaded what it needs. This blocks until then: a starting thread reads the environment, and crashes if MPI or NCCL's
 * settings change that meanwhile. The script is text, so that a bundled program has it too.
 */
export function startThread(script: string, shared: object): void {
  const isReady = new Int32Array(new SharedArrayBuffer(4));
  const opening = `
    const { shared, isReady } = require("node:worker_threads").workerData;
    const ready = () => {
      Atomics.store(isReady, 0, 1);
      Atomics.notify(isReady, 0);
    };`;
  const { Worker } = process.getBuiltinModule("node:worker_threads");
  new Worker(opening + script, { eval: true, workerData: { shared, isReady } }).unref();
  if (Atomics.wait(isReady, 0, 0, START_MS) === "timed-out")
    throw new BuncclError("unavailable", `A thread did not start within ${START_MS} ms. Check \`ulimit -u\`.`);
}
