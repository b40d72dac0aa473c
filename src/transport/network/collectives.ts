import { libc } from "../../../ffi/libc";
import type { Buffers } from "../../core/bind";
import { Call, FROM_ROOT, SCANS, TO_ROOT, UNEVEN } from "../../core/call";
import { type Network, TAG } from "../../core/network";
import { FINISHED, type Operation } from "../../core/operation";
import { isDefined } from "../../core/operator";
import { returnBlock, takeBlock } from "../../host/blocks";
import type { ControlPlane } from "../../job/control/control-plane";
import { foldOnHost } from "../fold/host";
import { INBOX_BYTES, WORK_BYTES } from "../shm/layout";
import type { RankContext, Transport } from "../transport";
import { Moves } from "./moves";
import { Pipeline } from "./pipeline";
import { type Machines, Plan } from "./plan";

const MOST_PLANS = 256;

/**
 * Host arrays over MPI or UCX. Between machines, a machine's ranks pool their data in shared memory, and the tags of the
 * messages stand for the calls. On one machine, each rank counts as a machine.
 */
export class NetworkTransport implements Transport<Buffers> {
  readonly name: string;
  readonly matchesCalls: boolean;
  readonly #context: RankContext;
  readonly #control: ControlPlane;
  readonly #pipeline: Pipeline;
  /** There are none unless some machine has several ranks. */
  readonly #pooled: Machines | undefined;
  #apart: Machines | undefined;
  /** For even blocks, by code and count. */
  readonly #moves = new Map<number, Map<number, Moves>>();
  #madeCount = 0;

  constructor(name: string, context: RankContext, network: Network) {
    const { control, layout } = context;
    const { members, ring } = control;
    const { machines, locals, size, spansMachines } = members;
    const partsAt = (offset: number): number[] => locals.map((_, place) => ring.shared.addressIn(place, offset));
    this.name = name;
    this.matchesCalls = spansMachines;
    this.#context = context;
    this.#control = control;
    this.#pipeline = new Pipeline(network, context.shm.context);
    if (!spansMachines || machines.length === size) return;
    const [inboxes, workAreas] = [partsAt(layout.staging), partsAt(layout.staging + INBOX_BYTES)];
    this.#pooled = {
      ranks: machines,
      own: machines.indexOf(locals),
      inboxes,
      workAreas,
      inboxBytes: INBOX_BYTES,
      workBytes: WORK_BYTES,
    };
  }

  start(call: Call, buffers: Buffers): Operation {
    const { machines } = this.#control;
    if (call.count === 0) return machines?.barrier() ?? FINISHED;
    // The algorithms here combine in an order of their own.
    if (call.has(SCANS) || isDefined(call.op)) return foldOnHost(this, this.#control.members.rank, call, buffers);
    if (call.size === 1) {
      if (buffers.outputAddress !== buffers.inputAddress)
        libc.raw.memcpy(buffers.outputAddress, buffers.inputAddress, call.bytes);
      return FINISHED;
    }
    const tag = TAG.data + ((machines?.histories.digest ?? 0) % this.#pipeline.network.dataTags);
    const operation = this.#pipeline.start(this.#movesFor(call), buffers, tag);
    return machines?.run(operation, !call.has(FROM_ROOT | TO_ROOT) && !(call.flags & UNEVEN)) ?? operation;
  }

  close(): void {
    if (this.#pipeline.isInUse) this.#context.keepMemory();
    else if (this.#apart) returnBlock(this.#apart.workAreas[0]!, this.#apart.workBytes);
  }

  #movesFor(call: Call): Moves {
    const { rank } = this.#control.members;
    if (call.flags & UNEVEN) return new Moves(this.#newPlan(call), rank);
    const found = this.#moves.get(call.code)?.get(call.count);
    if (found) return found;
    if (++this.#madeCount % MOST_PLANS === 0) this.#moves.clear();
    const moves = new Moves(this.#newPlan(new Call(call.size).setToPiece(call, 0, call.count)), rank);
    this.#moves.getOrInsert(call.code, new Map()).set(call.count, moves);
    return moves;
  }

  /** An all-to-all of very many ranks does not fit the shared memory. */
  #newPlan(call: Call): Plan {
    const pooled = this.#pooled && new Plan(call, this.#pooled);
    if (pooled && pooled.width > 0) return pooled;
    if (!this.#apart) {
      const { rank, size } = this.#control.members;
      const workBytes = Math.max(2 * WORK_BYTES, Plan.leastWorkBytes(size));
      const ranks = Array.from({ length: size }, (_, each) => [each]);
      this.#apart = { ranks, own: rank, inboxes: [], workAreas: [takeBlock(workBytes)], inboxBytes: 0, workBytes };
    }
    return new Plan(call, this.#apart);
  }
}
