import { libc } from "../../../../ffi/libc";
import { startThread } from "../../../host/thread";

const LOOK_MS = 100;
const MSG_PEEK = 2;

/** It only peeks, so the client still gets every byte. */
const WATCH = `
  const { fd, recv, isOver, text } = shared;
  const peek = new (require("bun:ffi").CFunction)({ ptr: recv, args: ["i32", "ptr", "usize", "i32"], returns: "i32" });
  const unread = Buffer.alloc(1 << 20);
  ready();
  while (Atomics.wait(isOver, 0, 0, ${LOOK_MS}) === "timed-out") {
    const bytes = peek(fd, unread, unread.length, ${MSG_PEEK});
    if (bytes < 0 || (bytes > 0 && !unread.subarray(0, bytes).includes('{"type":"gone"'))) continue;
    require("node:fs").writeSync(2, text);
    process.kill(process.pid, "SIGKILL");
  }`;

/**
 * For a blocking native call that waits for every rank, and that nothing can interrupt. Until it is disposed, it ends
 * the process if the rendezvous at the other end of `fd` goes, or says that a rank has.
 */
export function armKillOnLoss(fd: number, message: string): Disposable {
  const isOver = new Int32Array(new SharedArrayBuffer(4));
  startThread(WATCH, { fd, recv: libc.addressOf("recv"), isOver, text: `${message}\n` });
  return {
    [Symbol.dispose]: () => {
      Atomics.store(isOver, 0, 1);
      Atomics.notify(isOver, 0);
    },
  };
}
