import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { stableAddressOf } from "../../ffi/struct";
import { elementType } from "../../src/core/element";
import { operatorId } from "../../src/core/operator";
import { kernelsFor } from "../../src/host/kernels";
import { assertAverages } from "../support/averages";
import { needs } from "../support/needs";
import {
  ARRAYS,
  AS_BITS,
  assertGuardsIntact,
  assertSameBits,
  bytesOf,
  DTYPES,
  GUARD,
  guardedView,
  inputOf,
  inputsOf,
  opsFor,
  POISON,
  reduced,
} from "../support/reference";

setDefaultTimeout(120_000);

const LENGTHS = [0, 1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 255, 257, 300, 1021, 8200];
const INFINITIES = { float16: 0x7c00n, bfloat16: 0x7f80n, float32: 0x7f80_0000n, float64: 0x7ffn << 52n };

function suite(name) {
  function reduce(dtype, op, inputs, ...outputs) {
    const table = Float64Array.from([...inputs, ...outputs], stableAddressOf);
    kernelsFor(name).reducer(elementType(dtype), operatorId(op))(
      table,
      inputs.length,
      outputs.length,
      inputs[0].byteLength,
    );
  }

  test.each(DTYPES)("reduces %s to the reference's bits", (dtype) => {
    for (const op of opsFor(dtype)) {
      for (const [seed, length] of LENGTHS.entries()) {
        const inputs = inputsOf(dtype, length, [2, 3, 7][seed % 3], { seed });
        const expected = reduced(dtype, op, inputs);
        const whole = new ARRAYS[dtype](length + 2 * GUARD + seed);
        const outputs = [guardedView(whole, length, seed), inputs[1]];
        reduce(dtype, op, inputs, ...outputs);
        for (const output of outputs) assertSameBits(output, expected, `${op} of ${inputs.length}`);
        assertGuardsIntact(whole, length, seed);
      }
    }
  });

  test.each(["float8e4m3", "float8e5m2"])("combines every pair of %s values", (dtype) => {
    const { value, bits } = AS_BITS[dtype];
    const inputs = [8, 0].map((shift) => Uint8Array.from({ length: 65_536 }, (_, i) => i >> shift));
    const steps = { sum: (a, b) => a + b, prod: (a, b) => a * b, max: Math.max, avg: (a, b) => (a + b) / 2 };
    for (const [op, step] of Object.entries(steps)) {
      const output = new Uint8Array(65_536).fill(POISON);
      reduce(dtype, op, inputs, output);
      assertSameBits(
        output,
        inputs[0].map((a, i) => bits(Math.fround(step(value(a), value(inputs[1][i]))))),
        op,
      );
    }
  });

  test.each(Object.entries(INFINITIES))("makes every NaN of %s the standard one", (dtype, infinity) => {
    const type = elementType(dtype);
    const sign = 1n << BigInt(8 * type.bytes - 1);
    // The largest number, infinity, the least signalling NaN and the greatest quiet one, in every pair and of both signs.
    const edges = [infinity - 1n, infinity, infinity + 1n, sign - 1n].flatMap((bits) => [bits, bits | sign]);
    const inputs = [3, 0].map((shift) => {
      const words = Array.from({ length: 64 }, (_, i) => bytesOf(BigUint64Array.of(edges[(i >> shift) & 7])));
      return new type.Array(Uint8Array.from(words.flatMap((word) => [...word.subarray(0, type.bytes)])).buffer);
    });
    for (const op of opsFor(dtype)) {
      const output = guardedView(new type.Array(64 + 2 * GUARD), 64, 0);
      reduce(dtype, op, inputs, output);
      assertSameBits(output, reduced(dtype, op, inputs), op);
    }
  });

  test.each([2, 3, 7])("averages %d terms whose sum overflows", (size) => {
    assertAverages(size, undefined, (dtype, inputs) => {
      reduce(dtype, "avg", inputs, inputs[0]);
      return inputs[0];
    });
  });

  test("publishes, polls and loads words", () => {
    const { publish, poll, load, yieldFor, wake, fetch, claim, addressOf } = kernelsFor(name);
    const words = new Int32Array(1024).fill(7);
    const address = stableAddressOf(words);
    expect(addressOf(words)).toBe(address);
    publish(words, 3, -5, 32);
    for (const hint of [fetch, claim]) hint(address, 1000);
    wake(address);
    // The word has reached the first, and never reaches the second.
    for (const value of [-6, 9]) yieldFor(words, 3, value);
    expect([load(words, 3), poll(words, 3, -5, 0), poll(words, 3, 7, 0), poll(words, 3, 7, 100)]).toEqual([
      -5, 1, 0, 0,
    ]);
    expect(words).toEqual(new Int32Array(1024).fill(7).with(3, -5));
  });

  test("copies, streams and relays any number of bytes", () => {
    const kernels = kernelsFor(name);
    for (const length of LENGTHS) {
      const [first, second] = [0, 1].map((rank) => inputOf("uint8", length, rank));
      const wholes = [0, 1, 2].map(() => new Uint8Array(length + 2 * GUARD + 64));
      const skews = [3, 64 - (stableAddressOf(wholes[1]) % 64), 1];
      const [copied, streamed, relayed] = wholes.map((whole, i) => guardedView(whole, length, skews[i]));
      kernels.copy(stableAddressOf(copied), stableAddressOf(first), length);
      kernels.stream(stableAddressOf(streamed), stableAddressOf(first), length);
      kernels.relay(stableAddressOf(relayed), stableAddressOf(copied), stableAddressOf(second), length);
      assertSameBits(streamed, first);
      assertSameBits(relayed, first);
      assertSameBits(copied, second);
      for (const [i, whole] of wholes.entries()) assertGuardsIntact(whole, length, skews[i]);
    }
  });
}

