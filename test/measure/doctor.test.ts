import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { loadResults } from "bunccl/measure";
import { gpusOf, loadTopology, Planner } from "bunccl/plan";
import { examineExpected } from "../../src/measure/doctor/expected";
import { surveyPairs } from "../../src/measure/doctor/links";
import { cureFor } from "../../src/measure/doctor/matrix";
import { allowedCpus } from "../../src/measure/results/records";
import { Network } from "../../src/plan/network";
import { doubleEnvironment } from "../support/double";
import { full, needs, onNvidia } from "../support/needs";
import { CLI, expectSuccess, newFolder, passAlone, ROOT, run, writeFile } from "../support/processes";

setDefaultTimeout(180_000);

const doctor = (flags, env) => run([...CLI, "doctor", ...flags.split(" ").filter(Boolean)], { env });
const NO_GPU = { CUDA_VISIBLE_DEVICES: "" };
const joins = (a, b) => (link) => [link.a, link.b].sort().join() === [a, b].sort().join();

describe("a survey", () => {
  /** Pairs get 90% of their routes, give or take 3%, with one link at a part of its speed. */
  async function surveyOf(preset, isHurt, part) {
    const topology = await loadTopology(preset);
    const gpus = gpusOf(topology);
    const links = topology.links.map((link) => (isHurt(link) ? { ...link, bandwidth: part * link.bandwidth } : link));
    const real = new Network({ ...topology, links }, gpus, [], () => true);
    const ends = gpus.flatMap((a) => gpus.flatMap((b) => (a === b ? [] : [[a, b]])));
    const readings = ends.map(([a, b], i) => {
      const bandwidth =
        Math.min(...real.directRoute(a, b).map((arc) => real.capacity[arc])) * (0.9 + 0.03 * Math.sin(i));
      return bandwidth > 0 ? { bandwidth, latency: 2 } : { error: "It failed." };
    });
    return surveyPairs({ topology, gpus, isDescribed: true, floor: 0.7 }, ends, readings);
  }

  test("of a healthy machine finds nothing, and keeps equal links equal", async () => {
    const survey = await surveyOf("dgx1-v100", () => false);
    expect([survey.suspects, survey.pairs.filter(({ slow }) => slow)]).toEqual([[], []]);
    const speeds = survey
      .measuredTopology()
      .links.filter(({ kind }) => kind === "nvlink")
      .map(({ bandwidth, lanes }) => Math.round((100 * bandwidth) / lanes));
    expect(new Set(speeds).size).toBe(1);
  });

  test.each([
    ["dgx1-v100", "gpu0", "gpu3", 2],
    ["dgx-a100", "gpu5", "switch0", 14],
  ])("of %s names the halved link between %s and %s, and no other", async (preset, a, b, pairs) => {
    const survey = await surveyOf(preset, joins(a, b), 0.5);
    expect(survey.suspects.map((suspect) => [suspect.links.map(joins(a, b)), suspect.pairs.length])).toEqual([
      [[true], pairs],
    ]);
    const [nominal, measured] = [await loadTopology(preset), survey.measuredTopology()].map(
      ({ links }) => links.find(joins(a, b)).bandwidth,
    );
    expect(measured / nominal).toBeCloseTo(0.45, 1);
  });

  test("of a machine whose NVLinks are all slow holds them against their stated speed", async () => {
    expect((await surveyOf("a100-mesh", ({ kind }) => kind === "nvlink", 0.3)).suspects).toHaveLength(6);
  });

  test("leaves a link that failed out of the topology, and so out of plans", async () => {
    const planner = await Planner.open((await surveyOf("dgx1-v100", joins("gpu0", "gpu2"), 0)).measuredTopology());
    const edges = planner.plan("broadcast", { members: [0, 1], helpers: [2, 3] }).trees.flatMap((tree) => tree.edges);
    expect(edges.map(String)).not.toContain("gpu0,gpu2");
  });
});

test("every finding that is not ok says what to do, and a bad override is a failure", async () => {
  const { findings } = JSON.parse(expectSuccess(await doctor("--json", NO_GPU)));
  expect(findings.map(({ topic }) => topic)).toEqual(
    expect.arrayContaining(["Driver", "CUDA runtime", "NVRTC", "NCCL", "MPI", "CPU", "Launcher"]),
  );
  expect(findings.filter(({ level, advice }) => (level !== "ok") !== Boolean(advice))).toEqual([]);
  expect(await doctor("--no-matrix", { ...NO_GPU, BUNCCL_LIBNCCL: "/nonexistent" })).toMatchObject({
    status: 1,
    stdout: expect.stringMatching(/^Found 1 failure.\n\nFAIL +NCCL.*BUNCCL_LIBNCCL is set.*nonexistent: no such file/s),
  });
});

