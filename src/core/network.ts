// Messages between a communicator's ranks, as MPI and UCX both give them.
import { KiB, MiB } from "./size";

export interface Pending {
  readonly isDone: boolean;
}

/** What messages are for. Those of one tag keep their order from each rank to each other. */
export const TAG = {
  transfer: 0,
  gpuCollective: 1,
  step: 2,
  forward: 3,
  back: 4,
  greeting: 5,
  message: 6,
  data: 8,
} as const;

/**
 * Messages that are polled together, and fail together. A library cannot take one back, so it is given only memory
 * that is bunccl's own.
 */
export interface Network {
  /** How many tags there are from `TAG.data` on. */
  readonly dataTags: number;
  /** A longer message may stop halfway, for a round trip in which the link is idle. */
  readonly eagerBytes: number;
  /** Why a message cannot get through, if one cannot. It then stays pending. */
  readonly problem?: string | undefined;
  /** A send that `confirms` finishes only once its receive has started. */
  send(address: number, bytes: number, to: number, tag: number, confirms?: boolean): Pending;
  /** The message may be shorter. */
  receive(address: number, bytes: number, from: number, tag: number): Pending;
  poll(): void;
  /** Gives up on the pending messages. Returns whether the library may go on using their memory. */
  abandon(): boolean;
}

/** A library keeps what nobody expects yet, without limit. So now and then a message waits for its receive. */
export class Backlog {
  readonly #unconfirmed = new Map<number, number>();
  readonly #mostBytes: number;
  readonly #shortestBytes: number;

  /** A message under `shortestBytes` neither counts nor waits. */
  constructor(mostBytes = 8 * MiB, shortestBytes = 60 * KiB) {
    this.#mostBytes = mostBytes;
    this.#shortestBytes = shortestBytes;
  }

  /** Whether this send must confirm. */
  isDue(to: number, bytes: number): boolean {
    if (bytes < this.#shortestBytes) return false;
    const total = (this.#unconfirmed.get(to) ?? 0) + bytes;
    const isDue = total >= this.#mostBytes;
    this.#unconfirmed.set(to, isDue ? 0 : total);
    return isDue;
  }
}
