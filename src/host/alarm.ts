import type { Library } from "bun:ffi";
import { LIBC, libc } from "../../ffi/libc";
// biome-ignore lint/suspicious/noTsIgnore: a user's project may declare such files, and then there is no error
// @ts-ignore
import source from "./alarm.c" with { type: "text" };
import { compileC } from "./compile-c";
import { wakeAll } from "./wait";

const SYMBOLS = { set: { args: ["i64", "i32", "i32"], returns: "i32" } } as const;
const FUNCTIONS = "syscall poll pipe2 close malloc free pthread_create pthread_detach";

let compiled: Library<typeof SYMBOLS> | undefined;

function set(word: number, value: number, socket: number): number {
  const { SYS_futex, FUTEX_WAIT, POLLIN, O_CLOEXEC, SOCK_NONBLOCK } = LIBC;
  compiled ??= compileC(source, SYMBOLS, [
    ...Object.entries({ SYS_futex, FUTEX_WAIT, POLLIN, PIPE_FLAGS: O_CLOEXEC | SOCK_NONBLOCK, LONGEST_SECONDS: 2 }),
    ...FUNCTIONS.split(" ").map((name) => [name, libc.addressOf(name)] as const),
  ]);
  return compiled.symbols.set(word, value, socket);
}

/**
 * Rings once, when a futex is woken or a socket can be read, or else after a few seconds. The event loop can wait for
 * neither of those, and `poll` for no futex, but both can for its descriptor. If no thread can be had, it never rings.
 */
export class Alarm implements Disposable {
  readonly fd: number;
  readonly #word: number;
  #reader: { cancel(): Promise<void> } | undefined;
  #isClosed = false;

  /** For as long as the word at `address` holds `value`. */
  static onWord(address: number, value: number): Alarm {
    return new Alarm(set(address, value, -1), address);
  }

  static onSocket(fd: number): Alarm {
    return new Alarm(set(0, 0, fd), 0);
  }

  private constructor(fd: number, word: number) {
    this.fd = fd;
    this.#word = word;
  }

  /** Has the event loop call `wake` when it rings, unless it has been closed. */
  listen(wake: () => void): this {
    if (this.fd < 0) return this;
    const reader = Bun.file(this.fd).stream().getReader();
    const ring = (): unknown => this.#isClosed || wake();
    this.#reader = reader;
    reader.read().then(ring, ring);
    return this;
  }

  [Symbol.dispose](): void {
    if (this.#isClosed || this.fd < 0) return;
    this.#isClosed = true;
    this.#reader?.cancel().catch(() => {});
    libc.raw.close(this.fd);
    if (this.#word !== 0) wakeAll(this.#word);
  }
}
