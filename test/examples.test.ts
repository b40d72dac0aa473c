// Runs every file of examples/, and the README's snippets.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { mkdirSync, readdirSync, readFileSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { fromBfloat16, toBfloat16 } from "bunccl";
import { compileToCubin } from "../src/cuda/nvrtc";
import { doubleEnvironment } from "./support/double";
import { expectTrained, lastJson, README_SNIPPETS } from "./support/examples";
import { OPEN_MPI } from "./support/mpi";
import { full, needs, ON_LOOPBACK, onGpus, torchPython } from "./support/needs";
import {
  CLI,
  expectFailure,
  expectSuccess,
  newFolder,
  ROOT,
  run,
  sortedLines,
  start,
  torchrun,
  writeFile,
} from "./support/processes";
import { ON_DOUBLE } from "./torch/support";

setDefaultTimeout(240_000);

const FOLDER = join(ROOT, "examples");
const alone = async (args, env) => expectSuccess(await run([process.execPath, ...args], { env }));
const job = async (size, args, env) => expectSuccess(await run([...CLI, "run", "-n", String(size), ...args], { env }));

/** A user's folder, in which "bunccl" is this tree. */
function newProject() {
  const project = newFolder();
  mkdirSync(join(project, "node_modules"));
  symlinkSync(ROOT, join(project, "node_modules/bunccl"));
  return project;
}

function allReduce(script) {
  test("runs alone and as a job", async () => {
    expect(await alone([script])).toBe("rank 0 of 1: sum 0, seed 42\n");
    expect(sortedLines(await job(4, [script]))).toEqual([0, 1, 2, 3].map((r) => `rank ${r} of 4: sum 6, seed 42`));
  });
}

function dataParallel(script) {
  let reference: Promise<string>;

  async function expectSameAsOneRank(size, flags, env) {
    reference ??= alone([script]);
    const expected = lastJson(await reference);
    const report = lastJson(await job(size, [script, ...flags], env));
    expectTrained(report);
    expect(report).toMatchObject({ ranks: size, steps: expected.steps });
    // A rank that kept its own weights would change the first loss, and a lost share of a gradient the last.
    expect(report.initialLoss).toBeCloseTo(expected.initialLoss, 5);
    expect(report.loss).toBeCloseTo(expected.loss, 5);
    return report;
  }

  async function expectToTrainSparsely(flags, env) {
    const { initialLoss, bytesSent, sparse } = await expectSameAsOneRank(2, ["--sparse", "0.01", ...flags], env);
    expectTrained({ initialLoss, loss: sparse.loss });
    expect(sparse.density).toBe(0.01);
    expect(sparse.bytesSent / bytesSent).toBeWithin(0.02, 0.03);
  }

  full.test.each([1, 3, 4])("trains to the same loss on %i ranks", (size) => expectSameAsOneRank(size, []));
  full.test("trains on 1% of each gradient", () => expectToTrainSparsely([]));

  full.onGpus("with --gpu", (gpus) => {
    test.each([1, 3, 4])("trains to the host's loss on %i ranks", (size) =>
      expectSameAsOneRank(size, ["--gpu"], gpus(1)),
    );
    test("trains on 1% of each gradient", () => expectToTrainSparsely(["--gpu"], gpus(2)));
  });

  needs("nvrtc", "its kernels", () => {
    test("build to machine code", () => {
      const source = readFileSync(join(FOLDER, "data-parallel/kernels.cu"), "utf8");
      const { image } = compileToCubin({ source, name: "forward", headers: {}, flags: [], architecture: 90 });
      expect(Buffer.from(image).toString("latin1", 1, 4)).toBe("ELF");
    });
  });
}

function deviceGroup(script) {
  onGpus("averages", (gpus) => {
    test.each([1, 2])("with up to %i GPUs", async (count) => {
      expect(await alone([script], gpus(count))).toBe("average 1.5\n");
    });
  });
}

function halo(script) {
  full.test("prints the same for any number of ranks", async () => {
    const output = await alone([script]);
    // Four hot edges would make the whole plate 100, so by symmetry one brings its mean up towards 25.
    expect(Number(/^\d+ sweeps, mean temperature (.*)\n$/.exec(output)[1])).toBeWithin(24, 25);
    for (const size of [2, 5]) expect(await job(size, [script])).toBe(output);
  });
}

