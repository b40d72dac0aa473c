// Work that grew with the square of a group's transfers would take these many minutes, and pass the jobs' deadline.
import { setDefaultTimeout, test } from "bun:test";
import { init } from "bunccl";
import { doubleEnvironment } from "../support/double";
import { needs } from "../support/needs";
import { passAlone, passJob } from "../support/processes";
import { assertFails } from "../support/reference";

setDefaultTimeout(120_000);

test("an overlap is found wherever it is among a group's transfers", async () => {
  using comm = await init();
  const memory = new Int8Array(100);
  const transfers = (sent, received) => () =>
    comm.group(() => {
      for (const range of sent) comm.send(memory.subarray(...range), 0);
      for (const range of received) comm.recv(memory.subarray(...range), 0);
    });
  const sent = [
    [0, 20],
    [2, 4],
    [10, 10],
  ];
  const receivedAt = (...starts) => starts.map((start, i) => [start, start + sent[i][1] - sent[i][0]]);
  for (const starts of [
    [60, 18, 90],
    [60, 79, 90],
    [19, 50, 90],
  ])
    assertFails(transfers(sent, receivedAt(...starts)), "usage", /overlaps another/);
  transfers(sent, receivedAt(22, 20, 5))();
});

needs("full", "a very large group", () => {
  test("of a communicator finishes, blocking, nested or not", async () => {
    const body = async ({ rank }) => {
      using comm = await init();
      const inputs = inputsOf("int32", 150_000, 2);
      for (const run of [(calls) => comm.group(() => comm.group(calls)), (calls) => comm.async.group(calls)]) {
        const out = new Int32Array(inputs[0].length).fill(-1);
        await run(() => {
          for (let i = 0; i < out.length; i++) comm.send(inputs[rank].subarray(i, i + 1), 1 - rank);
          for (let i = 0; i < out.length; i++) comm.recv(out.subarray(i, i + 1), 1 - rank);
        });
        assertSameBits(out, inputs[1 - rank]);
      }
    };
    await passJob(2, body);
  });

  needs("double", "on the double", () => {
    test("of a DeviceGroup finishes", async () => {
      const body = async () => {
        using gpus = await DeviceGroup.open([0, 1], { transport: "ipc" });
        const input = inputOf("int32", 100_000, 0);
        const [x, out] = gpus.devices.map((gpu) => gpu.alloc("int32", input.length).fillBytes(0xa5));
        x.write(input);
        await gpus.async.group(() => {
          for (let i = 0; i < input.length; i++) {
            gpus.send(x.subarray(i, i + 1), 1);
            gpus.recv(out.subarray(i, i + 1), 0);
          }
        });
        assertSameBits(out.read(), input);
      };
      await passAlone(body, { env: doubleEnvironment() });
    });
  });
});
