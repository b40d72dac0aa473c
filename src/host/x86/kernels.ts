import { fn } from "../../../ffi/signature";
import { ELEMENT_TYPES } from "../../core/element";
import { OPERATORS } from "../../core/operator";
import type { HostKernels, InstructionSet, Reducer } from "../kernels";
import { compile } from "./assembler";
import {
  addressRoutine,
  copyRoutine,
  pollRoutine,
  prefetchRoutine,
  publishRoutine,
  reduceRoutine,
  relayRoutine,
} from "./routines";

const COPY = fn("void", "void*", "void*", "size_t");
const HINT = fn("void", "void*", "size_t");
const REDUCE = fn("void", "typed array", "size_t", "size_t", "size_t");

export function x86Kernels(name: InstructionSet, width: number): HostKernels {
  const reducers = Array<Reducer | undefined>(2 * ELEMENT_TYPES.length * OPERATORS.length).fill(undefined);
  return {
    name,
    reducer(type, op, claims) {
      const index = 2 * (type.id * OPERATORS.length + op) + (claims ? 1 : 0);
      reducers[index] ??= compile(reduceRoutine(type, OPERATORS[op]!, width, claims), REDUCE);
      return reducers[index];
    },
    copy: compile(copyRoutine(width, false), COPY),
    stream: compile(copyRoutine(width, true), COPY),
    relay: compile(relayRoutine(width), fn("void", "void*", "void*", "void*", "size_t")),
    fetch: compile(prefetchRoutine("prefetcht0"), HINT),
    claim: compile(prefetchRoutine("prefetchw"), HINT),
    publish: compile(publishRoutine, fn("void", "typed array", "size_t", "int", "size_t")),
    poll: compile(pollRoutine, fn("int", "typed array", "size_t", "int", "int")),
    addressOf: compile(addressRoutine, fn("double", "typed array")),
  };
}
