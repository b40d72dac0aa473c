// @ts-nocheck: TypeScript does not know that these are text.
// Imported, and not read, so that a bundled program has them too.
import amdgcn from "./amdgcn.cuh" with { type: "text" };
import direct from "./direct.cu" with { type: "text" };
import elements from "./elements.cuh" with { type: "text" };
import local from "./local.cu" with { type: "text" };
import pack from "./pack.cu" with { type: "text" };
import peers from "./peers.cuh" with { type: "text" };
import ptx from "./ptx.cuh" with { type: "text" };
import push from "./push.cu" with { type: "text" };
import schedule from "./schedule.cu" with { type: "text" };
import sparse from "./sparse.cu" with { type: "text" };
import transfer from "./transfer.cu" with { type: "text" };
import trial from "./trial.cu" with { type: "text" };

export type KernelFile = `${"direct" | "local" | "pack" | "push" | "schedule" | "sparse" | "transfer" | "trial"}.cu`;

export const KERNELS: Readonly<Record<KernelFile, string>> = {
  "direct.cu": direct,
  "local.cu": local,
  "pack.cu": pack,
  "push.cu": push,
  "schedule.cu": schedule,
  "sparse.cu": sparse,
  "transfer.cu": transfer,
  "trial.cu": trial,
};

export const HEADERS: Record<string, string> = { "elements.cuh": elements, "peers.cuh": peers, "ptx.cuh": ptx };
export const AMD_HEADERS: Record<string, string> = { ...HEADERS, "ptx.cuh": amdgcn };
