import { fn } from "../../../ffi/signature";
import { ELEMENT_TYPES } from "../../core/element";
import { OPERATORS, reductionKey } from "../../core/operator";
import type { HostKernels, InstructionSet, Reducer } from "../kernels";
import { makeCallable } from "./assembler";
import {
  addressRoutine,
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

export function x86Kernels(name: InstructionSet, width: number): HostKernels {
  const reducers = Array<Reducer | undefined>(2 * ELEMENT_TYPES.length * OPERATORS.length).fill(undefined);
  return {
    name,
    reducer(type, op, claims) {
      const index = 2 * reductionKey(type, op) + (claims ? 1 : 0);
      reducers[index] ??= makeCallable(reduceRoutine(type, OPERATORS[op]!, width, claims), REDUCE);
      return reducers[index];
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
