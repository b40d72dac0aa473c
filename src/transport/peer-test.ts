// The test of peer access, between processes. Each rank touches only its own GPU, and the memory that its peers export.
import { BuncclError } from "../core/error";
import type { Steps } from "../core/operation";
import type { DeviceArray } from "../cuda/array";
import { brokenPeers, type Device, pairOf } from "../cuda/device";
import { isSample, noteBroken, SAMPLE_BYTES, sendSample } from "../cuda/peer-test";
import type { Control } from "../job/control";
import { avoidPeerAccess } from "../nccl/environment";
import type { GpuFacts } from "./route";

/** Every rank runs it with the same facts, and gets them back with the pairs that failed as unreachable. */
export function* testPeers(control: Control, device: Device, all: readonly GpuFacts[]): Steps<readonly GpuFacts[]> {
  const { rank, locals, machines } = control.members;
  const claims = (from: number, to: number): boolean => {
    const { gpu, visible, unreachable } = all[from]!;
    return gpu !== all[to]!.gpu && visible.includes(all[to]!.gpu) && !unreachable.includes(all[to]!.gpu);
  };
  if (!machines.some((ranks) => ranks.some((from) => ranks.some((to) => claims(from, to))))) return all;

  using owned = new DisposableStack();
  let inbox!: DeviceArray;
  const slotOf = (box: DeviceArray, sender: number): DeviceArray =>
    box.subarray(locals.indexOf(sender) * SAMPLE_BYTES, (locals.indexOf(sender) + 1) * SAMPLE_BYTES);
  const exports = yield* control.together(() => {
    inbox = owned.use(device.alloc("uint8", locals.length * SAMPLE_BYTES));
    return unlessRefused(() => inbox.export());
  });
  /** For each sender, whether its copy to each receiver that it tried has finished. */
  const sent = yield* control.together(() => {
    const finished = new Map<number, boolean>();
    for (const to of locals.filter((peer) => claims(rank, peer) && exports[peer])) {
      using box = unlessRefused(() => device.importArray(exports[to]!));
      if (box) finished.set(to, sendSample(device, slotOf(box, rank).address, rank));
    }
    return finished;
  });
  const bad = yield* control.together(() =>
    locals.filter((from) => sent[from]!.has(rank) && !(sent[from]!.get(rank) && isSample(slotOf(inbox, from), from))),
  );

  const pairs = bad.flatMap((senders, to) => senders.map((from) => [from, to] as const));
  if (pairs.length === 0) return all;
  avoidPeerAccess();
  const { watch } = control;
  if (rank === 0)
    noteBroken(pairs.map(([from, to]) => `rank ${watch.nameOf(from)}'s GPU to rank ${watch.nameOf(to)}'s`));
  const cutFrom = (own: number): number[] =>
    pairs.flatMap(([a, b]) => (a === own ? all[b]!.gpu : b === own ? all[a]!.gpu : []));
  for (const gpu of cutFrom(rank)) brokenPeers.add(pairOf(device.ordinal, all[rank]!.visible.indexOf(gpu)));
  return all.map((facts, each) => ({ ...facts, unreachable: [...facts.unreachable, ...cutFrom(each)] }));
}

/** Where CUDA will not share memory between processes, nothing is learnt of the link. */
function unlessRefused<T>(action: () => T): T | undefined {
  try {
    return action();
  } catch (error) {
    if (error instanceof BuncclError) return undefined;
    throw error;
  }
}
