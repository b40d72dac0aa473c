// What needs a machine with several GPUs, on the double: device switching, peer access, and which GPU a rank gets.
import { expect, setDefaultTimeout, test } from "bun:test";
import { doubleEnvironment } from "../support/double";
import { full, needs, onGpus, onNvidia } from "../support/needs";
import { passAlone, passJob, runAlone, sortedLines } from "../support/processes";
import { BRIEF } from "../support/sweep";

setDefaultTimeout(120_000);

const onDouble = (settings, data) => ({ env: doubleEnvironment(settings), data });

needs("double", "the double", () => {
  test("refuses what CUDA's manual forbids", async () => {
    const script = async () => {
      const { libcudart, readAddress } = await import("../../ffi");
      const { raw } = libcudart;
      const [a, b] = [new Device(0), new Device(1)];
      const [x, event] = [a.alloc("int8", 8), a.createEvent()];
      const handle = new Uint8Array(64);
      raw.cudaIpcGetMemHandle(handle, x.address);
      b.activate();
      const statuses = [
        raw.cudaMemsetAsync(x.address, 0, 8, a.stream.unsafeHandle),
        raw.cudaMemsetAsync(x.address, 0, 8, b.stream.unsafeHandle),
        raw.cudaEventRecord(event.unsafeHandle, b.stream.unsafeHandle),
        raw.cudaDeviceEnablePeerAccess(2, 0),
        raw.cudaIpcOpenMemHandle(new BigUint64Array(1), handle, 1),
        raw.cudaFree(readAddress((out) => raw.cudaMalloc(out, 8)) + 1),
        raw.cudaSetDevice(4),
      ];
      assert(!statuses.includes(0), String(statuses));
    };
    const options = onDouble({ DOUBLE_NO_PEERS: "1-2" });
    const { status, stderr } = await runAlone(script, options);
    expect([status, stderr.match(/^double: /gm).length]).toEqual([0, 7]);
  });
});

needs("double", "several GPUs in one process", () => {
  full.test.each([
    [[2, 0, 3], "ipc"],
    [[1, 1, 3, 3], "ipc"],
    [[3, 1, 2], "nccl"],
    [[0, 1], "auto"],
  ])("run every collective as %j over %s, and touch no other GPU", async (members, transport) => {
    const script = async ({ members, transport, settings }) => {
      using gpus = await DeviceGroup.open(members, { transport, timeout: 60_000 });
      assert.equal(gpus.transport, transport === "auto" ? "nccl" : transport);
      assert((await sweepGroup(gpus, settings)) > 100);
      assert.equal(
        touchedGpus(),
        members.reduce((mask, gpu) => mask | (1 << gpu), 0),
      );
    };
    await passAlone(script, onDouble({}, { members, transport, settings: BRIEF }));
  });

  test("keep an array that is closed inside an NCCL group until the group's work has finished", async () => {
    const script = async () => {
      const comms = await NcclCommunicator.openAll([new Device(0), new Device(1)]);
      const outs = comms.map(({ device }) => device.alloc("int32", 1));
      group(() => {
        for (const [rank, comm] of comms.entries()) {
          using x = upload(comm.device, Int32Array.of(rank + 1));
          comm.allReduce(x, { out: outs[rank] });
        }
      });
      assert.deepEqual(
        outs.map((out) => out.read()[0]),
        [3, 3],
      );
    };
    await passAlone(script, onDouble());
  });

  test("order copies and events across GPUs, and reach a peer's memory only once access is on", async () => {
    const script = async () => {
      using a = new Device(0);
      using b = new Device(1);
      using c = new Device(2);
      const [x, y, z] = [a, b, c].map((device) => device.alloc("int32", 100));
      slowFill(a)(x, 7, 100);
      y.copyFrom(x);
      const add = adder(b);
      assertFails(() => add(x, 1), "usage", /on GPU 1 or an enabled peer/);
      b.enablePeerAccess(a);
      b.enablePeerAccess(a);
      add(x, 1);
      c.stream.waitFor(b.createEvent().record());
      z.copyFrom(x);
      assert.deepEqual(
        [z, y, x].map((array) => array.read()[99]),
        [8, 7, 8],
      );
      assertFails(() => a.createEvent().record(b.stream), "usage", /another Device/);
      assertFails(() => a.createEvent().record().since(b.createEvent().record()), "usage", /on one GPU/);
      assertFails(() => b.importArray(x.export()), "usage", /from GPU 0. Open it on the same GPU/);
      await assertRejects(
        DeviceGroup.open([0, 2], { transport: "ipc" }),
        "unavailable",
        /GPU 0 has no peer access to GPU 2/,
      );
    };
    await passAlone(script, onDouble({ DOUBLE_NO_PEERS: "0-2" }));
  });
});

