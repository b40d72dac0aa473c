// NcclCommunicator.joinTorch, with the double as NCCL. The stores are a real PyTorch's, except where one misbehaves.
import { expect, setDefaultTimeout, test } from "bun:test";
import { join } from "node:path";
import { doubleEnvironment } from "../support/double";
import { full, needs, onNvidia, torchPython } from "../support/needs";
import { expectSuccess, freePort, passAlone, run, scriptOf, sortedLines, start, torchrun } from "../support/processes";
import { ON_DOUBLE } from "./support";

setDefaultTimeout(120_000);

/** What rank.py does. Each digit of a sum comes from one rank. */
const addUp = async ({ failsOnce }) => {
  using gpu = new Device(Number(process.env.RANK));
  using comm = await NcclCommunicator.joinTorch(gpu, { timeout: 90_000 });
  const x = upload(
    gpu,
    Float32Array.of(1, 2, 3).map((value) => value * 10 ** comm.rank),
  );
  const out = gpu.alloc("float32", 3).fillBytes(0xa5);
  comm.allReduce(x, { out });
  const sums = out.read().join();
  if (failsOnce && process.env.TORCHELASTIC_RESTART_COUNT === "0") process.exit(1);
  console.log(`${comm.rank}: ${sums}`);
};

const reportFailure = async ({ timeout }) => {
  const { code, message, ranks } = await NcclCommunicator.joinTorch(new Device(0), { timeout }).catch((error) => error);
  console.log(JSON.stringify({ code, message, ranks }));
};

const onDouble = (settings) => doubleEnvironment({ DOUBLE_GPUS: "3", ...settings });
const placeAt = (port, rank = 1) => ({
  RANK: `${rank}`,
  WORLD_SIZE: "2",
  MASTER_ADDR: "127.0.0.1",
  MASTER_PORT: `${port}`,
});
const failureOf = async (settings, timeout = 90_000) =>
  JSON.parse(await passAlone(reportFailure, { env: onDouble(settings), data: { timeout } }));
const failure = (code, message, ranks = []) => ({ code, message: expect.stringMatching(message), ranks });
const pythonRank = (init) => [torchPython(), ON_DOUBLE, join(import.meta.dir, "rank.py"), init];

