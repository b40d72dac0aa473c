// `bunccl bench` as a user of nccl-tests meets it.
import { expect, setDefaultTimeout, test } from "bun:test";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { loadResults } from "bunccl/measure";
import { marksOf } from "../../src/measure/report/series";
import { csvLine } from "../../src/measure/results/csv";
import { parseSize } from "../../src/measure/timing/sizes";
import { doubleEnvironment } from "../support/double";
import { MPIS } from "../support/mpi";
import { full, needs, ON_LOOPBACK, onNvidia } from "../support/needs";
import { CLI, expectFailure, expectSuccess, finish, newFolder, run, start, writeFile } from "../support/processes";
import { assertFails } from "../support/reference";

setDefaultTimeout(120_000);

const command = (flags) => [...CLI, "bench", ...flags.split(" ")];
const readJson = (path) => JSON.parse(readFileSync(path, "utf8"));

async function bench(flags, env = {}) {
  const output = expectSuccess(await run(command(flags), { env }));
  expect(output).toContain("# Out of bounds values : 0 OK\n# Avg bus bandwidth    : ");
  const lines = output.trimEnd().split("\n");
  return { output, rows: lines.filter((line) => !line.startsWith("#")).map((line) => line.trim().split(/\s+/)) };
}

test("the table has nccl-tests' columns, sizes and formulas", async () => {
  const { output, rows } = await bench("all_reduce_perf --on host --ranks 4 -b8 --maxbytes=2MB -f 64 -n 3 -w 0");
  expect(output).toContain(
    "#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong\n",
  );
  expect(rows.map((row) => row.slice(0, 5).join(" "))).toEqual(
    [8, 512, 32768, 2097152].map((b) => `${b} ${b / 4} float sum -1`),
  );
  const [size, , , , , time, algbw, busbw, wrong] = rows.at(-1).map(Number);
  expect(algbw).toBeCloseTo(size / time / 1e3, 1);
  expect(busbw).toBeCloseTo(1.5 * algbw, 1);
  expect(wrong).toBe(0);
});

test("a small -n says that it does not count ranks, once, unless something else does", async () => {
  const said = async (flags) => (await run(command(`--on host -b 8 -e 8 --warmup_ms 0 ${flags}`))).stderr;
  expect(await said("-n 3")).toBe(
    "bunccl: -n 3 means 3 timed iterations, as in nccl-tests. For 3 ranks, use --ranks 3.\n",
  );
  expect(await Promise.all(["-n 3 --ranks 2", "--iters 3", "-n 20"].map(said))).toEqual(["", "", ""]);
});

full.test("every type and operator validates", async () => {
  expect((await bench("all_reduce --on host --ranks 3 -b 50K -e 50K -d all -o all -n 1")).rows).toHaveLength(70);
});

full.test("several patterns and types share a run, with a file for each pattern", async () => {
  const folder = newFolder();
  const flags = `gather,hypercube,reduce --on host --ranks 3 -b 1K -e 1K -d half,int8 --warmup_ms 0 -J ${folder}/r.json`;
  expectFailure(await run(command(flags)), 5, "power of two");
  expect((await loadResults(folder)).map(({ name, rows }) => [name, ...rows.map(({ type }) => type)])).toEqual(
    ["gather", "reduce"].map((pattern) => [join(folder, `r.${pattern}.json`), "half", "int8"]),
  );
});

full.test("broadcast runs every root, in steps, on shared arrays", async () => {
  const { rows } = await bench("broadcast --arrays shared -b 0 -e 32K -i 16K -r all -d half -c 0");
  expect(rows.map((row) => [0, 2, 3, 4, 8].map((i) => row[i]).join(" "))).toEqual(
    [0, 1].flatMap((root) => [0, 16384, 32768].map((size) => `${size} half none ${root} N/A`)),
  );
});

