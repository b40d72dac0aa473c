import { expect, setDefaultTimeout, test } from "bun:test";
import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { full } from "../support/needs";
import { onMachines } from "../support/network";
import { expectSuccess, finish, newFolder, run, scriptOf, sortedLines, start } from "../support/processes";

setDefaultTimeout(120_000);

const greet = async () => {
  using comm = await init({ timeout: 30_000 });
  console.log(comm.allGatherValues(process.env.NAME ?? comm.rank).join());
};

const variables = (settings) => Object.fromEntries(settings.split(" ").map((setting) => setting.split("=")));

/** Runs rank r on machine r, with the variables that `settings[r]` adds. */
function onePerMachine(settings, before = "") {
  const commands = settings.map((own, rank) => [
    rank,
    ...["sh", "-c", `${before}\nexec "$@"`.replaceAll("#", `${rank + 1}`), "sh"],
    ...`env RANK=${rank} WORLD_SIZE=${settings.length} MASTER_PORT=29500 ${own}`.split(" "),
    process.execPath,
    scriptOf(greet),
  ]);
  return onMachines(settings.length, commands);
}

full.needs("netns", "MASTER_ADDR", () => {
  test("may be an IPv6 address in brackets", async () => {
    const result = await onePerMachine(Array(2).fill("MASTER_ADDR=[fd77::1]"), "ip addr add fd77::#/64 dev eth0 nodad");
    expect(expectSuccess(result)).toBe("0,1\n0,1\n");
  });

  test("may be localhost on rank 0 alone", async () => {
    expect(expectSuccess(await onePerMachine(["MASTER_ADDR=localhost", "MASTER_ADDR=host0"]))).toBe("0,1\n0,1\n");
  });
});

full.describe("a rank that has joined at the rendezvous", () => {
  const LAUNCHERS = {
    torchrun: (rank, id) => `RANK=${rank} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 TORCHELASTIC_RUN_ID=${id}`,
    srun: (rank, id) => `SLURM_PROCID=${rank} SLURM_NTASKS=2 SLURM_NNODES=1 SLURM_STEP_ID=0 SLURM_JOB_ID=${id}`,
  };

  test.each(Object.keys(LAUNCHERS))("under %s keeps its Workers and children out", async (launcher) => {
    const other = scriptOf(async () => {
      const outcome = await init({ timeout: 5000 }).then(
        () => "joined",
        (error) => error.code,
      );
      if (Bun.isMainThread) console.log(outcome);
      else postMessage(outcome);
    });
    const body = async ({ other }) => {
      using comm = await init();
      const thread = await new Promise((resolve) => (new Worker(other).onmessage = ({ data }) => resolve(data)));
      const child = Bun.spawnSync([process.execPath, other]).stdout.toString().trim();
      console.log(thread, child, comm.allGatherValues(comm.rank).join());
    };
    const [id, script] = [crypto.randomUUID(), scriptOf(body, { other })];
    const ranks = [0, 1].map((rank) =>
      run([process.execPath, script], { env: variables(LAUNCHERS[launcher](rank, id)) }),
    );
    expect((await Promise.all(ranks)).map((rank) => expectSuccess(rank))).toEqual(Array(2).fill("usage usage 0,1\n"));
  });
});

full.describe("ranks with torchrun's variables", () => {
  /** A new job of three agents, each with one rank. Returns a function that starts a rank. */
  function newJob() {
    const job = `WORLD_SIZE=3 LOCAL_RANK=0 MASTER_ADDR=127.0.0.1 TORCHELASTIC_RUN_ID=${crypto.randomUUID()}`;
    return (rank, count, body = greet, env = {}) => {
      const own = `RANK=${rank} TORCHELASTIC_RESTART_COUNT=${count} NAME=${rank}.${count}`;
      return start([process.execPath, scriptOf(body)], { env: { ...variables(`${job} ${own}`), ...env } });
    };
  }

  const outputsOf = (ranks) => Promise.all(ranks.map(async (rank) => expectSuccess(await finish(rank))));

  test("join though their restart counts differ, and keep out one that its own agent has replaced", async () => {
    const rank = newJob();
    const [stale, first, second] = [rank(1, 0), rank(0, 2), rank(1, 1)];
    const { status, stderr } = await finish(stale);
    expect([status, stderr]).toEqual([1, expect.stringMatching(/Rank 1 cannot join.*left over from an attempt/)]);
    expect(await outputsOf([first, second, rank(2, 0)])).toEqual(Array(3).fill("0.2,1.1,2.0\n"));
  });

  test("pass by the rendezvous of an attempt whose rank 0 still runs", async () => {
    const rank = newJob();
    const stay = async ({ rank }) => {
      await init();
      console.log("joined");
      if (rank === 0) await Bun.sleep(100_000);
    };
    await using leftOver = rank(0, 0, stay);
    await outputsOf([rank(1, 0, stay), rank(2, 0, stay)]);
    expect(await outputsOf([rank(1, 1), rank(2, 0), rank(0, 0)])).toEqual(Array(3).fill("0.0,1.1,2.0\n"));
    expect(leftOver.exitCode).toBe(null);
  });

  test("stop waiting once their agent has begun another attempt", async () => {
    const logs = newFolder();
    const waiting = newJob()(0, 3, greet, { TORCHELASTIC_ERROR_FILE: join(logs, "attempt_3/0/error.json") });
    mkdirSync(join(logs, "attempt_4"));
    expect((await finish(waiting)).stderr).toMatch(/Rank 0 cannot join: it is left over from an attempt/);
  });

  test("say within seconds that other machines cannot reach a loopback address", async () => {
    await using waiting = newJob()(0, 0);
    const { value } = await waiting.stderr.getReader().read();
    expect(Buffer.from(value).toString()).toMatch(/MASTER_ADDR=127.0.0.1, which only this machine can reach/);
  });
});

full.needs("torchrun", "torchrun itself", () => {
  /** The first attempt fails in the last rank, while the others are busy. */
  const failOnce = async ({ rank, mark }) => {
    const isFirst = !(await Bun.file(mark).exists());
    using comm = await init({ timeout: 30_000 });
    const counts = comm.allGatherValues(process.env.TORCHELASTIC_RESTART_COUNT);
    if (!isFirst) return void console.log(`counts ${counts.sort()}`);
    if (rank < comm.size - 1) await Bun.sleep(100_000);
    await Bun.write(mark, "");
    process.exit(1);
  };
  const command = (flags) => {
    const script = scriptOf(failOnce, { mark: join(newFolder(), "failed") });
    return (more = "") => [
      "torchrun",
      ...`${flags} ${more}`.trim().split(" "),
      "--no-python",
      process.execPath,
      script,
    ];
  };

  test("restarts the ranks of one machine", async () => {
    const result = await run(command("--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1")());
    expect(sortedLines(expectSuccess(result))).toEqual(Array(2).fill("counts 1,1"));
  });

  full.needs("netns", "with two agents", () => {
    test("regroups after a restart that only one of them counts", async () => {
      const agent = command(
        "--nnodes 2 --nproc-per-node 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint 10.77.0.1:29400",
      );
      const own = (node) => `--local-addr 10.77.0.${node + 1} --rdzv-conf is_host=${node === 0}`;
      const result = await onMachines(
        2,
        [0, 1].map((node) => [node, ...agent(own(node))]),
      );
      expect(sortedLines(expectSuccess(result))).toEqual(Array(4).fill("counts 0,0,1,1"));
    });
  });
});
