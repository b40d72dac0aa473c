// Every reader of files gives a result or an error of ours, whatever it is fed. The rendezvous is in job/strangers.test.ts.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { BuncclError } from "bunccl";
import { describeTopology, formatSchedule, Planner, parseSchedule, parseTopology } from "bunccl/plan";
import * as fc from "fast-check";
import { version } from "../package.json";
import { parseResults } from "../src/measure/results/load";
import { loadSweep } from "../src/measure/sweep/file";
import { logOf, matrixOf, osuOf, resultsOf } from "./report/fixtures";
import { mangledJson, mangledText, stretchedText } from "./support/mangle";
import { expectSuccess, newFolder, ROOT, runAlone, writeFile } from "./support/processes";
import { MATRIX, ROCM, ROCM_SPEEDS, XML } from "./topology/fixtures";

// A reader whose time grows with the square of a stretched input takes minutes over one.
setDefaultTimeout(60_000);

const planner = await Planner.open("dgx1-v100");
const scheduleOf = (collective) => formatSchedule(planner.plan(collective, { members: [0, 1], helpers: [3] }).schedule);
const textAt = (path) => readFileSync(join(ROOT, path), "utf8");

async function readTopology(text) {
  const topology = await parseTopology(text);
  expect(topology.links.filter(({ bandwidth }) => !(bandwidth > 0 && Number.isFinite(bandwidth)))).toEqual([]);
  describeTopology(topology);
}

async function readResults(text) {
  const rows = (await parseResults(text)).flatMap((run) => run.rows);
  const figures = rows.flatMap(({ size, inPlace }) => [size, inPlace?.time ?? 0, inPlace?.busbw ?? 0]);
  expect(figures.filter((figure) => !Number.isFinite(figure))).toEqual([]);
}

const sweepPath = writeFile("sweep.toml", "");
function readSweep(text) {
  writeFileSync(sweepPath, text);
  return loadSweep(sweepPath);
}

const kindsOf = (sources) => [
  ["edited", mangledText(sources), 300],
  ["stretched", stretchedText(sources, 100_000), 40],
  ...(sources[0].startsWith("{") ? [["rearranged", mangledJson(sources), 300]] : []),
];

describe.each([
  ["NCCL's XML", readTopology, [XML]],
  ["nvidia-smi's matrix", readTopology, [MATRIX]],
  ["rocm-smi's tables", readTopology, [ROCM + ROCM_SPEEDS]],
  ["a topology in JSON", readTopology, [JSON.stringify(await parseTopology(XML), null, 1)]],
  ["a schedule", parseSchedule, [...["broadcast", "all_reduce"].map(scheduleOf), textAt("test/plan/composed-v1.json")]],
  ["a sweep", readSweep, [textAt("src/measure/sweep/blink-gpu.toml")]],
  ["a log", readResults, [logOf(), logOf({ named: false, verdict: "error", words: [] })]],
  [
    "a labelled log",
    readResults,
    [logOf(), `srun -n 4 osu\n${osuOf()}`].map((log) => log.replace(/^/gm, "[a-0] 1.5 0: ")),
  ],
  ["results in JSON", readResults, [resultsOf(), matrixOf(["a", "b"])].map((data) => JSON.stringify(data, null, 1))],
])("%s", (_, read, sources) => {
  test.each(kindsOf(sources))("that is %s gives a result or a short error of ours", async (_, inputs, numRuns) => {
    for (const source of sources) await read(source);
    const property = fc.asyncProperty(inputs, async (text) => {
      try {
        await read(text);
      } catch (error) {
        if (!(error instanceof BuncclError)) throw error;
        expect(error.message.length).toBeLessThan(2000);
      }
    });
    await fc.assert(property, { seed: 8, numRuns, endOnFailure: true });
  });
});

test("a log with a long run of carriage returns, as a progress bar leaves, keeps its rows", async () => {
  const [{ rows }] = await parseResults(`${"\r".repeat(500_000)}done\n${logOf()}`);
  expect(rows).toEqual((await parseResults(logOf()))[0].rows);
});

describe("a tuning file", () => {
  const planned = { trees: 2, depth: 2, microseconds: 20 };
  const collectives = {
    broadcast: [{ bytes: 2 ** 18, direct: 9.5 }],
    all_reduce: [{ bytes: 2 ** 20, direct: 30, planned }],
  };
  const key = { members: [0, 1], helpers: [], topology: "4f53cda18c2baa0c", versions: { bunccl: version } };
  const source = JSON.stringify({ version: 1, key, collectives }, null, 1);

  test.each(kindsOf([source]))("that is %s gives times, or is ignored with a note", async (_, inputs, numRuns) => {
    const script = async ({ texts }) => {
      const { TuningFile } = await import("../src/comm/select/cache");
      const catalog = { options: { members: [0, 1], helpers: [], planner: { topology: { links: [] } } } };
      const file = TuningFile.ofPaths(catalog, { hardware: {}, versions: () => ({}) });
      file.store({});
      const folder = `${process.env.BUNCCL_CACHE}/tuning`;
      const loaded = (await Bun.file(texts).json()).map((text) => {
        writeFileSync(`${folder}/${readdirSync(folder)[0]}`, text);
        return file.load() ?? null;
      });
      console.log(JSON.stringify(loaded));
    };
    const texts = writeFile("texts.json", JSON.stringify([source, ...(await fc.sample(inputs, { seed: 8, numRuns }))]));
    const env = { BUNCCL_CACHE: newFolder() };
    const result = await runAlone(script, { data: { texts }, env });
    const loaded = JSON.parse(expectSuccess(result));
    expect(loaded[0]).toEqual(collectives);
    expect(result.stderr.match(/is ignored/g)).toHaveLength(loaded.filter((tuning) => !tuning).length);
    const ranges = loaded.flatMap((tuning) => Object.values(tuning ?? {}).flat());
    expect(ranges.filter(({ bytes, direct }) => !(Number.isInteger(bytes) && direct > 0))).toEqual([]);
  });
});
