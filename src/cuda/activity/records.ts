// Reads CUPTI's records.
import { type Pointer, read } from "bun:ffi";
import { CUPTI, copyRecord, kernelRecord, libstdcxx } from "../../../ffi/cupti";
import { libc } from "../../../ffi/libc";
import { readString } from "../../../ffi/struct";

/** Something that a GPU did. */
export interface Activity {
  readonly kind: "kernel" | "copy" | "fill";
  readonly name: string;
  readonly gpu: number;
  readonly stream: number;
  readonly start: number;
  readonly end: number;
  readonly bytes?: number;
  readonly grid?: readonly number[];
  readonly block?: readonly number[];
}

const COPIES: Readonly<Record<number, string>> = {
  [CUPTI.CUPTI_ACTIVITY_MEMCPY_KIND_HTOD]: "copy to the GPU",
  [CUPTI.CUPTI_ACTIVITY_MEMCPY_KIND_DTOH]: "copy to the host",
  [CUPTI.CUPTI_ACTIVITY_MEMCPY_KIND_DTOD]: "copy within the GPU",
  [CUPTI.CUPTI_ACTIVITY_MEMCPY_KIND_HTOH]: "copy within the host",
  [CUPTI.CUPTI_ACTIVITY_MEMCPY_KIND_PTOP]: "copy between GPUs",
};

/** The plain kind for kernels would run them one at a time, and ours wait for each other. */
export const KINDS: ReadonlyMap<number, Activity["kind"]> = new Map([
  [CUPTI.CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, "kernel"],
  [CUPTI.CUPTI_ACTIVITY_KIND_MEMCPY, "copy"],
  [CUPTI.CUPTI_ACTIVITY_KIND_MEMCPY2, "copy"],
  [CUPTI.CUPTI_ACTIVITY_KIND_MEMSET, "fill"],
]);

export class RecordReader {
  readonly #timeOf: (timestamp: bigint) => number;
  /** A kernel's records share one string. */
  readonly #names = new Map<number, string>();

  constructor(timeOf: (timestamp: bigint) => number) {
    this.#timeOf = timeOf;
  }

  /** A record has no times if its work had not finished, or CUPTI had no room for them on the GPU. */
  read(record: Pointer): Activity | "untimed" | "foreign" {
    const kind = KINDS.get(read.u32(record, kernelRecord.offsets.kind));
    if (!kind) return "foreign";
    const { offsets } = kind === "kernel" ? kernelRecord : copyRecord;
    const [start, end] = [read.u64(record, offsets.start), read.u64(record, offsets.end)];
    if (start === 0n || end < start) return "untimed";
    return {
      kind,
      gpu: read.u32(record, offsets.deviceId),
      stream: read.u32(record, offsets.streamId),
      start: this.#timeOf(start),
      end: this.#timeOf(end),
      ...(kind === "kernel" ? this.#kernel(record) : transfer(record, kind)),
    };
  }

  #kernel(record: Pointer): Pick<Activity, "name" | "grid" | "block"> {
    const { name, gridX, blockX } = kernelRecord.offsets;
    const triple = (offset: number): number[] => [0, 4, 8].map((next) => read.i32(record, offset + next));
    return {
      name: this.#names.getOrInsertComputed(read.ptr(record, name), (at) => demangle(readString(at)) || "kernel"),
      grid: triple(gridX),
      block: triple(blockX),
    };
  }
}

function transfer(record: Pointer, kind: "copy" | "fill"): Pick<Activity, "name" | "bytes"> {
  const { copyKind, bytes } = copyRecord.offsets;
  const name = (kind === "copy" && COPIES[read.u8(record, copyKind)]) || kind;
  return { name, bytes: Number(read.u64(record, bytes)) };
}

/** Without its return type and parameters. */
function demangle(name: string): string {
  const text = name.startsWith("_Z") && libstdcxx.isInstalled() && libstdcxx.raw.__cxa_demangle(name, null, null, null);
  if (!text) return name;
  const whole = readString(text);
  libc.raw.free(text);
  return whole.replace(/^void /, "").replace(/\((?:[^()]|\([^()]*\))*\)$/, "");
}