onGpus("a DeviceGroup", (gpus) => {
  test("splits, pairs sends with receives, and meets at a barrier", async () => {
    const script = async () => {
      using all = await DeviceGroup.open(
        [0, 1, 2, 3].map((gpu) => gpu % Device.count()),
        { transport: "ipc" },
      );
      const xs = all.devices.map((device, rank) => upload(device, Int32Array.of(rank, 10 * rank)));
      const [even, none, again, alone] = all.split([5, null, 5, -1], [1, 0, 0, 0]);
      assert.deepEqual([none, again === even, alone.size, even.devices[0] === all.devices[2]], [null, true, 1, true]);
      even.broadcast([xs[2], xs[0]]);
      even.close();
      all.barrier();
      const both = all.devices[3].alloc("int32", 8);
      await all.async.gather(xs, both, { root: 3 });
      assert.deepEqual([...both.read()], [2, 20, 1, 10, 2, 20, 3, 30]);

      all.group(() => {
        all.recv(xs[0], 3);
        all.send(xs[3], 0);
      });
      assert.deepEqual([...xs[0].read()], [3, 30]);
      assertFails(() => all.send(xs[0], 1), "usage", /inside group/);
      assertFails(
        () => all.group(() => all.send(xs[0], 1)),
        "usage",
        /From member 0 to member 1 there are 1 sends, but 0 receives/,
      );
      assertFails(() => all.sendRecv(xs, [1, 0, 2, 3], xs, [1, 0, 2, 3]), "usage", /overlaps/);
      assertFails(() => all.split([0, 0, 0.5, 0]), "usage", /integers/);
      all.close();
      assertFails(() => alone.synchronize(), "usage", /closed/);
    };
    await passAlone(script, { env: gpus(4) });
  });
});

