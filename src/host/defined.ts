// The host half of a defined operator, which is the script's own code in the middle of a call.
import type { ElementType } from "../core/element";
import { BuncclError, show } from "../core/error";
import { definitionOf } from "../core/operator";
import { runAsOperator } from "./signals";

/** Folds `count` elements of `y` into `x`. */
export type Combiner = (x: Record<number, number>, y: Record<number, number>, count: number) => void;

let failure: BuncclError | undefined;

/** The first error of an operator since this was last asked. Its call has gone on, so that no peer is left waiting. */
export function takeOperatorFailure(): BuncclError | undefined {
  const taken = failure;
  failure = undefined;
  return taken;
}

export function definedCombiner(type: ElementType, op: number): Combiner {
  const { name, host } = definitionOf(op);
  const combine: Combiner = (x, y, count) => {
    for (let i = 0; i < count; i++) {
      const result = host!(x[i]!, y[i]!);
      if (typeof result !== typeof x[i]) throw new TypeError(`It returned ${show(result)}, and not a ${typeof x[i]}.`);
      x[i] = result;
    }
  };
  return (x, y, count) => {
    try {
      if (!failure) runAsOperator(() => combine(x, y, count));
    } catch (cause) {
      const why = cause instanceof Error ? cause.message : `It threw ${show(cause)}.`;
      failure = new BuncclError("usage", `The operator ${show(name)} failed on ${type.name}: ${why}`, { cause });
    }
  };
}