needs("double", "joinTorch", () => {
  test("refuses arguments and jobs that cannot work, before it connects", async () => {
    const body = async ({ place }) => {
      const gpu = new Device(0);
      await assertRejects(NcclCommunicator.joinTorch(0), "usage", /first argument must be a Device/);
      await assertRejects(NcclCommunicator.joinTorch(gpu, { rank: 1 }), "usage", /no option "rank"/);
      await assertRejects(NcclCommunicator.joinTorch(gpu, { timeout: 0 }), "usage", /timeout must be above 0/);
      for (const [name, value, code, message] of [
        ...Object.keys(place).map((name) => [name, "", "usage", new RegExp(`^${name} is not set.*torchrun`)]),
        ["RANK", "2", "usage", /RANK must be a whole number from 0 to 1, but got 2/],
        ["MASTER_PORT", "http", "usage", /MASTER_PORT must be a whole number/],
        ["RANK", "0", "unavailable", /rank 0 must run the store.*Give rank 0 to a PyTorch process/],
        ["WORLD_SIZE", "129", "unavailable", /several NCCL ids. Set TORCH_NCCL_RANKS_PER_ROOT=129/],
        ["TORCH_NCCL_RANKS_PER_ROOT", "1", "unavailable", /Set TORCH_NCCL_RANKS_PER_ROOT=2/],
        ["TORCH_DISTRIBUTED_DEBUG", "DETAIL", "unavailable", /with TORCH_DISTRIBUTED_DEBUG=DETAIL/],
        ["TORCH_DIST_USE_NCCL2", "1", "unavailable", /with TORCH_DIST_USE_NCCL2=1/],
      ]) {
        Object.assign(process.env, place, { [name]: value });
        await assertRejects(NcclCommunicator.joinTorch(gpu, { timeout: 1000 }), code, message);
        delete process.env[name];
      }
    };
    await passAlone(body, { env: onDouble(), data: { place: placeAt(freePort()) } });
  });

  const serve = (data) => Bun.listen({ hostname: "127.0.0.1", port: 0, socket: { data } });

  test("names a server that speaks another protocol", async () => {
    using server = serve((socket) => socket.write("HTTP/1.1 400 Bad Request\r\n\r\n"));
    expect(await failureOf(placeAt(server.port))).toEqual(
      failure("unavailable", /at 127.0.0.1:\d+ is of an unknown version, or is no store: it gave a wrong answer/),
    );
  });

  full.test("names a store that hangs up on its greeting", async () => {
    using server = serve((socket) => socket.end());
    expect(await failureOf(placeAt(server.port))).toEqual(failure("unavailable", /unknown version.*hangs up/));
  });

  full.test("gives up on a store that is silent, and on one that never starts", async () => {
    using server = serve(() => {});
    expect(await failureOf(placeAt(server.port), 500)).toEqual(failure("timeout", /500 ms to reach.*\(no answer\)/));
    expect(await failureOf(placeAt(freePort()), 500)).toEqual(failure("timeout", /\(Connection refused\)/));
  });

  full.needs("torchrun", "under torchrun", () => {
    /** Runs a job in which Bun has the ranks that a shell's pattern matches, and returns its lines. */
    async function mixed(size, bunRanks, init, { data, env, flags } = {}) {
      const choose = `case $RANK in ${bunRanks}) exec bun "$0";; *) exec "$@";; esac`;
      const command = ["sh", "-c", choose, scriptOf(addUp, data), ...pythonRank(init)];
      return sortedLines(expectSuccess(await torchrun(size, command, { flags, env: onDouble(env) })));
    }
    const TWO = ["0: 11,22,33", "1: 11,22,33"];
    const STANDALONE = "--standalone --local-addr 127.0.0.1";

    test("two ranks join a PyTorch that connects in its first collective", async () => {
      expect(await mixed(3, "1|2", "lazy", { flags: STANDALONE })).toEqual([0, 1, 2].map((r) => `${r}: 111,222,333`));
    });

    test("rank 0 gives PyTorch its id", async () => {
      expect(await mixed(2, "0", "eager")).toEqual(TWO);
    });

    test.each(["eager", "lazy"])("it counts in the barrier that ends a PyTorch's %s start", async (init) => {
      expect(await mixed(2, "1", init, { env: { TORCH_DIST_INIT_BARRIER: "1" } })).toEqual(TWO);
    });

    test("after a restart, it waits for the new id", async () => {
      const flags = `--master-addr 127.0.0.1 --master-port ${freePort()} --max-restarts 1`;
      // Rank 0 may have printed its line in the first attempt too.
      expect([...new Set(await mixed(2, "1", "eager", { flags, data: { failsOnce: true } }))]).toEqual(TWO);
    });
  });

  full.needs("torchrun", "with a store that rank 0 runs", () => {
    test.each([
      ["the libuv server", "1"],
      ["the older server", "0"],
    ])("it joins %s, which starts later", async (_, USE_LIBUV) => {
      const port = freePort();
      const ranks = [pythonRank("eager"), [process.execPath, scriptOf(addUp)]].map((command, rank) =>
        run(command, { env: onDouble({ ...placeAt(port, rank), USE_LIBUV }) }),
      );
      expect((await Promise.all(ranks)).map(expectSuccess)).toEqual(["0: 11,22,33\n", "1: 11,22,33\n"]);
    });

    onNvidia(test)("it names a rank that has another NCCL", async () => {
      const port = freePort();
      const python = run(pythonRank("eager"), { env: onDouble({ ...placeAt(port, 0), DOUBLE_NCCL: "22809" }) });
      expect(await failureOf({ ...placeAt(port), DOUBLE_NCCL: "23007" })).toEqual(
        failure("mismatch", /^Rank 0 has NCCL 2.28.9, but rank 1 has NCCL 2.30.7 from \/.*BUNCCL_LIBNCCL/, [0]),
      );
      await python;
    });

    /** Starts a store, which lasts as long as `code` runs. */
    async function startStore(code) {
      const script = [
        "import sys, torch.distributed as dist",
        "store = dist.TCPStore('127.0.0.1', 0, is_master=True, wait_for_workers=False)",
        "group = dist.PrefixStore('cuda/', dist.PrefixStore('0/', dist.PrefixStore('default_pg', store)))",
        "print(store.port, flush=True)",
        code,
      ];
      const child = start([torchPython(), "-c", script.join("\n")], { stdin: "pipe" });
      const { value } = await child.stdout.getReader().read();
      return Object.assign(child, { port: Number(Buffer.from(value)) });
    }

    test("it says what it waited for, if no id comes", async () => {
      await using store = await startStore("sys.stdin.read()");
      expect(await failureOf(placeAt(store.port), 5000)).toEqual(
        failure("timeout", /waited 5000 ms for rank 0 to put an NCCL id.*device_id/, [0]),
      );
    });

    test("it refuses an id of another length", async () => {
      await using store = await startStore("group.set('0', 'x' * 256); sys.stdin.read()");
      expect(await failureOf(placeAt(store.port))).toEqual(failure("unavailable", /unknown version: it has 256 bytes/));
    });

    test("it finds the id under an older agent's prefix for this attempt", async () => {
      await using store = await startStore(
        "for n in 1, 2: dist.PrefixStore(f'/worker/attempt_{n}', store).set('default_pg/0//cuda//0', 'x' * n)\nsys.stdin.read()",
      );
      const agent = { TORCHELASTIC_USE_AGENT_STORE: "True", TORCHELASTIC_RESTART_COUNT: "2" };
      expect(await failureOf({ ...placeAt(store.port), ...agent })).toEqual(failure("unavailable", /has 2 bytes at/));
    });

    test("it notices that the store has gone", async () => {
      // The rank counts itself only once it has been greeted, and that is the store's second key.
      await using store = await startStore("import time\nwhile store.num_keys() < 2: time.sleep(0.01)");
      expect(await failureOf(placeAt(store.port))).toEqual(failure("peer-lost", /^Lost PyTorch's store at/));
    });
  });
});
