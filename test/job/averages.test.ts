// An average of finite floats is finite, though their sum is not.
import { expect, setDefaultTimeout, test } from "bun:test";
import assert from "node:assert/strict";
import { fromBfloat16, toBfloat16 } from "bunccl";
import { MPIS } from "../support/mpi";
import { apart, needs, onGpus } from "../support/needs";
import { passAlone, passJob, passMpi } from "../support/processes";

setDefaultTimeout(120_000);

test("toBfloat16 rounds once, on either side of every tie", () => {
  expect(fromBfloat16(toBfloat16(1 + 2 ** -8 + 2 ** -30))).toBe(1.0078125);
  for (let bits = 0; bits < 0x7f80; bits++) {
    const tie = (fromBfloat16(bits) + Math.min(2 ** 128, fromBfloat16(bits + 1))) / 2;
    const found = [1 - 2 ** -40, 1, 1 + 2 ** -40].flatMap((near) => [toBfloat16(tie * near), toBfloat16(-tie * near)]);
    const wanted = [bits, bits + (bits % 2), bits + 1].flatMap((magnitude) => [magnitude, 0x8000 + magnitude]);
    assert.equal(String(found), String(wanted));
  }
});

const inJob = async ({ rank, options, memory = "host", dtypes, apartFrom }) => {
  if (apartFrom) process.env.BUNCCL_HOSTID = String(rank >= apartFrom);
  using comm = await init({ timeout: 60_000, ...options });
  assertAverages(comm.size, dtypes, (dtype, inputs) => {
    const own = inputs[comm.rank];
    const x = memory === "gpu" ? upload(comm.gpu, own, dtype) : own;
    comm.allReduce(x, { op: "avg", dtype });
    return memory === "gpu" ? x.read() : x;
  });
  console.log(comm.explain("allReduce", { bytes: 4096, on: memory }).algorithm, comm.transports[memory]);
};

const sparsely = async ({ memory }) => {
  using comm = await init({ timeout: 60_000 });
  using sparse = comm.sparse({ density: 1 });
  assertAverages(comm.size, ["float32"], (dtype, inputs) => {
    const own = inputs[comm.rank];
    const x = memory === "gpu" ? upload(comm.gpu, own, dtype) : own;
    sparse.allReduce(x, { op: "avg" });
    return memory === "gpu" ? x.read() : x;
  });
};

const PLANNED = { algorithm: "planned", topology: "dgx1-v100" };
const given = (data, env?) => ({ data, env });

needs("full", "an average whose sum overflows", () => {
  test("is right over shared memory", () => passJob(3, inJob, given({})));
  test("is right over a plan", async () => {
    expect(await passJob(5, inJob, given({ options: PLANNED }))).toContain("planned");
  });
  test("is right when sparse", () => passJob(3, sparsely, given({})));

  needs("mpi", "with MPI", () => {
    test("is right over it", () => passMpi(MPIS[0], 2, inJob, given({ options: { transport: "mpi" } })));
    test("is right between machines", async () => {
      expect(await passMpi(MPIS[0], 3, inJob, given({ apartFrom: 2 }))).toContain("shm+mpi");
    });
  });

  onGpus("on GPUs", (gpus, isReal) => {
    test("is right over ipc", () =>
      passJob(3, inJob, given({ memory: "gpu", options: { transport: "ipc" } }, gpus(1))));
    // The real NCCL scales float32 and float64 itself, which is exact for two ranks.
    const dtypes = isReal ? undefined : ["bfloat16"];
    test("is right over nccl", () =>
      passJob(2, apart(inJob), given({ memory: "gpu", options: { transport: "nccl" }, dtypes }, gpus(2))));
    test("is right over a plan between processes", async () => {
      expect(await passJob(3, inJob, given({ memory: "gpu", options: PLANNED }, gpus(1)))).toContain("planned");
    });
    test("is right when sparse", () => passJob(3, sparsely, given({ memory: "gpu" }, gpus(1))));
    test("is right over a DeviceGroup's plan", async () => {
      const body = async () => {
        using group = await DeviceGroup.open([0, 1, 2, 4, 5], { topology: "dgx1-v100", rehearse: true });
        assertAverages(group.size, undefined, (dtype, inputs) => {
          const xs = uploadEach(group, inputs, dtype);
          group.allReduce(xs, { op: "avg" });
          return xs[3].read();
        });
      };
      await passAlone(body, given({}, gpus(1)));
    });
  });
});
