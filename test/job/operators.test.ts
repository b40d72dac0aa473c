// What the sweep leaves out of scans and operators: the fast path, and everything that can go wrong.
import { expect, setDefaultTimeout, test } from "bun:test";
import { defineOperator } from "bunccl";
import { full, needs } from "../support/needs";
import { passAlone, passJob } from "../support/processes";
import { assertFails } from "../support/reference";
import { sweepScript } from "../support/sweep";

setDefaultTimeout(120_000);

test("a loop may switch between the forms of scan, and between operators, from call to call", async () => {
  await passJob(3, async () => {
    using comm = await init();
    const flip = defineOperator(DEFINITIONS.integer);
    for (let seed = 0; seed < 120; seed++) {
      const [op, exclusive] = [["sum", "sum", "and", "defined", "min"][(seed >> 2) % 5], seed % 4 < 2];
      const length = [3, 500, 40_001][seed % 3];
      const inputs = inputsOf("int32", length, comm.size, { seed });
      const terms = inputs.slice(0, comm.rank + (exclusive ? 0 : 1));
      const x = inputs[comm.rank].slice();
      await (seed % 7 ? comm : comm.async).scan(x, { op: op === "defined" ? flip : op, exclusive });
      assertSameBits(x, terms.length > 0 ? reduced("int32", op, terms) : identitiesOf("int32", op, length), `${seed}`);
    }
    assertFails(() => comm.scan(new Float32Array(2), { op: "and" }), "usage", /bitwise/);
    assertFails(() => comm.scan(new Int32Array(2), { exclusive: 1 }), "usage", /exclusive must be true or false/);
  });
});

full.test("a long scan among many ranks goes by slices", async () => {
  const settings = {
    names: ["scan"],
    dtypes: ["int8", "bfloat16"],
    ops: ["avg", "max"],
    lengths: [9001],
    long: [700_001],
  };
  await passJob(9, sweepScript, { data: { memories: ["host", "alloc"], settings } });
});

test("a definition is checked", () => {
  for (const [definition, message] of [
    [undefined, /Expected options such as \{ name, host, gpu/],
    [{ host: Math.max }, /name must be a string/],
    [{ name: "a" }, /"a" needs host, gpu or both/],
    [{ name: "a", host: "a + b" }, /host must be a function/],
    [{ name: "a", gpu: Math.max }, /gpu must be a C\+\+ expression/],
    [{ name: "a", gpu: "a", identity: "0" }, /identity must be a number/],
    [{ name: "a", cpu: Math.max }, /Unknown option "cpu"/],
  ])
    assertFails(() => defineOperator(definition), "usage", message);
  expect(defineOperator({ name: "a", host: Math.max }).name).toBe("a");
});

test("an operator that does not suit its call is refused before anything is sent", async () => {
  await passAlone(async () => {
    using comm = await init();
    const [floats, integers] = [new Float32Array(4), new Int32Array(4)];
    const op = defineOperator({ name: "mine", host: Math.min });
    const endless = defineOperator({ name: "least", host: Math.min, identity: Infinity });
    for (const [action, message] of [
      [() => comm.allReduce(floats, { op: "xor" }), /"xor" is bitwise, so it takes integers, and not float32/],
      [() => comm.allReduce([floats], { op: "or" }), /"or" is bitwise/],
      [() => comm.reduce(new Uint8Array(1), { op: "and", dtype: "float8e5m2" }), /not float8e5m2/],
      [() => comm.scan(floats, { op: "avg", exclusive: true }), /identity, and "avg" has none/],
      [() => comm.scan(floats, { op, exclusive: true }), /identity, and "mine" has none/],
      [() => comm.scan(integers, { op: endless, exclusive: true }), /Infinity, which int32 cannot hold/],
      [() => comm.allReduce(floats, { exclusive: true }), /Unknown option "exclusive"/],
      [() => comm.allReduce(floats, { op: defineOperator({ name: "far", gpu: "a" }) }), /"far" has no host function/],
      [() => comm.allReduce(floats, { op: { name: "mine", host: Math.min } }), /Unknown operator.*defineOperator/],
      [() => comm.compose().reduce(floats, floats, { from: "all", to: 0, op }), /only the built-in operators/],
      [() => comm.compose().reduce(floats, floats.slice(), { from: "all", to: 0, op: "xor" }).compileNow(), /bitwise/],
    ])
      assertFails(action, "usage", message);
    comm.scan(floats, { op: endless, exclusive: true });
    assert.deepEqual(floats, new Float32Array(4).fill(Infinity));
  });
});

const throwsOnOneRank = async ({ transport }) => {
  using comm = await init({ transport, timeout: 60_000 });
  const thrown = new RangeError("too big");
  const host = (a, b) => {
    if (comm.rank === 2) throw thrown;
    return a + b;
  };
  const op = defineOperator({ name: "picky", host });
  const message = /^Rank 2: The operator "picky" failed on float64: too big/;
  for (const x of [new Float64Array(1), new Float64Array(100_000)]) {
    for (const name of ["allReduce", "scan"]) {
      const error = assertFails(() => comm[name](x, { op }), "usage", message);
      assert.deepEqual([error.ranks, error.cause], [[2], comm.rank === 2 ? thrown : undefined]);
    }
    await assertRejects(comm.async.reduce(x, { op, root: 2 }), "usage", message);
  }
  for (const [host, message] of [
    [() => {}, /returned undefined, and not a bigint/],
    [() => comm.barrier(), /cannot make calls itself/],
  ])
    assertFails(
      () => comm.allReduce(new BigInt64Array(1), { op: defineOperator({ name: "odd", host }) }),
      "usage",
      message,
    );
  const list = [Int32Array.of(comm.rank + 1), new Int32Array(200_000).fill(comm.rank + 4)];
  await comm.async.allReduce(list, { op: defineOperator({ name: "digits", host: (a, b) => 10 * a + b }) });
  assert.deepEqual(list, [Int32Array.of(123), new Int32Array(200_000).fill(456)]);
};
const THROWS = "an operator that throws on one rank fails the call on all, and the communicator lives on";
test(THROWS, () => passJob(3, throwsOnOneRank));
needs("ucx", "over UCX", () => full.test(THROWS, () => passJob(3, throwsOnOneRank, { data: { transport: "ucx" } })));

test.each([
  ["names", /(?=.*5 × int32, op "add \d").*op of another name/s],
  ["forms", /rank 0 called scan\(5 × int32, op sum\); rank 1 called exclusive scan\(5 × int32, op sum\)/],
])("ranks compare %s", async (what, message) => {
  const script = async ({ rank, what, source }) => {
    using comm = await init({ timeout: 60_000 });
    // The order of definition does not count.
    for (let i = 0; i < rank; i++) defineOperator({ name: "spare", host: Math.min });
    const x = new Int32Array(5).fill(rank + 1);
    comm.allReduce(x, { op: defineOperator({ name: "minus", host: (a, b) => a - b }) });
    assert.deepEqual(x, new Int32Array(5).fill(-1));
    const options =
      what === "forms"
        ? { exclusive: rank === 1 }
        : { op: defineOperator({ name: `add ${rank}`, host: (a, b) => a + b }) };
    assertFails(() => [comm.scan(x, options), comm.barrier()], "mismatch", new RegExp(source, "s"));
  };
  await passJob(2, script, { data: { what, source: message.source } });
});
