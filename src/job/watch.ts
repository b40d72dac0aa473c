import type { BuncclError } from "../core/error";
import type { Operation } from "../core/operation";
import { currentCpu, yieldCpu } from "../host/wait";
import type { Board } from "./board";
import { peerLostError, timeoutError } from "./failure";
import type { Roster } from "./roster";

/** A few microseconds of polling between visits to the scheduler. */
const SPINS = 64;
/** Waking from a sleep takes tens of microseconds, so a waiter stays awake for many times that. */
const AWAKE_MS = 2;

/** Drives operations on a board to their end, and sees to it that no wait outlasts its peers or its deadline. */
export class Watch {
  readonly #board: Board;
  readonly #roster: Roster;
  readonly #timeout: number;
  #stalledStep = Number.NaN;
  #stalledSince = 0;

  constructor(board: Board, roster: Roster, timeout: number) {
    this.#board = board;
    this.#roster = roster;
    this.#timeout = timeout;
    board.spins = roster.isCrowded(board.rank) ? 0 : SPINS;
  }

  /** Blocks the thread until the operation has finished. */
  finish(operation: Operation): void {
    while (!operation.advance()) this.#wait();
  }

  /** The same, with the event loop running. */
  async settle(operation: Operation): Promise<void> {
    while (!operation.advance()) {
      const waited = this.#waited();
      this.#inspect(waited);
      await (waited < AWAKE_MS ? new Promise(setImmediate) : Bun.sleep(1));
    }
  }

  /** Throws the first failure that any rank has published. */
  check(): void {
    if (this.#board.hasFailed) throw this.#blame(this.#board.firstFailure());
  }

  /**
   * Tells the peers that this rank is gone. Ranks that only sent have never looked at each other's calls, so the
   * last of them to leave may be the first to see a mismatch.
   */
  leave(): void {
    this.#board.markClosed();
    if (!this.#board.hasThrown) this.#board.arrived(0);
  }

  #wait(): void {
    const board = this.#board;
    do {
      const waited = this.#waited();
      if (waited > AWAKE_MS) this.#inspect(waited);
      // Two ranks that yield to each other stay on one CPU. One that sleeps is woken on an idle one.
      if (waited > AWAKE_MS || (board.spins > 0 && board.sharesCpu(currentCpu()))) board.sleep();
      else yieldCpu();
    } while (!board.spin(board.spins));
  }

  /** Milliseconds for which the pending step has not arrived. */
  #waited(): number {
    const now = performance.now();
    if (this.#stalledStep !== this.#board.pendingStep) {
      this.#stalledStep = this.#board.pendingStep;
      this.#stalledSince = now;
    }
    return now - this.#stalledSince;
  }

  #inspect(waited: number): void {
    const board = this.#board;
    this.check();
    for (let rank = 0; rank < board.size; rank++) {
      if (!board.isMissing(rank)) continue;
      const fate = board.hasClosed(rank) ? "closed its communicator" : this.#roster.fateOf(rank);
      // It may have posted, and then left, since the first look.
      if (fate && board.isMissing(rank)) this.#fail(peerLostError(rank, fate, board.describePending()));
    }
    if (waited <= this.#timeout) return;
    const late = Array.from({ length: board.size }, (_, rank) => rank).filter((rank) => board.isMissing(rank));
    if (late.length > 0) this.#fail(timeoutError(late, this.#timeout, board.describePending()));
  }

  #fail(error: BuncclError): never {
    throw this.#blame(this.#board.fail(error));
  }

  #blame(error: BuncclError): BuncclError {
    if (error.code === "peer-lost") this.#roster.blame(this.#board.rank, error.ranks[0]!);
    return error;
  }
}
