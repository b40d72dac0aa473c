// All-reduce and broadcast of nested arrays and objects, whose leaves have any types.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { defineOperator, init } from "bunccl";
import { upload } from "../support/gpu";
import { MPIS } from "../support/mpi";
import { apart, full, needs, onGpus } from "../support/needs";
import { runOnLoopback } from "../support/network";
import { expectSuccess, passAlone, passJob, passMpi } from "../support/processes";
import { assertAll, assertFails, assertRejects } from "../support/reference";

setDefaultTimeout(240_000);

async function results({ transport, memory }) {
  const { modelOf } = await import("../../test/training/lists");
  using comm = await init({ transport });
  for (const calls of [comm, comm.async, comm]) {
    for (const source of [undefined, 0, comm.size - 1]) {
      const { tree, check } = modelOf(comm.rank, comm.size, memory === "gpu" && comm.gpu);
      if (source === undefined) await calls.allReduce(tree, { op: "max", dtype: "bfloat16" });
      else await calls.broadcast(tree, { root: source });
      check(source);
    }
  }
  // It would divide by zero in a gap between two leaves.
  const op = defineOperator({ name: "quotient", host: (a, b) => a / b, gpu: "a / b" });
  const leaves = [1, 3, 1].map((length, i) => new BigInt64Array(length).fill(comm.rank ? 2n : 64n << BigInt(i)));
  const tree = memory === "gpu" ? leaves.map((leaf) => upload(comm.gpu, leaf)) : leaves;
  comm.allReduce(tree, { op });
  for (const [i, leaf] of tree.entries()) assertAll(leaf.read?.() ?? leaf, 128n << BigInt(i - comm.size));
}

/** The last rank's tree differs, in a first call or after the usual one has been seen. */
async function differing({ memory }) {
  using parent = await init();
  const leaf = (dtype, length) =>
    memory === "gpu"
      ? parent.gpu.alloc(dtype, length)
      : new { int32: Int32Array, float32: Float32Array }[dtype](length);
  const treeWith = (last) => ({ layers: [{ w: leaf("int32", 9) }, last] });
  const usual = () => treeWith({ bias: leaf("int32", 4) });
  for (const [odd, message] of [
    [{ bias: leaf("int32", 5) }, /differ at x.layers\[1\].bias, which is [45] × int32 on rank \d, and [45] × int32 on/],
    [{ bias: leaf("float32", 4) }, /x.layers\[1\].bias, .*4 × float32/],
    [{ scale: leaf("int32", 4) }, /x.layers\[1\].(bias|scale), which is 4 × int32 on rank \d, and not a leaf on/],
  ]) {
    for (const [name, isKnown] of [
      ["allReduce", false],
      ["allReduce", true],
      ["broadcast", false],
      ["broadcast", true],
    ]) {
      using comm = parent.split(0);
      if (isKnown) comm[name](usual());
      comm.barrier();
      const isOdd = comm.rank === comm.size - 1;
      const call = async () => {
        await (isKnown ? comm : comm.async)[name](isOdd ? treeWith(odd) : usual());
        comm.barrier();
      };
      const mayRunAhead = isKnown && !isOdd && (name === "broadcast" || memory === "gpu");
      await assertRejects(call(), "mismatch", mayRunAhead ? /disagree/ : message);
      // The ranks' notes to each other are not for the script.
      assertFails(() => comm.recvValue({ timeout: 1 }), "timeout", /recvValue/);
      parent.barrier();
    }
  }
}

describe("on the host", () => {
  const data = { memory: "host" };
  test.each([1, 3])("%d ranks get each leaf's own result", (size) => passJob(size, results, { data }));
  full.test("trees that differ are named by the leaf", () => passJob(3, differing, { data }));
  full.needs("mpi", "over mpi", () => {
    test.each(MPIS)("of $name", (mpi) => passMpi(mpi, 2, results, { data: { ...data, transport: "mpi" } }));
  });
  needs("ucx", "between machines", () => {
    full.test.each([
      ["results are right", results],
      ["trees that differ are named", differing],
    ])("%s", async (_, body) => void expectSuccess(await runOnLoopback([2, 1], body, { data })));
  });

  test("what is no tree of buffers is refused by its path", async () => {
    using comm = await init();
    const [x, loop, gone] = [new Float32Array(2), [], new Int8Array(2)];
    loop.push(loop, loop);
    gone.buffer.transfer();
    for (const [tree, message, options] of [
      [{ x, loss: 0.5 }, "x.loss is 0.5, but a leaf must be a typed array or a DeviceArray. Put numbers in one"],
      [[[1, 2]], "x[0][0] is 1"],
      [{ "a b": null }, 'x["a b"] is null'],
      [{ m: new Map() }, "x.m is an instance of Map"],
      [{ v: new DataView(x.buffer) }, "x.v: Expected a typed array"],
      [{ gone }, "x.gone: "],
      [{ embed: x, head: { w: x } }, "x.embed and x.head.w overlap"],
      [loop, "x holds itself"],
      [{ x }, 'dtype is "bfloat16", but no leaf of x can hold that', { dtype: "bfloat16" }],
      [{ x }, 'Unknown option "out"', { out: x }],
    ]) {
      expect(() => comm.allReduce(tree, options)).toThrow(message);
      await expect(comm.async.broadcast(tree, options)).rejects.toThrow(message);
    }
    comm.allReduce({ empty: {}, x });
  });
});

onGpus("a tree", (gpus) => {
  const data = { memory: "gpu" };
  full.test.each(["ipc", "nccl", "staged"])("gets each leaf's own result over %s", (transport) =>
    passJob(2, apart(results), { data: { ...data, transport }, env: gpus(2) }),
  );
  full.test("that differs is named by the leaf", () => passJob(2, differing, { data, env: gpus(2) }));

  full.test("in a DeviceGroup gets each leaf's own result, and null peers leave out their halves", async () => {
    const script = async () => {
      const { modelOf } = await import("../../test/training/lists");
      using members = await DeviceGroup.open([0, 0, 0]);
      for (const source of [undefined, 2]) {
        const models = members.devices.map((device, rank) => modelOf(rank, 3, device));
        const trees = models.map(({ tree }) => tree);
        if (source === undefined) members.allReduce(trees, { op: "max" });
        else members.broadcast(trees, { root: source });
        for (const { check } of models) check(source);
      }
      const [xs, outs] = [10, -3].map((first) =>
        members.devices.map((device, rank) => upload(device, Int32Array.of(first + rank))),
      );
      members.sendRecv(xs, [1, 2, null], outs, [null, 0, 1]);
      assert.deepEqual(
        outs.flatMap((out) => [...out.read()]),
        [-3, 10, 11],
      );
    };
    await passAlone(script, { data, env: gpus(1) });
  });
});
