// A GPU call returns before the peers have made theirs. Ranks hold each other back through a second communicator.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { apart, full, has, onGpus } from "../support/needs";
import { runApart } from "../support/network";
import { expectSuccess, keepGoing, passJob } from "../support/processes";

setDefaultTimeout(120_000);

onGpus("a host that runs ahead", (gpus, isReal) => {
  const routes = [
    ["ipc on one GPU", { transport: "ipc" }, 1],
    ...(isReal && !has("two-gpus") ? [] : [["ipc on a GPU each", { transport: "ipc" }, 3]]),
    ["nccl", { transport: "nccl" }, 3],
    ["nccl between machines", { transport: "nccl", machines: [0, 1, 1] }, 3],
  ];

  describe.each(routes)("over %s", (_, route, count) => {
    const size = isReal && !route.machines ? 2 : 3;
    /** What the ranks print. A launcher would put them all on its own machine. */
    async function outputOf(body, { kills = false } = {}) {
      const script = apart(body);
      const options = { data: route, env: gpus(count) };
      if (!route.machines)
        return kills ? (await keepGoing(size, script, options)).stdout : passJob(size, script, options);
      const ranks = await runApart(route.machines, script, options);
      return ranks.map(kills ? ({ stdout }) => stdout : expectSuccess).join("");
    }

    test("makes 16 calls before its peers make any, and then waits for them", async () => {
      const script = async ({ rank, transport }) => {
        using side = await init();
        using comm = await init({ transport });
        const { from, poisoned } = arraysOf(comm, "gpu");
        const xs = Array.from({ length: 17 }, (_, seed) => [from(rank, 500, seed), poisoned(500)]);
        comm.allReduce(poisoned(500));
        comm.gpu.synchronize();
        if (rank > 0) side.barrier();
        for (const [x, out] of xs.slice(0, 16)) comm.allReduce(x, { out });
        if (rank === 0) assert.equal(comm.gpu.stream.idle, false);
        if (rank === 0) side.barrier();
        comm.allReduce(xs[16][0], { out: xs[16][1] });
        for (const [seed, [, out]] of xs.entries()) assertSameBits(out.read(), int32Sum(500, comm.size, seed));

        comm.context.control.watchdog.timeout = 500;
        let calls = 0;
        const flood = () => {
          for (; ; calls++) comm.allReduce(xs[0][0]);
        };
        if (rank === 0) assertFails(flood, "timeout", /rank.* in call 19, allReduce\(500 × int32 on the GPU/);
        assert.equal(calls, rank === 0 ? 16 : 0);
        side.barrier();
      };
      await outputOf(script);
    });

    full.test("hears of a mismatch before any result, and no kernel leaves its buffers", async () => {
      const script = async ({ rank, transport }) => {
        using side = await init();
        const ways = {
          read: (out) => out.read(),
          idle: ({ device }) => {
            while (!device.stream.idle);
          },
          event: ({ device }) => {
            for (const event = device.createEvent().record(); !event.done; );
          },
          pinned: (out) => {
            const host = out.device.allocPinned("int32", out.length);
            out.copyTo(host);
            host.synchronize();
          },
          promise: ({ device }) => device.stream.finished(),
          close: (_, comm) => comm.close(),
        };
        for (const [way, look] of Object.entries(ways)) {
          using comm = await init({ transport, device: side.gpu });
          const [x, out] = [0, 1].map(() => guardedArray(comm.gpu, "int32", rank === 0 ? 100 : 3000, 1));
          // A root that only sends finishes without its peers, and must still not seem to have succeeded.
          const call = (length) =>
            comm[way === "idle" ? "broadcast" : "allReduce"](x.view.subarray(0, length), {
              out: out.view.subarray(0, length),
            });
          call(100);
          comm.gpu.synchronize();
          if (rank > 0) side.barrier();
          const disagree = async () => {
            call();
            if (rank === 0) side.barrier();
            await look(out.view, comm);
          };
          await assertRejects(disagree(), "mismatch", /call 2:(?=.*rank 0 called \w+\(100 ×).*3000 ×/s);
          comm.close();
          for (const { collect } of [x, out]) collect();
        }
      };
      await outputOf(script);
    });

    full.test("lets a late peer finish after the root has closed", async () => {
      const script = async ({ rank, transport }) => {
        using comm = await init({ transport });
        const x = arraysOf(comm, "gpu").from(rank, 500);
        comm.broadcast(x.subarray(0, 0));
        comm.broadcast(arraysOf(comm, "gpu").poisoned(500));
        comm.gpu.synchronize();
        if (rank === 0) return comm.broadcast(x);
        await Bun.sleep(100 * rank);
        await comm.async.broadcast(x);
        assertSameBits(x.read(), inputOf("int32", 500, 0));
      };
      await outputOf(script);
    });

    full.test("keeps an asynchronous call off the stream until its peers have made it", async () => {
      const script = async ({ rank, transport }) => {
        using side = await init();
        using comm = await init({ transport });
        const { from } = arraysOf(comm, "gpu");
        const [x, other] = [from(rank, 500), from(7, 500)];
        comm.allReduce(from(0, 500));
        if (rank > 0) side.barrier();
        const pending = comm.async.allReduce(x);
        assertSameBits(other.read(), inputOf("int32", 500, 7));
        if (rank === 0) side.barrier();
        await pending;
        assertSameBits(x.read(), int32Sum(500, comm.size));
      };
      await outputOf(script);
    });

    full.test("notices a peer that dies without calling, even as it loads a kernel", async () => {
      const script = async ({ rank, transport }) => {
        const side = await init();
        using comm = await init({ transport });
        const x = comm.gpu.alloc("int32", 500);
        comm.allReduce(x);
        x.read();
        if (rank === 0) comm.allReduce(x);
        side.barrier();
        if (rank === comm.size - 1) killSelf();
        const goOn = () => {
          if (rank === 0) adder(comm.gpu);
          else comm.allReduce(x);
          x.read();
        };
        console.log(assertFails(goOn, "peer-lost", /Lost rank/).ranks.join());
      };
      expect(await outputOf(script, { kills: true })).toBe(`${size - 1}\n`.repeat(size - 1));
    });

    full.test(
      "is told that its peers never called, by close() or before another communicator gets the result",
      async () => {
        const script = async ({ rank, transport }) => {
          using side = await init({ transport });
          const x = arraysOf(side, "gpu").from(rank, 500);
          const uses = [
            (comm) => comm.close(),
            () => side.broadcast(x),
            () => side.send(x, 1),
            () => side.async.broadcast(x),
          ];
          for (const use of uses) {
            using comm = side.split(0);
            comm.allReduce(x);
            x.read();
            if (rank === 0) comm.allReduce(x);
            side.barrier();
            if (rank === 0) await assertRejects((async () => use(comm))(), "peer-lost", /closed its communicator/);
          }
          side.allReduce(x.write(inputOf("int32", 500, rank)));
          assertSameBits(x.read(), int32Sum(500, side.size));
        };
        await outputOf(script);
      },
    );

    if (route.machines) return;
    full.test("can shrink before it has heard of the death", async () => {
      const script = async ({ rank, transport }) => {
        const side = await init();
        using comm = await init({ transport });
        const x = comm.gpu.alloc("int32", 500);
        comm.allReduce(x);
        x.read();
        if (rank === 0) comm.allReduce(x);
        side.barrier();
        if (rank === comm.size - 1) await Bun.sleep(200).then(killSelf);
        using rest = comm.shrink();
        rest.allReduce(x.write(inputOf("int32", 500, rank)));
        assertSameBits(x.read(), int32Sum(500, rest.size));
        console.log(rest.size);
      };
      expect(await outputOf(script, { kills: true })).toBe(`${size - 1}\n`.repeat(size - 1));
    });
  });

  full.test.each([true, false])(
    "recovers from a death that a split ran ahead of, closing it first: %p",
    async (closes) => {
      const script = async ({ rank, closes }) => {
        using comm = await init({ transport: "ipc" });
        using pair = comm.split(rank % 2);
        const x = comm.gpu.alloc("int32", 500);
        pair.allReduce(x);
        x.read();
        if (rank === 0) pair.allReduce(x);
        comm.barrier();
        if (rank === 2) killSelf();
        assertFails(() => comm.barrier(), "peer-lost", /Lost rank 2/);
        if (closes) pair.close();
        using rest = comm.shrink();
        rest.allReduce(x.write(inputOf("int32", 500, rank)));
        assertSameBits(x.read(), int32Sum(500, 2));
        console.log(rest.size);
      };
      const { stdout, stderr, status } = await keepGoing(3, script, { data: { closes }, env: gpus(1) });
      expect({ stdout, status }, stderr).toEqual({ stdout: "2\n2\n", status: 0 });
    },
  );

  if (!isReal)
    full.test("does not spend a short timeout on NCCL's clearing up", async () => {
      const script = async ({ rank }) => {
        for (const timeout of [60_000, 1900]) {
          using comm = await init({ transport: "nccl", timeout });
          const x = arraysOf(comm, "gpu").from(rank, 500);
          comm.allReduce(x);
          assertSameBits(x.read(), int32Sum(500, 2));
        }
      };
      await passJob(2, script, { env: { ...gpus(2), DOUBLE_DESTROY_MS: "2500" } });
    });

  full.test("sends short messages before they are received, over ipc", async () => {
    const script = async ({ rank }) => {
      using comm = await init({ transport: "ipc" });
      const { from, poisoned } = arraysOf(comm, "gpu");
      const streams = [comm.gpu.stream, comm.gpu.createStream()];
      const lengths = Array.from({ length: 41 }, (_, i) => [1000, 3, 131_072, 131_073][i < 5 ? 0 : i % 4]);
      const xs = lengths.map((length, seed) => (rank === 0 ? from(0, length, seed) : poisoned(length)));
      for (const [i, x] of xs.entries()) {
        // The first sets the way up. The next four are all sent before the barrier, and received after it.
        if (i === (rank === 0 ? 5 : 1)) comm.barrier();
        const calls = i > 5 && (i + rank) % 3 === 0 ? comm.async : comm;
        await calls[rank === 0 ? "send" : "recv"](x, 1 - rank, { stream: streams[i % 5 === 0 ? 1 : 0] });
      }
      for (const [seed, x] of xs.entries()) assertSameBits(x.read(), inputOf("int32", x.length, 0, { seed }));
    };
    await passJob(2, script, { env: gpus(1) });
  });
});
