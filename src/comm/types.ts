// The arguments of a Communicator's calls.
import type { Counts } from "../core/bind";
import type { DType, TypedArray } from "../core/element";
import type { Op } from "../core/operator";
import type { DeviceArray, Stream } from "../cuda/internal";
import type { Tag } from "./messages/codec";

/** Where a buffer lives picks the path. A call's buffers all live in one kind of memory, on every rank. */
export type AnyBuffer = TypedArray | DeviceArray;

/** Nested arrays and plain objects, whose leaves are buffers. `T` is its own type, so that an interface will do. */
export type Tree<T, Leaf = AnyBuffer> = T & object & Leaves<T, Leaf>;
type Leaves<T, Leaf> = T extends Leaf ? T : T extends object ? { readonly [K in keyof T]: Leaves<T[K], Leaf> } : Leaf;

/** What every call that may wait for a peer takes. */
export interface TimeoutOption {
  /** Milliseconds for which this call may wait without progress, in place of `init`'s. `Infinity` waits while the peers live. */
  readonly timeout?: number;
}

/** What every call on buffers takes. */
export interface CallOptions extends TimeoutOption {
  /** `"bfloat16"` marks a Uint16Array as holding that type. */
  readonly dtype?: DType;
  /** For GPU buffers, the stream to run on, in place of `comm.gpu`'s own. */
  readonly stream?: Stream;
}

export interface OpOption {
  /** The default is `"sum"`. */
  readonly op?: Op;
}

export interface RootOption {
  /** The default is 0. */
  readonly root?: number;
}

interface OutOption {
  /** Where the result goes, in place of the input. It has the input's type and length, and does not overlap it. */
  readonly out?: AnyBuffer;
}

export interface CountsOption {
  /** The elements in each rank's block, where they differ. Every rank passes the same. */
  readonly counts?: Counts;
}

/** For `allReduce`. A tree takes no `out`. */
export interface AllReduceOptions extends CallOptions, OpOption, OutOption {}
/** For `reduce`. */
export interface ReduceOptions extends AllReduceOptions, RootOption {}
/** For `scan`. */
export interface ScanOptions extends AllReduceOptions {
  /** Leaves out this rank's own input. Rank 0 then gets the operator's identity. */
  readonly exclusive?: boolean;
}
/** For `broadcast`. */
export interface BroadcastOptions extends CallOptions, RootOption, OutOption {}
/** For `allGather`. */
export interface AllGatherOptions extends CallOptions, CountsOption {}
/** For `reduceScatter`. */
export interface ReduceScatterOptions extends AllGatherOptions, OpOption {}
/** For `gather` and `scatter`. */
export interface GatherOptions extends AllGatherOptions, RootOption {}

/** For `allToAll`. Without counts, each buffer divides evenly among the ranks. */
export interface AllToAllOptions extends CallOptions {
  /** The elements that this rank sends to each rank. If any rank passes counts, all must. */
  readonly sendCounts?: Counts;
  /** The elements that it gets from each. */
  readonly recvCounts?: Counts;
}

/** For `broadcastValue`. */
export interface BroadcastValueOptions extends TimeoutOption, RootOption {}

/** For `sendValue`. */
export interface SendValueOptions extends TimeoutOption {
  /** The default is 0. */
  readonly tag?: Tag;
}

/** For `recvValue`. An option that is left out matches any message. */
export interface RecvValueOptions extends TimeoutOption {
  readonly from?: number;
  readonly tag?: Tag;
}

/** For `async.recvValue`. */
export interface AsyncRecvValueOptions extends RecvValueOptions {
  /** If it aborts first, the promise rejects with its reason, and no message is taken. */
  readonly signal?: AbortSignal;
}
