// comm.alloc on the GPU.
import { expect, setDefaultTimeout, test } from "bun:test";
import { doubleEnvironment } from "../support/double";
import { apart, eachSharing, full, has, needs, onGpus } from "../support/needs";
import { passJob } from "../support/processes";

setDefaultTimeout(120_000);

/** Makes calls on such arrays, on parts of them and beside plain ones. Prints which went to NCCL's windows. */
async function mixes({ rank, transport }) {
  const { NcclRankTransport } = await import("../../src/transport/nccl/rank");
  const used = [];
  beforeCalls(NcclRankTransport, "start", function () {
    used.push(this);
  });
  using gpu = new Device(rank % Device.count());
  const comm = await init({ transport, device: gpu });
  const length = 300_000;
  const [a, b] = [0, 1].map(() => comm.alloc("int32", 2 * length, { on: "gpu" }));
  const plain = gpu.alloc("int32", length);
  assertSameBits(a.read(), new Int32Array(2 * length));
  const part = (whole, start) => whole.subarray(start, start + length);
  const sum = (x, out, seed) => {
    comm.allReduce(x.write(inputOf("int32", length, rank, { seed })), { out: x === out ? out : out.fillBytes(0xa5) });
    assertSameBits(out.read(), int32Sum(length, comm.size, seed));
  };
  sum(plain, plain, 0);
  sum(part(a, 4), part(b, 8), 1);
  sum(part(a, 4 * rank), part(b, 0), 2);
  sum(part(rank === 0 ? a : b, 0), part(a, length), 3);
  sum(rank === 1 ? plain : part(a, 0), part(b, 0), 4);
  // Ranks close their arrays when they like. One that is made while they differ is a plain one.
  if (rank === 0) a.close();
  using between = comm.alloc("int32", length, { on: "gpu" });
  sum(between, between, 6);
  a.close();
  const c = comm.alloc("int32", length, { on: "gpu" });
  using empty = comm.alloc("float32", 0, { on: "gpu" });
  comm.allReduce(empty);
  sum(c, c, 5);
  comm.close();
  assertSameBits(c.read(), int32Sum(length, 2, 5));
  if (rank === 0)
    console.log([...used.slice(0, 6), ...used.slice(-1)].map((each) => Number(each !== used[0])).join(""));
}

onGpus("comm.alloc on the GPU", (gpus, isReal) => {
  eachSharing(
    isReal,
    [
      ["ipc", ""],
      ["nccl", has("nvidia") ? "0100001" : "0000000"],
      ["staged", ""],
    ],
    full.test,
  )("gives arrays that work in any mix with others, over %s", async (transport, onWindows) => {
    expect(await passJob(2, mixes, { data: { transport }, env: gpus(2) })).toBe(`${onWindows}\n`);
  });

  test("is a collective, whose mistakes and lack of memory all ranks hear of", async () => {
    const script = async ({ rank }) => {
      using comm = await init({ transport: "nccl" });
      assertFails(() => comm.alloc("int32", 1, { on: "disk" }), "usage", /on must be "host" or "gpu"/);
      assertFails(() => comm.alloc("int32", -1, { on: "gpu" }), "usage", /length/);
      assertFails(() => comm.alloc("int32", 2 ** 42, { on: "gpu" }), "unavailable", /16 TiB/);
      assert(comm.alloc("int32", 3, { on: "host" }) instanceof Int32Array);
      assert.equal(comm.alloc("bfloat16", 3, { on: "gpu" }).dtype, "bfloat16");
      assertFails(
        () => comm.alloc("int32", 5 + rank, { on: "gpu" }),
        "mismatch",
        /alloc\(5 × int32 on the GPU.*6 × int32/s,
      );
    };
    await passJob(2, apart(script), { env: gpus(2) });
  });
});

needs("double", "comm.alloc over nccl", () => {
  full.test("gives plain arrays if NCCL's windows are too old", async () => {
    const env = doubleEnvironment({ DOUBLE_NCCL: "23004" });
    expect(await passJob(2, mixes, { data: { transport: "nccl" }, env })).toBe("0000000\n");
  });

  test("gives back the memory of an array as it is closed", async () => {
    const script = async () => {
      using comm = await init({ transport: "nccl" });
      for (let i = 0; i < 10; i++) comm.alloc("uint8", 2 ** 23, { on: "gpu" }).close();
      comm.gpu.alloc("uint8", 2 ** 23);
    };
    await passJob(2, script, { env: doubleEnvironment({ DOUBLE_MEMORY_MIB: "12" }) });
  });
});
