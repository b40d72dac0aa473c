import { expect, setDefaultTimeout, test } from "bun:test";
import { Device } from "bunccl";
import { group, NcclCommunicator } from "bunccl/nccl";
import { doubleEnvironment } from "../support/double";
import { upload } from "../support/gpu";
import { full, needs, ON_LOOPBACK } from "../support/needs";
import { passAlone, passJob } from "../support/processes";
import { assertFails, assertRejects } from "../support/reference";

setDefaultTimeout(120_000);

full.needs("nccl", "an NcclCommunicator", () => {
  test("runs every call between two processes, and aborts when its peer stops calling", async () => {
    await passJob(
      2,
      async ({ rank }) => {
        // Any NCCL lets two machines use "the same" GPU, and joins them through sockets.
        process.env.NCCL_HOSTID = `host${rank}`;
        using host = await init();
        using gpu = new Device(0);
        const id = rank === 0 ? NcclCommunicator.uniqueId() : new Uint8Array(128);
        host.broadcast(id);
        using comm = await NcclCommunicator.open(gpu, { id, rank, size: 2, timeout: 8000 });

        const inputs = inputsOf("int32", 2000, 2);
        const [sum, peer] = [reduced("int32", "sum", inputs), 1 - rank];
        const x = upload(gpu, inputs[rank]);
        const result = (length, call) => {
          using out = gpu.alloc("int32", length).fillBytes(0xa5);
          call(out);
          return out.read();
        };
        assertSameBits(
          result(2000, (out) => comm.allReduce(x, { out })),
          sum,
        );
        assertSameBits(
          result(2000, (out) => comm.broadcast(x, { out, root: 1 })),
          inputs[1],
        );
        const atRoot = result(2000, (out) => comm.reduce(x, { out, root: 1, op: "max" }));
        if (rank === 1) assertSameBits(atRoot, reduced("int32", "max", inputs));
        assertSameBits(
          result(4000, (out) => comm.allGather(x, out)),
          Int32Array.of(...inputs[0], ...inputs[1]),
        );
        assertSameBits(
          result(1000, (out) => comm.reduceScatter(x, out)),
          sum.subarray(1000 * rank, 1000 * rank + 1000),
        );
        const swap = (out) =>
          group(() => {
            comm.send(x, peer);
            comm.recv(out, peer);
          });
        assertSameBits(result(2000, swap), inputs[peer]);

        if (rank === 0) {
          comm.allReduce(x);
          assertFails(() => x.read(), "timeout", /rank 0 waited 8000 ms/);
          assertFails(() => comm.allReduce(x), "timeout", /aborted/);
          comm.close();
          assert.equal(gpu.alloc("int8", 1).read()[0], 0);
        }
        host.barrier();
        if (rank === 1) comm.abort();
      },
      { env: ON_LOOPBACK },
    );
  });

  test("gives up on a peer that never joins", async () => {
    await passAlone(
      async () => {
        using gpu = new Device(0);
        const options = { id: NcclCommunicator.uniqueId(), rank: 0, size: 2, timeout: 1000 };
        await assertRejects(NcclCommunicator.open(gpu, options), "timeout", /waited 1000 ms/);
      },
      { env: ON_LOOPBACK },
    );
  });

  test("refuses misuse, and ends a group whatever happens in it", async () => {
    using gpu = new Device(0);
    await assertRejects(NcclCommunicator.open(gpu, { id: new Uint8Array(3), rank: 0, size: 1 }), "usage", /128 bytes/);
    const [comm] = await NcclCommunicator.openAll([gpu]);
    const x = upload(gpu, Float32Array.of(1, 2, 3, 4));
    for (const [action, message] of [
      [() => comm.allReduce(new Float32Array(4)), /must be a DeviceArray/],
      [() => comm.allReduce(gpu.alloc("int16", 4)), /[NR]CCL cannot reduce int16/],
      [() => comm.allReduce(gpu.alloc("int32", 4), { op: "xor" }), /NCCL has no operator "xor"/],
      [() => comm.allReduce(x, { out: x.subarray(1) }), /overlaps|length/],
      [() => comm.broadcast(x, { root: 1 }), /root 1 is out of range/],
      [() => comm.allGather(x, gpu.alloc("float32", 5)), /out has length 5/],
      [() => comm.send(x, 1), /peer 1 is out of range/],
      [() => group(async () => {}), /synchronous/],
      [() => group(() => Promise.resolve()), /synchronous/],
      [() => group(() => group(() => comm.allReduce(x, { op: "mean" }))), /Unknown operator/],
    ]) {
      assertFails(action, "usage", message);
    }
    const out = gpu.alloc("float32", 4);
    comm.allReduce(x, { out });
    expect([...out.read()]).toEqual([1, 2, 3, 4]);
    comm.close();
    assertFails(() => comm.allReduce(x), "usage", /closed/);
  });
});

needs("double", "NcclCommunicators that are opened at once", () => {
  test("open in the order asked for", async () => {
    const body = async () => {
      using gpu = new Device(0);
      const order = [];
      const open = () => NcclCommunicator.open(gpu, { id: NcclCommunicator.uniqueId(), rank: 0, size: 1 });
      await Promise.all(Array.from({ length: 8 }, (_, i) => open().then(() => order.push(i))));
      console.log(order.join(""));
    };
    expect(await passAlone(body, { env: doubleEnvironment() })).toBe("01234567\n");
  });
});
