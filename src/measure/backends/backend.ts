import type { AnyBuffer } from "../../comm/types";
import type { DType } from "../../core/element";
import type { Device } from "../../cuda/internal";
import type { Case, Role, World } from "../timing/patterns";

/** One rank of this process, with its buffers for a case. */
export interface RankData {
  readonly rank: number;
  readonly role: Role;
  readonly input: AnyBuffer;
  readonly output: AnyBuffer;
  /** Its role's rounds, without what running in place makes needless. */
  readonly rounds: readonly (readonly Message[])[];
}

/** One end of a move. */
export interface Message {
  readonly peer: number;
  readonly sends: boolean;
  readonly buffer: AnyBuffer;
  readonly isNear: boolean;
}

interface Replay extends Disposable {
  launch(): void;
}

/** One way of making a pattern's calls, for the ranks that this process drives. */
export interface BenchBackend extends World {
  readonly transport: string;
  readonly ranks: readonly number[];
  /** One for each of those ranks, or none on the host. */
  readonly devices: readonly Device[];
  /** Why it cannot run a case, if it cannot. `inGraph` asks about capturing it. */
  objection(testCase: Case, inGraph: boolean): string | undefined;
  /** What a case runs on, for the record. */
  algorithm(testCase: Case): string;
  /** Why, or with what options, where there is a choice. */
  reason?(testCase: Case): string;
  /** Returns one call for all of this process's ranks. What it needs goes on `owned`. */
  bind(testCase: Case, rankData: readonly RankData[], owned: DisposableStack): () => void;
  /** For memory of a special kind. `position` is among `ranks`. */
  allocate?(position: number, dtype: DType, length: number, owned: DisposableStack): AnyBuffer;
  /** Whether it cannot run a case on buffers that share memory. */
  needsSeparateBuffers?(testCase: Case): boolean;
  /** Starts some calls together. */
  group?(calls: () => void): void;
  capture?(work: () => void): Replay;
  /** Waits for work that is not on the devices' own streams. */
  finish?(): void;
}

export function inTurn(calls: readonly (() => void)[]): () => void {
  const [first, second] = calls;
  if (calls.length === 1) return first!;
  // In a ping-pong, a loop between the receive and the send would be on the clock.
  if (calls.length === 2) {
    return () => {
      first!();
      second!();
    };
  }
  return () => {
    for (let i = 0; i < calls.length; i++) calls[i]!();
  };
}
