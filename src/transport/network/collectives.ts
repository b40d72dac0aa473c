import { libc } from "../../../ffi/libc";
import type { Buffers } from "../../core/bind";
import { Call, FROM_ROOT, SCANS, TO_ROOT, UNEVEN } from "../../core/call";
import { TAG, type Wire } from "../../core/network";
import { FINISHED, type NativeOperation, type Operation } from "../../core/operation";
import { isDefined } from "../../core/operator";
import { returnBlock, takeBlock } from "../../host/blocks";
import { hasMachineCode } from "../../host/kernels";
import { Struct } from "../../host/struct";
import type { ControlPlane } from "../../job/control/control-plane";
import { foldOnHost } from "../fold/host";
import { INBOX_BYTES, WORK_BYTES } from "../shm/layout";
import type { RankContext, Transport } from "../transport";
import { Backlog } from "./backlog";
import { LentCall } from "./lent-call";
import { Moves } from "./moves";
import { Pipeline } from "./pipeline";
import { type Machines, Plan } from "./plan";

/** How many numbers the lists that are kept may have in all. Each counts for some more, as it has a plan too. */
const [KEPT_NUMBERS, PLAN_NUMBERS] = [2 ** 20, 4096];

/** The algorithms here combine in an order of their own. */
const needsRankOrder = (call: Call): boolean => call.has(SCANS) || isDefined(call.op);
const reachesAll = (call: Call): boolean => !call.has(FROM_ROOT | TO_ROOT) && !(call.flags & UNEVEN);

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
  /** The last operation, if it is the pipeline's and nothing more. */
  #plain: Operation | undefined;
  /** The progress thread may have begun any of these. */
  #lent: LentCall[] = [];
  /** There are none unless some machine has several ranks. */
  readonly #pooled: Machines | undefined;
  #apart: Machines | undefined;
  /** For even blocks, by code and count. */
  readonly #moves = new Map<number, Map<number, Moves>>();
  #keptNumbers = 0;

  constructor(name: string, context: RankContext, wire: Wire) {
    const { control, layout } = context;
    const { members, ring } = control;
    const { machines, locals, size, spansMachines } = members;
    const partsAt = (offset: number): number[] => locals.map((_, place) => ring.shared.addressIn(place, offset));
    this.name = name;
    this.matchesCalls = spansMachines;
    this.#context = context;
    this.#control = control;
    this.#pipeline = new Pipeline(wire, context.shm.context, new Backlog(size));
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
    if (needsRankOrder(call)) return foldOnHost(this, this.#control.members.rank, call, buffers);
    if (call.size === 1) {
      if (buffers.outputAddress !== buffers.inputAddress)
        libc.raw.memcpy(buffers.outputAddress, buffers.inputAddress, call.bytes);
      return FINISHED;
    }
    const pipeline = this.#pipeline.start(this.#movesFor(call), buffers, this.#tag);
    const isPlain = machines?.mustCatchUp(reachesAll(call)) === false;
    const operation = machines?.run(pipeline, reachesAll(call)) ?? pipeline;
    this.#plain = isPlain ? operation : undefined;
    return operation;
  }

  /** Only UCX's wire is a struct. A script may call MPI by itself, so no other thread can. */
  lend(control: ControlPlane, call: Call, buffers: Buffers, started?: Operation): NativeOperation | undefined {
    const [{ machines }, { wire, shm, backlog }] = [control, this.#pipeline];
    if (!machines || !(wire instanceof Struct) || !hasMachineCode()) return undefined;
    const { compileStep } = require("./compile") as typeof import("./compile");
    let lent: LentCall;
    if (started) {
      if (started !== this.#plain) return undefined;
      lent = new LentCall(this.#pipeline, control, compileStep).watchWith(started);
    } else {
      if (call.count === 0 || needsRankOrder(call) || machines.mustCatchUp(reachesAll(call))) return undefined;
      const moves = this.#movesFor(call);
      machines.histories.record(call.code, call.signature);
      const pipeline = new Pipeline(wire, shm, backlog).start(moves, buffers, this.#tag);
      lent = new LentCall(pipeline, control, compileStep).wait(call, machines.histories.digest);
      lent.watchWith(machines.run(pipeline, reachesAll(call)));
    }
    this.#lent = [...this.#lent.filter(({ isDone }) => !isDone), lent];
    return lent;
  }

  close(): void {
    for (const lent of this.#lent) lent.abandon();
    if (this.#pipeline.isInUse || this.#lent.some(({ pipeline }) => pipeline.isInUse)) this.#context.keepMemory();
    else if (this.#apart) returnBlock(this.#apart.workAreas[0]!, this.#apart.workBytes);
  }

  /** That of the last call that has been recorded. */
  get #tag(): number {
    return TAG.data + ((this.#control.machines?.histories.digest ?? 0) % this.#pipeline.wire.dataTags);
  }

  #movesFor(call: Call): Moves {
    const found = call.flags & UNEVEN ? undefined : this.#moves.get(call.code)?.get(call.count);
    if (found) return found;
    const plan = this.#newPlan(new Call(call.size).setToPiece(call, 0, call.count));
    const moves = new Moves(plan, this.#control.members.rank, this.#pipeline.wire);
    if (call.flags & UNEVEN) return moves;
    if (this.#keptNumbers > KEPT_NUMBERS) {
      this.#moves.clear();
      this.#keptNumbers = 0;
    }
    this.#keptNumbers += PLAN_NUMBERS + moves.list.length;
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
