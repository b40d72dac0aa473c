// @ts-nocheck: TypeScript does not know that the second import is bytes.
// HiGHS would look for its binary beside the running file, where a bundled program has none.
import load, { type Highs } from "highs";
import binary from "highs/runtime" with { type: "bytes" };

export async function openSolver(): Promise<Highs> {
  const module = await WebAssembly.compile(binary);
  // Its loader documents `wasmBinary`, but ignores it. This is Emscripten's own hook.
  return await load({ instantiateWasm: (imports, receive) => receive(new WebAssembly.Instance(module, imports)) });
}
