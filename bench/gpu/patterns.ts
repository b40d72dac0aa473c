// Each pattern through a DeviceGroup, through a Communicator and straight through NCCL, and what it must leave in `out`.
import { type Communicator, type DeviceArray, type DeviceGroup, defineOperator } from "bunccl";
import { libnccl, NCCL } from "bunccl/ffi";

/** One rank's part of a call of NCCL's. `count` is a block's length, and `bytes` its size. */
export interface RawCall {
  readonly from: number;
  readonly to: number;
  readonly count: number;
  readonly bytes: number;
  readonly type: number;
  readonly rank: number;
  readonly size: number;
}

export interface Pattern {
  /** Whether the input, and the output, hold a block for each rank. */
  readonly scatters?: true;
  readonly gathers?: true;
  /** Whether NCCL needs a group even for one rank. */
  readonly isGrouped?: true;
  group(gpus: DeviceGroup, xs: DeviceArray[], outs: DeviceArray[]): void;
  rank(comm: Communicator, x: DeviceArray, out: DeviceArray): void;
  nccl(call: RawCall, comm: number, stream: number): void;
  /** The ranks whose inputs add up to a block of a rank's output. There are none if it gets no result. */
  sources(rank: number, block: number, size: number): number[];
}

const all = (size: number): number[] => [...Array(size).keys()];
const next = (rank: number, size: number): number => (rank + 1) % size;
const previous = (rank: number, size: number): number => (rank + size - 1) % size;
const rings = new Map<number, [to: number[], from: number[]]>();
const ringOf = (size: number): [number[], number[]] =>
  rings.getOrInsertComputed(size, () => [all(size).map((r) => next(r, size)), all(size).map((r) => previous(r, size))]);

function send({ from, count, bytes, type }: RawCall, block: number, peer: number, comm: number, stream: number): void {
  libnccl.raw.ncclSend(from + block * bytes, count, type, peer, comm, stream);
}

function recv({ to, count, bytes, type }: RawCall, block: number, peer: number, comm: number, stream: number): void {
  libnccl.raw.ncclRecv(to + block * bytes, count, type, peer, comm, stream);
}

export const PATTERNS: Record<string, Pattern> = {
  all_reduce: {
    group: (gpus, xs, out) => gpus.allReduce(xs, { out }),
    rank: (comm, x, out) => comm.allReduce(x, { out }),
    nccl: ({ from, to, count, type }, comm, stream) =>
      libnccl.raw.ncclAllReduce(from, to, count, type, NCCL.ncclSum, comm, stream),
    sources: (_, __, size) => all(size),
  },
  broadcast: {
    group: (gpus, xs, out) => gpus.broadcast(xs, { out }),
    rank: (comm, x, out) => comm.broadcast(x, { out }),
    nccl: ({ from, to, count, type }, comm, stream) =>
      libnccl.raw.ncclBroadcast(from, to, count, type, 0, comm, stream),
    sources: () => [0],
  },
  reduce: {
    group: (gpus, xs, out) => gpus.reduce(xs, { out }),
    rank: (comm, x, out) => comm.reduce(x, { out }),
    nccl: ({ from, to, count, type }, comm, stream) =>
      libnccl.raw.ncclReduce(from, to, count, type, NCCL.ncclSum, 0, comm, stream),
    sources: (rank, _, size) => (rank === 0 ? all(size) : []),
  },
  all_gather: {
    gathers: true,
    group: (gpus, xs, outs) => gpus.allGather(xs, outs),
    rank: (comm, x, out) => comm.allGather(x, out),
    nccl: ({ from, to, count, type }, comm, stream) => libnccl.raw.ncclAllGather(from, to, count, type, comm, stream),
    sources: (_, block) => [block],
  },
  reduce_scatter: {
    scatters: true,
    group: (gpus, xs, outs) => gpus.reduceScatter(xs, outs),
    rank: (comm, x, out) => comm.reduceScatter(x, out),
    nccl: ({ from, to, count, type }, comm, stream) =>
      libnccl.raw.ncclReduceScatter(from, to, count, type, NCCL.ncclSum, comm, stream),
    sources: (_, __, size) => all(size),
  },
  alltoall: {
    scatters: true,
    gathers: true,
    isGrouped: true,
    group: (gpus, xs, outs) => gpus.allToAll(xs, outs),
    rank: (comm, x, out) => comm.allToAll(x, out),
    nccl(call, comm, stream) {
      for (let peer = 0; peer < call.size; peer++) {
        send(call, peer, peer, comm, stream);
        recv(call, peer, peer, comm, stream);
      }
    },
    sources: (_, block) => [block],
  },
  gather: {
    gathers: true,
    isGrouped: true,
    group: (gpus, xs, outs) => gpus.gather(xs, outs[0]!),
    rank: (comm, x, out) => comm.gather(x, out),
    nccl(call, comm, stream) {
      send(call, 0, 0, comm, stream);
      for (let peer = 0; call.rank === 0 && peer < call.size; peer++) recv(call, peer, peer, comm, stream);
    },
    sources: (rank, block) => (rank === 0 ? [block] : []),
  },
  scatter: {
    scatters: true,
    isGrouped: true,
    group: (gpus, xs, outs) => gpus.scatter(xs[0]!, outs),
    rank: (comm, x, out) => comm.scatter(x, out),
    nccl(call, comm, stream) {
      for (let peer = 0; call.rank === 0 && peer < call.size; peer++) send(call, peer, peer, comm, stream);
      recv(call, 0, 0, comm, stream);
    },
    sources: () => [0],
  },
  sendrecv: {
    isGrouped: true,
    group: (gpus, xs, outs) => gpus.sendRecv(xs, ringOf(gpus.size)[0], outs, ringOf(gpus.size)[1]),
    rank: (comm, x, out) => comm.sendRecv(x, next(comm.rank, comm.size), out, previous(comm.rank, comm.size)),
    nccl(call, comm, stream) {
      send(call, 0, next(call.rank, call.size), comm, stream);
      recv(call, 0, previous(call.rank, call.size), comm, stream);
    },
    sources: (rank, _, size) => [previous(rank, size)],
  },
};

export const DEFAULT_PATTERNS = Object.keys(PATTERNS);

const op = defineOperator({ name: "plus", gpu: "a + b" });
PATTERNS.defined_sum = {
  ...PATTERNS.all_reduce!,
  group: (gpus, xs, out) => gpus.allReduce(xs, { out, op }),
  rank: (comm, x, out) => comm.allReduce(x, { out, op }),
};