/** What one half of a converter makes of `input`. */
function converted(name, type, terms, half, input) {
  const whole = new (half === "prepare" ? type.accumulator : type).Array(input.length + 2 * GUARD + 1);
  const output = guardedView(whole, input.length, 1);
  const { [half]: convert, factor } = kernelsFor(name).converter(type, terms);
  convert(stableAddressOf(output), terms, stableAddressOf(input), input.length * type.bytes, factor);
  assertGuardsIntact(whole, input.length, 1);
  // A term's NaN may have any payload, since `finish` makes it the standard one.
  if (half === "prepare") for (const [i, value] of output.entries()) if (Number.isNaN(value)) output[i] = Number.NaN;
  return output;
}

function vectorSuite(name) {
  suite(name);
  test.each(DTYPES)("converts %s to the portable path's bits", (dtype) => {
    const type = elementType(dtype);
    const compare = (terms, half, input) =>
      assertSameBits(
        ...[name, "portable"].map((each) => converted(each, type, terms, half, input)),
        `${half} of ${terms}`,
      );
    for (const [seed, length] of [1, 7, 65, 1021, 2500].entries()) {
      compare(seed + 1, "prepare", inputOf(dtype, length, 0, { seed }));
      compare(seed + 1, "finish", inputOf(type.accumulator.name, length, 1, { seed }));
    }
    if (type.accumulator === type) return;
    const every = new type.Array(
      (type.bytes === 1 ? Uint8Array : Uint16Array).from({ length: 256 ** type.bytes }, (_, i) => i).buffer,
    );
    compare(1, "prepare", every);
    // The ties between values, and their neighbours in float32.
    const values = converted("portable", type, 1, "prepare", every);
    const ties = values.map((value, i) => (value + values.at(i - 1)) / 2);
    for (const step of [-1, 0, 1]) {
      const near = new Int32Array(ties.buffer).map((bits) => bits + step);
      compare(1, "finish", new Float32Array(near.buffer));
    }
  });
}

describe("portable kernels", () => suite("portable"));
for (const name of ["avx2", "avx512", "neon"]) needs(name, `${name} kernels`, () => vectorSuite(name));
