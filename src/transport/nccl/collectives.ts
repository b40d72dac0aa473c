import { type Call, type DataCollective, REDUCES, SCATTERS, UNEVEN } from "../../core/call";
import { elementType } from "../../core/element";
import { FINISHED, type Operation } from "../../core/operation";
import { isArithmetic, OPERATORS, operatorId } from "../../core/operator";
import { clip, MiB } from "../../core/size";
import type { Accumulation } from "../../core/transports";
import { DeviceArray } from "../../cuda/internal";
import { launchLocal, loadCasts } from "../../cuda/kernels/local";
import { abandonGroup, endGroup, grouped, startGroup } from "../../nccl/group";
import type { NcclHandle } from "../../nccl/handle";
import { hasNcclType, NCCL_BYTES, ncclOp, ncclType } from "../../nccl/status";
import type { RankBuffers, Transport } from "../transport";
import { move, SliceExchange } from "./exchange";

const SCRATCH_BYTES = 32 * MiB;
/** How many elements are widened to 4 bytes at a time. */
const ROUND = SCRATCH_BYTES / 4;
const [SUM, AVG] = [operatorId("sum"), operatorId("avg")];
const EVERYONE = -1;

/** GPU memory through NCCL, for the ranks that this process drives: all of them, or one. */
export class NcclTransport implements Transport<readonly RankBuffers[]> {
  readonly name = "nccl";
  readonly #handles: readonly NcclHandle[];
  readonly #accumulate: Accumulation;
  readonly #spansMachines: boolean;
  #scratch: readonly DeviceArray[] | undefined;
  #exchange: SliceExchange | undefined;

  /** Takes over the handles. */
  constructor(handles: readonly NcclHandle[], accumulate: Accumulation, spansMachines = false) {
    this.#handles = handles;
    this.#accumulate = accumulate;
    this.#spansMachines = spansMachines;
  }

