import type { Pointer } from "bun:ffi";
import { libcuda } from "../../../ffi/cuda";
import { CUPTI, libcupti, WITHOUT_SEMAPHORES } from "../../../ffi/cupti";
import { readAddress, readInt, readString } from "../../../ffi/struct";
import { BuncclError, nativeError, orError, usageError } from "../../core/error";
import { Device } from "../device";
import { vendor } from "../vendor";
import { lendBuffers, reclaimBuffers } from "./buffers";
import { type Activity, KINDS, RecordReader } from "./records";

/** A kernel's record, which is the longest, with room to grow. */
const RECORD_BYTES = 256;

const ADVICE: Readonly<Record<number, string>> = {
  [CUPTI.CUPTI_ERROR_NOT_INITIALIZED]: "It may be newer than the driver: name an older one in BUNCCL_LIBCUPTI.",
  [CUPTI.CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED]: "Another profiler is watching this process.",
};

const cupti = libcupti.checked((name, status) => {
  const text = readString(readAddress((out) => libcupti.raw.cuptiGetResultString(status, out)));
  return nativeError("unavailable", { function: name, status, text }, ADVICE[status]);
});

interface RecordingOptions {
  /** There is room for at least this many records. */
  readonly limit: number;
  readonly bufferScale: number;
  /** The clock that activities are to be timed by, in nanoseconds. */
  readonly now: () => number;
}

/** One moment on CUPTI's clock, and on the caller's. */
interface Moment {
  readonly theirs: bigint;
  readonly ours: number;
}

/** The kernels, copies and fills of this process, whichever library starts them. CUPTI allows one at a time. */
export class GpuRecording {
  readonly #now: () => number;
  readonly #first: Moment;
  readonly #settings: DisposableStack;

  /** Returns the reason if this machine cannot record. It throws for a bad override, or a scale that comes too late. */
  static start(options: RecordingOptions): GpuRecording | string {
    if (vendor.whyNoTrace) return vendor.whyNoTrace;
    if (!libcupti.isInstalled())
      return "CUPTI is not installed. Install it with CUDA, set CUDA_HOME, or name the file in BUNCCL_LIBCUPTI.";
    const gpus = Device.count();
    if (gpus === 0) return "no GPU is visible.";
    if (options.bufferScale > 1 && Array.from({ length: gpus }, (_, ordinal) => hasContext(ordinal)).includes(true))
      throw usageError("It is too late for bufferScale: a GPU is in use. Start the trace before any GPU is opened.");
    const recording = orError(() => new GpuRecording(options));
    return recording instanceof BuncclError ? recording.message : recording;
  }

  private constructor({ limit, bufferScale, now }: RecordingOptions) {
    using settings = new DisposableStack();
    if (bufferScale > 1) for (const attribute of sizeAttributes()) settings.defer(scale(attribute, bufferScale));
    cupti.cuptiActivityRegisterCallbacks(...lendBuffers(limit * RECORD_BYTES));
    for (const kind of KINDS.keys()) {
      cupti.cuptiActivityEnable(kind);
      settings.defer(() => void libcupti.raw.cuptiActivityDisable(kind));
    }
    this.#now = now;
    this.#first = this.#moment();
    this.#settings = settings.move();
  }

  /** Shows `use` the work that has finished, and returns how many records were lost. It does not wait for the GPU. */
  stop(use: (activity: Activity) => void): number {
    this.#settings.dispose();
    cupti.cuptiActivityFlushAll(CUPTI.CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    // CUPTI's clock is the wall's, which may be adjusted, so its pace is measured too.
    const [first, last] = [this.#first, this.#moment()];
    const pace = last.theirs > first.theirs ? (last.ours - first.ours) / Number(last.theirs - first.theirs) : 1;
    const reader = new RecordReader((timestamp) => first.ours + Number(timestamp - first.theirs) * pace);

    let lost = readAddress((out) => libcupti.raw.cuptiActivityGetNumDroppedRecords(0, 0, out));
    reclaimBuffers((address, bytes) => {
      const record = new BigUint64Array(1);
      while (bytes > 0) {
        const status = libcupti.raw.cuptiActivityGetNextRecord(address, bytes, record);
        if (status !== 0 && status !== CUPTI.CUPTI_ERROR_MAX_LIMIT_REACHED) lost++;
        if (status !== 0) return;
        const activity = reader.read(Number(record[0]) as Pointer);
        if (activity === "untimed") lost++;
        else if (activity !== "foreign") use(activity);
      }
    });
    return lost;
  }

  /** The quickest of a few readings, since the thread may lose its core in any one. */
  #moment(): Moment {
    const out = new BigUint64Array(1);
    const readings = Array.from({ length: 8 }, () => {
      const before = this.#now();
      cupti.cuptiGetTimestamp(out);
      const took = this.#now() - before;
      return { theirs: out[0]!, ours: before + took / 2, took };
    });
    return readings.reduce((best, next) => (next.took < best.took ? next : best));
  }
}

function hasContext(ordinal: number): boolean {
  const device = readInt((out) => libcuda.raw.cuDeviceGet(out, ordinal));
  return readInt((active) => libcuda.raw.cuDevicePrimaryCtxGetState(device, new Uint32Array(1), active)) !== 0;
}

function sizeAttributes(): number[] {
  const sizes = [CUPTI.CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_SIZE, CUPTI.CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_SIZE_CDP];
  const hasSemaphores = readInt(cupti.cuptiGetVersion) < WITHOUT_SEMAPHORES;
  return hasSemaphores ? [...sizes, CUPTI.CUPTI_ACTIVITY_ATTR_PROFILING_SEMAPHORE_POOL_SIZE] : sizes;
}

/** Returns a function that undoes it. */
function scale(attribute: number, factor: number): () => void {
  const word = (value: number): BigUint64Array => BigUint64Array.of(BigInt(value));
  const size = readAddress((out) => cupti.cuptiActivityGetAttribute(attribute, word(8), out));
  cupti.cuptiActivitySetAttribute(attribute, word(8), word(size * factor));
  return () => void libcupti.raw.cuptiActivitySetAttribute(attribute, word(8), word(size));
}
