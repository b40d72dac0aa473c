// All that differs between the GPUs' vendors, as one table. nvidia.ts and amd.ts fill it in.
import type { Library } from "../../ffi/library";
import type { Signatures } from "../../ffi/signature";
import { type GpuVendor, gpuVendor } from "../../ffi/vendor";
import type { Device } from "./device";
import type { Found, Identity } from "./discovery";
import type { Architecture } from "./nvrtc";
import type { Stream } from "./stream";

/** A library, its version, and what is lost without it. */
export type LibraryRow = readonly [
  topic: string,
  library: Pick<Library<Signatures>, "definition" | "load" | "path">,
  version: () => string,
  use: string,
];

export interface Vendor {
  readonly id: GpuVendor;
  /** What messages call the toolkit, its compiler and its collective library. */
  readonly name: string;
  readonly compiler: string;
  readonly aCompiler: string;
  readonly collectives: string;
  /** The variables that name that library's installation, and its file. */
  readonly collectivesHome: string;
  readonly collectivesFile: string;
  readonly visibleDevicesVariable: string;
  /** Its value, or that of a variable which is read in its place. */
  visibleList(): string | undefined;
  /** The variables that decide which GPUs a process sees, and in what order. The first picks among the machine's. */
  readonly numbering: readonly string[];
  readonly advice: Readonly<
    Record<"peerAccess" | "slowLink" | "oldDriver" | "awareMpi" | "noDriver" | "noGpu" | "debugger" | "hidden", string>
  >;
  /** Whether our kernels that wait for peers have run on its hardware. If not, `auto` tests them before any use. */
  readonly isProven: boolean;
  /** Whether its collective library can put several ranks on one GPU, in some version. */
  readonly sharesGpus: boolean;
  /** Why GPU activity cannot be traced, if it cannot. */
  readonly whyNoTrace?: string;
  /** Why a stream's wait for a flag cannot be part of a graph, if it cannot. Processes that share a GPU wait that way. */
  readonly whyNoCapturedWaits?: string;

  hasDriver(): boolean;
  runtimeVersion(): string;
  /** The newest runtime that the driver supports, such as "13.0". Without a driver, that is "0.0". AMD's does not tell. */
  driverVersion(): string | undefined;
  /** As tuning keys and results store them. */
  versions(): Record<string, string>;
  /** For `doctor`: the driver, the runtime, the compiler and any others. */
  libraries(): LibraryRow[];
  /** The function that is really called for one of CUDA's. */
  functionName(name: string): string;
  ownsFunction(name: string): boolean;
  exportEnvironment(): void;

  /** The numbers of some of a GPU's attributes. */
  readonly attributes: Readonly<Record<"multiprocessors" | "major" | "minor", number>>;
  formatUuid(bytes: Uint8Array, busId: () => string): string;
  /** What kernels are compiled for. `capability` is 90 for 9.0. */
  architectureOf(ordinal: number, capability: number): Architecture;
  architectureName(device: Device): string;
  /** Whether its collective library can reduce our 8-bit floats on such a GPU. */
  hasFp8(device: Pick<Device, "architecture">): boolean;
  /** Whether kernels can be launched early, and as graphs of one node. */
  readonly hasQuickLaunches: boolean;
  /** As `cudaMalloc`, for memory that a running kernel polls while its peers write to it. */
  allocatePolled(out: BigUint64Array, bytes: number): number;
  /** What enqueues the work of a `MemoryOps`, if the driver takes no batches. */
  singleMemoryOps?(raised: readonly number[], awaited: readonly number[]): (stream: Stream, handle: number) => void;
  /** The allocation that an address lies in. */
  rangeOf(address: number): [start: number, bytes: number];
  /** Every GPU of the machine, whether or not it is among `devices`, which this process can use. */
  findGpus(sysfs: string, devices: readonly Identity[], notes: string[]): Found[];
  idleGpus(): Identity[];
}

const table = (): Vendor =>
  gpuVendor() === "hip"
    ? (require("./amd") as typeof import("./amd")).amd
    : (require("./nvidia") as typeof import("./nvidia")).nvidia;

/** The first look at it chooses the table, whose entries are plain properties from then on. */
export const vendor: Vendor = Object.create(
  new Proxy({}, { get: (_, key) => Object.setPrototypeOf(vendor, table())[key] }),
);
