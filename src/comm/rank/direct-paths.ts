import type { Call } from "../../core/call";
import { BuncclError, note } from "../../core/error";
import type { Steps } from "../../core/operation";
import type { Stream } from "../../cuda/stream";
import { isSurvivable, survivable } from "../../job/health/failure";
import type { MpiHandle } from "../../mpi/handle";
import { MatchedTransport } from "../../transport/matched";
import type { GpuFacts, Route } from "../../transport/select";
import type { RankBuffers, Transport } from "../../transport/transport";
import { lazy } from "../lazy";
import { Choice, type Timings, winnersOf } from "../select/choice";
import { loadTimings, NAMED, whyUsual } from "../select/load";
import { type CommContext, shareHostTimings } from "./context";
import type { GpuPath } from "./planned";

/** The transports that a communicator's collectives take when they are not planned. Each opens when it is first needed. */
export class DirectPaths implements Disposable {
  /** For host arrays, after the ranks have agreed. There is none between machines without MPI. */
  hostPath: Transport | undefined;
  forHost: Transport | undefined;
  forGpu: Transport | undefined;
  /** What GPU buffers take, once it is known. */
  gpuPath: GpuPath | undefined;
  /** Where host arrays go through NCCL. */
  hostStream!: Stream;
  readonly #context: CommContext;
  #hostChoice: Choice<RankBuffers> | undefined;
  #gpuChoice: Choice<RankBuffers> | undefined;
  #nccl: Transport | undefined;
  readonly #owned = new DisposableStack();

  constructor(context: CommContext) {
    this.#context = context;
    this.#openHost(context.mpi, context.hostTimings);
  }

