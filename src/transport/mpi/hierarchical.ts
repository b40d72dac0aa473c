import { Call, COLLECTIVE } from "../../core/call";
import type { TypedArray } from "../../core/element";
import { complete, type Operation, Procedure, type Steps } from "../../core/operation";
import { headroomBits, OPERATORS, operatorId } from "../../core/operator";
import { viewOf } from "../../host/memory";
import { divideAll } from "../../host/portable";
import { scaleInto } from "../../host/scale";
import { RankBuffers, type RankContext, type Transport } from "../transport";
import { MpiTransport } from "./collectives";

/**
 * Host arrays across machines. An all-reduce or a broadcast uses shared memory inside each machine and MPI between
 * their first ranks, so the network carries it once for each machine. MPI gets the other collectives whole.
 */
export function hierarchical({ control: { members }, shm, leaders }: RankContext, flat: Transport): Transport {
  const { locals, machines } = members;
  /** Only a machine's first rank has it. */
  const between = leaders && new MpiTransport(leaders);

  function* allReduce({ type, count, op, bytes, size }: Call, buffers: RankBuffers): Steps {
    const averages = OPERATORS[op] === "avg";
    const partial = averages ? operatorId("sum") : op;
    const result = inPlace(buffers);
    const scale = averages && type.kind === "float" ? 2 ** -headroomBits(size) : 1;
    if (scale !== 1) scaleInto(type, buffers.outputAddress, buffers.inputAddress, bytes, scale);
    const terms = scale === 1 ? buffers : result;
    yield* complete(shm.start(new Call(locals.length).set(COLLECTIVE.reduce, type, count, partial), terms));
    if (between) {
      yield* complete(between.start(new Call(machines.length).set(COLLECTIVE.allReduce, type, count, partial), result));
      if (averages && count > 0)
        divideAll(new type.Array(viewOf(buffers.outputAddress, bytes)) as TypedArray, size * scale);
    }
    yield* complete(shm.start(new Call(locals.length).set(COLLECTIVE.broadcast, type, count), result));
  }

  function* broadcast({ type, count, root }: Call, buffers: RankBuffers): Steps {
    const from = (size: number, source: number): Call =>
      new Call(size).set(COLLECTIVE.broadcast, type, count, 0, source);
    const localRoot = members.localRankOf(root);
    const rootMachine = machines.findIndex((machine) => machine.includes(root));
    if (localRoot >= 0) yield* complete(shm.start(from(locals.length, localRoot), buffers));
    if (between) yield* complete(between.start(from(machines.length, rootMachine), inPlace(buffers)));
    if (localRoot < 0) yield* complete(shm.start(from(locals.length, 0), inPlace(buffers)));
  }

  function start(call: Call, buffers: RankBuffers): Operation {
    // A machine's partial result would be rounded to the narrow type on its way.
    const roundsTwice = call.type.accumulator !== call.type;
    if (call.collective === COLLECTIVE.broadcast) return new Procedure(broadcast(call, buffers));
    if (call.collective === COLLECTIVE.allReduce && !roundsTwice) return new Procedure(allReduce(call, buffers));
    return flat.start(call, buffers);
  }

  return { name: "shm+mpi", start, close(): void {} };
}

function inPlace({ output, outputAddress }: RankBuffers): RankBuffers {
  return Object.assign(new RankBuffers(), { input: output, output, inputAddress: outputAddress, outputAddress });
}
