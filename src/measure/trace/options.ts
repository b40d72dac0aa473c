import { checkOptionNames, checkWhole } from "../../core/arguments";
import { show, usageError } from "../../core/error";

export const DEFAULT_LIMIT = 250_000;
/** A rank's whole log must fit one value of the control plane. */
export const MAX_LIMIT = 2_000_000;
export const MAX_BUFFER_SCALE = 100;

/** By default a process keeps 250,000 events, and records its GPUs if CUPTI is installed. */
export interface TraceOptions {
  /** The most events that a process keeps of the host, and again of its GPUs. Later ones are dropped and counted. */
  readonly limit?: number;
  /** `false` leaves CUPTI alone, so the trace has no kernels or copies. */
  readonly gpu?: boolean;
  /** Multiplies the sizes of CUPTI's buffers on the GPU. The trace must start before any GPU is opened. */
  readonly bufferScale?: number;
}

export function resolveOptions(options: TraceOptions | undefined): Required<TraceOptions> {
  checkOptionNames(options, ["limit", "gpu", "bufferScale"]);
  const { limit = DEFAULT_LIMIT, gpu = true, bufferScale = 1 } = options ?? {};
  checkWhole("limit", limit, 1, MAX_LIMIT);
  checkWhole("bufferScale", bufferScale, 1, MAX_BUFFER_SCALE);
  if (typeof gpu !== "boolean") throw usageError(`gpu must be true or false, but got ${show(gpu)}.`);
  if (!gpu && bufferScale > 1) throw usageError("bufferScale is for CUPTI, which gpu: false leaves alone.");
  return { limit, gpu, bufferScale };
}
