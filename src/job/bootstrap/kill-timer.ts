import { LONGEST_GAP_MS } from "../../core/wait-clock";
import { startThread } from "../../host/thread";

/** The count of turns is odd while the timer is armed. It runs in short waits, so a suspension counts as one. */
const COUNT_DOWN = `
  const { turns, milliseconds, text } = shared;
  ready();
  for (;;) {
    const turn = Atomics.load(turns, 0);
    let left = turn & 1 ? milliseconds[0] : Infinity;
    const step = turn & 1 ? ${LONGEST_GAP_MS} : Infinity;
    while (left > 0 && Atomics.wait(turns, 0, turn, Math.min(left, step)) === "timed-out") left -= step;
    if (left > 0) continue;
    require("node:fs").writeSync(2, text.slice(0, text.indexOf(0)));
    process.kill(process.pid, "SIGKILL");
  }`;

const TEXT_BYTES = 1024;

/** A thread takes many times as long to start as the calls that it guards, so one serves them all. */
let timer: { turns: Int32Array; milliseconds: Float64Array; text: Uint8Array } | undefined;

/**
 * A deadline for a blocking native call that nothing can interrupt. Unless it is disposed in time, it ends the
 * process. Only one is armed at a time.
 */
export function armKillTimer(milliseconds: number, message: string): Disposable {
  if (!timer) {
    timer = {
      turns: new Int32Array(new SharedArrayBuffer(4)),
      milliseconds: new Float64Array(new SharedArrayBuffer(8)),
      text: new Uint8Array(new SharedArrayBuffer(TEXT_BYTES)),
    };
    startThread(COUNT_DOWN, timer);
  }
  const { turns } = timer;
  const turn = (): void => {
    Atomics.add(turns, 0, 1);
    Atomics.notify(turns, 0);
  };
  timer.milliseconds[0] = milliseconds;
  timer.text.set(Buffer.from(`${message}\n\0`));
  turn();
  return { [Symbol.dispose]: turn };
}
