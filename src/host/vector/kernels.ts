import { type Functions, fn, type Signature } from "../../../ffi/signature";
import { ELEMENT_TYPES } from "../../core/element";
import { headroomBits, isDefined, OPERATORS, reductionKey } from "../../core/operator";
import type { Convert, HostKernels, InstructionSet, Reducer } from "../kernels";
import { makeReducer } from "../portable";
import { convertLoop, copyLoop, type Loop, reduceLoop, relayLoop } from "./loops";
import type { Target } from "./target";

const COPY = fn("void", "void*", "void*", "size_t");
const HINT = fn("void", "void*", "size_t");
const REDUCE = fn("void", "typed array", "size_t", "size_t", "size_t");
const CONVERT = fn("void", "void*", "size_t", "void*", "size_t", "typed array");

/** The host kernels as machine code. */
export function vectorKernels<Asm>(
  name: InstructionSet,
  { emitter, makeCallable, routines }: Target<Asm>,
): HostKernels {
  const compile = <S extends Signature>(loop: Loop, signature: S): Functions<{ f: S }>["f"] =>
    makeCallable((asm) => loop(emitter(asm)), signature);
  const reducers = Array<Reducer | undefined>(2 * ELEMENT_TYPES.length * OPERATORS.length).fill(undefined);
  const converters: [Convert, Convert][] = [];
  return {
    name,
    reducer(type, op, claims) {
      const index = 2 * reductionKey(type, op) + (claims ? 1 : 0);
      reducers[index] ??= isDefined(op)
        ? makeReducer(type, op)
        : compile(reduceLoop(type, OPERATORS[op]!, claims), REDUCE);
      return reducers[index];
    },
    converter(type, terms) {
      const half = (finishes: boolean): Convert => compile(convertLoop(type, finishes), CONVERT);
      converters[type.id] ??= [half(false), half(true)];
      const [prepare, finish] = converters[type.id]!;
      const factor = (type.bytes === 8 ? new Float64Array(1) : new Float32Array(2)).fill(2 ** -headroomBits(terms));
      return { prepare, finish, terms, factor };
    },
    copy: compile(copyLoop(false), COPY),
    stream: compile(copyLoop(true), COPY),
    relay: compile(relayLoop, fn("void", "void*", "void*", "void*", "size_t")),
    fetch: makeCallable(routines.fetch, HINT),
    claim: makeCallable(routines.claim, HINT),
    publish: makeCallable(routines.publish, fn("void", "typed array", "size_t", "int", "size_t")),
    poll: makeCallable(routines.poll, fn("int", "typed array", "size_t", "int", "int")),
    yieldFor: makeCallable(routines.yieldFor, fn("void", "typed array", "size_t", "int")),
    load: makeCallable(routines.load, fn("int", "typed array", "size_t")),
    wake: makeCallable(routines.wake, fn("void", "void*")),
    addressOf: makeCallable(routines.addressOf, fn("double", "typed array")),
  };
}
