import { libc } from "../../../ffi/libc";
import { KiB, MiB } from "../../core/size";
import { hostKernels } from "../../host/kernels";
import { pidNamespace } from "../../host/process";
import { struct } from "../../host/struct";
import type { StepRing } from "../../job/control/step-ring";
import { OneWayWriter } from "./one-way";
import type { Slices } from "./slices";
import { Windows } from "./windows";

export const LINE = 64;

/** The data that one step can carry on the step ring. */
export const PAYLOAD_BYTES = 64 * KiB;

/** Up to here a message goes whole through the step ring, wherever it lives. */
export const SMALL_BYTES = 8 * KiB;

/** From here on an output would not stay in cache, so it is written straight to memory. */
const STREAMING_BYTES = 16 * MiB;

/** What the collectives of one `shm` transport share. */
export class ShmContext extends struct({
  /** Whether ranks may read each other's own memory, as far as is known. All ranks have the same. */
  mayRead: "boolean",
}) {
  readonly ring: StepRing;
  readonly windows: Windows;
  readonly slices: Slices;
  readonly pidNamespace = pidNamespace();
  readonly writer = new OneWayWriter();
  readonly memcpy = libc.raw.memcpy;
  readonly copy = hostKernels().copy;
  readonly stream = hostKernels().stream;
  readonly claim = hostKernels().claim;
  readonly fetch = hostKernels().fetch;
  readonly relay = hostKernels().relay;
  readonly table: Float64Array;

  constructor(ring: StepRing, slices: Slices) {
    super();
    this.mayRead = true;
    this.ring = ring;
    this.slices = slices;
    this.windows = new Windows(ring);
    this.table = new Float64Array(2 * ring.size);
  }

  /** Copies part of a result of `totalBytes` to the caller's array. */
  deliver(to: number, from: number, bytes: number, totalBytes: number): void {
    const cached = totalBytes < STREAMING_BYTES ? bytes : Math.min(bytes, -to & (LINE - 1));
    this.memcpy(to, from, cached);
    if (cached < bytes) this.stream(to + cached, from + cached, bytes - cached);
  }
}

/** The size of each of `parts` shares of a message. Shares are whole cache lines, so the last ones may fall short. */
export function shareOf(bytes: number, parts: number): number {
  return Math.ceil(bytes / (parts * LINE)) * LINE;
}
