import { libc } from "../../../ffi/libc";
import type { Buffers } from "../../core/bind";
import type { Call } from "../../core/call";
import { bytesOf } from "../../core/element";
import { type Operation, Procedure, type Steps } from "../../core/operation";
import { identityOf, operatorId } from "../../core/operator";
import { KiB, MiB } from "../../core/size";
import { returnBlock, takeBlock } from "../../host/blocks";
import { hostKernels } from "../../host/kernels";
import { viewOf } from "../../host/memory";
import type { RankBuffers, Transport } from "../transport";
import { type FoldLimits, foldByMoves } from "./by-moves";

const LIMITS: FoldLimits = { halfBytes: MiB, gatheredBytes: 64 * KiB };
const AVG = operatorId("avg");

/** Runs a reduction of host arrays as calls of `transport` that only move bytes. It must let go of their buffers if they fail. */
export function foldOnHost(transport: Transport<Buffers>, rank: number, call: Call, buffers: Buffers): Operation {
  return new Procedure(run(transport, rank, call, buffers as RankBuffers));
}

function* run(transport: Transport<Buffers>, rank: number, call: Call, buffers: RankBuffers): Steps {
  const scratch = { array: undefined, address: takeBlock(2 * LIMITS.halfBytes) };
  try {
    const folder = { rank, buffers, scratch, fold: fold.bind(undefined, call) };
    yield* foldByMoves(call, [folder], LIMITS, (piece, [own]) => transport.start(piece, own!));
  } finally {
    returnBlock(scratch.address, 2 * LIMITS.halfBytes);
  }
}

function fold({ type, op }: Call, to: number, from: number, bytes: number, least: number, most: number): void {
  const reduce = hostKernels().reducer(type, op);
  const table = new Float64Array(most + 1);
  // A result can stand for its terms, unless it has been rounded to a narrower type, or divided.
  const chains = type.accumulator === type && op !== AVG;
  for (let terms = least, result = to; terms <= most; terms++, result += bytes) {
    if (terms === 0) {
      Buffer.from(viewOf(result, bytes)).fill(bytesOf(identityOf(type, op)));
    } else if (terms === 1) {
      libc.raw.memcpy(result, from, bytes);
    } else if (chains && terms > least) {
      table.set([result - bytes, from + (terms - 1) * bytes, result]);
      reduce(table, 2, 1, bytes);
    } else {
      for (let i = 0; i < terms; i++) table[i] = from + i * bytes;
      table[terms] = result;
      reduce(table, terms, 1, bytes);
    }
  }
}
