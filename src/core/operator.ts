import { show, usageError } from "./error";

export const OPERATORS = ["sum", "prod", "min", "max", "avg"] as const;

/** Integers wrap, and integer `avg` truncates the wrapped sum. */
export type Op = (typeof OPERATORS)[number];

/** The operator's position in `OPERATORS`. */
export function operatorId(op?: Op): number {
  return op === undefined ? 0 : lookUp(op);
}

function lookUp(op: Op): number {
  for (let id = 0; id < OPERATORS.length; id++) if (OPERATORS[id] === op) return id;
  throw usageError(`Unknown operator ${show(op)}. Use one of: ${OPERATORS.join(", ")}.`);
}
