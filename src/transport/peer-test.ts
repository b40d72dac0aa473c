// The test of peer access, between processes. Each rank touches only its own GPU, and the memory that its peers export.
import { BuncclError, orError } from "../core/error";
import type { Steps } from "../core/operation";
import { brokenPeers, Device, type DeviceArray, onDemand, pairOf } from "../cuda/internal";
import type { Members } from "../job/control/members";
import { avoidPeerAccess } from "../nccl/environment";
import type { GpuFacts } from "./gpu-facts";
import type { GpuRank } from "./gpu-rank";

const { isSample, newSample, noteBroken, SAMPLE_BYTES, sendSample } = onDemand.peerTest();

/** One step among the ranks under test, which gives each of them all their results. They must be plain and short. */
type Gather = <T>(action: () => T) => Steps<T[]>;

/**
 * One rank's end of the test. It has a Device of its own, because the caller's may be capturing a graph. It frees nothing
 * until it closes, because a free waits for transfers whose other half a peer may not have launched yet.
 */
export class Prober implements Disposable {
  /** What a peer needs to write to this rank, unless the driver will not share memory between processes. */
  readonly token: string | undefined;
  readonly #members: Members;
  readonly #device: Device;
  readonly #sample: DeviceArray;
  readonly #inbox: DeviceArray;
  readonly #sent = new Map<number, boolean | null>();

  constructor(ordinal: number, members: Members) {
    using undo = new DisposableStack();
    this.#members = members;
    this.#device = undo.use(new Device(ordinal));
    this.#sample = newSample(this.#device, members.rank);
    this.#inbox = this.#device.alloc("uint8", members.locals.length * SAMPLE_BYTES);
    this.token = unlessRefused(() => this.#inbox.export().toBase64());
    undo.move();
  }

  /** Whether the copy to a rank finished, or null if it could not be tried. */
  send(to: number, token: string): boolean | null {
    return this.#sent.getOrInsertComputed(to, () => {
      const inbox = unlessRefused(() => this.#device.importArray(Uint8Array.fromBase64(token)));
      return inbox
        ? sendSample(this.#sample, this.#device.createStream(), this.#slot(inbox, this.#members.rank).address)
        : null;
    });
  }

  hasSampleOf(from: number): boolean {
    return isSample(this.#slot(this.#inbox, from), from);
  }

  [Symbol.dispose](): void {
    this.#device.close();
  }

  #slot(inbox: DeviceArray, sender: number): DeviceArray {
    const start = this.#members.localRankOf(sender) * SAMPLE_BYTES;
    return inbox.subarray(start, start + SAMPLE_BYTES);
  }
}

/** The ranks that the facts are of all run it, and get them back with the pairs that failed as unreachable. */
export function* testRankPeers(gpu: GpuRank, all: readonly GpuFacts[], exchange: Gather): Steps<readonly GpuFacts[]> {
  const { members, watchdog } = gpu.control;
  const machines = Map.groupBy(all.keys(), (i) => all[i]!.machine);
  const targetsOf = (from: number): number[] => {
    const { machine, gpu, visible, unreachable } = all[from]!;
    const isClaimed = (other: number): boolean =>
      other !== gpu && visible.includes(other) && !unreachable.includes(other);
    return machines.get(machine)!.filter((to) => isClaimed(all[to]!.gpu));
  };
  if (all.every((_, from) => targetsOf(from).length === 0)) return all;

  const own = all.findIndex(({ rank }) => rank === members.rank);
  const tokens = yield* exchange(() => gpu.prober.token ?? "");
  const sent = yield* exchange(() =>
    targetsOf(own).map((to) => [to, tokens[to] ? gpu.prober.send(all[to]!.rank, tokens[to]) : null] as const),
  );
  const bad = yield* exchange(() =>
    sent.flatMap((outcomes, from) => {
      const hasFinished = new Map(outcomes).get(own) ?? null;
      return hasFinished === null || (hasFinished && gpu.prober.hasSampleOf(all[from]!.rank)) ? [] : from;
    }),
  );
  const pairs = bad.flatMap((senders, to) => senders.map((from) => [from, to] as const));
  if (pairs.length === 0) return all;

  const cutFrom = (one: number): number[] =>
    pairs.flatMap(([a, b]) => (a === one ? all[b]!.gpu : b === one ? all[a]!.gpu : []));
  const nameOf = (i: number): number => watchdog.nameOf(all[i]!.rank);
  if (own === 0) noteBroken(pairs.map(([from, to]) => `rank ${nameOf(from)}'s GPU to rank ${nameOf(to)}'s`));
  for (const peer of cutFrom(own)) brokenPeers.add(pairOf(gpu.device.ordinal, all[own]!.visible.indexOf(peer)));
  avoidPeerAccess();
  return all.map((facts, i) => ({
    ...facts,
    unreachable: [...facts.unreachable, ...cutFrom(i)],
  }));
}

/** Where the driver will not share memory between processes, nothing is learnt of the link. */
function unlessRefused<T>(action: () => T): T | undefined {
  const result = orError(action);
  return result instanceof BuncclError ? undefined : result;
}
