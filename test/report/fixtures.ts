// Made-up measurements, in each form that the readers take.
import { parseResults } from "../../src/measure/results/load";

export const SIZES = [1024, 2 ** 20, 2 ** 26];
export const HOSTILE = "<b>=1+1";

/** A link with a fixed delay in microseconds, and a speed in GB/s. */
const timeOf = (size, speed = 100, delay = 20) => Number((delay + size / speed / 1000).toFixed(2));

const SHAPES = {
  all_reduce: { redop: "sum", root: -1, factor: (n) => (2 * (n - 1)) / n },
  all_gather: { redop: "none", root: -1, factor: (n) => (n - 1) / n, divided: true },
  reduce_scatter: { redop: "sum", root: -1, factor: (n) => (n - 1) / n, divided: true },
  alltoall: { redop: "none", root: -1, factor: (n) => (n - 1) / n, divided: true, unchecked: true },
  gather: { redop: "none", root: 0, factor: (n) => (n - 1) / n, divided: true },
  broadcast: { redop: "none", root: 0, factor: () => 1 },
  reduce: { redop: "sum", root: 0, factor: () => 1 },
  sendrecv: { redop: "sum", root: -1, factor: () => 1, unchecked: true },
  hypercube: { redop: "", root: -1, factor: () => 1, divided: true },
};

export function rowsOf({ pattern = "all_reduce", ranks = 4, sizes = SIZES, speed, delay, wrong = 0, check = true }) {
  const { redop, root, factor, divided, unchecked } = SHAPES[pattern];
  return sizes.map((size) => {
    const timing = (time, nwrong) => {
      const alg_bw = size / time / 1000;
      return { time, alg_bw, bus_bw: alg_bw * factor(ranks), nwrong: check ? nwrong : null };
    };
    const time = timeOf(size, speed, delay);
    const count = size / 4 / (divided ? ranks : 1);
    const in_place = timing(time + 1, unchecked ? null : 0);
    return { size, count, type: "float", redop, root, out_of_place: timing(time, wrong), in_place };
  });
}

const devicesOf = ({ ranks = 4, host = "node7" }) =>
  Array.from({ length: ranks }, (_, rank) => ({
    rank,
    group: 0,
    pid: 500 + rank,
    hostname: host,
    device: rank,
    device_hex: `0000:${10 + rank}:00`,
    device_info: "Example GPU 80GB",
  }));

/** `words` are the columns between type and time, and `verdict` is the one after busbw. */
export function logOf(options = {}) {
  const { pattern = "all_reduce", named = true, words = ["redop", "root"], verdict = "#wrong", wrong = 0 } = options;
  const { time = "time", extra = [], stamp = false } = options;
  const rows = rowsOf(options);
  const line = (cells) => cells.map((cell) => `  ${String(cell).padStart(9)}`).join("");
  const half = ({ time, alg_bw, bus_bw, nwrong }) => [
    ...[time, alg_bw, bus_bw].map((value) => value.toFixed(2)),
    nwrong === null ? "N/A" : verdict === "error" ? "2e-07" : nwrong,
    ...extra.map((_, i) => (time + i).toFixed(2)),
  ];
  const cell = (row, word) => (verdict === "error" && row[word] === "none" ? "" : row[word]);
  const names = [time, "algbw", "busbw", verdict, ...extra];
  const total = rows.reduce((sum, row) => sum + row.out_of_place.bus_bw + row.in_place.bus_bw, 0);
  return [
    ...(named ? ["# nccl-tests version 2.19.6 nccl-headers=23007 nccl-library=23007"] : []),
    ...(named ? [`# Collective test starting: ${pattern}_perf`] : []),
    "# nThread 1 nGpus 1 minBytes 1024 maxBytes 67108864 step: 2(factor) warmup iters: 1 iters: 20 validation: 1",
    "#",
    "# Using devices",
    ...devicesOf(options).map(
      (d) =>
        `#  Rank  ${d.rank} Group  0 Pid  ${d.pid} on  ${d.hostname} device  ${d.device} [${d.device_hex}] ${d.device_info}`,
    ),
    "#",
    "#                          out-of-place                       in-place",
    `#${line(["size", "count", "type", ...words, ...names, ...names, ...(stamp ? ["timestamp"] : [])])}`,
    "#        (B)    (elements)         (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)",
    ...rows.map((row) =>
      line([
        ...[row.size, row.count, row.type, ...words.map((word) => cell(row, word))],
        ...[...half(row.out_of_place), ...half(row.in_place), ...(stamp ? ["2027-01-02 03:04:05"] : [])],
      ]),
    ),
    `# Out of bounds values : ${wrong} ${wrong ? "FAILED" : "OK"}`,
    `# Avg bus bandwidth    : ${(total / (2 * rows.length)).toFixed(4)}`,
    "#",
    "",
  ].join("\n");
}

/** A table of the OSU micro-benchmarks. */
export const osuOf = (test = "MPI Allreduce Latency", header = "Avg Latency(us)", rows = ["8 2.00", "4000 10.00"]) =>
  [`# OSU ${test} Test v7.5`, `# Size    ${header}`, ...rows, ""].join("\n");

/** One of our results files. `speeds` has a figure for each transport. */
export function resultsOf({ speeds = { nccl: 100 }, bunccl, file, ...options } = {}) {
  const { pattern = "all_reduce", ranks = 4, wrong = 0 } = options;
  return {
    version: 1,
    start_time: "2027-01-02 03:04:05",
    args: ["bunccl", "bench", pattern],
    env: [],
    nccl_version: 23007,
    config: { devices: devicesOf(options) },
    bunccl: { pattern, memory: "gpu", ranks, versions: { bunccl: "0.1.0", bun: "1.5.0" }, sharedGpu: false, ...bunccl },
    results: Object.entries(speeds).flatMap(([transport, speed]) =>
      rowsOf({ ...options, speed }).map((row) => ({ ...row, transport, algorithm: "direct" })),
    ),
    out_of_bounds: { count: wrong, okay: String(wrong === 0) },
    average_bus_bandwidth: { bandwidth: 1, okay: "unchecked" },
    errors: [],
    end_time: "2027-01-02 03:05:00",
    ...file,
  };
}

/** What `bunccl doctor` writes. `faults` maps "from,to" to what differs about that pair. */
export function matrixOf(labels, faults = {}, bunccl = {}) {
  const pairs = labels.flatMap((_, from) =>
    labels.flatMap((_, to) => {
      const lanes = 1 + ((from + to) % 2);
      const fine = { from, to, kind: `${lanes} × NVLink`, bandwidth: 24 * lanes, latency: 3 - lanes / 2, slow: false };
      return from === to ? [] : [{ ...fine, ...faults[`${from},${to}`] }];
    }),
  );
  const circumstances = { pattern: undefined, matrix: { labels, pairs }, ...bunccl };
  return resultsOf({ ranks: labels.length, speeds: {}, bunccl: circumstances });
}

export const SLOW = { bandwidth: 11, slow: true };
export const FAILED = { bandwidth: null, latency: null, error: "The copy did not finish in 10 s." };

/** The run in a log or a results file. */
export async function runOf(source, name = "run") {
  const [run] = await parseResults(typeof source === "string" ? source : JSON.stringify(source));
  return { ...run, name };
}
