import { NCCL } from "../../../ffi/nccl";
import { type Call, COLLECTIVE, REDUCES, SCATTERS, UNEVEN } from "../../core/call";
import { type ElementType, elementType } from "../../core/element";
import { FINISHED, type Operation } from "../../core/operation";
import { OPERATORS, operatorId } from "../../core/operator";
import { clip, MiB } from "../../core/size";
import { DeviceArray } from "../../cuda/array";
import { launchLocal, loadBuiltin } from "../../cuda/builtin";
import { abandonGroup, endGroup, grouped, startGroup } from "../../nccl/group";
import type { NcclHandle } from "../../nccl/handle";
import { ncclOp, ncclType } from "../../nccl/status";
import type { RankBuffers, Transport } from "../transport";

/** How many 16-bit elements are widened at a time. */
const ROUND = (32 * MiB) / 4;
const [SUM, AVG] = [operatorId("sum"), operatorId("avg")];
/** Data that is only moved goes as bytes, so every element type works. */
const BYTES = NCCL.ncclUint8;
const EVERYONE = -1;

/** GPU memory through NCCL, for the ranks that this process drives: all of them, or one. */
export class NcclTransport implements Transport<readonly RankBuffers[]> {
  readonly name = "nccl";
  readonly #handles: readonly NcclHandle[];
  #scratch: readonly DeviceArray[] | undefined;

  /** Takes over the handles. */
  constructor(handles: readonly NcclHandle[]) {
    this.#handles = handles;
  }

  start(call: Call, all: readonly RankBuffers[]): Operation {
    if (call.count === 0) return FINISHED;
    if (widensForNccl(call)) {
      this.#reduceWidened(call, all);
    } else if (this.#handles.length === 1 && isOneCall(call)) {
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
    const wide = elementType(type.kind === "float" ? "float32" : "int32");
    const kinds = [type.name, wide.name, op === AVG ? "avg" : "sum"];
    const toWide = loadBuiltin(devices, "local.cu", "to_wide", kinds);
    const fromWide = loadBuiltin(devices, "local.cu", "from_wide", kinds);
    this.#scratch ??= devices.map((device) => DeviceArray.scratch(device, 4 * ROUND));
    const ranks = this.#handles.map((handle, i) => ({ handle, ...all[i]!, scratch: this.#scratch![i]! }));
    for (const { scratch, stream } of ranks) scratch.order.startOn(stream);

    const owners = call.has(SCATTERS)
      ? Array(size).keys()
      : [call.collective === COLLECTIVE.reduce ? call.root : EVERYONE];
    for (const owner of owners) {
      const total = call.has(SCATTERS) ? call.bytesBetween(0, owner) / 2 : call.count;
      for (let done = 0; done < total; done += ROUND) {
        const count = clip(done, ROUND, total);
        for (const [i, { stream, scratch, inputAddress }] of ranks.entries()) {
          launchLocal(
            toWide[i]!,
            stream,
            scratch.address,
            inputAddress + call.inputOffset(0, owner) + 2 * done,
            count,
            size,
          );
        }
        grouped(() => {
          for (const { handle, stream, scratch } of ranks) {
            reduce(
              handle,
              handle.on(stream),
              scratch.address,
              scratch.address,
              count,
              wide,
              op === AVG ? SUM : op,
              owner,
            );
          }
        });
        for (const [i, { handle, stream, scratch, outputAddress }] of ranks.entries()) {
          if (owner !== EVERYONE && owner !== handle.rank) continue;
          launchLocal(fromWide[i]!, stream, outputAddress + 2 * done, scratch.address, count, size);
        }
      }
    }
  }
}

/** NCCL has no 16-bit integers, and rounds 16-bit floats at every hop. One hop, or a comparison, rounds no more. */
function widensForNccl(call: Call): boolean {
  const { type, op, size } = call;
  if (type.bytes !== 2 || !call.has(REDUCES)) return false;
  if (type.kind !== "float" || op === AVG) return true;
  return size > 2 && OPERATORS[op] !== "min" && OPERATORS[op] !== "max";
}

/** Whether every NCCL that we support has this collective. */
function isOneCall({ collective, flags }: Call): boolean {
  const { allToAll, gather, scatter } = COLLECTIVE;
  return !(flags & UNEVEN) && collective !== allToAll && collective !== gather && collective !== scatter;
}

function enqueue(handle: NcclHandle, call: Call, buffers: RankBuffers): void {
  const { inputAddress: from, outputAddress: to } = buffers;
  const { collective, type, count, op, root } = call;
  const { rank, comm } = handle;
  const stream = handle.on(buffers.stream);
  if (collective === COLLECTIVE.allReduce || collective === COLLECTIVE.reduce) {
    reduce(handle, stream, from, to, count, type, op, collective === COLLECTIVE.reduce ? root : EVERYONE);
  } else if (collective === COLLECTIVE.broadcast) {
    handle.call("ncclBroadcast", from, to, call.bytes, BYTES, root, comm, stream);
  } else if (isOneCall(call) && collective === COLLECTIVE.allGather) {
    handle.call("ncclAllGather", from, to, call.bytes, BYTES, comm, stream);
  } else if (isOneCall(call)) {
    handle.call("ncclReduceScatter", from, to, count, ncclType(type), ncclOp(op), comm, stream);
  } else {
    for (let peer = 0; peer < call.size; peer++) {
      const [source, sent] = [from + call.inputOffset(rank, peer), call.bytesBetween(rank, peer)];
      const [target, received] = [to + call.outputOffset(peer, rank), call.bytesBetween(peer, rank)];
      if (call.has(REDUCES)) {
        if (sent > 0) reduce(handle, stream, source, peer === rank ? to : source, sent / type.bytes, type, op, peer);
      } else if (peer !== rank || source !== target) {
        if (sent > 0) handle.call("ncclSend", source, sent, BYTES, peer, comm, stream);
        if (received > 0) handle.call("ncclRecv", target, received, BYTES, peer, comm, stream);
      }
    }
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

/** For a process that drives one rank. */
export function forOneRank(transport: Transport<readonly RankBuffers[]>): Transport {
  const all: RankBuffers[] = [];
  return {
    name: transport.name,
    start(call, buffers) {
      all[0] = buffers;
      return transport.start(call, all);
    },
    close: () => transport.close(),
  };
}
