// The host buffers that CUPTI writes its records to. buffers.c lends them, and takes them back.
import { type Pointer, read } from "bun:ffi";
import { libc } from "../../../ffi/libc";
import { explaining } from "../../core/error";
import { MiB } from "../../core/size";
import { compileC } from "../../host/compile-c";
// biome-ignore lint/suspicious/noTsIgnore: a user's project may declare such files, and then there is no error
// @ts-ignore
import source from "./buffers.c" with { type: "text" };

const BUFFER_BYTES = MiB;
/** CUPTI takes a buffer for each thread that launches work, so some are never full. */
const SPARE_BUFFERS = 4;

/** The layout of `Buffer` in buffers.c. */
const [NEXT, VALID, RECORDS] = [0, 8, 16];

const SYMBOLS = {
  link_libc: { args: ["ptr", "ptr", "ptr"], returns: "void" },
  request_callback: { args: [], returns: "ptr" },
  complete_callback: { args: [], returns: "ptr" },
  renew: { args: ["u64", "u64"], returns: "ptr" },
} as const;

/** CUPTI cannot be made to forget its callbacks, so they last as long as the process. */
let compiled: ReturnType<typeof compileC<typeof SYMBOLS>> | undefined;

function native(): NonNullable<typeof compiled>["symbols"] {
  if (compiled) return compiled.symbols;
  const explain = (why: string): string => `Bun cannot compile CUPTI's callbacks: ${why}`;
  compiled = explaining("unavailable", explain, () => compileC(source, SYMBOLS));
  const at = (name: string): Pointer => libc.addressOf(name) as Pointer;
  compiled.symbols.link_libc(at("malloc"), at("pthread_mutex_lock"), at("pthread_mutex_unlock"));
  return compiled.symbols;
}

/** Lets CUPTI have about this much memory. Returns the addresses of the two callbacks. */
export function lendBuffers(bytes: number): [request: number, complete: number] {
  const { renew, request_callback, complete_callback } = native();
  reclaimBuffers(() => {});
  renew(Math.ceil(bytes / BUFFER_BYTES) + SPARE_BUFFERS, BUFFER_BYTES);
  return [Number(request_callback()), Number(complete_callback())];
}

/** Lends no more. Shows `use` each buffer that has come back, oldest first, and frees it. */
export function reclaimBuffers(use: (address: number, bytes: number) => void): void {
  const buffers: Pointer[] = [];
  for (let at = Number(native().renew(0, 0)) as Pointer; at; at = read.ptr(at, NEXT) as Pointer) buffers.push(at);
  using owned = new DisposableStack();
  for (const buffer of buffers) owned.adopt(buffer, libc.raw.free);
  for (const buffer of buffers.reverse()) use(buffer + RECORDS, read.ptr(buffer, VALID));
}
