import { exportEnvironment } from "./libc";

/** Call before loading a library that may load UCX, which would take over the signals of Bun's JIT and WebAssembly. */
export function keepSignalsFromUcx(): void {
  process.env.UCX_ERROR_SIGNALS ??= "";
  process.env.UCX_DEBUG_SIGNO ??= "0";
  exportEnvironment("UCX_");
}
