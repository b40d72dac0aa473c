import { expect, setDefaultTimeout, test } from "bun:test";
import { chmodSync, existsSync, readdirSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { loadResults } from "bunccl/measure";
import { doubleEnvironment } from "../support/double";
import { full, onNvidia } from "../support/needs";
import { CLI, expectSuccess, finish, newFolder, run, start, writeFile } from "../support/processes";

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
  const first = start(sweep(file, "-o", folder));
  while (!existsSync(folder) || !readdirSync(folder).some((name) => name.startsWith("halo"))) await Bun.sleep(5);
  first.kill("SIGTERM");
  expect(await finish(first)).toMatchObject({
    status: 130,
    stderr: expect.stringMatching(/\[3\/3\] halo shm three quiet: interrupted/),
  });

  const { status, stderr, stdout } = await run(sweep(file, "-o", folder));
  expect(stderr).toMatch(/pingpong.*: done earlier\n.*hypercube.*: skipped.*power of two.*\n.*halo.*: done\./);
  expect([status, stdout]).toEqual([0, expect.stringMatching(/^3 runs: 1 done earlier, 1 skipped, 1 done/)]);
  const loaded = await loadResults(folder);
  expect(
    loaded
      .filter(({ rows }) => rows.length === 3)
      .map(({ pattern }) => pattern)
      .sort(),
  ).toEqual(["halo", "pingpong"]);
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
  expect(expectSuccess(await run(sweep(changed, "-o", folder)))).toMatch(/^1 run: 1 done\./);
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
  const [folder, results] = [newFolder(), join(newFolder(), "100% $HOME")];
  const command = sweep(writeFile("s.toml", toml), "--slurm", folder, "-o", results);
  for (let again = 0; again < 2; again++) expectSuccess(await run(command));
  const [name] = readdirSync(folder).filter((each) => each.endsWith(".sbatch"));
  expect(name).toMatch(/^[\w.-]+$/);
  expect(readFileSync(join(folder, name), "utf8")).toContain(
    `#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=4\n#SBATCH --gpus-per-node=4\n#SBATCH --output="${results.replace("%", "%%")}/${name.replace("sbatch", "log")}"\n` +
      `#SBATCH --open-mode=append\n#SBATCH --nodelist="<b>=1+1 $(touch x) '\\""\n#SBATCH --exclusive\n`,
  );
  const srun = writeFile("srun", '#!/bin/sh\nprintf "%s\\n" "$NCCL_HOSTID" "$@"\n');
  for (const program of [srun, writeFile("sbatch", '#!/bin/sh\nexec bash "$1"\n', dirname(srun))])
    chmodSync(program, 0o755);
  const said = expectSuccess(
    await run([join(folder, "submit.sh")], { env: { PATH: `${dirname(srun)}:${process.env.PATH}` }, cwd: folder }),
  );
  expect(said.trim().split("\n")).toEqual([
    "ready",
    text,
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
