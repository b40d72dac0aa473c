import type { Pointer } from "bun:ffi";
import { libc } from "../../ffi/libc";
import { compileC } from "./compile-c";
import { viewOf } from "./memory";
// biome-ignore lint/suspicious/noTsIgnore: a user's project may declare such files, and then there is no error
// @ts-ignore
import source from "./signal-hook.c" with { type: "text" };

const SYMBOLS = {
  link_libc: { args: ["ptr", "ptr", "i32", "i32"], returns: "ptr" },
  hook: { args: ["i32", "i32"], returns: "void" },
  unhook: { args: ["i32"], returns: "void" },
} as const;

export interface SignalHook {
  /** Two words, in which a signal that comes sets its byte. */
  readonly pending: Int32Array;
  /** Replaces Bun's handler for a signal that has a listener. */
  hook(signal: number, byte: number): void;
  /** Puts the default back. */
  unhook(signal: number): void;
}

/** After each hooked signal, the process is sent `wake`, so that its event loop hears too. */
export function openSignalHook(wake: number): SignalHook {
  const library = compileC(source, SYMBOLS);
  const at = (name: string): Pointer => libc.addressOf(name) as Pointer;
  const pending = library.symbols.link_libc(at("signal"), at("kill"), process.pid, wake);
  return {
    pending: new Int32Array(viewOf(Number(pending), 8)),
    hook: library.symbols.hook,
    unhook: library.symbols.unhook,
  };
}
