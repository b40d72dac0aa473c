// Patterns over NCCL itself, with nothing of ours between, as nccl-tests runs them.

import { readAddress, readInt } from "../../../ffi/struct";
import { captureGroup } from "../../comm/group/graph";
import { unhandled } from "../../core/call";
import { elementType } from "../../core/element";
import { operatorId } from "../../core/operator";
import { newArray, roundUp } from "../../core/size";
import { block, type DeviceArray, untilReady, vendor } from "../../cuda/internal";
import { grouped } from "../../nccl/group";
import type { NcclHandle } from "../../nccl/handle";
import { NCCL_BYTES as BYTES, libnccl, NCCL, nccl, ncclOp, ncclType, ncclVersion } from "../../nccl/status";
import type { StandardCollective } from "../../plan/compose/standard";
import { areDistinct } from "../../transport/group-links";
import { bytesPer, type CaseType, encode, isFp8, mulsumFactor, storageOf } from "../timing/elements";
import { type Case, PATTERNS } from "../timing/patterns";
import { type BenchBackend, inTurn, type RankData } from "./backend";

export interface NcclOptions {
  /** Registers the buffers with NCCL, as they are or as symmetric windows. */
  readonly register?: "buffers" | "windows" | undefined;
  /** Runs on the GPU's default stream. */
  readonly defaultStream?: boolean | undefined;
}

const FP8_VERSION = 22400;

const typeOf = (dtype: CaseType): number => ncclType(elementType(storageOf(dtype)));

/** `handles` are this process's ranks. */
export function ncclBackend(
  handles: readonly NcclHandle[],
  machines: readonly (readonly number[])[],
  { register, defaultStream }: NcclOptions = {},
): BenchBackend {
  const devices = handles.map(({ device }) => device);
  const asGroup = (calls: readonly (() => void)[]): (() => void) => {
    const all = inTurn(calls);
    return calls.length === 1 ? all : () => grouped(all);
  };
  /** `call` takes the communicator and the stream. */
  const on = (handle: NcclHandle, name: string, call: (comm: number, stream: number) => number) => (): void =>
    handle.accept(name, call(handle.comm, defaultStream ? onDefaultStream(handle) : handle.on(handle.device.stream)));
  /** What `allocate` has handed out and `bind` has yet to register, since that takes every rank. */
  const unregistered: { handle: NcclHandle; address: number; bytes: number }[] = [];

  return {
    transport: "nccl",
    size: handles[0]!.size,
    machines,
    ranks: handles.map(({ rank }) => rank),
    devices,
    objection({ pattern, dtype, op }, inGraph) {
      if (inGraph && defaultStream) return "The default stream cannot be captured in a graph.";
      if (inGraph && !areDistinct(devices)) return "NCCL's ranks in one process cannot share a GPU in a graph.";
      if (register && !libnccl.has(register === "windows" ? "ncclCommWindowRegister" : "ncclCommRegister"))
        return `${vendor.collectives} ${ncclVersion().text} cannot register ${register}. Set ${vendor.collectivesHome} to a newer one.`;
      if (!PATTERNS[pattern].reduces) return undefined;
      if (dtype === "int16" || dtype === "uint16") return `NCCL cannot reduce ${dtype}.`;
      if (isFp8(dtype) && handles[0]!.size === 1 && (op === "avg" || op === "mulsum"))
        return `NCCL has no ${op} of ${dtype} for a single rank.`;
      const hasFp8 = ncclVersion().code >= FP8_VERSION && devices.every(vendor.hasFp8);
      return isFp8(dtype) && !hasFp8 ? `Reducing ${dtype} needs NCCL 2.24 and compute capability 9.0.` : undefined;
    },
    algorithm: () => "NCCL's own",
    bind(testCase, rankData, owned) {
      registerAll(unregistered.splice(0), register === "windows", owned);
      if (!rankData[0]!.role.rounds)
        return asGroup(rankData.map((data, i) => on(handles[i]!, ...collective(testCase, data, handles[i]!, owned))));
      const rounds = rankData[0]!.rounds.map((_, round) =>
        rankData.flatMap(({ rounds }, i) =>
          rounds[round]!.map(({ peer, sends, buffer }) => {
            const { address, byteLength } = buffer as DeviceArray;
            const name = sends ? "ncclSend" : "ncclRecv";
            const call = libnccl.raw[name];
            return on(handles[i]!, name, (comm, stream) => call(address, byteLength, BYTES, peer, comm, stream));
          }),
        ),
      );
      return inTurn(rounds.filter(({ length }) => length > 0).map(asGroup));
    },
    ...(register && {
      allocate(position, dtype, length, owned) {
        const handle = handles[position]!;
        const bytes = roundUp(Math.max(1, length * elementType(dtype).bytes), NCCL.NCCL_WIN_REQUIRED_ALIGNMENT);
        handle.device.activate();
        const address = readAddress((out) => nccl.ncclMemAlloc(out, bytes));
        owned.defer(() => void libnccl.raw.ncclMemFree(address));
        unregistered.push({ handle, address, bytes });
        return owned.use(handle.device.wrap(address, dtype, length));
      },
    }),
    group: grouped,
    capture: (work) => captureGroup(devices, "nccl", work),
    finish() {
      for (const handle of defaultStream ? handles : [])
        block(untilReady(() => handle.device.isDefaultStreamIdle(), new Set([handle])));
    },
  };
}