full.test("nccl-tests' other flags change the columns as they do there", async () => {
  const flags = "-t 1 -D 0 -p 1 -m 2 -N 2 -z 3 -T 60 -C 1 -a 1 -S 1 -u 3 -I 1 -K 1 -c 2";
  const { output, rows } = await bench(`alltoall --on host -b 1K -e 1K -n 4 ${flags}`);
  expect(output).toMatch(/root +cputime +algbw +busbw +#wrong +i_min +i_max +i_p99 +i_cv% +cputime.* timestamp\n/);
  expect(rows.map((row) => [row.length, ...[1, 8, 16].map((i) => row[i])])).toEqual(
    Array(2).fill([23, "128", "0", "N/A"]),
  );
  expect((await loadResults(writeFile("run.log", output)))[0].rows).toHaveLength(2);
});

test("results go to new files, with nccl-tests' keys and no secrets", async () => {
  const [json, csv] = ["r.json", "r.csv"].map((name) => writeFile(name, "mine"));
  const env = { NCCL_DEBUG: "WARN", NCCL_API_TOKEN: "hush", BUNCCL_SECRET: "hush-hush-hush-hush", AWS_KEY: "hush" };
  const { rows } = await bench(
    `incast --on host --ranks 3 -r 1 -b 1K -e 2K -f 2 -n 5 -I 1 -J ${json} --csv ${csv}`,
    env,
  );
  expect([json, csv].map((path) => readFileSync(path, "utf8"))).toEqual(["mine", "mine"]);
  const stored = readJson(`${json}.0`);
  expect(stored).toMatchObject({
    version: 1,
    env: expect.arrayContaining(["NCCL_DEBUG=WARN"]),
    config: { iterations: 5, devices: [0, 1, 2].map((rank) => ({ rank, cpus: expect.any(String) })) },
    bunccl: { pattern: "incast", ranks: 3, sharedGpu: false, versions: { bun: Bun.version } },
    results: [1024, 2048].map((size) => ({
      size,
      root: 1,
      algorithm: "messages over shm",
      out_of_place: { nwrong: 0 },
    })),
    out_of_bounds: { count: 0, okay: "true" },
    errors: [],
    end_time: expect.stringMatching(/^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d$/),
  });
  expect(JSON.stringify(stored)).not.toContain("hush");
  expect(stored.results[0].out_of_place_per_iter.times_us).toHaveLength(5);
  expect(stored.results[1].out_of_place.time).toBeCloseTo(Number(rows[1][5]), 0);
  expect(readFileSync(`${csv}.0`, "utf8")).toMatch(
    /^pattern,transport,size,.*\nincast,auto,1024,.*\nincast,auto,2048,.*\n$/,
  );

  const line = (hostname) => csvLine({ ...stored, config: { devices: [{ hostname }] } }, stored.results[0]);
  expect(line('<b>=1+1,"')).toContain(',"<b>=1+1,""",');
  expect(line("=1+1")).toContain(`,"'=1+1",`);
});

test("--trace writes every rank's calls, and a helper's steps", async () => {
  const path = join(newFolder(), "trace.json");
  await bench(`broadcast --on host --paths 0-1,0-2-1 -b 1M -e 1M -n 2 --trace ${path}`);
  const { traceEvents } = readJson(path);
  const ranksWith = (test) => [...new Set(traceEvents.filter(test).map(({ pid }) => pid))].length;
  expect([ranksWith(({ cat }) => cat === "span"), ranksWith(({ args }) => args?.chunk !== undefined)]).toEqual([2, 3]);
});

full.test("--trace with a pattern that cannot run says only that, also with a helper", async () => {
  const path = join(newFolder(), "trace.json");
  const { status, stderr } = await run(
    command(`hypercube --on host --ranks 4 --members 0,1,2 --helpers 3 --trace ${path}`),
  );
  expect([status, /power of two/.test(stderr), /Lost/.test(stderr), existsSync(path)]).toEqual([5, true, false, false]);
});

full.test("--trace is written when the run is interrupted", async () => {
  const path = join(newFolder(), "trace.json");
  const child = start(command(`sendrecv --on host -b 8 -e 8 -N 0 --trace ${path}`));
  const reader = child.stdout.getReader();
  await reader.read();
  child.kill("SIGTERM");
  while (!(await reader.read()).done);
  expect([await child.exited, readJson(path).otherData.ranks.length]).toEqual([143, 2]);
});

test("--ranks must agree with a launcher", async () => {
  expectFailure(
    await run([...CLI, "run", "-n", "2", ...command("--on host --ranks 4").slice(1)]),
    6,
    "--ranks is 4, but the launcher's job has 2",
  );
});

full.test("a run that is killed keeps the rows that it finished", async () => {
  const path = join(newFolder(), "r.json");
  const child = start(command(`sendrecv --on host -b 8 -e 1M -f 2 -N 0 -J ${path}`), { stdout: "ignore" });
  while (!existsSync(path) || readFileSync(path, "utf8").split('"size"').length < 30) await Bun.sleep(20);
  child.kill("SIGKILL");
  await child.exited;
  await Bun.sleep(200);
  expect(readJson(path).end_time).toBeNull();
  expect((await loadResults(path))[0].rows.length).toBeGreaterThan(28);
});

full.test("NCCL_TESTS_SPLIT runs groups side by side, and NCCL_TESTS_MIN_BW fails a slow run", async () => {
  const { output, rows } = await bench("all_gather --on host --ranks 4 -b 1K -e 1K", {
    NCCL_TESTS_SPLIT: "mod 0b10",
    NCCL_TESTS_MIN_BW: "0",
  });
  expect(
    output
      .match(/Group +\d/g)
      .map((text) => text.at(-1))
      .join(),
  ).toBe("0,1,0,1");
  expect([rows[0][1], /bandwidth.* OK$/m.test(output)]).toEqual(["128", true]);
  const slow = await run(command("all_reduce --on host -b 1K -e 1K"), { env: { NCCL_TESTS_MIN_BW: "1e6" } });
  expect(slow).toMatchObject({
    status: 7,
    stdout: expect.stringMatching(/Avg bus bandwidth.* FAILED\n#\n# Collective test concluded/),
  });
  for (const NCCL_TESTS_SPLIT of ["MOD 0", "XOR 1", "DIV"])
    expectFailure(await run(command("all_reduce"), { env: { NCCL_TESTS_SPLIT } }), 6, "NCCL_TESTS_SPLIT must");
});

full.needs("mpi", "several transports", () => {
  test("stand side by side, under an mpirun that it starts itself, and one that does not suit is explained", async () => {
    const { output, rows } = await bench(
      "multi_pingpong --on host --transport shm,mpi,aggregated,ipc -b 1K -e 4K -f 4",
      MPIS[0].env,
    );
    expect(output).toMatch(/Left out: ipc. It is for GPUs.* shm +mpi +aggregated\n.* fastest\n/s);
    expect(rows.map((row) => [row.length, row[8], row[12], row[16]])).toEqual(Array(2).fill([18, "0", "0", "0"]));
  });

  test("say that -T does not cover MPI's own calls", async () => {
    const { stderr } = await run(command("pingpong --transport mpi -b 8 -e 8 -T 60"), { env: MPIS[0].env });
    expect(stderr).toContain("-T does not cover the mpi transport");
  });
});

test("sizes are read as people write them", () => {
  expect(["8", "8B", "128k", "128KB", "1.5M", "2 GiB", ".5g"].map(parseSize)).toEqual([
    8,
    8,
    2 ** 17,
    2 ** 17,
    1.5 * 2 ** 20,
    2 ** 31,
    2 ** 29,
  ]);
  for (const text of ["", "M", "-1", "1,5M", "1e3", "8Q", "9".repeat(30)])
    assertFails(() => parseSize(text), "usage", /not a size/);
});

test.each([
  ["all_sum", 6, /Allowed choices/],
  ["all_reduce --frobnicate", 6, /unknown option/],
  ["all_reduce -d complex", 6, /Use one of: int8/],
  ["all_reduce -o mean", 6, /Allowed choices/],
  ["all_reduce -b 1G", 255, /-b \(1 GiB\) is above -e \(32 MiB\)/],
  ["all_reduce -b 8Q", 255, /not a size/],
  ["all_reduce -i 0", 6, /never reach/],
  ["all_reduce -b 0 -f 2", 6, /never reach/],
  ["all_reduce -f 1.5", 6, /whole number/],
  ["all_reduce -n 0", 6, /whole number/],
  ["all_reduce -t 2", 5, /--nthreads.*Use -g/],
  ["all_reduce -D 1", 255, /--device_implementation.*--transport ipc/],
  ["all_reduce -V 8", 255, /--device_cta_count.*device API/],
  ["all_reduce -J out.txt", 6, /must end in .json/],
  ["all_reduce --on host -b 8 -e 8 -J /nonexistent/r.json", 6, /Cannot write/],
  ["all_reduce --on host -b 8 -e 8 --trace /nonexistent/t.json", 6, /Cannot write/],
  ["all_reduce -R 1 --transport shm", 6, /-R is for NCCL/],
  ["all_reduce --grid 2x1x1", 6, /--grid is for halo/],
  ["all_reduce --on host -e 8G", 6, /ends at 4 GiB/],
  ["all_reduce --devices 0,0 --ranks 3", 6, /2 GPUs are listed/],
  ["broadcast --on host -r 2", 6, /--root 2 is out of range/],
  ["all_reduce --on host --transport nccl", 5, /cannot run over nccl. It is for GPUs/],
  ["all_reduce --on host -o mulsum", 5, /Only NCCL has mulsum/],
  ["all_reduce --on host -G 1", 5, /Graphs are for GPUs/],
  ["halo --on host --ranks 3 --grid 2x1x1", 5, /multiply to the 3 ranks/],
  ["hypercube --on host --ranks 3", 5, /power of two/],
  ["pingpong --on host --peers 0", 5, /peer 0 is the root/],
])("bench %s is refused", async (flags, expected, message) => {
  const { status, stderr, stdout } = await run(command(flags));
  expect(stderr).toMatch(message);
  expect([status, stdout]).toEqual([expected, ""]);
});

full.onGpus("bench", (gpus, isReal) => {
  needs(isReal ? "nccl-ranks" : "double", "with NCCL", () =>
    onNvidia(test)("sets a group's transports side by side, and says that the GPU is shared", async () => {
      const { output, rows } = await bench(
        "broadcast -r 2 --devices 0,0,0 --transport ipc,nccl -b 40 -e 40K -f 1024 -M 1",
        gpus(1),
      );
      expect(output).toMatch(/Ranks share a GPU.* ipc +nccl\n.*GPU memory usage/s);
      expect(rows.at(-1)[0]).toBe("40960");
    }),
  );

  test("starts processes for transports that need them, and explains an MPI that takes no GPU memory", async () => {
    const { output } = await bench("pingpong --devices 0,0 --transport staged,mpi,ipc -b 1K -e 1K -n 2", gpus(1));
    expect(output).toMatch(/transports: staged (mpi )?ipc/);
    expect(output).toMatch(/staged mpi|Left out: mpi. .*(not (CUDA|ROCm)-aware|Start the script with mpirun)/);
  });
});

needs("double", "bench on several GPUs", () => {
  full.test("drives two from each process of a job", async () => {
    const flags = "bench all_gather -g 2 -d int32 -b 1K -e 1K -n 2".split(" ");
    const output = expectSuccess(await run([...CLI, "run", "-n", "2", CLI[1], ...flags], { env: doubleEnvironment() }));
    expect(output).toMatch(/nGpus 2 .*transport: nccl nRanks 4.*Rank +3 .*device +3.* 0 OK/s);
  });

  full.test("ends the sweep early if they are too small, and at once if they are too few", async () => {
    const env = doubleEnvironment({ DOUBLE_GPUS: "2", DOUBLE_MEMORY_MIB: "24" });
    const path = join(newFolder(), "r.json");
    const { output, rows } = await bench(`broadcast --transport nccl -b 1M -e 1G -f 4 -n 1 -J ${path}`, env);
    expect([rows.length, readJson(path).stopped]).toEqual([2, [expect.stringMatching(/^Stopping below 16 MiB/)]]);
    const loaded = await loadResults([path, writeFile("r.log", output)]);
    expect(loaded.map(marksOf)).toEqual(Array(2).fill(["stopped early"]));
    expectFailure(await run(command("all_reduce -g 3"), { env }), 5, /needs 3 GPUs/);
  });

  full.test.each(["sendrecv", "pingpong --transport auto"])(
    "%s times out on a link that hangs, and keeps its trace",
    async (flags) => {
      const [path, env] = [join(newFolder(), "trace.json"), doubleEnvironment({ DOUBLE_HUNG_LINK: "0-1" })];
      expectFailure(
        await run(command(`${flags} -g 2 -b 1K -e 1K -T 1 --trace ${path}`), { env, timeout: 30_000 }),
        4,
        "did not finish within 1 s",
      );
      expect(readJson(path).traceEvents.some(({ name }) => name === "send")).toBe(true);
    },
  );

  full.test("ends when nothing reads its table", async () => {
    const pipe = ["bash", "-c", 'set -o pipefail; timeout 30 "$@" | head -1', "-"];
    const child = start([...pipe, ...command("-g 2 -b 8 -e 8 -N 0 --transport nccl")], { env: doubleEnvironment() });
    expect(await finish(child)).toMatchObject({ status: 141, stderr: "" });
  });

  onNvidia(test).each([
    [{ CUDA_VISIBLE_DEVICES: "7" }, /no GPU can be used.*--on host/],
    [{ NCCL_TESTS_DEVICE: "9" }, /NCCL_TESTS_DEVICE=9 needs 10 GPUs/],
  ])("with %j measures nothing else instead", async (settings, message) => {
    expectFailure(await run(command("-b 8 -e 8"), { env: doubleEnvironment(settings) }), 5, message);
  });

  full.test("gives each process that it starts itself one of the GPUs of -g", async () => {
    const { output } = await bench("-g 2 --processes -b 8 -e 8 -n 1", doubleEnvironment({ DOUBLE_GPUS: "2" }));
    expect(output).toContain("transport: auto nRanks 2");
  });

  test("does not put the ranks of -g on GPUs that another process has", async () => {
    const job = [...CLI, "run", "-n", "2", ...command("-g 4 -b 8 -e 8").slice(1)];
    expectFailure(await run(job, { env: doubleEnvironment() }), 5, "needs 8 GPUs, and they have 4");
  });
});

full.needs("nccl", "bench over NCCL, on a real GPU", () => {
  test("runs every type and operator that it can", async () => {
    expect(
      (await bench("all_reduce -g 1 --transport nccl -b 1K -e 1K -d all -o all", ON_LOOPBACK)).rows.length,
    ).toBeGreaterThan(59);
  });

  const takes = async (flags) => {
    expect(
      (await bench(`all_reduce -g 1 --transport nccl -b 8 -e 8M -f 1024 ${flags}`, ON_LOOPBACK)).rows,
    ).toHaveLength(3);
  };
  test.each(["-y 1", "-G 2", "-x 1", "-o mulsum"])("takes %s", takes);
  for (const [feature, flags] of [
    ["nccl-registration", "-R 1"],
    ["nccl-windows", "-R 2"],
    ["nccl-fp8", "-d f8e4m3"],
  ])
    needs(feature, "that is new enough", () => test(`takes ${flags}`, () => takes(flags)));
});
