// The system's dynamic loader. Bun's own dlopen fails whole when one symbol is missing, so it binds only this.
import { dlopen, type Pointer, read } from "bun:ffi";
import { realpathSync } from "node:fs";
import { BuncclError } from "../src/core/error";
import { type Functions, ffiTypeOf, fn } from "./signature";
import { readAddress, readString, struct } from "./struct";

export const LOADER_FUNCTIONS = {
  dlopen: fn("void*", "const char*", "int"),
  dlsym: fn("void*", "void*", "const char*"),
  dlinfo: fn("int", "void*", "int", "void*"),
  dlclose: fn("int", "void*"),
  dlerror: fn("char*"),
} as const;

export const LOADER_CONSTANTS = { RTLD_LAZY: 1, RTLD_GLOBAL: 0x100, RTLD_DI_LINKMAP: 2 } as const;

export const link_map = struct("struct link_map", { l_addr: 8, l_name: 8 });

let bound: Functions<typeof LOADER_FUNCTIONS> | undefined;

function loader(): Functions<typeof LOADER_FUNCTIONS> {
  if (bound) return bound;
  const symbols = Object.entries(LOADER_FUNCTIONS).map(([name, { args, returns }]) => [
    name,
    { args: args.map(ffiTypeOf), returns: ffiTypeOf(returns) },
  ]);
  try {
    // libdl holds these before glibc 2.34, and leads to libc from then on.
    bound = dlopen("libdl.so.2", Object.fromEntries(symbols)).symbols as unknown as Functions<typeof LOADER_FUNCTIONS>;
    return bound;
  } catch (cause) {
    throw new BuncclError("unavailable", "bunccl needs Linux with glibc, and cannot load libdl.so.2 here.", { cause });
  }
}

/** Returns the library's handle, or the loader's reason for refusing it. */
export function openLibrary(file: string, global = false): number | string {
  const { dlopen, dlerror } = loader();
  const { RTLD_LAZY, RTLD_GLOBAL } = LOADER_CONSTANTS;
  return dlopen(file, RTLD_LAZY | (global ? RTLD_GLOBAL : 0)) ?? readString(dlerror());
}

export function closeLibrary(handle: number): void {
  loader().dlclose(handle);
}

/** Handle 0 searches the libraries that Bun itself is linked with. */
export function findSymbol(handle: number, name: string): number | null {
  return loader().dlsym(handle, name);
}

/** The real file behind a handle. */
export function pathOf(handle: number): string {
  const map = readAddress((out) => loader().dlinfo(handle, LOADER_CONSTANTS.RTLD_DI_LINKMAP, out));
  return realpathSync(readString(read.ptr(map as Pointer, link_map.offsets.l_name)));
}