function hierarchical(script) {
  async function underMpi(flags, env) {
    const command = [...OPEN_MPI.command(16), process.execPath, script, ...flags];
    return expectSuccess(await run(command, { env: { ...OPEN_MPI.env, ...env }, timeout: 200_000 }));
  }

  full.needs("mpi", "on 16 ranks", () => {
    needs("openmpi", "under Open MPI", () => {
      test("all-reduces host memory", async () => {
        expect(await underMpi(["--host", "4"])).toMatch(
          /4 MB on 16 ranks over mpi, shm, shm\s+validated: all 16000000 .*median/s,
        );
      });
    });

    onGpus("all-reduces GPU memory", (gpus, isReal) => {
      needs("openmpi", "under Open MPI", () => {
        test("over mpi and ipc", async () => {
          const output = await underMpi([isReal ? "64" : "1"], gpus(8));
          expect(output).toMatch(/on 16 ranks over mpi, ipc, ipc\s+validated: .*median/s);
        });
      });
    });
  });
}

function jax(script) {
  let reference: Promise<string>;

  // 7 ranks have uneven shares of its rows.
  full.test.each([2, 7])("%i ranks end with the weights of a single process", async (size) => {
    reference ??= alone([script]);
    const expected = lastJson(await reference);
    expectTrained(expected);
    const reports = sortedLines(await job(size, [script])).map((line) => JSON.parse(line));
    expect(reports).toEqual(Array.from({ length: size }, (_, rank) => ({ ...reports[0], rank })));
    expect(reports[0].weights).toHaveLength(48);
    expect(reports[0].weights).toEqual(expected.weights.map((weight) => expect.closeTo(weight, 4)));
  });
}

function lostRank(script) {
  full.test.each([2, 4])("%i ranks that replace one end with the weights of an undisturbed run", async (size) => {
    const undisturbed = await job(size, [script, "--undisturbed"]);
    const weights = undisturbed.split(`${size} ranks finished with the weights `)[1].split(" ");
    expect(weights.map((weight) => Math.round(Math.abs(weight)))).toEqual([0, 1, 2, 3, 4, 5, 6, 7]);
    expect(sortedLines(await job(size, ["--restarts", "1", script]))).toEqual(
      sortedLines(`lost rank 1\n${undisturbed}`),
    );
  });
}

function moments(script) {
  /** Runs the example's tests in a project of its own, on this source. */
  function runTests(source) {
    const project = newProject();
    writeFile("moments.ts", source, project);
    writeFile("moments.test.ts", readFileSync(script.replace(/ts$/, "test.ts")), project);
    return run([process.execPath, "test"], { cwd: project, env: { NO_COLOR: "1" } });
  }

  full.test("its tests pass", async () => {
    const result = await runTests(readFileSync(script, "utf8"));
    expectSuccess(result);
    expect(result.stderr).toMatch(/ 6 pass\s+0 fail/);
  });

  full.test("its tests fail without the all-reduce", async () => {
    expectFailure(
      await runTests(readFileSync(script, "utf8").replace("comm.allReduce(totals);", "")),
      1,
      / 4 pass\s+2 fail/,
    );
  });
}

function multiPath(script) {
  async function expectThreePaths(flags, env) {
    const output = await job(4, [script, ...flags], env);
    const sends = Array.from(output.matchAll(/^rank 0 sent (\d+) bytes to rank (\d)$/gm), (send) => send.map(Number));
    expect(sends.map(([, , to]) => to).sort()).toEqual([1, 2, 3]);
    expect(sends.reduce((sum, [, bytes]) => sum + bytes, 0)).toBe(4 * 2 ** 20);
    expect(output).toEndWith(`rank 1 has ${2 ** 20} of ${2 ** 20} values right\n`);
  }

  full.test("broadcasts through both helpers", () => expectThreePaths([]));
  full.onGpus("with --gpu", (gpus) => {
    test("broadcasts through both helpers on one GPU", () => expectThreePaths(["--gpu"], gpus(1)));
  });
}

function pytorch(script) {
  const trainer = script.replace(/\.ts$/, "/trainer.py");

  async function expectRightOnBothSides(command, env) {
    const lines = sortedLines(expectSuccess(await torchrun(2, command, { env })));
    const reports = lines.filter((line) => line.startsWith("{")).map((line) => JSON.parse(line));
    const reportOf = (side, dtype) => reports.find((report) => report.side === side && report.dtype === dtype);
    const trained = reportOf("PyTorch", "float32").weights;
    for (const [i, weight] of trained.entries()) expect(weight).toBeCloseTo((i + 1) / 10, 2);
    expect(trained).toHaveLength(8);
    const rounders = { float32: Math.fround, bfloat16: (x) => fromBfloat16(toBfloat16(x)) };
    for (const [dtype, round] of Object.entries(rounders)) {
      const weights = trained.map(round);
      const expected = { dtype, weights, sums: weights.map((weight) => round(weight + 2 * weight)) };
      for (const side of ["PyTorch", "Bun"]) expect(reportOf(side, dtype)).toEqual({ side, ...expected });
    }
  }

  full.needs("torchrun", "under torchrun", () => {
    needs("double", "on the double", () => {
      test("both sides get the weights and the sums", () =>
        expectRightOnBothSides([torchPython(), ON_DOUBLE, trainer], doubleEnvironment({ DOUBLE_GPUS: "2" })));
    });

    needs("cuda-torch", "on a real GPU", () => {
      test("both sides get the weights and the sums", () => {
        // Any NCCL lets two "machines" use one GPU, and joins them through sockets.
        const apart = ["sh", "-c", 'NCCL_HOSTID=host$RANK exec "$@"', "sh"];
        return expectRightOnBothSides([...apart, torchPython(), trainer], ON_LOOPBACK);
      });
    });
  });
}