test("the verdict comes first, and the paths that were tried only with --verbose", async () => {
  const env = { ...NO_GPU, BUNCCL_LIBNVML: undefined };
  const [brief, verbose] = await Promise.all(["", "--verbose"].map((flag) => doctor(`--no-matrix ${flag}`, env)));
  expect(expectSuccess(brief)).toStartWith("Nothing is wrong. There is no GPU here");
  expect([brief, verbose].map(({ stdout }) => stdout.includes("Tried:"))).toEqual([
    false,
    / missing/.test(brief.stdout),
  ]);
});

describe("--topology", () => {
  test.each(["", "--ranks 2"])("%s fails on a machine that has lost all its GPUs", async (flags) => {
    expect(await doctor(`--topology hgx-h100 ${flags}`, NO_GPU)).toMatchObject({
      status: 1,
      stdout: expect.stringMatching(/^Found 1 failure.\n\nFAIL +Topology +8 GPUs were expected, and none can/),
    });
  });

  /** The preset as a process would discover it that can use these GPUs. */
  async function viewOf(preset, usable, changes = {}) {
    const topology = await loadTopology(preset);
    const nodes = topology.nodes.map((node) => ({ ...node, device: usable.find((gpu) => node.id === `gpu${gpu}`) }));
    const links = topology.links.map((link) => (joins("gpu5", "switch0")(link) ? { ...link, ...changes } : link));
    return { ...topology, nodes, links };
  }
  const ALL = [0, 1, 2, 3, 4, 5, 6, 7];
  const examine = async (preset, views, ...more) =>
    examineExpected(await loadTopology(preset), await Promise.all(views), ...more).map(
      ({ level, text }) => `${level}: ${text}`,
    );

  test("passes a whole machine, also if each rank sees one GPU, or it is one of a cluster", async () => {
    const whole = ["ok: 8 GPUs with all links, as expected"];
    expect(await examine("dgx1-v100", [viewOf("dgx1-v100", ALL)])).toEqual(whole);
    const views = ALL.map((gpu) => viewOf("dgx-a100", [gpu]));
    expect(await examine("2xdgx-a100", views, 1)).toEqual(whole);
  });

  test("names a lost GPU, lost links and lost NICs, but only of the GPUs asked for", async () => {
    const seven = viewOf("dgx-a100", ALL.slice(0, 7));
    expect(await examine("dgx-a100", [seven, seven])).toEqual(["failure: 8 GPUs were expected, and 7 can be used."]);
    expect(await examine("dgx-a100", [seven], 0, [0, 1])).toEqual(["ok: 2 GPUs with all links, as expected"]);
    const hurt = await viewOf("dgx-a100", ALL, { lanes: 10 });
    expect(await examine("dgx-a100", [{ ...hurt, nodes: hurt.nodes.filter(({ kind }) => kind !== "nic") }])).toEqual([
      "failure: GPU 5 has 10 of the 12 NVLink links that were expected.",
      "warning: 0 of the 8 NICs that were expected were found.",
    ]);
  });
});

full.needs("taskset", "ranks on the host that share a core", () => {
  test("have no slow pair, and are drawn with no GPU or NVLink", async () => {
    const [saved, results, page] = ["t.json", "m.json", "r.html"].map((name) => join(newFolder(), name));
    const flags = ["--ranks", "3", "--on", "host", "--save", saved, "-J", results];
    const output = expectSuccess(
      await run(["taskset", "-c", String(Number.parseInt(allowedCpus(), 10)), ...CLI, "doctor", ...flags]),
    );
    expect(output).toMatch(/none is slow.*\nnote +Cores +ranks share cores/);
    expectSuccess(await run([...CLI, "report", results, "-o", page]));
    const described = await Promise.all([saved, results].map((file) => run([...CLI, "topo", file])));
    for (const text of [readFileSync(page, "utf8"), ...described.map(expectSuccess)]) {
      expect(text).toContain("3 host ranks");
      expect(text).not.toMatch(/NVLink|3 GPUs/);
    }
  });
});

full.test("a matrix over ranks is saved for the planner and the report, beside what was there", async () => {
  const [topology, results] = [writeFile("t.json", "mine"), join(newFolder(), "m.json")];
  expect(expectSuccess(await doctor(`--ranks 3 --on host --save ${topology} -J ${results}`))).toMatch(
    /rank 2( +[\d.]+\*?){2} +-\n/,
  );
  expect(readFileSync(topology, "utf8")).toBe("mine");
  expect((await Planner.open(`${topology}.0`)).plan("all_reduce", { members: [0, 1, 2] }).rate).toBeGreaterThan(0);
  expect((await loadResults(results))[0].matrix.pairs).toHaveLength(6);
});