/** Each GPU has its own, and the current one's is meant. */
function onDefaultStream({ device }: NcclHandle): number {
  device.activate();
  return 0;
}

function collective(
  testCase: Case,
  data: RankData,
  handle: NcclHandle,
  owned: DisposableStack,
): [name: string, call: (comm: number, stream: number) => number] {
  // The other patterns have rounds.
  const pattern = testCase.pattern as Exclude<StandardCollective, "alltoall" | "gather" | "scatter">;
  const { dtype, count, root = 0 } = testCase;
  const [x, out] = [(data.input as DeviceArray).address, (data.output as DeviceArray).address];
  const { raw } = libnccl;
  const bytes = count * bytesPer(dtype);
  if (pattern === "broadcast") return ["ncclBroadcast", (c, s) => raw.ncclBroadcast(x, out, bytes, BYTES, root, c, s)];
  if (pattern === "all_gather") return ["ncclAllGather", (c, s) => raw.ncclAllGather(x, out, bytes, BYTES, c, s)];
  const [type, op] = [typeOf(dtype), operatorFor(testCase, handle, owned)];
  if (pattern === "reduce") return ["ncclReduce", (c, s) => raw.ncclReduce(x, out, count, type, op, root, c, s)];
  if (pattern === "all_reduce") return ["ncclAllReduce", (c, s) => raw.ncclAllReduce(x, out, count, type, op, c, s)];
  if (pattern !== "reduce_scatter") unhandled(pattern);
  return ["ncclReduceScatter", (c, s) => raw.ncclReduceScatter(x, out, count, type, op, c, s)];
}

function operatorFor({ dtype, op }: Case, handle: NcclHandle, owned: DisposableStack): number {
  if (op !== "mulsum") return ncclOp(operatorId(op));
  const { comm, rank } = handle;
  const factor = newArray(storageOf(dtype), 1);
  factor[0] = typeof factor[0] === "bigint" ? BigInt(mulsumFactor(rank)) : encode(dtype, mulsumFactor(rank));
  const made = readInt((out) =>
    nccl.ncclRedOpCreatePreMulSum(out, factor, typeOf(dtype), NCCL.ncclScalarHostImmediate, comm),
  );
  owned.defer(() => void (handle.isAlive && libnccl.raw.ncclRedOpDestroy(made, comm)));
  return made;
}

function registerAll(
  buffers: readonly { handle: NcclHandle; address: number; bytes: number }[],
  asWindows: boolean,
  owned: DisposableStack,
): void {
  if (buffers.length === 0) return;
  // NCCL fills these in when the group ends, so they are memory that cannot move.
  const tickets = buffers.map(() => new BigUint64Array(new ArrayBuffer(8)));
  grouped(() => {
    for (const [i, { handle, address, bytes }] of buffers.entries()) {
      if (asWindows)
        nccl.ncclCommWindowRegister(handle.comm, address, bytes, tickets[i]!, NCCL.NCCL_WIN_COLL_SYMMETRIC);
      else nccl.ncclCommRegister(handle.comm, address, bytes, tickets[i]!);
    }
  });
  const release = libnccl.raw[asWindows ? "ncclCommWindowDeregister" : "ncclCommDeregister"];
  for (const [i, { handle }] of buffers.entries())
    owned.defer(() => void (handle.isAlive && release(handle.comm, Number(tickets[i]![0]))));
}
