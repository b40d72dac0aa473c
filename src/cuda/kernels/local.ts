import type { Call } from "../../core/call";
import type { ElementType } from "../../core/element";
import { OPERATORS } from "../../core/operator";
import type { Device } from "../device";
import { LaunchShape, type Module, ParameterBlock } from "../module";
import type { Stream } from "../stream";
import { loadBuiltin } from "./builtin";

export const loadFold = (device: Device, type: ElementType, op: number): Module =>
  loadBuiltin([device], "local.cu", "fold", [type.name, OPERATORS[op]!])[0]!;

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

/** Enqueues a kernel from local.cu, with a thread for each element. */
export function launchLocal(module: Module, on: Stream, to: number, from: number, count: number, ranks: number): void {
  const { shape, parameters } = launches.getOrInsertComputed(module, newLaunch);
  parameters.set(0, to);
  parameters.set(1, from);
  parameters.set(2, count);
  parameters.set(3, ranks);
  shape.gridX = Math.ceil(count / THREADS);
  module.launch(on, shape, parameters);
}
