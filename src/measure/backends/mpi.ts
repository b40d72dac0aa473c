// Patterns over MPI's own blocking calls, as a C program makes them.
import { libc } from "../../../ffi/libc";
import { libmpi, MPI_ROOM, mpiAbi } from "../../../ffi/mpi";
import { stableAddressOf } from "../../../ffi/struct";
import type { AnyBuffer } from "../../comm/types";
import { elementType } from "../../core/element";
import { operatorId } from "../../core/operator";
import { GiB } from "../../core/size";
import { DeviceArray } from "../../cuda/internal";
import type { MpiHandle } from "../../mpi/handle";
import { exactReductions, type NativeReduction } from "../../mpi/reductions";
import { mpiError } from "../../mpi/runtime";
import { STANDARD_SHAPES, type StandardCollective } from "../../plan/compose/standard";
import { bytesPer, storageOf } from "../timing/elements";
import { type Case, PATTERNS, sizeOf } from "../timing/patterns";
import { type BenchBackend, inTurn, type Message, type RankData } from "./backend";

/** MPI counts in ints, and some libraries also count a whole collective's bytes in one. */
const MAX_BYTES = 2 * GiB - 1;

const addressOf = (buffer: AnyBuffer): number =>
  buffer instanceof DeviceArray ? buffer.address : buffer.length > 0 ? stableAddressOf(buffer) : 0;

function check(name: string, status: number): void {
  if (status !== 0) throw mpiError(name, status);
}

/** `own` is a communicator of the same ranks over MPI. It takes the collectives that MPI lacks, or gets wrong. */
export function mpiBackend(handle: MpiHandle, own: BenchBackend): BenchBackend {
  const natives = exactReductions(handle.constants);
  const nativeFor = ({ dtype, op }: Case): NativeReduction | undefined =>
    natives[elementType(storageOf(dtype)).id]![operatorId(op as never)];
  const isNative = (testCase: Case): boolean => {
    const { pattern, root } = testCase;
    if (!(pattern in STANDARD_SHAPES)) return true;
    // MPICH 4.0 crashes in MPI_Reduce in place, unless the root is rank 0.
    if (pattern === "reduce" && root && mpiAbi() === "mpich") return false;
    return sizeOf(testCase, own.size) <= MAX_BYTES && (!PATTERNS[pattern].reduces || !!nativeFor(testCase));
  };
  return {
    ...own,
    algorithm: (testCase) => (isNative(testCase) ? "MPI's own" : own.algorithm(testCase)),
    bind(testCase, rankData, owned) {
      if (!isNative(testCase)) return own.bind(testCase, rankData, owned);
      if (!(testCase.pattern in STANDARD_SHAPES))
        return inTurn(rankData[0]!.rounds.flatMap((all) => round(handle, all)));
      return collective(handle, testCase, rankData[0]!, PATTERNS[testCase.pattern].reduces && nativeFor(testCase), own);
    },
  };
}

function collective(
  { comm, rank, constants: { MPI_BYTE: BYTE, MPI_IN_PLACE } }: MpiHandle,
  { pattern, dtype, count, root = 0 }: Case,
  { role, input, output }: RankData,
  native: NativeReduction | undefined,
  { devices: [device] }: BenchBackend,
): () => void {
  const { raw } = libmpi;
  const { datatype: type = 0, op = 0 } = native ?? {};
  const [x, out, bytes] = [addressOf(input), addressOf(output), count * bytesPer(dtype)];
  const shift = role.overlay && (role.overlay[0] - role.overlay[1]) * bytesPer(dtype);
  const isInPlace = x - out === shift && (rank === root || !PATTERNS[pattern].rooted);
  const from = isInPlace ? MPI_IN_PLACE : x;
  // MPI has no form of these two on such buffers, so one block is copied as well.
  const copy = (to: number, source: number): void => {
    if (!device) libc.raw.memcpy(to, source, bytes);
    device?.stream.copy(to, source, bytes);
    device?.stream.synchronize();
  };

  switch (pattern as StandardCollective) {
    case "all_reduce":
      return () => check("MPI_Allreduce", libmpi.raw.MPI_Allreduce(from, out, count, type, op, comm));
    case "reduce":
      return () => check("MPI_Reduce", raw.MPI_Reduce(from, rank === root ? out : 0, count, type, op, root, comm));
    case "broadcast":
      return () => {
        check("MPI_Bcast", raw.MPI_Bcast(rank === root ? x : out, bytes, BYTE, root, comm));
        if (rank === root && !isInPlace) copy(out, x);
      };
    case "reduce_scatter":
      return () => {
        check(
          "MPI_Reduce_scatter_block",
          raw.MPI_Reduce_scatter_block(from, isInPlace ? x : out, count, type, op, comm),
        );
        if (isInPlace && x !== out) copy(out, x);
      };
    case "all_gather":
      return () => check("MPI_Allgather", raw.MPI_Allgather(from, bytes, BYTE, out, bytes, BYTE, comm));
    case "gather":
      return () => check("MPI_Gather", raw.MPI_Gather(from, bytes, BYTE, out, bytes, BYTE, root, comm));
    case "scatter": {
      const to = isInPlace ? MPI_IN_PLACE : out;
      return () => check("MPI_Scatter", raw.MPI_Scatter(x, bytes, BYTE, to, bytes, BYTE, root, comm));
    }
    case "alltoall":
      return () => check("MPI_Alltoall", raw.MPI_Alltoall(x, bytes, BYTE, out, bytes, BYTE, comm));
  }
}

/** A lone message takes a blocking call. Several are started, receives first, and waited for together. */
function round(
  { comm, constants: { MPI_BYTE, MPI_STATUS_IGNORE } }: MpiHandle,
  messages: readonly Message[],
): (() => void)[] {
  const { raw } = libmpi;
  const pieces = messages
    .toSorted((a, b) => Number(a.sends) - Number(b.sends))
    .flatMap(({ peer, sends, buffer }) =>
      Array.from({ length: Math.max(1, Math.ceil(buffer.byteLength / GiB)) }, (_, i) => ({
        peer,
        sends,
        address: addressOf(buffer) + i * GiB,
        bytes: Math.min(GiB, buffer.byteLength - i * GiB),
      })),
    );
  if (pieces.length === 0) return [];
  const statuses = new Uint8Array(pieces.length * MPI_ROOM.MPI_Status);
  if (pieces.length === 1) {
    const { peer, sends, address, bytes } = pieces[0]!;
    if (sends) return [() => check("MPI_Send", libmpi.raw.MPI_Send(address, bytes, MPI_BYTE, peer, 0, comm))];
    return [() => check("MPI_Recv", libmpi.raw.MPI_Recv(address, bytes, MPI_BYTE, peer, 0, comm, MPI_STATUS_IGNORE))];
  }
  // A request is an int in MPICH, and a pointer elsewhere.
  const width = mpiAbi() === "mpich" ? 4 : 8;
  const requests = new Uint8Array(pieces.length * width);
  const starts = pieces.map(({ peer, sends, address, bytes }, i) => {
    const [name, request] = [sends ? "MPI_Isend" : "MPI_Irecv", stableAddressOf(requests) + i * width] as const;
    const start = raw[name];
    return (): void => check(name, start(address, bytes, MPI_BYTE, peer, 0, comm, request));
  });
  return [...starts, () => check("MPI_Waitall", raw.MPI_Waitall(pieces.length, requests, statuses))];
}