  #openHost(mpi: MpiHandle | undefined, hostTimings: Timings | undefined): void {
    const context = this.#context;
    const { control, shm, anyMpi, leaders } = context;
    if (mpi && context.prefersMpi) this.hostPath = new lazy.mpi.MpiTransport(mpi);
    else if (mpi)
      this.hostPath = new lazy.mpi.HierarchicalTransport(
        control.members,
        shm,
        new lazy.mpi.MpiTransport(mpi),
        leaders && new lazy.mpi.MpiTransport(leaders),
      );
    else if (!control.members.spansMachines) this.hostPath = shm;
    this.forHost = this.hostPath === shm ? shm : this.hostPath && new MatchedTransport(control, this.hostPath);
    if (!hostTimings) return;
    const all = new Map([["shm", this.forHost!]]).set(
      "mpi",
      new MatchedTransport(control, new lazy.mpi.MpiTransport(anyMpi!)),
    );
    this.#hostChoice = new Choice(this.forHost!, all, hostTimings);
    if (winnersOf(hostTimings).has("mpi")) this.forHost = this.#hostChoice;
  }

  /** The transports that no measurement has chosen. One that no call has needed yet may be unknown. */
  get usual(): { host: string | undefined; gpu: string | undefined } {
    return { host: this.hostPath?.name ?? (this.forHost && "nccl"), gpu: this.gpuPath?.route };
  }

  transportOf(call: Call, isOnGpu: boolean): string | undefined {
    return (
      (isOnGpu ? this.#gpuChoice : this.#hostChoice)?.transportOf(call).name ?? this.usual[isOnGpu ? "gpu" : "host"]
    );
  }

  explain(collective: number, bytes: number, on: "host" | "gpu"): { transport: string | undefined; reason: string } {
    const tuned = (on === "gpu" ? this.#gpuChoice : this.#hostChoice)?.explain(collective, bytes);
    const transport = this.usual[on];
    if (tuned) return tuned;
    if (transport === undefined)
      return {
        transport,
        reason: `The ranks settle the transport together, in their first call on ${on === "gpu" ? "GPU buffers" : "host arrays"}. Ask after that.`,
      };
    if (transport === this.#context.settings.transport) return { transport, reason: NAMED };
    if (on === "host" && !this.#context.anyMpi)
      return { transport, reason: `Without MPI, ${transport} is the only transport for these host arrays.` };
    return { transport, reason: whyUsual(transport, this.gpuPath?.sharesGpus) };
  }

  /** Every rank runs it, for GPU buffers or for host arrays that have no other way. */
  *open(forHostArrays: boolean): Steps {
    const context = this.#context;
    const { control, settings, anyMpi } = context;
    const { rank, size } = control.members;
    const mpi = this.hostPath && this.hostPath !== context.shm ? anyMpi : undefined;
    let facts: readonly GpuFacts[];
    let [route, sharesGpus] = [] as unknown as [Route, boolean];
    try {
      facts = yield* context.gatherFacts(forHostArrays, settings.transport, mpi);
      ({ route, sharesGpus } = context.routeAmong(facts, undefined, mpi));
    } catch (error) {
      if (mpi || !context.needsMpiAfter(error, forHostArrays)) throw error;
      yield* context.openMpi();
      const [timings] = yield* shareHostTimings(control, control.members, settings.transport);
      this.#openHost(context.anyMpi, timings);
      return forHostArrays ? undefined : yield* this.open(false);
    }
    if (forHostArrays) {
      const { device } = context.gpu;
      const nccl = yield* this.#openNccl();
      this.hostStream = this.#owned.use(device.createStream());
      this.forHost = this.#matched(new lazy.gpu.StagedTransport(device, rank, "gpu", nccl));
      return;
    }

    const usual = yield* this.#openRoute(route, sharesGpus);
    const [timings] =
      settings.transport === "auto" && size > 1
        ? yield* control.allGatherResults(() =>
            rank === 0 ? loadTimings(lazy.tuningKey.onRanksGpus(control.members, facts, !!anyMpi)) : undefined,
          )
        : [];
    const opened = new Map<string, Transport>([[route, usual]]);
    for (const winner of winnersOf(timings)) {
      try {
        if (winner !== route)
          opened.set(winner, yield* this.#openRoute(yield* this.#checked(winner as Route, facts), sharesGpus));
      } catch (error) {
        if (!isSurvivable(error)) throw error;
        if (rank === 0) note(`${winner} is not used, though \`bunccl tune\` chose it. ${(error as Error).message}`);
      }
    }
    this.#gpuChoice = timings && new Choice(usual, opened, timings);
    this.forGpu = this.#gpuChoice ?? usual;
    this.gpuPath = { route, sharesGpus, facts, digest: this.#gpuChoice?.digest };
  }

  [Symbol.dispose](): void {
    this.#owned.dispose();
  }

  /** A link may have broken since it was timed, and a GPU may be hidden. All ranks throw, or none. */
  *#checked(route: Route, facts: readonly GpuFacts[]): Steps<Route> {
    const context = this.#context;
    const canTake = (): boolean => {
      if (route === "mpi") return context.anyMpi !== undefined && lazy.mpi.isCudaAware();
      if (route === "staged") return this.hostPath !== undefined;
      const preferences = route === "nccl" ? { wanted: route } : ({ wanted: "auto", prefersIpc: true } as const);
      return context.routeAmong(facts, preferences).route === route;
    };
    if ((yield* context.control.allGatherResults(canTake)).every(Boolean)) return route;
    throw survivable(new BuncclError("unavailable", "It cannot join these GPUs now. See `bunccl doctor`."));
  }

  *#openRoute(route: Route, sharesGpus: boolean): Steps<Transport> {
    const { control, gpu, anyMpi } = this.#context;
    if (route === "nccl") return new MatchedTransport(control, yield* this.#openNccl());
    if (route === "ipc") return this.#own(yield* lazy.gpu.IpcJobTransport.open(gpu, sharesGpus));
    if (route === "mpi") return this.#matched(new lazy.mpi.MpiTransport(anyMpi!, gpu.device));
    return this.#matched(new lazy.gpu.StagedTransport(gpu.device, control.members.rank, "pinned", this.hostPath!));
  }

  *#openNccl(): Steps<Transport> {
    this.#nccl ??= this.#own(lazy.gpu.forOneRank(new lazy.gpu.NcclTransport([yield* this.#context.openNccl()])));
    return this.#nccl;
  }

  #own(transport: Transport): Transport {
    return this.#owned.adopt(transport, () => transport.close());
  }

  #matched(transport: Transport): Transport {
    return new MatchedTransport(this.#context.control, this.#own(transport));
  }
}
