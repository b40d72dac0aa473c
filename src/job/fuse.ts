import { Worker } from "node:worker_threads";

const BURN = `
  const { workerData: { isOut, milliseconds, message } } = require("node:worker_threads");
  if (Atomics.wait(isOut, 0, 0, milliseconds) === "timed-out") {
    require("node:fs").writeSync(2, message + "\\n");
    process.kill(process.pid, "SIGKILL");
  }`;

/** A deadline for a native call that nothing can interrupt. Unless it is disposed in time, it ends the process. */
export function lightFuse(milliseconds: number, message: string): Disposable {
  const isOut = new Int32Array(new SharedArrayBuffer(4));
  new Worker(BURN, { eval: true, workerData: { isOut, milliseconds, message } }).unref();
  return {
    [Symbol.dispose]() {
      Atomics.store(isOut, 0, 1);
      Atomics.notify(isOut, 0);
    },
  };
}
