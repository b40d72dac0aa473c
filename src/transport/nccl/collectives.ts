import { type Call, type DataCollective, REDUCES, SCATTERS, UNEVEN, unhandled } from "../../core/call";
import { type ElementType, elementType } from "../../core/element";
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
import { SliceExchange } from "./exchange";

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
    } else if (this.#handles.length === 1 && isOneCall(call.name, call.flags)) {
      enqueue(this.#handles[0]!, call, all[0]!);
    } else {
      startGroup();
      try {
        for (let i = 0; i < all.length; i++) enqueue(this.#handles[i]!, call, all[i]!);
      } catch (error) {
        abandonGroup();
        throw error;
      }
      endGroup();
    }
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
          for (const { handle, stream, scratch } of ranks)
            reduce(handle, handle.on(stream), scratch.address, scratch.address, count, wide, partial, owner);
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

type OneCall = Exclude<DataCollective, "allToAll" | "gather" | "scatter">;
const ONE_CALLS: readonly string[] = [
  "allReduce",
  "reduce",
  "broadcast",
  "allGather",
  "reduceScatter",
] satisfies OneCall[];

/** Whether every NCCL that we support has this collective. */
export function isOneCall(name: DataCollective, flags: number): name is OneCall {
  return !(flags & UNEVEN) && ONE_CALLS.includes(name);
}

function enqueue(handle: NcclHandle, call: Call, buffers: RankBuffers): void {
  const { inputAddress: from, outputAddress: to } = buffers;
  const { name, type, count, op, root } = call;
  const { rank, comm } = handle;
  const stream = handle.on(buffers.stream);
  if (!isOneCall(name, call.flags)) {
    for (let peer = 0; peer < call.size; peer++) {
      const [source, sent] = [from + call.inputOffset(rank, peer), call.bytesBetween(rank, peer)];
      const [target, received] = [to + call.outputOffset(peer, rank), call.bytesBetween(peer, rank)];
      if (call.has(REDUCES)) {
        if (sent > 0) reduce(handle, stream, source, peer === rank ? to : source, sent / type.bytes, type, op, peer);
      } else if (peer !== rank || source !== target) {
        if (sent > 0) handle.call("ncclSend", source, sent, NCCL_BYTES, peer, comm, stream);
        if (received > 0) handle.call("ncclRecv", target, received, NCCL_BYTES, peer, comm, stream);
      }
    }
  } else if (name === "allReduce" || name === "reduce") {
    reduce(handle, stream, from, to, count, type, op, name === "reduce" ? root : EVERYONE);
  } else if (name === "broadcast") {
    handle.call("ncclBroadcast", from, to, call.bytes, NCCL_BYTES, root, comm, stream);
  } else if (name === "allGather") {
    handle.call("ncclAllGather", from, to, call.bytes, NCCL_BYTES, comm, stream);
  } else if (name === "reduceScatter") {
    handle.call("ncclReduceScatter", from, to, count, ncclType(type), ncclOp(op), comm, stream);
  } else {
    unhandled(name);
  }
}

function reduce(
  handle: NcclHandle,
  stream: number,
  from: number,
  to: number,
  count: number,
  type: ElementType,
  op: number,
  owner: number,
): void {
  if (owner === EVERYONE)
    handle.call("ncclAllReduce", from, to, count, ncclType(type), ncclOp(op), handle.comm, stream);
  else handle.call("ncclReduce", from, to, count, ncclType(type), ncclOp(op), owner, handle.comm, stream);
}
