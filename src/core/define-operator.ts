import { checkOptionNames } from "./arguments";
import { show, usageError } from "./error";
import { Operator, type OperatorDefinition } from "./operator";

/**
 * Makes an operator for any call that reduces. It is applied in rank order, so it need not commute. Define it once, on
 * every rank, with the halves for the memory that it will meet.
 *
 * @example const larger = defineOperator({ name: "larger", host: (a, b) => (b * b > a * a ? b : a), gpu: "b * b > a * a ? b : a" });
 */
export function defineOperator<T extends number | bigint = number>(definition: OperatorDefinition<T>): Operator {
  checkOptionNames(definition ?? (null as never), ["name", "host", "gpu", "identity"]);
  const { name, host, gpu, identity } = definition as unknown as OperatorDefinition;
  const isText = (value: unknown): boolean => typeof value === "string" && value.trim() !== "";
  for (const [field, value, isRight, wanted] of [
    ["name", name, isText(name), "a string that is not empty"],
    ["host", host, ["undefined", "function"].includes(typeof host), "a function such as (a, b) => a + b"],
    ["gpu", gpu, gpu === undefined || isText(gpu), 'a C++ expression such as "a + b"'],
    ["identity", identity, ["undefined", "number", "bigint"].includes(typeof identity), "a number or a BigInt"],
  ])
    if (!isRight) throw usageError(`An operator's ${field} must be ${wanted}, but got ${show(value)}.`);
  if (!host && !gpu) throw usageError(`The operator ${show(name)} needs host, gpu or both.`);
  return new Operator({ name, host, gpu, identity });
}
