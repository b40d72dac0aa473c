// Machine code must do what its TypeScript does.
import { expect, test } from "bun:test";
import { fn } from "bunccl/ffi";
import * as fc from "fast-check";
import { stableAddressOf } from "../../ffi/struct";
import { instructionSets } from "../../src/host/kernels";
import { assemble, makeCallable } from "../../src/host/x86/assembler";
import { Sample, sampleRoutine } from "../support/compiled";

const compiled = (name) => makeCallable(sampleRoutine(name), fn("int", "typed array", "size_t", "size_t"));
const onX86 = test.skipIf(!instructionSets().includes("avx2"));

function newPair() {
  const [sample, other] = [new Sample(11), new Sample(-3)];
  sample.link();
  sample.other = other;
  return [sample, other];
}
const stateOf = (pair) =>
  pair.map(({ small, large, flag, words, numbers }) => [small, large, flag, ...words, ...numbers.map((x) => x + 0)]);

onX86.each(["arithmetic", "logic", "loops", "structs"])(
  "%s gives the same result and state, or 0 for a throw",
  (name) => {
    const run = compiled(name);
    const [native, plain] = [newPair(), newPair()];
    const numbers = fc.oneof(fc.nat(12), fc.nat(2 ** 22));
    fc.assert(
      fc.property(numbers, numbers, (a, b) => {
        let wanted = 0;
        try {
          wanted = plain[0][name](a, b) + 0;
        } catch (error) {
          expect(error).toBeInstanceOf(RangeError);
        }
        expect([run(native[0].ints, a, b), stateOf(native)]).toEqual([wanted, stateOf(plain)]);
      }),
      { seed: 1, numRuns: 300 },
    );
  },
);

onX86("it calls a native function", () => {
  const [to, from] = [new Uint8Array(9), Uint8Array.of(1, 2, 3, 4, 5, 6, 7, 8, 9)];
  compiled("copies")(newPair()[0].ints, stableAddressOf(to), stableAddressOf(from));
  expect([...to]).toEqual([1, 2, 3, 4, 5, 6, 7, 0, 0]);
});

test.each([
  ["stale", /needs changing to be readonly/],
  ["short", /cannot leave out an argument of distance/],
  ["switches", /Cannot compile/],
  ["absent", /finds no method absent/],
])("%s is refused", (name, message) => {
  expect(() => assemble(sampleRoutine(name))).toThrow(message);
});
