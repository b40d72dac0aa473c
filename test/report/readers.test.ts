import { describe, expect, test } from "bun:test";
import { readdirSync, readFileSync, symlinkSync, truncateSync } from "node:fs";
import { basename, join } from "node:path";
import { loadResults, MAX_RESULTS_BYTES, parseResults } from "../../src/measure/results/load";
import { needs } from "../support/needs";
import { newFolder, writeFile } from "../support/processes";
import { logOf, matrixOf, osuOf, resultsOf, rowsOf, SIZES } from "./fixtures";

const LOG = logOf();
const ROW = LOG.split("\n").find((line) => line.includes(" 1048576 "));
const OLD = { named: false, verdict: "error" };

async function only(text, options) {
  const runs = await parseResults(typeof text === "string" ? text : JSON.stringify(text), options);
  expect(runs).toHaveLength(1);
  return runs[0];
}

const prefixed = (prefix, log = LOG) => log.replace(/^(?=.)/gm, prefix);
const numbered = (label, log = LOG) =>
  log
    .split("\n")
    .map((line, i) => label(i) + line)
    .join("\n");
const splitAfter = (cell, text) => LOG.replace(ROW, ROW.replace(cell, `${cell}${text}`));

describe("a log", () => {
  test("gives its rows, devices and versions", async () => {
    const run = await only(LOG);
    expect(run).toMatchObject({ program: "nccl-tests", pattern: "all_reduce", ranks: 4, memory: "gpu", notes: [] });
    expect(run).toMatchObject({ interrupted: false, wrongData: false, sharedGpu: false });
    expect(run.versions).toEqual({ "nccl-tests": "2.19.6", nccl: "2.30.7" });
    expect(run.devices[3]).toMatchObject({ rank: 3, host: "node7", device: 3, model: "Example GPU 80GB" });
    expect(run.rows.map(({ size }) => size)).toEqual(SIZES);
    expect(run.rows[1]).toEqual({
      ...{ size: 1048576, count: 262144, type: "float", redop: "sum", root: -1, transport: "nccl" },
      outOfPlace: { time: 30.49, algbw: 34.39, busbw: 51.59, wrong: 0 },
      inPlace: { time: 31.49, algbw: 33.3, busbw: 49.95, wrong: 0 },
    });
  });

  test.each(
    Object.entries({
      CRLF: LOG.replaceAll("\n", "\r\n"),
      colour: LOG.replace(/float|^#/gm, "\x1b[1;32m$&\x1b[0m"),
      "Open MPI's tags": prefixed("[1,0]<stdout>:"),
      "Open MPI 5's tags": prefixed("[prterun-node7-99@1,0]<stdout>: "),
      "a tag in mid-row": prefixed("[1,0]<stdout>:", splitAfter("-1", "[1,0]<stdout>:")),
      "another rank in mid-row": prefixed("[1,0]<stdout>:", splitAfter("-1", "[1,2]<stdout>:7 8\n")),
      "MPICH's labels": prefixed("[0] ", splitAfter("-1", "[0] ")),
      "srun's labels": prefixed(" 0: "),
      "pdsh's labels": prefixed("node7: "),
      "a CI service's times": prefixed("2027-01-02T03:04:05.1234567Z "),
      "kubectl's labels and times": numbered((i) => `[pod/job-0/main] 2027-01-02T03:04:${10 + i}.${i}Z `),
      "Compose's labels": prefixed("worker-1  | "),
      "Ray's labels": prefixed("\x1b[36m(Worker pid=41, ip=10.0.0.7)\x1b[0m "),
      "a build's step and seconds": numbered((i) => `#12 ${(i / 3).toFixed(3)} `),
      "line numbers": numbered((i) => `${String(i + 1).padStart(6)}\t`),
      "a logger that passes midnight": numbered((i) =>
        i < 14 ? "Sat Jan 31 23:59:59 INFO - " : "Sun Feb  1 00:00:01 WARN - ",
      ),
      "labels on both sides of a tag": numbered((i) => `${1798000000 + i} [1,0]<stdout>:[default0]:`),
      "a comment sign before each line": prefixed("# "),
      "a sentence that quotes its header": `We read size count type time algbw busbw\n${LOG}`,
      "columns at the end": LOG.replace(/#wrong$/m, "$& algo proto nchannels").replace(/^ +\d.*/gm, "$& RING LL128 8"),
      "a column at the end that is blank": LOG.replace(/#wrong$/m, "$& remark"),
      "a column before the times": LOG.replace("root", "root algo").replaceAll(" -1 ", " -1 Tree "),
      "a column in each timing": LOG.replaceAll("#wrong", "proto $&").replace(/(?<=\.\d\d +)0(?= |$)/gm, "LL 0"),
      "a column before the size": LOG.replace(" size ", " cycle size ").replace(/^ +\d/gm, "1 $&"),
      "times before the size": LOG.replace(" size ", " timestamp size ").replace(/^ +\d/gm, "12:00:01 $&"),
      "a remark after a row": LOG.replace(ROW, `${ROW}  <-- slow`),
      "a command after it": `${LOG}mpirun -np 1 a.out -b 8 -e 64 -f 2 -g 1 : -np 1 a.out -b 8 -e 64 -f 2 -g 1\n2 4 more\n`,
      "no-break spaces": LOG.replaceAll(" ", "\u00a0"),
      "no # signs": LOG.replace(/^#/gm, ""),
      "a code fence": `\`\`\`\n${LOG}\`\`\``,
      "debug output after the root": splitAfter(
        "-1",
        "node7:1:2 [0] NCCL INFO Using 4 channels\nb:3:4 [1] NCCL INFO 5\n",
      ),
      "debug output after a figure": splitAfter("51.59", "node7:1:2 [0] NCCL INFO Launch mode Parallel\n"),
      "a warning in mid-row": splitAfter("-1", "\n[2027-01-02 03:04:05] node7:1:2 [0] net.cc:9 NCCL WARN No route\n"),
      "NCCL's version in mid-row": splitAfter("-1", "NCCL version 2.30.7+cuda13.0\n"),
      "a host whose name starts with digits": `4f2a:1:1 [0] NCCL INFO Init\n${splitAfter("-1", "4f2a:1:2 [0] NCCL INFO x\n")}`,
      "-S": logOf({ stamp: true }),
    }),
  )("reads the same with %s", async (_, text) => {
    expect(await only(text)).toEqual(await only(LOG));
  });

  test("has the columns of -I and -C", async () => {
    const { rows } = await only(logOf({ extra: ["i_min", "i_max", "i_p99", "i_cv%"], stamp: true }));
    expect(rows[1].inPlace).toEqual({ time: 31.49, algbw: 33.3, busbw: 49.95, wrong: 0, p99: 33.49 });
    const host = await only(logOf({ time: "cputime" }));
    expect(host.rows[1].outOfPlace).toEqual({ time: undefined, cpuTime: 30.49, algbw: 34.39, busbw: 51.59, wrong: 0 });
  });

  test("of the oldest kind is in milliseconds, and may have one timing", async () => {
    const run = await only(`# Using devices
#   Rank  0 uses device  0 [0x04] Example
#   Rank  1 uses device  1 [0x05] Example
#      bytes             N    type  root     time  algbw  busbw    delta
     8000000       2000000     int     1    1.001   7.99   7.99    0e+00`);
    expect(run).toMatchObject({ pattern: "broadcast", ranks: 2, interrupted: false });
    expect(run.rows).toMatchObject([{ type: "int32", root: 1, outOfPlace: undefined, inPlace: { time: 1001 } }]);
  });

  test("marks wrong data, but not an old log's rounding error", async () => {
    expect((await only(logOf({ wrong: 3 }))).wrongData).toBe(true);
    expect((await only(logOf({ ...OLD, words: ["redop"] }))).wrongData).toBe(false);
    expect((await only(logOf({ ...OLD, words: ["redop"], wrong: 2 }))).wrongData).toBe(true);
  });

  test("may hold several runs, in turn or under labels", async () => {
    const other = logOf({ pattern: "broadcast", ranks: 2 });
    const [a, b] = [prefixed("0: ").split("\n"), prefixed("1: ", other).split("\n")];
    const mixed = a.flatMap((line, i) => [line, b[i] ?? ""]).join("\n");
    const searched = [LOG, other].map((log, n) => numbered((i) => `run${n}.log:${i + 1}:`, log)).join("\n");
    const pods = numbered((i) => `12:00:${10 + i} `, mixed.replace(/^0:/gm, "[pod/ab]").replace(/^1:/gm, "[pod/cd]"));
    for (const text of [LOG + other, mixed, searched, pods])
      expect(await parseResults(text)).toEqual([await only(LOG), await only(other)]);
  });

  test("is refused if unlabelled runs printed at once", async () => {
    await expect(parseResults(LOG.replace(/^.*\n/gm, "$&$&"))).rejects.toThrow("several runs printed at once");
  });

  test("that is cut off anywhere keeps its whole rows, and is marked", async () => {
    const { rows } = await only(LOG);
    for (let end = LOG.indexOf(ROW); end < LOG.indexOf(ROW) + ROW.length; end++) {
      const run = await only(LOG.slice(0, end));
      expect([run.interrupted, run.rows]).toEqual([true, rows.slice(0, 1)]);
    }
  });

  test("says which rows it left out", async () => {
    for (const text of [LOG.replace("34.39", "34,39"), splitAfter("-1", "stranger:1:2 [0] NCCL INFO x\n")]) {
      const { rows, notes } = await only(text);
      expect(rows.map(({ size }) => size)).toEqual([SIZES[0], SIZES[2]]);
      expect(notes.join()).toContain("left out: line 15.");
    }
    expect((await only(LOG.replace(ROW, ""))).notes.join()).toContain("Some may be missing");
    await expect(parseResults(LOG.replace(/(\d)\.(\d\d) /g, "$1,$2 "))).rejects.toThrow("starting with line 14");
  });

  test("counts the ranks of one group, and sees a shared GPU", async () => {
    expect((await only(LOG.replace(/(Rank {2}[23] Group {2})0/g, "$11"))).ranks).toBe(2);
    expect((await only(LOG.replace("1 [0000:11:00]", "0 [0000:10:00]"))).sharedGpu).toBe(true);
  });

  test("of RCCL gives its versions", async () => {
    const log = logOf({ named: false }).replace(
      "# Using",
      "rccl-tests: Version dev:12ab\nRCCL version : 2.27.7-dev:34cd\n$&",
    );
    expect((await only(log)).versions).toEqual({ "nccl-tests": "dev:12ab", nccl: "2.27.7" });
  });

  test("may have run only out of place, whether or not its header says so", async () => {
    const halves = LOG.replace(/^( +\d.*?)( +\S+){4}$/gm, "$1");
    const rows = (await only(LOG)).rows.map((row) => ({ ...row, inPlace: undefined }));
    expect((await only(halves)).rows).toEqual(rows);
    expect((await only(halves.replace(" in-place", "").replace(/(#wrong).*/, "$1"))).rows).toEqual(rows);
  });

  test.each([
    ["all_reduce", 64, [63], "", 64],
    ["all_reduce", 64, [0, 1, 63], "", 64],
    ["all_reduce", 24, [0, 1, 2, 3], "", 24],
    ["all_reduce", 192, [0], "", 192],
    ["all_reduce", 6, [], "", 6],
    ["all_reduce", 4096, [0, 1], "", undefined],
    ["all_gather", 32, [0, 1], "", 32],
    ["broadcast", 16, [0, 15], "...\n", 16],
    ["broadcast", 16, [0, 1], "...\n", undefined],
  ])("of %s on %i ranks that lists only %j tells how many there were", async (pattern, ranks, kept, mark, told) => {
    const log = logOf({ pattern, ranks, named: false })
      .replace(/^# +Rank +(\d+).*\n/gm, (line, rank) => (kept.includes(Number(rank)) ? line : ""))
      .replace(/#\n(?=# +out-of-place)/, mark);
    const run = await only(log);
    expect([run.pattern, run.ranks, run.trimmed]).toEqual([pattern, told, true]);
    expect(run.notes.join()).toContain(`It lists ${kept.length || "none"} of its ranks.`);
  });

  test("of ours keeps its transport and marks, and is refused with several transports", async () => {
    const head = "# bunccl version 0.1.0 bun 1.5.0\n# transport: ipc (direct)\n# Ranks share a GPU, so beware\n";
    const run = await only(LOG.replace(/.*\n/, `${head}# A scale model: every link is 1000 times slower\n`));
    expect(run).toMatchObject({ program: "bunccl", pattern: "all_reduce", sharedGpu: true, scale: 1000 });
    expect([run.versions, run.rows[0].transport]).toEqual([{ bunccl: "0.1.0", bun: "1.5.0" }, "ipc"]);
    await expect(parseResults(`# transports: ipc nccl\n${LOG}`)).rejects.toThrow("-J FILE.json");
  });
});

describe("a log that does not name its collective", () => {
  test.each([
    ...["all_reduce", "all_gather", "reduce_scatter", "alltoall", "broadcast", "reduce", "sendrecv", "hypercube"].map(
      (pattern) => [pattern, { pattern }],
    ),
    ["all_reduce", { pattern: "all_reduce", ranks: 2 }],
    ["all_reduce", { pattern: "all_reduce", ...OLD, words: ["redop"] }],
    ["all_gather", { pattern: "all_gather", ...OLD, words: [], check: false }],
    ["alltoall", { pattern: "alltoall", ...OLD, words: ["redop"], check: false }],
    ["broadcast", { pattern: "broadcast", ...OLD, words: ["root"] }],
    ["gather or scatter", { pattern: "gather" }],
    ["all_gather or alltoall", { pattern: "alltoall", check: false }],
    ["all_reduce or sendrecv", { ranks: 2, check: false }],
  ])("fits %s, given %j", async (pattern, options) => {
    const run = await only(logOf({ named: false, ...options }));
    expect([run.pattern, run.rows.length]).toEqual([pattern, SIZES.length]);
    expect(run.notes.join().includes("--pattern")).toBe(pattern.includes(" or "));
  });

  test("takes it from the option or an echoed command, where that fits", async () => {
    const log = logOf({ named: false, pattern: "gather" });
    expect(await only(log, { pattern: "scatter_perf" })).toMatchObject({ pattern: "scatter", notes: [] });
    expect((await only(`$ mpirun -n 4 build/gather_perf -b 1K\n${log}`)).pattern).toBe("gather");
    expect((await only(log, { pattern: "reduce" })).notes.join()).toContain("fit gather or scatter, and not reduce");
    await expect(parseResults(log, { pattern: "toString" })).rejects.toThrow("must be one of: all_reduce");
  });
});

describe("a table of OSU", () => {
  const launched = (table) => `$ mpirun -np 4 ./osu -m 8:4000\n${table}`;

  test("gives times, and bandwidths as nccl-tests counts them", async () => {
    const run = await only(launched(osuOf()));
    expect(run).toMatchObject({ program: "osu", pattern: "all_reduce", ranks: 4, memory: "host", notes: [] });
    expect(run.rows[1]).toEqual({
      ...{ size: 4000, count: 1000, type: "float", redop: "sum", root: -1, transport: "mpi" },
      outOfPlace: { time: 10, algbw: 0.4, busbw: expect.closeTo(0.6) },
    });
    const others = ["nice -n 19 mpirun -np 4", "jsrun -n 2 -a 2", "srun -N 2 --ntasks-per-node=2"];
    for (const command of ["mpiexec -n 1 osu : -n 3", ...others])
      expect(await only(`${command} osu\n${osuOf()}`)).toEqual(run);
    expect(await only(launched(prefixed("[job-3] 0: ", osuOf())))).toEqual(run);
  });

  test.each([
    ["MPI Latency", "Latency (us)", "4000 10.00", { pattern: "pingpong", ranks: 2 }, [4000, 10, 0.4]],
    [
      "MPI-CUDA Bandwidth",
      "Bandwidth (MB/s)",
      "4000 2500.00",
      { pattern: "bandwidth", memory: "gpu" },
      [4000, undefined, 2.5],
    ],
    ["NCCL-CUDA Allgather Latency", "Avg Latency(us)", "1000 8.00", { pattern: "all_gather" }, [4000, 8, 0.375]],
    [
      "MPI Reduce_scatter Latency",
      "Avg Latency(us) Iterations",
      "4000 8.00 100",
      { pattern: "reduce_scatter" },
      [4000, 8, 0.375],
    ],
    ["MPI Broadcast Latency", "Avg Latency(us) Validation", "4000 8.00 Fail", { wrongData: true }, [4000, 8, 0.5]],
    [
      "MPI Non-blocking Reduce Latency",
      "Overall(us) Compute(us) Pure Comm.(us)",
      "4000 17.00 9.00 8.00",
      { pattern: "non_blocking_reduce" },
      [4000, 8, 0.5],
    ],
  ])("may be of %s", async (test, header, row, facts, figures) => {
    const run = await only(launched(osuOf(test, header, [row])));
    expect(run).toMatchObject(facts);
    expect(run.rows.map(({ size, outOfPlace }) => [size, outOfPlace.time, outOfPlace.busbw])).toEqual([figures]);
  });

  test("says what it lacks, and takes no command from an earlier run", async () => {
    const [, run] = await parseResults(launched(osuOf()) + osuOf("MPI Allgather Latency").slice(0, -2));
    expect([run.ranks, run.rows]).toMatchObject([undefined, [{ size: 8, outOfPlace: { time: 2, busbw: undefined } }]]);
    expect(run.notes.join()).toMatch(/how many ranks.*one rank's block.*left out: line 9/);
  });
});

describe("JSON", () => {
  test("of ours gives each transport's rows and the circumstances", async () => {
    const bunccl = { sharedGpu: true, scale: 50, skipped: [{ transport: "mpi", reason: "No MPI is installed." }] };
    const run = await only(resultsOf({ speeds: { nccl: 100, ipc: 50 }, bunccl, file: { end_time: null } }));
    expect(run).toMatchObject({ program: "bunccl", sharedGpu: true, scale: 50, interrupted: true });
    expect(run.rows[4]).toMatchObject({ transport: "ipc", algorithm: "direct", outOfPlace: { time: 40.97 } });
    expect(run.notes).toEqual(["It skipped mpi: No MPI is installed."]);
  });

  test("of nccl-tests is read with its oddities, and without its secrets", async () => {
    const { bunccl: _, out_of_bounds: __, ...file } = resultsOf({ pattern: "broadcast" });
    const [row] = rowsOf({ pattern: "broadcast" });
    const in_place = { cpu_time: 4.5, alg_bw: "nan", bus_bw: "nan", nwrong: null };
    const run = await only({
      ...file,
      version: 4,
      args: ["./build/broadcast_perf", "-g", "4"],
      env: ["NCCL_ALGO=Ring", "CLOUD_PASSWORD=x", "NCCL_PLUGIN_TOKEN=y"],
      config: {
        nthreads: 1,
        ngpus: 4,
        devices: [0, 4].map((rank) => ({ ...file.config.devices[0], rank, device: rank })),
      },
      results: [{ ...row, root: "     2", out_of_place: null, in_place }],
      errors: [""],
    });
    expect(run).toMatchObject({ program: "nccl-tests", pattern: "broadcast", ranks: 8, interrupted: true, notes: [] });
    expect(run.env).toEqual(["NCCL_ALGO=Ring"]);
    expect([run.rows[0].root, run.rows[0].outOfPlace, run.rows[0].inPlace]).toEqual([2, undefined, { cpuTime: 4.5 }]);
  });

  test.each([
    ["has version 2, and this bunccl reads version 1", { version: 2, bunccl: 7 }],
    ["results[0].size must be a whole number", resultsOf({ sizes: [-4] })],
    ["no bunccl.pattern", resultsOf({ bunccl: { pattern: undefined } })],
    ["a pair from 0 to 9, but only 2 labels", matrixOf(["a", "b"], { "0,1": { to: 9 } })],
    ["There are no GPUs", resultsOf({ bunccl: { topology: { version: 1, nodes: [], links: [] } } })],
  ])("is refused: %s", async (message, data) => {
    await expect(only(data)).rejects.toThrow(message);
  });
});

describe("files", () => {
  const json = JSON.stringify(resultsOf());

  test("a sweep's folder gives each run once", async () => {
    const folder = newFolder();
    const files = { "a.json": json, "a.json.0": json, "a.log": "# transports: a b", "b.log": LOG + LOG };
    for (const [name, text] of Object.entries({ ...files, "other.json": "{}", "sweep.toml": "" }))
      writeFile(name, text, folder);
    symlinkSync("a.json", join(folder, "latest.json"));
    const skipped = [];
    const runs = await loadResults([folder, join(folder, "b.log")], { onSkip: (note) => skipped.push(note) });
    expect(runs.map(({ name }) => basename(name))).toEqual(["a.json", "a.json.0", "b.log #1", "b.log #2"]);
    expect(skipped).toEqual([expect.stringContaining("other.json holds neither")]);
  });

  test("what cannot be read is named", async () => {
    await expect(loadResults(newFolder())).rejects.toThrow("has no results");
    await expect(loadResults(join(newFolder(), "gone.log"))).rejects.toThrow("gone.log cannot be read");
    await expect(loadResults(writeFile("empty.log", ""))).rejects.toThrow("empty.log holds neither");
    await expect(loadResults(writeFile("cut.json", json.slice(0, 400)))).rejects.toThrow("cut.json: This JSON is");
    const huge = writeFile("huge.log", "");
    truncateSync(huge, MAX_RESULTS_BYTES + 1);
    await expect(loadResults(huge)).rejects.toThrow("over the limit of 256 MiB");
  }, 30_000);
});

needs("samples", "the logs in BUNCCL_SAMPLES", () => {
  test("give every row that they print", async () => {
    const folder = join(process.env.BUNCCL_SAMPLES, "nccl-tests-logs");
    expect(readdirSync(folder).length).toBeGreaterThan(0);
    for (const name of readdirSync(folder)) {
      const lines = readFileSync(join(folder, name), "utf8").match(/^ +\d+ +\d+ +[a-z].*/gm);
      const cells = lines.map((line) => line.trim().split(/ +/).map(Number));
      const [{ rows, interrupted }] = await loadResults(join(folder, name));
      const read = rows.map(({ size, count, outOfPlace: a, inPlace: b }) => [
        size,
        count,
        a.time,
        a.busbw,
        b.time,
        b.busbw,
      ]);
      expect(read).toEqual(cells.map((row) => [0, 1, -8, -6, -4, -2].map((i) => row.at(i))));
      expect(interrupted).toBe(false);
    }
  });
});
