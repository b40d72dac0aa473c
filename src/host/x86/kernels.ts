import { type Functions, fn } from "../../../ffi/signature";
import { ELEMENT_TYPES } from "../../core/element";
import { headroomBits, isDefined, OPERATORS, reductionKey } from "../../core/operator";
import type { HostKernels, InstructionSet, Reducer } from "../kernels";
import { makeReducer } from "../portable";
import { makeCallable } from "./assembler";
import {
  addressRoutine,
  convertRoutine,
  copyRoutine,
  loadRoutine,
  pollRoutine,
  prefetchRoutine,
  publishRoutine,
  reduceRoutine,
  relayRoutine,
  wakeRoutine,
  yieldRoutine,
} from "./routines";

const COPY = fn("void", "void*", "void*", "size_t");
const HINT = fn("void", "void*", "size_t");
const REDUCE = fn("void", "typed array", "size_t", "size_t", "size_t");
const CONVERT = fn("void", "void*", "size_t", "void*", "size_t", "typed array");

type Convert = Functions<{ f: typeof CONVERT }>["f"];

export function x86Kernels(name: InstructionSet, width: number): HostKernels {
  const reducers = Array<Reducer | undefined>(2 * ELEMENT_TYPES.length * OPERATORS.length).fill(undefined);
  const converters: [Convert, Convert][] = [];
  return {
    name,
    reducer(type, op, claims) {
      const index = 2 * reductionKey(type, op) + (claims ? 1 : 0);
      reducers[index] ??= isDefined(op)
        ? makeReducer(type, op)
        : makeCallable(reduceRoutine(type, OPERATORS[op]!, width, claims), REDUCE);
      return reducers[index];
    },
    converter(type, terms) {
      const half = (finishes: boolean): Convert => makeCallable(convertRoutine(type, finishes, width), CONVERT);
      converters[type.id] ??= [half(false), half(true)];
      const [prepare, finish] = converters[type.id]!;
      const factor = (type.bytes === 8 ? new Float64Array(1) : new Float32Array(2)).fill(2 ** -headroomBits(terms));
      return {
        prepare: (to, from, bytes) => prepare(to, terms, from, bytes, factor),
        finish: (to, from, bytes) => finish(to, terms, from, bytes, factor),
      };
    },
    copy: makeCallable(copyRoutine(width, false), COPY),
    stream: makeCallable(copyRoutine(width, true), COPY),
    relay: makeCallable(relayRoutine(width), fn("void", "void*", "void*", "void*", "size_t")),
    fetch: makeCallable(prefetchRoutine("prefetcht0"), HINT),
    claim: makeCallable(prefetchRoutine("prefetchw"), HINT),
    publish: makeCallable(publishRoutine, fn("void", "typed array", "size_t", "int", "size_t")),
    poll: makeCallable(pollRoutine, fn("int", "typed array", "size_t", "int", "int")),
    yieldFor: makeCallable(yieldRoutine, fn("void", "typed array", "size_t", "int")),
    load: makeCallable(loadRoutine, fn("int", "typed array", "size_t")),
    wake: makeCallable(wakeRoutine, fn("void", "void*")),
    addressOf: makeCallable(addressRoutine, fn("double", "typed array")),
  };
}
