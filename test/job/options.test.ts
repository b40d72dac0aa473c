// An option that a call does not have is an error, also where the call has none at all.
import { setDefaultTimeout, test } from "bun:test";
import { init } from "bunccl";
import { discoverTopology } from "bunccl/cuda";
import * as kit from "bunccl/measure";
import { group } from "bunccl/nccl";
import { Draft } from "bunccl/plan";
import { MPIS } from "../support/mpi";
import { needs, onGpus } from "../support/needs";
import { passAlone, passMpi } from "../support/processes";
import { assertRejects } from "../support/reference";

setDefaultTimeout(120_000);

test("a communicator's calls, and those that plan or report, refuse an unknown option", async () => {
  using comm = await init();
  const wrong = { patience: 5 };
  for (const call of [
    () => comm.barrier(wrong),
    () => comm.async.barrier(wrong),
    () => comm.group(() => {}, wrong),
    () => comm.async.group(() => {}, wrong),
    () => comm.allGatherValues(1, wrong),
    () => comm.alloc("int8", 1, wrong),
    () => comm.split(0, 0, wrong),
    () => comm.shrink(wrong),
    () => comm.compose(wrong),
    () => comm.traffic(wrong),
    () => group(() => {}, wrong),
    () => new Draft(2).fence(wrong),
    () => discoverTopology(wrong),
    () => new kit.Table([], wrong),
    () => kit.loadResults("none.json", wrong),
    () => kit.compareResults([], [], wrong),
    () => kit.drawCharts([], wrong),
    () => kit.renderReport([], wrong),
    () => kit.measureRankMatrix(comm, "host", wrong),
    () => kit.measureGpuMatrix([], wrong),
  ]) {
    await assertRejects(Promise.try(call), "usage", /Unknown option "patience"/);
  }
  await assertRejects(comm.async.barrier(5000), "usage", /such as { timeout }, but got 5000/);
  comm.barrier({});
});

needs("full", "an unknown option", () => {
  onGpus("to a GPU's calls", (gpus) =>
    test("is refused", async () => {
      const body = async () => {
        using members = await DeviceGroup.open([0, 0]);
        const [gpu] = members.devices;
        const xs = members.devices.map((device) => device.alloc("int8", 1));
        using graph = members.capture(() => members.allReduce(xs));
        const wrong = { on: gpu.stream };
        for (const call of [
          () => members.barrier(wrong),
          () => members.async.barrier(wrong),
          () => members.sendRecv(xs, [1, 0], xs, [1, 0], wrong),
          () => members.group(() => members.send(xs[0], 1, wrong)),
          () => members.group(() => members.recv(xs[0], 1, wrong)),
          () => members.group(() => {}, wrong),
          () => members.split([0, 0], [0, 0], wrong),
          () => members.capture(() => {}, wrong),
          () => members.synchronize(wrong),
          () => graph.launch(wrong),
          () => gpu.alloc("int8", 1, wrong),
          () => gpu.allocPinned("int8", 1, wrong),
          () => gpu.createStream(wrong),
          () => gpu.capture(() => {}, wrong),
          () => gpu.synchronize(wrong),
          () => gpu.stream.finished(wrong),
          () => xs[0].write(new Int8Array(1), wrong),
          () => xs[0].read(new Int8Array(1), wrong),
          () => kit.ncclSubject([gpu], wrong),
        ]) {
          await assertRejects(Promise.try(call), "usage", /Unknown option "on"/);
        }
      };
      await passAlone(body, { env: gpus(1) });
    }),
  );

  needs("mpi", "to bunccl/mpi", () =>
    test("is refused", () =>
      passMpi(MPIS[0], 1, () => {
        const world = MpiCommunicator.world();
        for (const call of [() => world.barrier({ timeout: 5 }), () => world.split(0, 0, { timeout: 5 })])
          assertFails(call, "usage", /Unknown option "timeout"/);
      })),
  );
});
