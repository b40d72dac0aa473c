// What a transport brings, and what it may use. docs/architecture.md shows how to add one.
import { Buffers } from "../core/bind";
import type { Call } from "../core/call";
import type { ElementType, TypedArray } from "../core/element";
import type { NativeOperation, Operation, Steps } from "../core/operation";
import type { Accumulation, TransportChoice, TransportName } from "../core/transports";
import type { Device, DeviceArray, Stream } from "../cuda/internal";
import type { ControlPlane } from "../job/control/control-plane";
import type { Job } from "../job/job";
import type { MpiHandle } from "../mpi/handle";
import type { GpuRank } from "./gpu-rank";
import type { KernelStatus } from "./ipc/status";
import type { GpuTransfers } from "./p2p/gpu";
import type { PeerConnection } from "./p2p/peer-connection";
import type { DeviceSet, GroupRunner } from "./schedule/device-set";
import type { EnqueuedRank } from "./schedule/rank-schedule";
import type { GpuRoute, RouteRequest } from "./select-gpu";
import type { ShmTransport } from "./shm/collectives";
import type { ShmLayout } from "./shm/layout";

export class RankBuffers extends Buffers {
  /** Where a call on GPU buffers runs. */
  stream!: Stream;
}

/** A way to run collectives. `B` is what it works on: one rank's buffers, or those of each rank in this process. */
export interface Transport<B = RankBuffers> {
  readonly name: string;
  /** In place of what its row of the table says. */
  readonly matchesCalls?: boolean;
  /** Does whatever may allocate or wait, and returns the streams that the call will run on, if those are not the buffers' own. */
  prepare?(call: Call, buffers: B): readonly Stream[];
  /** For a rank's GPU transport: loads and allocates what the call needs, before any peer may launch it. */
  load?(call: Call): void;
  /** Adds to the step in which ranks on one machine compare the call. It returns false until the ring has room. */
  announce?(call: Call, buffers: B): boolean;
  /** Whether such a call may be launched before it is known to match the peers'. It must then touch no peer's buffers. */
  runsAhead?(call: Call): boolean;
  /**
   * Starts a call whose arguments have been checked. A GPU transport has done its part once the work is on the
   * streams. The caller leaves `call` and `buffers` alone until the operation has finished.
   */
  start(call: Call, buffers: B): Operation;
  /** For a transport of host arrays that compares calls itself. It has none where there is no machine code. */
  openFastPath?(control: ControlPlane): FastCollective | undefined;
  /** The rest of a call, for the progress thread. Unless it was `started`, that includes what `control.begin` does. */
  lend?(control: ControlPlane, call: Call, buffers: B, started?: Operation): NativeOperation | undefined;
  /** Never waits for another process. */
  close(): void;
}

export type GroupTransport = Transport<readonly RankBuffers[]>;

/** One end of the host messages from one rank to another. */
export interface HostChannel {
  /** How many messages may be under way. */
  readonly window: number;
  /** Whether it goes through the connection's own ring, which compares the calls. Any other is told that they match. */
  readonly usesRing?: boolean;
  /** Milliseconds for which a message may still be on its way after the other end has closed. */
  readonly linger?: number;
  /** Sends or receives the next message, of more than 0 bytes. Only the operation's own methods touch the memory. */
  move(address: number, bytes: number): Operation;
  /** The same for scratch memory, which a library may use for good if the steps are abandoned. `owner` is then kept. */
  moveScratch?(address: number, bytes: number, owner: unknown): Steps;
  /** Called before its operations are advanced. Channels that share the function get one call for all. */
  readonly poll?: () => void;
  /** `number` stands for these transfers in the flight recorder. */
  openFastPath?(control: ControlPlane, number: number): FastTransfer | undefined;
  /** The rest of a transfer, for the progress thread. */
  lend?(fast: FastTransfer, call: Call, address: number, hasStarted: boolean): NativeOperation;
}

/**
 * How far machine code got with a call: it has finished, has not been touched, has begun, or is for the other routine.
 * Anything else is as `BEGUN`.
 */
export const [DONE, DECLINED, BEGUN, TOO_LONG] = [1, 2, 3, 4];

/** Makes a whole call in one piece of machine code, and declines any that is not plainly right. */
interface FastCall {
  /** A buffer that the rank does not use is ignored. */
  readonly run: (state: Int32Array, x: TypedArray, out: TypedArray, length: number, outLength: number) => number;
  readonly state: Int32Array;
}

export type FastRun = FastCall["run"];

