import { expect, setDefaultTimeout, test } from "bun:test";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { full } from "../support/needs";
import { onMachines } from "../support/network";
import { CLI, expectSuccess, newFolder, run, scriptOf, sortedLines, writeFile } from "../support/processes";
import { onSlurm, runStep } from "../support/slurm";

setDefaultTimeout(120_000);

/** `sbatch --wait` naps for longer and longer. */
const UNTIL_IDLE = 'while [ -n "$(squeue -h)" ]; do sleep 0.1; done';

const meet = async ({ rank }) => {
  using comm = await init();
  using local = comm.split(Number(process.env.SLURM_NODEID));
  const sum = Int32Array.of(10 ** rank);
  local.allReduce(sum);
  console.log(`${comm.rank} of ${comm.size} on ${process.env.SLURMD_NODENAME}: ${sum}`);
};

full.needs("slurm", "Slurm itself", () => {
  test.each([
    ["one node", "-N1 -w n2 -n2", ["0 of 2 on n2: 11\n", "1 of 2 on n2: 11\n"]],
    ["two nodes", "-N2 -n3 -m cyclic", ["0 of 3 on n1: 101\n", "1 of 3 on n2: 10\n", "2 of 3 on n1: 101\n"]],
  ])("srun starts a job on %s", async (_, flags, outputs) => {
    const result = await runStep((rank) => ["srun", ...flags.split(" "), ...rank], meet);
    expectSuccess(result);
    expect(result.outputs).toEqual(outputs);
  });

  test.each([
    ["job", []],
    ["step of an ordinary job", ["salloc", "-N2", "-n4"]],
  ])("a heterogeneous %s joins, though its node 0 is not the first in the list", async (_, allocation) => {
    const launch = (rank) => [
      ...allocation,
      ..."srun -w n2 -N1 -n1".split(" "),
      ...rank,
      ...": -w n1 -N1 -n2".split(" "),
      ...rank,
    ];
    const result = await runStep(launch, meet, { env: { BUNCCL_TIMEOUT: "30000" } });
    expectSuccess(result);
    expect(result.outputs).toEqual(["0 of 3 on n2: 1\n", "1 of 3 on n1: 110\n", "2 of 3 on n1: 110\n"]);
  });

  test("a batch script is one rank, and its steps keep apart when they run at once", async () => {
    const script = scriptOf(async () => {
      using comm = await init();
      const names = comm.allGatherValues(process.argv[2] + comm.rank);
      if (comm.rank === 0) console.log(names.join());
    });
    const batch = '#!/bin/bash\nset -e\n"$@" a\nsrun --exact -N2 -n2 "$@" b &\nsrun --exact -N2 -n3 "$@" c\nwait $!\n';
    const cwd = newFolder();
    const submit = `sbatch -Q -N2 -n6 -o log "$@" && ${UNTIL_IDLE}; sort log`;
    const result = await onSlurm(["sh", "-c", submit, "sh", writeFile("batch", batch), process.execPath, script], {
      cwd,
    });
    expect(expectSuccess(result)).toBe("a0\nb0,b1\nc0,c1,c2\n");
  });

  test("runs the scripts of a sweep on host arrays", async () => {
    const toml =
      'patterns = ["all_reduce"]\ntransports = ["shm"]\nflags = "-b 8 -e 8"\n[layouts.pair]\nranks = 2\non = "host"';
    const [scripts, results] = [newFolder(), newFolder()];
    expectSuccess(await run([...CLI, "sweep", writeFile("sweep.toml", toml), "--slurm", scripts, "-o", results]));
    expectSuccess(await onSlurm(["sh", "-c", `"$0" && ${UNTIL_IDLE}`, join(scripts, "submit.sh")], { cwd: scripts }));
    const log = readdirSync(results).find((name) => name.endsWith(".log"));
    expect(readFileSync(join(results, log), "utf8")).toMatch(/Rank +1 .* on +n1 .*Out of bounds values : 0 OK/s);
  });

  test.each(["none", "pmi2", "pmix"])(
    "with --mpi=%s, the survivors of a killed rank hear of it and go on",
    async (mpi) => {
      const { outputs } = await runStep(
        (rank) => ["srun", `--mpi=${mpi}`, "-N2", "-n3", "-m", "cyclic", ...rank],
        async ({ rank }) => {
          using comm = await init({ timeout: 30_000 });
          const work = () => {
            for (let step = 0; ; step++) {
              comm.barrier();
              if (rank === 1 && step === 1) killSelf();
            }
          };
          assert.throws(work, { code: "peer-lost", ranks: [1] });
          using rest = comm.shrink();
          const sum = Int32Array.of(10 ** rank);
          rest.allReduce(sum);
          console.log(`sum ${sum}`);
        },
      );
      expect(outputs.map((output) => /sum \d+/.exec(output)?.[0] ?? output)).toEqual(["sum 101", "", "sum 101"]);
    },
  );
});

// The nodes of that Slurm have one address, so a rendezvous on the wrong node would still be found.
full.needs("netns", "a heterogeneous step's variables", () => {
  test("bring ranks together on machines with addresses of their own", async () => {
    const step = "SLURM_JOB_ID=4 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=host[0-1] SLURM_LOCALID=0";
    const own = (rank) => `SLURM_NODEID=${rank} SLURM_PROCID=${rank} RANK=${rank} SLURMD_NODENAME=host${1 - rank}`;
    const commands = [0, 1].map((rank) => [
      1 - rank,
      "env",
      ...`${step} ${own(rank)}`.split(" "),
      process.execPath,
      scriptOf(meet),
    ]);
    const result = await onMachines(2, commands, { env: { BUNCCL_TIMEOUT: "30000" } });
    expect(sortedLines(expectSuccess(result))).toEqual(["0 of 2 on host1: 1", "1 of 2 on host0: 10"]);
  });
});
