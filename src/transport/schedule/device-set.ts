import type { Call } from "../../core/call";
import { Device, type Stream } from "../../cuda/internal";
import type { Schedule } from "../../plan/schedule/format";
import type { RankBuffers } from "../transport";

/** The GPUs of one process that a schedule's ranks stand on. A helper is opened only once a schedule needs it. */
export class DeviceSet implements Disposable {
  readonly members: readonly Device[];
  /** Each rank's GPU: the members', and then the helpers'. */
  readonly ordinals: readonly number[];
  readonly #helpers = new Map<number, Device>();

  constructor(members: readonly Device[], helpers: readonly number[]) {
    this.members = members;
    this.ordinals = [...members.map(({ ordinal }) => ordinal), ...helpers];
  }

  get mostOnOneGpu(): number {
    return Math.max(...Array.from(Map.groupBy(this.ordinals, (ordinal) => ordinal).values(), ({ length }) => length));
  }

  deviceOf(rank: number): Device {
    return (
      this.members[rank] ?? this.#helpers.get(rank) ?? this.#helpers.getOrInsert(rank, new Device(this.ordinals[rank]))
    );
  }

  synchronize(): void {
    for (const device of [...this.members, ...this.#helpers.values()]) device.synchronize();
  }

  [Symbol.dispose](): void {
    using stack = new DisposableStack();
    for (const device of this.#helpers.values()) stack.use(device);
  }
}

/** Runs schedules on a `DeviceSet`. `all` has the members' buffers. */
export interface GroupRunner {
  readonly name: string;
  /** Does whatever may allocate or wait. Returns the streams that the call will run on, the members' first. */
  prepare(schedule: Schedule, call: Call, all: readonly RankBuffers[]): readonly Stream[];
  enqueue(schedule: Schedule, call: Call, all: readonly RankBuffers[]): void;
  /** Throws if an earlier call has failed. */
  check(): void;
  /** By sender and receiver, the bytes moved so far. The devices must be idle. */
  traffic(): Float64Array[];
  close(): void;
}
