import { expect, setDefaultTimeout, test } from "bun:test";
import { chmodSync, existsSync, readdirSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { loadResults } from "bunccl/measure";
import { doubleEnvironment } from "../support/double";
import { MPIS } from "../support/mpi";
import { full, onNvidia } from "../support/needs";
import { CLI, expectFailure, expectSuccess, finish, newFolder, run, start, writeFile } from "../support/processes";
import { onSlurm } from "../support/slurm";

setDefaultTimeout(120_000);

const sweep = (...args) => [...CLI, "sweep", ...args];
const SMALL = `
patterns = ["pingpong", "hypercube", "halo"]
transports = ["shm"]
flags = "-b 1K -e 4K -f 2 -n 2"

[layouts.three]
ranks = 3
on = "host"

[profiles.quiet]
env = { NCCL_DEBUG = "WARN", BUNCCL_TIMEOUT = 60000 }
`;

full.test("runs with progress, explains what does not suit, and resumes after an interruption", async () => {
  const [file, folder] = [writeFile("s.toml", SMALL), join(newFolder(), "results")];
  const first = start(sweep(file, "-o", folder, "--repeats", "2"));
  while (!existsSync(folder) || !readdirSync(folder).some((name) => name.startsWith("halo"))) await Bun.sleep(5);
  first.kill("SIGTERM");
  expectFailure(await finish(first), 130, /\[3\/3\] halo shm three quiet: interrupted/);

  const { status, stderr, stdout } = await run(sweep(file, "-o", folder, "--repeats", "2"));
  expect(stderr).toMatch(/pingpong.*: done earlier\n.*hypercube.*: skipped.*power of two.*\n.*halo.*: done\./);
  expect([status, stdout]).toEqual([0, expect.stringMatching(/^3 runs: 2 done, 1 skipped/)]);
  expect(stderr).toMatch(/\nRound 2 of 2 .*pingpong.*: done\..*\nRound 2 of 2 .*halo.*: done\..*\n$/);
  const loaded = await loadResults(folder);
  expect(
    loaded
      .filter(({ rows }) => rows.length === 3)
      .map(({ pattern, rows }) => `${pattern} ${rows[0].inPlace.jobs.length}`)
      .sort(),
  ).toEqual(["halo 2", "pingpong 2"]);
  const stored = JSON.parse(
    readFileSync(
      join(
        folder,
        readdirSync(folder).find((name) => /^pingpong.*json$/.test(name)),
      ),
      "utf8",
    ),
  );
  expect(stored.env).toEqual(expect.arrayContaining(["NCCL_DEBUG=WARN", "BUNCCL_TIMEOUT=60000"]));

  const changed = writeFile("s.toml", SMALL.replace("-n 2", "-n 3").replace(', "hypercube", "halo"', ""));
  for (const outcome of ["done.", "done earlier."])
    expect(expectSuccess(await run(sweep(changed, "-o", folder, "--repeats", "1")))).toStartWith(`1 run: 1 ${outcome}`);
});

full.needs("double", "on GPUs", () => {
  onNvidia(test)(
    "a lack of memory or a missing library is a failure, and only what does not suit is skipped",
    async () => {
      const toml = `patterns = ["broadcast"]
      transports = ["nccl", "shm"]
      flags = "-b 32M -e 32M"
      layouts.two = { ranks = 2, on = "gpu" }
      profiles.small = { transports = ["nccl"], env = { DOUBLE_MEMORY_MIB = 24 } }
      profiles.lost = { transports = ["nccl"], env = { BUNCCL_LIBNCCL = "/nonexistent" } }`;
      expect(
        await run(sweep(writeFile("s.toml", toml), "-o", newFolder()), { env: doubleEnvironment() }),
      ).toMatchObject({
        status: 1,
        stdout: expect.stringMatching(/^3 runs: 2 failed, 1 skipped/),
      });
    },
  );
});

test("Blink-GPU's sweep has its profiles, for NCCL alone", async () => {
  const lines = expectSuccess(await run(sweep("blink-gpu", "--list")))
    .trim()
    .split("\n");
  expect(lines).toHaveLength(32);
  expect(
    lines.filter((line) =>
      /nccl half-node half-node: NCCL_P2P_LEVEL=NVL |nccl whole-node whole-node: NCCL_P2P_DISABLE=1 /.test(line),
    ),
  ).toHaveLength(8);
  expect(lines.filter((line) => line.includes("NCCL_"))).toHaveLength(8);
});

test("users' text stays text in Slurm scripts", async () => {
  const text = `<b>=1+1 $(touch x) '"`;
  const toml = `patterns = ["halo"]
    [layouts.${JSON.stringify(text)}]
    nodes = 2
    ranks = 4
    [profiles.p]
    env = { NCCL_HOSTID = ${JSON.stringify(text)} }
    [slurm]
    setup = ["echo ready"]
    options = { nodelist = ${JSON.stringify(text)}, exclusive = true }`;
  const [folder, results] = [join(newFolder(), "100% $HOME"), join(newFolder(), text)];
  const command = sweep(writeFile("s.toml", toml), "--slurm", folder, "-o", results, "--repeats", "1");
  for (let again = 0; again < 2; again++) expectSuccess(await run(command));
  const [name] = readdirSync(folder).filter((each) => each.endsWith(".sbatch"));
  expect(name).toMatch(/^[\w.-]+$/);
  expect(readFileSync(join(folder, name), "utf8")).toContain(
    `#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=4\n#SBATCH --gpus-per-node=4\n#SBATCH --output="${folder.replace("%", "%%")}/${name.replace("sbatch", "out")}"\n` +
      `#SBATCH --open-mode=append\n#SBATCH --exclusive\n#SBATCH --nodelist="<b>=1+1 $(touch x) '\\""\n`,
  );
  const srun = writeFile("srun", '#!/bin/sh\nprintf "%s\\n" "$NCCL_HOSTID" "$@"\n');
  for (const program of [srun, writeFile("sbatch", '#!/bin/sh\nexec bash "$1"\n', dirname(srun))])
    chmodSync(program, 0o755);
  const env = { PATH: `${dirname(srun)}:${process.env.PATH}`, SLURM_CPUS_ON_NODE: "64" };
  expectSuccess(await run([join(folder, "submit.sh")], { env, cwd: folder }));
  const said = readFileSync(join(results, name.replace("sbatch", "log")), "utf8");
  expect(said.trim().split("\n")).toEqual([
    "ready",
    text,
    "--kill-on-bad-exit=1",
    "--cpus-per-task=16",
    ...CLI,
    "bench",
    "halo",
    "--transport",
    "auto",
    "-J",
    join(results, name.replace("sbatch", "json")),
  ]);
  expect(existsSync(join(folder, "x"))).toBe(false);

  writeFile("submit.sh", "mine", folder);
  expect((await run(command)).stderr).toContain("would overwrite");
  expect((await run([...command, "--slurm", `${folder}\nls`])).stderr).toContain("must be one line");
});

full.needs("slurm", "on Slurm itself", () => {
  // Those that Slurm's own packages are built for.
  for (const mpi of MPIS.filter(({ launcher }) => launcher.startsWith("/usr/bin/")))
    test(`the scripts run as written with ${mpi.name}, and report reads their folder`, async () => {
      const [cwd, library] = [newFolder(), mpi.abi === "openmpi" ? "libmpi.so.40" : "libmpich.so.12"];
      const toml = `patterns = ["hypercube"]
        transports = ["auto", "mpi", "shm", "nccl"]
        flags = "-b 1K -e 1K -n 2 --warmup_ms 0"
        layouts = { two = { nodes = 2, ranks = 1 }, odd = { ranks = 3 }, vast = { nodes = 4, ranks = 1 } }`;
      writeFile("s.toml", toml, cwd);
      const script = `set -e; "$@" sweep s.toml --slurm jobs --repeats 2; rmdir results; jobs/submit.sh
        while [ -n "$(squeue -h)" ]; do sleep 0.1; done; "$@" report results 2>said`;
      const env = { ...mpi.env, BUNCCL_LIBMPI: library, CUDA_VISIBLE_DEVICES: "" };
      const result = await onSlurm(["bash", "-c", script, "-", ...CLI], { cwd, env });
      expect(expectSuccess(result).match(/\w+\.two(?=.*2 machines, 1 row.*median of 2 jobs)/g)).toEqual([
        "auto.two",
        "mpi.two",
      ]);
      expect(result.stderr.match(/is left out/g)).toHaveLength(10);
      expect(result.stderr).toMatch(/only within one machine.*sinfo lists none.*power of two.*needs 4 nodes/s);
      expect(readFileSync(join(cwd, "said"), "utf8")).toBe("note: Wrote report.html.\n");
      expect(readdirSync(join(cwd, "results")).filter((name) => name.endsWith(".log"))).toHaveLength(2);
    });
});

test("a file as Windows saves it lists the same runs", async () => {
  const [clean, saved] = [SMALL, `\ufeff${SMALL.replaceAll("\n", "\r\n")}`].map((text) =>
    run(sweep(writeFile("s.toml", text), "--list")),
  );
  expect(expectSuccess(await saved)).toBe(expectSuccess(await clean));
});

test.each([
  ['"halo"]', '"hallo"]', /patterns\[2\] must be one of/],
  ["ranks = 3", "rank = 3", /layouts.three has no option "rank"/],
  ["-n 2", "-n 0", /flags of "\w+ shm three quiet" are wrong.*whole number/],
  ["-e 4K", "-e 4K -b 1G", /-b \(1 GiB\) is above -e/],
  ["-f 2", "-i 0", /-i 0 would never reach/],
  ["-n 2", "--grid 3x1x1", /--grid is for halo, not pingpong/],
  ["-n 2", "--devices 0,1", /is for GPUs, and --on host/],
  ["-n 2", "-N 0", /-N 0 never ends/],
  ["-n 2", "-J x.json", /--output_file, which the sweep sets itself/],
  ["ranks = 3", 'ranks = 3\nprofiles = ["loud"]', /names the profile "loud"/],
  ["NCCL_DEBUG", '"A;B"', /A;B/],
  ['"WARN"', '"a\\nb"', /NCCL_DEBUG must be/],
  ["patterns", "version = 2\npatterns", /Upgrade bunccl/],
  ["[layouts.three]", "[layouts.three", /not valid TOML/],
])("a file with %s as %s is refused", async (from, to, message) => {
  expect(await run(sweep(writeFile("s.toml", SMALL.replace(from, to)), "--list"))).toEqual({
    status: 1,
    stdout: "",
    stderr: expect.stringMatching(message),
  });
});
