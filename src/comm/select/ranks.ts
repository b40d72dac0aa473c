// What a selector needs of a Communicator or a DeviceGroup. `B` is one rank's buffers, or those of each member.
import type { Call } from "../../core/call";
import type { Operation, Steps } from "../../core/operation";
import type { TransportChoice, TransportName } from "../../core/transports";
import type { Device } from "../../cuda/internal";
import type { Schedule } from "../../plan/schedule/format";
import type { KernelStatus } from "../../transport/ipc/status";
import type { RankBuffers, Transport } from "../../transport/transport";
import type { TuningKey } from "./cache";
import type { RunnablePlan } from "./plan-catalog";
import type { Policy } from "./policy";
import type { Timings } from "./timings";

/** The transport that calls take where no measurement says otherwise. */
export interface DefaultTransport<B> {
  /** Its name in a tuning file. */
  readonly name: TransportName;
  readonly transport: Transport<B>;
  /** Why `auto` took it, if there is more to say than that it is the default. */
  readonly reason?: string | undefined;
  readonly sharesGpus?: boolean;
  /** What has been stored for these ranks. */
  readonly timings?: Timings | undefined;
  /** Where that would be, if there is none and our own kernels could take its place. */
  readonly untimed?: TuningKey | undefined;
  /** What it is stored under that our own kernels work here, if they are the default and must prove that first. */
  readonly unproven?: TuningKey | undefined;
  /** What plans rest on, if timing them against it would show nothing. */
  readonly policy?: Policy | undefined;
}

/** Every rank runs each of the steps. One process drives all of a group's members, so its steps never wait. */
export interface Ranks<B> {
  readonly size: number;
  readonly wanted: TransportChoice;
  /** Whether this process reads and writes the files, and prints the notes. */
  readonly isLeader: boolean;
  /** The GPUs of the members that this process drives, by rank. */
  readonly devices: ReadonlyMap<number, Device>;
  /** Each process tries `action`, and all get every result, or the same error. */
  allGatherResults<T>(action: () => T): Steps<T[]>;
  /** Whether all ranks have got this error at the same point, so that they can go another way. */
  isSurvivable(error: unknown): boolean;
  /** Whether they should go direct after this error of a plan's, and not throw it. */
  excusesPlans(error: unknown): boolean;
  openDefault(): Steps<DefaultTransport<B>>;
  /** Opens a transport that was timed to win. */
  open(name: TransportName): Steps<Transport<B>>;
  /** Opens our own kernels for a trial, starts one of its calls, and says how long any wait may last. */
  openTrial(status: KernelStatus): Steps<Transport<B>>;
  startTrial(transport: Transport<B>, call: Call, buffers: readonly RankBuffers[]): Operation;
  readonly timeout: number;
  /** A plan is one more transport. */
  planned(plan: RunnablePlan): Transport<B>;
  /** The transports that a schedule's hops take, if that is known yet. */
  transportsOf(schedule: Schedule): string | undefined;
  /** What the plans' times depend on, given what stands for the direct path. */
  planKey(direct: string): TuningKey;
  /** Makes some calls in a row, with the buffers of each of `devices`, and waits until they have finished. */
  repeat(transport: Transport<B>, call: Call, buffers: readonly RankBuffers[], calls: number): Steps;
}