test("GPUs that were asked for and not checked are a failure", async () => {
  expect(await doctor("--devices 0,1 --no-matrix", NO_GPU)).toMatchObject({
    status: 1,
    stdout: expect.stringMatching(/FAIL +GPUs +none of those asked for/),
  });
});

test.each(
  [
    ["--transport nccl", /Add --ranks N/],
    ["--devices 0 --on host", /--devices is for GPUs/],
    ["--ranks 2 --on host --transport nccl", /nccl is for GPUs/],
    ["--ranks 2 --on host -J /nonexistent/m.json", /Cannot write/],
    ["--devices 2,3", /CUDA_VISIBLE_DEVICES in place of --devices/, "launched"],
    ["--ranks 3", /launcher's job has 2/, "launched"],
  ].map(([flags, message, launched]) => ({ flags, message, launched })),
)("doctor $flags is refused at once", async ({ flags, message, launched }) => {
  const program = launched ? [...CLI, "run", "-n", "2", CLI[1]] : CLI;
  expect(await run([...program, "doctor", ...flags.split(" ")])).toEqual({
    status: 1,
    stdout: "",
    stderr: expect.stringMatching(message),
  });
});

test("only a pair between machines is told to check the network", () => {
  const cure = (kind, onGpus) => cureFor({ error: "It timed out." }, kind, onGpus);
  expect(cure("within a machine", false)).not.toMatch(/network|ACS/);
  expect(cure("between machines", true)).toMatch(/network/);
});

full.needs("double", "doctor on several GPUs", () => {
  test("does not blame a link for a lack of memory", async () => {
    const { stdout } = await doctor("--json", doubleEnvironment({ DOUBLE_GPUS: "2", DOUBLE_MEMORY_MIB: "24" }));
    expect(JSON.parse(stdout).findings.filter(({ topic }) => topic === "Pairs")).toMatchObject(
      Array(2).fill({ advice: expect.stringMatching(/^Free some memory/) }),
    );
  });

  onNvidia(test)("warns of a driver without a runtime", async () => {
    const body = async () => {
      const [{ libcudart }, { BuncclError }] = [await import("../../ffi/cudart"), await import("../../src")];
      // A runtime in the system's own folders cannot be hidden from outside.
      libcudart.load = () => {
        throw new BuncclError("unavailable", "Install it.");
      };
      console.log((await kit.examineSystem()).find(({ topic }) => topic === "CUDA runtime").level);
    };
    const env = doubleEnvironment({ BUNCCL_LIBCUDART: undefined });
    expect(await passAlone(body, { env })).toBe("warning\n");
  });

  test("names a pair that hangs, one that corrupts and one without peer access, and checks the rest", async () => {
    const env = doubleEnvironment({
      DOUBLE_GPUS: "3",
      DOUBLE_HUNG_LINK: "0-1",
      DOUBLE_DEAD_LINK: "2-1",
      DOUBLE_NO_PEERS: "0-2",
    });
    const { status, stdout } = await doctor("--json --timeout 4", env);
    const { findings, pairs } = JSON.parse(stdout);
    expect([status, pairs.filter(({ bandwidth }) => bandwidth > 0).length]).toEqual([1, 4]);
    expect(findings.filter(({ level }) => level === "failure")).toMatchObject([
      {
        text: "GPU 0 to GPU 1 failed. It did not finish within 4 s.",
        advice: expect.stringContaining("NCCL_P2P_DISABLE=1"),
      },
      { text: expect.stringMatching(/GPU 2 to GPU 1 failed. \d+ of \d+ bytes arrived wrong/) },
    ]);
    expect(findings.at(-1).text).toContain("none from GPU 0 to GPU 2");
  });
});

full.needs("cuda", "doctor, on a real GPU", () => {
  test.each(["", "--ranks 2"])("%s verifies every pair", async (flags) => {
    expect(expectSuccess(await doctor(flags))).toMatch(/ok +CUDA fit.*ok +GPU 0 .*GB\/s.*Latency/s);
  });
});

full.needs("netns", "on the scale model", () => {
  needs("openmpi-4", "under Open MPI 4", () => {
    test("the matrix names a link that was halved", async () => {
      const dgx1 = await loadTopology("dgx1-v100");
      const links = dgx1.links.map((link) =>
        joins("gpu2", "gpu3")(link) ? { ...link, bandwidth: link.bandwidth / 2 } : link,
      );
      const model = [
        process.execPath,
        join(ROOT, "bench/studies/scale-model.ts"),
        "--ranks",
        "4",
        writeFile("hurt.json", JSON.stringify({ ...dgx1, links })),
      ];
      const output = expectSuccess(await run([...model, ...CLI, "doctor", "--on", "host", "--topology", "dgx1-v100"]));
      expect(output).toMatch(/Slow link +the NVLink link between gpu2 and gpu3.*A scale model/s);
    });
  });
});
