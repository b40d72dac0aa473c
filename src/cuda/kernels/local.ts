import type { Call } from "../../core/call";
import { bytesOf, type ElementType } from "../../core/element";
import { identityOf, OPERATORS } from "../../core/operator";
import type { Device } from "../device";
import { LaunchShape, type Module, ParameterBlock } from "../module";
import type { Stream } from "../stream";
import { loadBuiltin, reductionArgs } from "./builtin";

export const loadFold = (devices: readonly Device[], type: ElementType, op: number): Module[] =>
  loadBuiltin(devices, "local.cu", "fold", reductionArgs(type, op));

export const loadScan = (devices: readonly Device[], type: ElementType, op: number): Module[] =>
  loadBuiltin(devices, "local.cu", "scan", reductionArgs(type, op));

export const loadFetchFlag = (device: Device): Module =>
  loadBuiltin([device], "local.cu", "fetch_flag", ["uint32"])[0]!;

/** For each device, the kernel that takes elements to `wide`, and then the one that takes them back. */
export function loadCasts(devices: readonly Device[], { type, op }: Call, wide: ElementType): [Module[], Module[]] {
  const kinds = [type.name, wide.name, OPERATORS[op] === "avg" ? "avg" : "sum"];
  return [loadBuiltin(devices, "local.cu", "to_wide", kinds), loadBuiltin(devices, "local.cu", "from_wide", kinds)];
}

const THREADS = 256;
type Launch = { readonly shape: LaunchShape; readonly parameters: ParameterBlock };
const launches = new WeakMap<Module, Launch>();
const newLaunch = (): Launch => ({ shape: new LaunchShape(THREADS), parameters: new ParameterBlock([1, 1, 1, 1]) });

/** Enqueues a cast or `fetch_flag`, with a thread for each element. */
export function launchLocal(module: Module, on: Stream, to: number, from: number, count: number, ranks: number): void {
  const { shape, parameters } = launches.getOrInsertComputed(module, newLaunch);
  parameters.set(0, to);
  parameters.set(1, from);
  parameters.set(2, count);
  parameters.set(3, ranks);
  shape.gridX = Math.ceil(count / THREADS);
  module.launch(on, shape, parameters);
}

/** What a thread of `fold` takes at once. Its inputs lie a multiple of this apart. */
export const PACK_BYTES = 16;
const newFold = (): Launch => ({ shape: new LaunchShape(THREADS), parameters: new ParameterBlock([1, 1, 1, 1, 1, 1]) });

/** Enqueues the reduction of an input of `bytes` for each rank. They start at `from`, but this rank's is at `own`. */
export function launchFold(
  module: Module,
  on: Stream,
  { type, size }: Call,
  to: number,
  from: number,
  bytes: number,
  rank: number,
  own: number,
): void {
  const { shape, parameters } = foldLaunch(module, type, to, from, bytes);
  parameters.set(3, size);
  parameters.set(4, rank);
  parameters.set(5, own);
  module.launch(on, shape, parameters);
}

/** Enqueues the reductions of the first `least` to `most` of the inputs of `bytes` each that lie side by side at `from`. */
export function launchScan(
  module: Module,
  on: Stream,
  { type, op }: Call,
  to: number,
  from: number,
  bytes: number,
  least: number,
  most: number,
): void {
  const { shape, parameters } = foldLaunch(module, type, to, from, bytes);
  parameters.set(3, least);
  parameters.set(4, most);
  parameters.set(5, 0);
  if (least === 0) bytesOf(parameters.values).set(bytesOf(identityOf(type, op)), 5 * 8);
  module.launch(on, shape, parameters);
}

/** What those two have in common. */
function foldLaunch(module: Module, type: ElementType, to: number, from: number, bytes: number): Launch {
  const launch = launches.getOrInsertComputed(module, newFold);
  launch.parameters.set(0, to);
  launch.parameters.set(1, from);
  launch.parameters.set(2, bytes / type.bytes);
  launch.shape.gridX = Math.ceil(bytes / (THREADS * PACK_BYTES));
  return launch;
}