function shareGpuBuffer(script) {
  onGpus("between two processes", (gpus) => {
    test("the owner reads what the other wrote", async () => {
      expect(await job(2, [script], gpus(2))).toBe("rank 0 reads 1, 4, 9, 16\n");
    });
  });
}

function taskFarm(script) {
  test("has under 25 lines", () => expect(readFileSync(script, "utf8").trimEnd().split("\n").length).toBeLessThan(25));

  full.test("finishes every task once, though a worker is killed", async () => {
    const farm = start([...CLI, "run", "-n", "4", "--keep-going", script]);
    let output = "";
    for await (const chunk of farm.stdout) {
      if (output === "") process.kill(JSON.parse(Buffer.from(chunk).toString().split("\n")[0]).pid, "SIGKILL");
      output += Buffer.from(chunk);
    }
    expect(await farm.stderr.text()).toContain("was killed by SIGKILL");
    const ids = sortedLines(output).map((line) => JSON.parse(line).id);
    expect([await farm.exited, ids.sort((a, b) => a - b)]).toEqual([0, [...Array(60).keys()]]);
  });
}

function service(script) {
  full.test("shards requests, also after idling for longer than the timeout", async () => {
    const server = start([process.execPath, script, "0"], { env: { BUNCCL_TIMEOUT: "3000" } });
    const { value } = await server.stdout.getReader().read();
    const url = /http\S+/.exec(Buffer.from(value).toString())[0];
    const count = async (key) => (await fetch(url + key)).json();
    const keys = Array.from({ length: 60 }, (_, i) => `key${i % 12}`);
    const answers = await Promise.all(keys.map(count));
    expect(answers.map(({ key }) => key)).toEqual(keys);
    expect(new Set(answers.map(({ rank }) => rank))).toEqual(new Set([1, 2, 3]));
    await Bun.sleep(3500);
    expect(await count("key7")).toMatchObject({ key: "key7", count: 6 });
    await fetch(url, { method: "DELETE" });
    expect([await server.stderr.text(), await server.exited]).toEqual(["", 0]);
  });
}

const TESTS = {
  "all-reduce.ts": allReduce,
  "data-parallel.ts": dataParallel,
  "device-group.ts": deviceGroup,
  "halo.ts": halo,
  "hierarchical.ts": hierarchical,
  "jax.ts": (script) => needs("jax", "with jax-js", () => jax(script)),
  "lost-rank.ts": lostRank,
  "moments.ts": moments,
  "multi-path.ts": multiPath,
  "pytorch.ts": pytorch,
  "service.ts": service,
  "share-gpu-buffer.ts": shareGpuBuffer,
  "task-farm.ts": taskFarm,
};

test("every example has tests", () => {
  // A folder or a test file is part of the example that it is named after.
  const scripts = readdirSync(FOLDER, { withFileTypes: true }).map((entry) =>
    entry.isDirectory() ? `${entry.name}.ts` : entry.name.replace(".test.", "."),
  );
  expect(new Set(scripts)).toEqual(new Set(Object.keys(TESTS)));
});

for (const [name, tests] of Object.entries(TESTS)) describe(name, () => tests(join(FOLDER, name)));

describe("the README", () => {
  /** A snippet runs as the job that its own comment names, or else alone. */
  async function expectToRun(snippet, env) {
    const script = writeFile("snippet.ts", snippet, newProject());
    const size = /bunccl run -n (\d+)/.exec(snippet)?.[1];
    const output = await (size ? job(size, [script], env) : alone([script], env));
    expect(output !== "").toBe(snippet.includes("console.log"));
    expect(output).not.toMatch(/undefined|NaN/);
  }

  test("has snippets", () => expect(README_SNIPPETS).not.toBeEmpty());

  for (const [i, snippet] of README_SNIPPETS.entries()) {
    const title = `snippet ${i + 1}`;
    if (!/\.gpu\b|\bDevice/.test(snippet)) test(`${title} runs`, () => expectToRun(snippet));
    else onGpus(title, (gpus) => test("runs", () => expectToRun(snippet, gpus(4))));
  }
});