export interface FastCollective extends FastCall {
  /** Says what the calls from now on are, by one that has a count of 1. */
  prepare(call: Call, isAsync: boolean): void;
  /** What to call for buffers that `run` found `TOO_LONG`. */
  runFor(x: TypedArray, out: TypedArray): FastRun;
  /** The rest of a call that has begun. Its count goes into `call`. */
  resume(call: Call, buffers: Buffers): Operation;
}

export interface FastTransfer extends FastCall {
  /** With a `partner`, `run` sends `x` and has that one receive `out`. Without, it moves just `x`. */
  prepare(call: Call, isAsync: boolean, partner?: FastTransfer): void;
  resume(address: number): Operation;
}

/** Puts one message of GPU memory, to or from a peer, on a stream. */
export interface GpuChannel {
  /** A send `isFollowed` for as long as the receive that the caller made with it has yet to be enqueued. */
  move(array: unknown, address: number, bytes: number, stream: Stream, isFollowed?: () => boolean): Steps;
  /** Whether a message can go on the caller's stream, since it never waits there for what the peer has yet to enqueue. */
  readonly takesAnyStream?: boolean;
  close?(): void;
}

/** Arrays on which a transport has a faster way, if every rank passes the same parts of them. */
export interface GpuAllocator {
  readonly transport: Transport;
  alloc(type: ElementType, length: number): Steps<DeviceArray>;
  /** Whether that way has such a call. */
  suits(call: Call): boolean;
  /** A step that every rank takes for every call. It says whether all have passed the same parts. */
  agree(buffers: RankBuffers): Steps<boolean>;
  close(): void;
}

/** What a transport may use of one rank of a communicator. */
export interface RankContext {
  readonly job: Job;
  readonly control: ControlPlane;
  /** The transport that the caller named, or `auto`. */
  readonly wanted: TransportChoice;
  readonly accumulate: Accumulation;
  readonly layout: ShmLayout;
  /** Collectives among the members on this machine. */
  readonly shm: ShmTransport;
  /** All members, once the job has started MPI. */
  readonly mpi: MpiHandle | undefined;
  /** Whether all members can reach each other through `job.ucx`. */
  readonly hasUcx: boolean;
  /** The default for host arrays, if any transport reaches all members. It does not compare calls unless its entry says so. */
  readonly hostTransport: Transport | undefined;
  /** It is opened on first use. */
  readonly gpu: GpuRank;
  /** Says that a library may write to this rank's shared memory for good. */
  keepMemory(): void;
}

/** What each transport's index.ts exports: a part for each kind of memory in its entry of the table, and one for `onStream`. */
export interface TransportModule {
  readonly host?: {
    /** Every member calls it, and it does not wait. `isNamed` is false where `auto` chose it. */
    open(context: RankContext, isNamed: boolean): Transport;
    /** A schedule has several messages under way, and nothing else holds its senders back. */
    connect(context: RankContext, connection: PeerConnection, forSchedule: boolean): HostChannel;
  };
  readonly gpu?: {
    /** What `check` needs to know of this rank, as short JSON. If it was named, it may throw to say what is missing. */
    probe?(context: RankContext, isNamed: boolean): unknown;
    /** Throws `unavailable` unless it can join these ranks. All of them get the same answer. */
    check(request: RouteRequest): void;
    /** Every member runs it. */
    open(context: RankContext, route: GpuRoute): Steps<Transport> | Transport;
    /** The same for a test of its kernels. If they give up, only `status` hears of it. */
    openTrial?(context: RankContext, route: GpuRoute, status: KernelStatus): Steps<Transport>;
    /** For `comm.alloc`, which every member runs: memory of its own kind if it has any, or else what it does to a plain array. */
    openAllocator?(context: RankContext, route: GpuRoute): Steps<GpuAllocator | undefined>;
    share?(context: RankContext, array: DeviceArray): Steps;
    connect(transfers: GpuTransfers): GpuChannel;
    /** For a transport that puts a whole schedule on a stream. Every member runs it. */
    openSchedules?(context: RankContext): Steps<(rank: EnqueuedRank) => void>;
  };
  readonly group?: {
    /** Whether `auto` may take it for these members. */
    suits(devices: readonly Device[]): boolean;
    open(devices: readonly Device[], timeout: number, isNamed: boolean, accumulate: Accumulation): GroupTransport;
    openTrial?(devices: readonly Device[], status: KernelStatus): GroupTransport;
    openSchedules(devices: DeviceSet, timeout: number): GroupRunner;
    /** Why members that share a GPU cannot be captured in a graph, if they cannot. */
    readonly whyNoSharedGraph?: string;
  };
}

/** How host arrays go between some ranks. */
export interface HostRoute {
  readonly name: TransportName;
  readonly isNamed: boolean;
}