  /**
   * Whether the call's slices go to their owners by sends and receives. Between machines, NCCL's rings and trees cross the
   * network far less often than messages between all pairs, so they get whatever NCCL has an operator for.
   */
  exchanges(call: Call): boolean {
    return !(this.#spansMachines && isArithmetic(call.op)) && needsOwnArithmetic(call, this.#accumulate);
  }

  load(call: Call): void {
    if (call.count === 0 || !needsOwnArithmetic(call, this.#accumulate)) return;
    this.#scratch ??= this.#handles.map(newScratch);
    if (!this.exchanges(call)) return;
    this.#exchange ??= new SliceExchange(this.#handles, this.#scratch);
    this.#exchange.load(call);
  }

  start(call: Call, all: readonly RankBuffers[]): Operation {
    if (call.count === 0) return FINISHED;
    if (needsOwnArithmetic(call, this.#accumulate)) {
      this.load(call);
      for (let i = 0; i < all.length; i++) this.#scratch![i]!.order.startOn(all[i]!.stream);
      if (this.exchanges(call)) this.#exchange!.reduce(call, all);
      else this.#reduceWidened(call, all);
      return FINISHED;
    }
    const oneCall = oneCallFor(call);
    const enqueue = oneCall ?? (call.has(REDUCES) ? enqueueReductions : enqueueTransfers);
    const isGrouped = all.length > 1 || !oneCall;
    if (isGrouped) startGroup();
    try {
      for (let i = 0; i < all.length; i++) {
        const handle = this.#handles[i]!;
        const { stream, inputAddress, outputAddress } = all[i]!;
        enqueue(handle, handle.on(stream), inputAddress, outputAddress, call);
      }
    } catch (error) {
      if (isGrouped) abandonGroup();
      throw error;
    }
    if (isGrouped) endGroup();
    return FINISHED;
  }

  close(): void {
    for (const handle of this.#handles) handle.close();
    for (const scratch of this.#scratch ?? []) scratch.close();
  }

  #reduceWidened(call: Call, all: readonly RankBuffers[]): void {
    const { type, op, size } = call;
    const devices = this.#handles.map(({ device }) => device);
    const wide = type.kind === "float" ? type.accumulator : elementType("int32");
    const partial = op === AVG ? SUM : op;
    const [toWide, fromWide] = loadCasts(devices, call, wide);
    const ranks = this.#handles.map((handle, i) => ({ handle, ...all[i]!, scratch: this.#scratch![i]! }));

    const owners = call.has(SCATTERS) ? Array(size).keys() : [call.name === "reduce" ? call.root : EVERYONE];
    for (const owner of owners) {
      const total = call.has(SCATTERS) ? call.bytesBetween(0, owner) / type.bytes : call.count;
      for (let done = 0; done < total; done += ROUND) {
        const count = clip(done, ROUND, total);
        for (const [i, { stream, scratch, inputAddress }] of ranks.entries()) {
          const from = inputAddress + call.inputOffset(0, owner) + done * type.bytes;
          launchLocal(toWide[i]!, stream, scratch.address, from, count, size);
        }
        grouped(() => {
          const [enqueue, part] = [
            owner === EVERYONE ? allReduce : reduce,
            { count, type: wide, op: partial, root: owner },
          ];
          for (const { handle, stream, scratch } of ranks)
            enqueue(handle, handle.on(stream), scratch.address, scratch.address, part);
        });
        for (const [i, { handle, stream, scratch, outputAddress }] of ranks.entries()) {
          if (owner !== EVERYONE && owner !== handle.rank) continue;
          launchLocal(fromWide[i]!, stream, outputAddress + done * type.bytes, scratch.address, count, size);
        }
      }
    }
  }
}

const newScratch = ({ device }: NcclHandle): DeviceArray => DeviceArray.scratch(device, SCRATCH_BYTES);

/** NCCL lacks some types and operators, and rounds narrow floats at every hop. One hop, or a comparison, rounds no more. */
export function needsOwnArithmetic(call: Call, accumulate: Accumulation): boolean {
  const { type, op, size } = call;
  if (!call.has(REDUCES)) return false;
  if (!hasNcclType(type) || !isArithmetic(op)) return true;
  if (type.accumulator === type || accumulate === "native") return false;
  return op === AVG || (size > 2 && OPERATORS[op] !== "min" && OPERATORS[op] !== "max");
}

/** One rank's part of a call. Each is a function of its own, so that the JIT's work on one outlasts the first use of another. */
type Enqueue = (handle: NcclHandle, stream: number, from: number, to: number, call: Call) => void;

type Reduction = Pick<Call, "count" | "type" | "op" | "root">;

function allReduce(handle: NcclHandle, stream: number, from: number, to: number, { count, type, op }: Reduction): void {
  handle.call("ncclAllReduce", from, to, count, ncclType(type), ncclOp(op), handle.comm, stream);
}

function reduce(handle: NcclHandle, stream: number, from: number, to: number, call: Reduction): void {
  handle.call("ncclReduce", from, to, call.count, ncclType(call.type), ncclOp(call.op), call.root, handle.comm, stream);
}

/** The even collectives that every NCCL that we support has. */
const ONE_CALLS: Record<DataCollective, Enqueue | undefined> = {
  allReduce,
  reduce,
  broadcast: (handle, stream, from, to, { bytes, root }) =>
    handle.call("ncclBroadcast", from, to, bytes, NCCL_BYTES, root, handle.comm, stream),
  allGather: (handle, stream, from, to, { bytes }) =>
    handle.call("ncclAllGather", from, to, bytes, NCCL_BYTES, handle.comm, stream),
  reduceScatter: (handle, stream, from, to, { count, type, op }) =>
    handle.call("ncclReduceScatter", from, to, count, ncclType(type), ncclOp(op), handle.comm, stream),
  gather: undefined,
  scatter: undefined,
  allToAll: undefined,
};

export const oneCallFor = (call: Call): Enqueue | undefined => (call.flags & UNEVEN ? undefined : ONE_CALLS[call.name]);

const enqueueTransfers: Enqueue = (handle, stream, from, to, call) => {
  const { rank } = handle;
  for (let peer = 0; peer < call.size; peer++) {
    const source = from + call.inputOffset(rank, peer);
    const target = to + call.outputOffset(peer, rank);
    if (peer === rank && source === target) continue;
    move(handle, "ncclSend", source, call.bytesBetween(rank, peer), peer, stream);
    move(handle, "ncclRecv", target, call.bytesBetween(peer, rank), peer, stream);
  }
};

/** An uneven reduce-scatter. */
const enqueueReductions: Enqueue = (handle, stream, from, to, call) => {
  const [{ rank }, { type, op }] = [handle, call];
  for (let peer = 0; peer < call.size; peer++) {
    const [source, count] = [from + call.inputOffset(rank, peer), call.bytesBetween(rank, peer) / type.bytes];
    if (count > 0) reduce(handle, stream, source, peer === rank ? to : source, { count, type, op, root: peer });
  }
};