needs("double", "a rank's GPU", () => {
  const report = async ({ rank, visible, options }) => {
    if (visible) process.env.CUDA_VISIBLE_DEVICES = visible[rank];
    using comm = await init(options);
    using reversed = comm.split(0, -rank);
    const x = upload(reversed.gpu, Int32Array.of(rank + 1));
    comm.allReduce(x);
    console.log(`${comm.gpu.ordinal} of ${comm.gpu.pciBusId.slice(5, 7)}, ${comm.transports.gpu}, ${x.read()[0]}`);
  };
  const UUID = "GPU-00000000-0000-0000-0000-000000000002";

  test.each([
    ["all are visible", {}, {}, ["0 of 10, nccl, 3", "1 of 11, nccl, 3"]],
    ["some are, in another order", { CUDA_VISIBLE_DEVICES: "3,1" }, {}, ["0 of 13, nccl, 3", "1 of 11, nccl, 3"]],
    ["one is named by its UUID", { CUDA_VISIBLE_DEVICES: UUID }, {}, ["0 of 12, ipc, 3", "0 of 12, ipc, 3"]],
    [
      "each task is bound to one, from the script",
      {},
      { visible: ["2", "3"] },
      ["0 of 12, nccl, 3", "0 of 13, nccl, 3"],
    ],
    ["the option names one", {}, { options: { device: 3 } }, ["3 of 13, ipc, 3", "3 of 13, ipc, 3"]],
  ])("is chosen well when %s", async (_, settings, data, expected) => {
    expect(sortedLines(await passJob(2, report, onDouble(settings, data)))).toEqual(expected);
  });

  onNvidia(test)("is missing only when it is asked for, and cannot be changed late", async () => {
    const script = async () => {
      using comm = await init();
      comm.barrier();
      assertFails(() => comm.gpu, "unavailable", /No GPU is visible/);
      process.env.CUDA_VISIBLE_DEVICES = "0";
      assertFails(() => comm.gpu, "usage", /CUDA_VISIBLE_DEVICES was changed after CUDA had started/);
    };
    await passJob(2, script, onDouble({ CUDA_VISIBLE_DEVICES: "" }));
  });

  onNvidia(full.test).each([
    [
      "an old NCCL on a shared GPU",
      "nccl",
      { DOUBLE_GPUS: "2", DOUBLE_NCCL: "22803" },
      "NCCL 2.28.3 cannot run ranks 0, 2 on a shared GPU",
      [0, 2],
      "ipc",
    ],
    [
      "an NCCL that may not share a GPU",
      "nccl",
      { DOUBLE_GPUS: "2", NCCL_MULTI_RANK_GPU_ENABLE: "false" },
      "unset NCCL_MULTI_RANK_GPU_ENABLE",
      [0, 2],
      "ipc",
    ],
    [
      "NCCLs of different versions",
      "nccl",
      { ODD_NCCL: "22803" },
      "Rank 0 has NCCL 2.32.3, but rank 1 has 2.28.3",
      [0, 1],
      "ipc",
    ],
    ["GPUs without peer access", "ipc", { DOUBLE_NO_PEERS: "1-2" }, "rank 1's GPU lacks to rank 2's", [1, 2], "nccl"],
    ["an NCCL that is too old", "nccl", { DOUBLE_NCCL: "21605" }, "NCCL 2.16.5 is too old", [], "ipc"],
    ["both", "ipc", { DOUBLE_NO_PEERS: "1-2", ODD_NCCL: "22803" }, "needs peer access", [1, 2], "staged"],
  ])(
    "with %s, asking for %s names the ranks, and auto finds a way",
    async (_, transport, settings, message, ranks, fallback) => {
      const script = async ({ rank, transport, message, ranks, fallback }) => {
        if (rank === 1 && process.env.ODD_NCCL)
          (await import("../../ffi")).libc.raw.setenv("DOUBLE_NCCL", process.env.ODD_NCCL, 1);
        using named = await init({ transport });
        assert.deepEqual(
          assertFails(() => named.allReduce(named.gpu.alloc("int32", 1)), "unavailable", new RegExp(message)).ranks,
          ranks,
        );
        named.barrier();
        using comm = await init();
        const x = upload(comm.gpu, Int32Array.of(rank));
        comm.allReduce(x);
        assert.deepEqual([x.read()[0], comm.transports.gpu], [3, fallback]);
      };
      await passJob(3, script, onDouble(settings, { transport, message, ranks, fallback }));
    },
  );

  onNvidia(test)("an empty NCCL_MULTI_RANK_GPU_ENABLE counts as unset", async () => {
    const script = async ({ rank }) => {
      using comm = await init({ transport: "nccl" });
      const x = upload(comm.gpu, Int32Array.of(rank + 1));
      comm.allReduce(x);
      assert.equal(x.read()[0], 3);
    };
    await passJob(2, script, onDouble({ DOUBLE_GPUS: "1", NCCL_MULTI_RANK_GPU_ENABLE: "" }));
  });

  test("a setting for NCCL that comes too late gets a note", async () => {
    const script = async () => {
      for (const level of ["WARN", "WARN", "INFO"]) {
        process.env.NCCL_DEBUG = level;
        (await DeviceGroup.open([0, 1])).close();
      }
    };
    const { stderr } = await runAlone(script, onDouble());
    expect(stderr).toBe("bunccl: NCCL_DEBUG changed after NCCL had started, which may be too late to take effect.\n");
  });
});
