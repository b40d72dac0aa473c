import { CAPTURED, type Call } from "../../core/call";
import { usageError } from "../../core/error";
import { Procedure, type Steps } from "../../core/operation";
import type { DeviceArray } from "../../cuda/internal";
import { newSignals, PeerKernels } from "../../cuda/kernels/direct";
import { type Deadline, deadlineOn } from "../../cuda/kernels/peers";
import { newInbox, PushKernels } from "../../cuda/kernels/push";
import { survivable } from "../../job/health/failure";
import { roomFor } from "../gpu-facts";
import { MatchedTransport } from "../matched";
import type { GpuRoute } from "../select-gpu";
import type { RankContext, Transport } from "../transport";
import { DirectTransport } from "./direct";
import { FLAG } from "./flag-layout";
import { PushTransport } from "./push";

/** Our own kernels, with a process or a thread for each rank of one machine. Short calls push, and long ones go direct. */
export function* openIpc(context: RankContext, route: GpuRoute, ownDeadline?: Deadline): Steps<Transport> {
  const { gpu, control } = context;
  const { device, flags } = gpu;
  const { size, rank } = control.members;
  const { sharesGpus, areThreads } = route;
  const maxBlocks = Math.min(...(yield* control.allGatherResults(() => roomFor(context, route))));
  using owned = new DisposableStack();
  let memories!: DeviceArray[];
  const exports = yield* control.allGatherResults(() => {
    memories = [owned.use(newSignals(device)), owned.use(newInbox(device, size, maxBlocks))];
    return memories.map(({ allocation }) => allocation.export().reference);
  });
  // A rank that has run ahead may launch after a peer has closed.
  let [signals, inboxes]: number[][] = [];
  yield* control.allGatherResults(() => {
    [signals, inboxes] = memories.map(({ address }, i) =>
      exports.map(({ [i]: each }, r) => (r === rank ? address : owned.use(gpu.memoryOf(r, each).hold(each!)).address)),
    );
  });

  // Where processes share a GPU, a kernel that spun would hold it for a whole time slice. Their streams wait instead.
  const streamsWait = sharesGpus && !areThreads;
  const deadline = ownDeadline ?? deadlineOn(device, flags.statusAddress, control.watchdog.timeout);
  const match = (transport: Transport): Transport =>
    new MatchedTransport(control, transport, areThreads ? gpu : undefined);
  const kernels = new PushKernels(
    [device],
    inboxes!,
    maxBlocks,
    streamsWait ? "parted" : sharesGpus ? "shared" : "linked",
  );
  const barriers = streamsWait ? FLAG.pushed.map((kind) => flags.barrier(kind)) : undefined;
  const pushed = match(new PushTransport(kernels, rank, deadline, barriers));
  const isOneGpu = route.facts.every((each) => each.gpu === route.facts[0]!.gpu);
  const peerKernels = new PeerKernels([device], signals!, maxBlocks, { lingers: areThreads, isOneGpu });
  const direct = match(
    new DirectTransport(gpu, peerKernels, signals![rank]!, streamsWait ? undefined : deadline, areThreads),
  );
  owned.defer(() => direct.close());
  // A replay would meet at the same flags twice in a row.
  const wayOf = (call: Call): Transport =>
    kernels.takes(call) && !(call.flags & CAPTURED && streamsWait) ? pushed : direct;
  const kept = owned.move();
  return {
    name: "ipc",
    load: (call) => wayOf(call).load?.(call),
    start(call, buffers) {
      if (call.flags & CAPTURED && sharesGpus && areThreads) return new Procedure(refuseCapture(context));
      return wayOf(call).start(call, buffers);
    },
    close: () => kept.dispose(),
  };
}

/** Maps an array to all the peers now, which its first long call would otherwise do. */
export function* shareOverIpc({ gpu, control }: RankContext, { allocation }: DeviceArray): Steps {
  const all = yield* control.allGatherResults(() =>
    allocation.bytes > 0 ? allocation.exportForPeers()?.reference : undefined,
  );
  yield* control.allGatherResults(() => {
    for (const [r, each] of all.entries()) {
      if (each && r !== control.members.rank) gpu.memoryOf(r, each).addressOf(each.slot, each.generation);
    }
  });
}

function* refuseCapture({ control }: RankContext): Steps {
  yield control.matchCall();
  throw survivable(
    usageError(
      "Threads that share a GPU cannot have a collective in a graph, since their graphs may run one after another. " +
        "Use processes, or a DeviceGroup.",
    ),
  );
}
