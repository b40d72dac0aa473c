// Calls whose operator is a defined one. What goes wrong with it on any rank is thrown on all, and the communicator still works.
import type { Call } from "../../core/call";
import type { BuncclError } from "../../core/error";
import { type Operation, Procedure, type Steps } from "../../core/operation";
import { checkHalf, definitionOf } from "../../core/operator";
import { infoOf, type MemorySpace } from "../../core/transports";
import { takeOperatorFailure } from "../../host/defined";
import type { ControlPlane } from "../../job/control/control-plane";
import type { RankBuffers, Transport } from "../../transport/transport";

/** Why a call may need the half for memory that its buffers are not in. */
const DETOURS = {
  host: "The staged transport combines GPU buffers on the host. ",
  gpu: "Here host arrays go between machines through NCCL, and are combined on the GPU. ",
};

export class DefinedCalls {
  readonly #control: ControlPlane;
  /** For each transport, the names and types that all ranks have been seen to be able to run on it. */
  readonly #checked = new WeakMap<Transport, Set<number>>();

  constructor(control: ControlPlane) {
    this.#control = control;
  }

  start(transport: Transport, call: Call, buffers: RankBuffers, isOnGpu: boolean): Operation {
    const { onStream, stagesThrough } = infoOf(transport.name) ?? {};
    const half = (isOnGpu ? stagesThrough : !onStream) ? "host" : "gpu";
    const key = definitionOf(call.op).nameHash * 16 + call.type.id;
    if (this.#checked.get(transport)?.has(key)) return this.#run(transport, call, buffers, half);
    return new Procedure(this.#checkAndRun(transport, call, buffers, half, isOnGpu === (half === "gpu"), key));
  }

  *#checkAndRun(
    transport: Transport,
    call: Call,
    buffers: RankBuffers,
    half: MemorySpace,
    isDirect: boolean,
    key: number,
  ): Steps {
    yield* this.#control.allGatherResults(() => {
      checkHalf(call.op, half, isDirect ? "" : DETOURS[half]);
      transport.load?.(call);
    });
    // An empty call compiles nothing.
    if (call.count > 0) this.#checked.getOrInsert(transport, new Set()).add(key);
    yield this.#run(transport, call, buffers, half);
  }

  #run(transport: Transport, call: Call, buffers: RankBuffers, half: MemorySpace): Operation {
    const operation = transport.start(call, buffers);
    return half === "gpu" ? operation : new Procedure(this.#shareFailure(operation));
  }

  /** Each rank combines only some of the elements, so a last step says whether the function threw on any. */
  *#shareFailure(operation: Operation): Steps {
    let failure: BuncclError | undefined;
    const advance = (): boolean => {
      try {
        return operation.advance();
      } finally {
        // It is taken at once, as another communicator's call may be the next to move.
        const taken = takeOperatorFailure();
        failure ??= taken;
      }
    };
    yield { advance, abandon: () => operation.abandon?.() };
    try {
      yield* this.#control.allGatherResults(() => {
        if (failure) throw failure;
      });
    } catch (error) {
      if (failure && error instanceof Error) error.cause ??= failure.cause;
      throw error;
    }
  }
}
