import { checkExtentsApart, checkRank, checkShape, type Extent, runSynchronously } from "../../core/arguments";
import { BuncclError, show, usageError } from "../../core/error";
import { type Device, DeviceArray, type StreamWatchdog } from "../../cuda/internal";

interface Halves {
  readonly sent: DeviceArray[];
  readonly received: DeviceArray[];
}

/** Pairs the sends and receives of a DeviceGroup. One thread makes both halves, so each pair becomes one copy. */
export class GroupTransfers {
  readonly #devices: readonly Device[];
  readonly #deadline: StreamWatchdog;
  /** While a group is open, the halves so far between each sender and receiver. */
  #open: Map<string, Halves> | undefined;

  constructor(devices: readonly Device[], timeout: number) {
    this.#deadline = deadlineForCopies(timeout);
    this.#devices = devices;
  }

  get isInGroup(): boolean {
    return this.#open !== undefined;
  }

  /** The member that makes the call is the one whose device `x` was allocated from. */
  add(sends: boolean, x: DeviceArray, peer: number): void {
    if (!this.#open) throw usageError("One thread drives every member, so send and recv must be inside group().");
    const member = x instanceof DeviceArray ? this.#devices.indexOf(x.device) : -1;
    if (member < 0) throw usageError(`Expected an array from a member's alloc(), but got ${show(x)}.`);
    checkRank(sends ? "to" : "from", peer, this.#devices.length);
    const route = sends ? `member ${member} to member ${peer}` : `member ${peer} to member ${member}`;
    this.#open.getOrInsert(route, { sent: [], received: [] })[sends ? "sent" : "received"].push(x);
  }

  /** Enqueues the transfers that `calls` makes, or none if any is wrong. */
  run(calls: () => void): void {
    const outer = this.#open;
    const routes = outer ?? new Map<string, Halves>();
    this.#open = routes;
    try {
      runSynchronously("group", calls);
    } finally {
      this.#open = outer;
    }
    if (outer) return;

    const pairs = [...routes].flatMap(([route, { sent, received }]) => {
      if (sent.length !== received.length)
        throw usageError(`From ${route} there are ${sent.length} sends, but ${received.length} receives.`);
      return sent.map((source, i) => {
        const target = received[i]!;
        checkShape(`What is received from ${route}`, target.type, target.length, source.type, source.length);
        return { source, target };
      });
    });
    const extentOf = ({ address, byteLength }: DeviceArray, isWritten: boolean): Extent => ({
      address,
      bytes: byteLength,
      isWritten,
    });
    checkExtentsApart(pairs.flatMap(({ source, target }) => [extentOf(source, false), extentOf(target, true)]));
    for (const { source, target } of pairs) {
      if (source.device.ordinal !== target.device.ordinal) target.device.stream.addWatchdog(this.#deadline);
      target.copyFrom(source);
    }
  }
}

/** Once it has passed, no wait on those streams is tried again, so closing does not hang either. */
function deadlineForCopies(timeout: number): StreamWatchdog {
  let hasPassed = false;
  return {
    closed: false,
    check(waited) {
      hasPassed ||= waited > timeout;
      if (hasPassed && waited > 0)
        throw new BuncclError(
          "timeout",
          `Copies between GPUs did not finish within ${timeout / 1000} s. Run bunccl doctor to find the link.`,
        );
    },
  };
}
