// The host's sum of two arrays in cache, with each instruction set that this CPU has, against the portable path.
//
//   bun bench/studies/kernels.ts [DTYPE]
import { stableAddressOf } from "../../ffi/struct";
import { bytesOf, type DType, elementType } from "../../src/core/element";
import { operatorId } from "../../src/core/operator";
import { instructionSets, kernelsFor } from "../../src/host/kernels";
import { markdownTable, timeInTurns } from "../support";

const LENGTH = 65_536;
const CALLS = 20;
// A run takes one type, because the portable loops get slower once the JIT has seen several.
const dtype = process.argv[2] ?? "float32";

const names = instructionSets();
const print = markdownTable(["      type", " kernels", "µs for 65,536", "of portable's time"]);
const type = elementType(dtype as DType);
const arrays = Array.from({ length: 2 + names.length }, () => new type.Array(new ArrayBuffer(LENGTH * type.bytes)));
const [inputs, outputs] = [arrays.slice(0, 2), arrays.slice(2)];
for (const input of inputs) {
  if (type.kind !== "float") crypto.getRandomValues(bytesOf(input));
  else for (let i = 0; i < LENGTH; i++) input[i] = (type.bits?.from ?? Number)(Math.random());
}
const sums = names.map((name, i) => {
  const reduce = kernelsFor(name).reducer(type, operatorId("sum"));
  const table = Float64Array.from([...inputs, outputs[i]!], stableAddressOf);
  return () => reduce(table, 2, 1, LENGTH * type.bytes);
});
const times = timeInTurns(sums, () => {}, CALLS);
if (!outputs.every((output) => bytesOf(output).equals(bytesOf(outputs[0]!))))
  throw new Error(`The sums of ${dtype} differ.`);
for (const [i, name] of names.entries()) print([dtype, name, times[i]!.toFixed(1), (times[i]! / times[0]!).toFixed(3)]);
