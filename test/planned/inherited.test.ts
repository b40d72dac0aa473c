// What a split keeps of a group's plans, and what explain() says of a plan's transport.
import { setDefaultTimeout, test } from "bun:test";
import { doubleEnvironment } from "../support/double";
import { has, needs } from "../support/needs";
import { passAlone, passJob } from "../support/processes";

setDefaultTimeout(120_000);

needs("full", "plans on GPUs", () =>
  needs("double", "on the double", () => {
    test.each([[{ algorithm: "planned", topology: "dgx1-v100" }], [{ rehearse: true, topology: "dgx1-v100" }]])(
      "are kept by a split of a DeviceGroup with %j",
      async (options) => {
        const body = async ({ options }) => {
          using gpus = await DeviceGroup.open([0, 1, 2, 3], options);
          const [alone, three] = gpus.split([0, 1, 1, 1], [0, 2, 1, 0]);
          assert.equal(alone.explain().algorithm, "direct");
          const [pair] = three.split([0, 0, null]);
          for (const [part, numbers] of [
            [three, [3, 2, 1]],
            [pair, [3, 2]],
          ]) {
            const { algorithm, schedule } = part.explain("allReduce");
            assert.deepEqual([algorithm, schedule?.gpus], ["planned", numbers]);
            const inputs = inputsOf("int32", 5000, part.size);
            const xs = uploadEach(part, inputs);
            part.allReduce(xs);
            for (const x of xs) assertSameBits(x.read(), reduced("int32", "sum", inputs));
            assert(part.traffic().length > 0);
          }
        };
        await passAlone(body, { env: doubleEnvironment(), data: { options } });
      },
    );

    test.each([
      ["auto", {}, has("nvidia") ? "ipc" : "nccl"],
      ["auto", { DOUBLE_NO_PEERS: "0-1" }, "nccl"],
      ["shm", {}, "staged"],
    ])("over %s with %j are explained as going by %s", async (transport, more, expected) => {
      const body = async ({ rank, transport, expected }) => {
        using comm = await init({ transport, algorithm: "planned" });
        const explained = () => comm.explain("allReduce", { on: "gpu" });
        assert.equal(explained().transport, undefined);
        const x = upload(comm.gpu, Int32Array.of(rank + 1));
        comm.allReduce(x);
        assert.deepEqual([x.read()[0], explained().algorithm, explained().transport], [3, "planned", expected]);
      };
      await passJob(2, body, { env: doubleEnvironment(more), data: { transport, expected } });
    });
  }),
);
