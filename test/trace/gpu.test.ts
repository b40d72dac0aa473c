// Traces of GPU work: calls and steps on the double, CUPTI's records from a stand-in, and both on a real GPU.
import { expect, setDefaultTimeout, test } from "bun:test";
import { existsSync, mkdirSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { doubleEnvironment } from "../support/double";
import { full, has, includeFolders, needs } from "../support/needs";
import { expectFailure, expectSuccess, newFolder } from "../support/processes";
import { bytesOf, isInside, readTrace, runTraced, runTracing } from "./support";

setDefaultTimeout(120_000);

function traceOf(result) {
  expectSuccess(result);
  return readTrace(result.file);
}

needs("double", "a trace on the double's GPUs", () => {
  test.each(["ipc", "nccl"])("has a DeviceGroup's members, helpers and steps over %s", async (transport) => {
    const result = await runTracing(
      async ({ file, transport }) => {
        using gpus = await DeviceGroup.open([0, 1], { transport, paths: "0-1,0-2-1" });
        using trace = startTrace({ gpu: false });
        const [xs, ys] = [0, 1].map(() => gpus.devices.map((device) => device.alloc("uint8", 100_000)));
        gpus.broadcast(xs);
        console.log(JSON.stringify(gpus.traffic()));
        gpus.sendRecv(xs, [1, 0], ys, [1, 0]);
        gpus.barrier();
        gpus.split([null, 0])[1].broadcast([xs[1]]);
        trace.save(file);
      },
      { data: { transport }, env: doubleEnvironment() },
    );
    const trace = traceOf(result);
    const names = ["member 0 (GPU 0)", "member 1 (GPU 1)", "helper 0"];
    const callsOf = (track) => trace.where({ track }).map(({ name, args }) => `${name} ${args.algorithm ?? ""}`.trim());
    expect(callsOf(names[0])).toEqual(["broadcast planned", "send", "recv", "barrier"]);
    expect(callsOf(names[1])).toEqual([...callsOf(names[0]), "broadcast direct"]);
    expect(trace.where({ name: "broadcast" })[0].args).toMatchObject({
      transport,
      on: "gpu",
      bytes: 100_000,
      dtype: "uint8",
    });
    const traffic = JSON.parse(result.stdout);
    expect(traffic).toHaveLength(3);
    for (const { from, to, bytes } of traffic)
      expect(bytesOf(trace.where({ track: `${names[from]}: steps (to ${names[to]})` }))).toBe(bytes);
  });

  full.test.each(["ipc", "nccl"])("has a job's calls, steps and graphs over %s", async (transport) => {
    const result = await runTracing(
      async ({ file, transport }) => {
        using comm = await init({ transport });
        using trace = startTrace({ gpu: false });
        const [x, y] = [0, 1].map(() => comm.gpu.alloc("uint8", 100_000));
        await comm.async.broadcast(x);
        comm.sendRecv(x, 1 - comm.rank, y, 1 - comm.rank);
        using graph = comm.gpu.capture(() => comm.broadcast(y));
        graph.launch();
        using pair = comm.subset([0, 1], { paths: "0-1" });
        pair.broadcast(x);
        trace.save(file, comm);
      },
      { ranks: 2, data: { transport }, env: doubleEnvironment() },
    );
    const trace = traceOf(result);
    expect(trace.where({ rank: 0, name: "broadcast" }).map(({ args }) => args)).toMatchObject([
      { transport, on: "gpu", algorithm: "direct", async: true },
      { transport, captured: true },
      { transport, algorithm: "planned" },
    ]);
    expect(trace.where({ cat: "call", name: "send", args: { transport } })).toHaveLength(2);
    expect(trace.where({ name: "launch a graph" })).toHaveLength(2);
    expect(bytesOf(trace.where({ rank: 1, track: "steps (from rank 0)", args: { transport } }))).toBe(100_000);
  });
});

test("without CUPTI, a trace has host events only, and says so once", async () => {
  const result = await runTracing(
    async ({ file }) => {
      const { libcupti } = await import("../../ffi/cupti");
      libcupti.definition.places.names.fill("libcupti.so.0");
      for (let i = 0; i < 2; i++) {
        using trace = startTrace();
        trace.span("work", () => {});
        trace.save(file);
      }
      process.env.BUNCCL_LIBCUPTI = "/no/such/file";
      assertFails(() => startTrace(), "unavailable", /BUNCCL_LIBCUPTI is set/);
      startTrace({ gpu: false }).close();
    },
    { env: { BUNCCL_LIBCUPTI: undefined } },
  );
  expect(traceOf(result).ranks).toMatchObject([{ events: 1, hostOnly: expect.stringContaining("not installed") }]);
  expect(result.stderr.match(/host events only: CUPTI is not installed/g)).toHaveLength(1);
});

needs(has("nvidia") ? "cupti-header" : "nvidia", "a trace with a stand-in for CUPTI", () => {
  const home = newFolder();
  const library = join(home, "extras/CUPTI/lib64/libcupti.so.13");

  /** It is found in a toolkit's extras. It is the driver too, and leaves all but one function of that to the double. */
  function environment(settings = {}) {
    const double = doubleEnvironment();
    if (!existsSync(library)) {
      mkdirSync(dirname(library), { recursive: true });
      const flags = ["-shared", "-fPIC", "-pthread", ...includeFolders().map((folder) => `-I${folder}`)];
      const inputs = [join(import.meta.dir, "cupti.c"), "-Wl,--no-as-needed", double.BUNCCL_LIBCUDA];
      const { success, stderr } = Bun.spawnSync(["cc", ...flags, ...inputs, "-o", library]);
      if (!success) throw new Error(`The stand-in for CUPTI does not compile:\n${stderr}`);
    }
    return { ...double, CUDA_HOME: home, BUNCCL_LIBCUPTI: undefined, BUNCCL_LIBCUDA: library, ...settings };
  }

  const working = async ({ file, options, kernels }) => {
    const { symbols } = (await import("bun:ffi")).dlopen(process.env.BUNCCL_LIBCUDA, {
      stand_in_work: { args: ["i32"] },
      stand_in_attribute: { args: ["i32"], returns: "i32" },
    });
    const attributes = () => [0, 1, 2, 3].map((attribute) => symbols.stand_in_attribute(attribute));
    for (let i = 0; i < 2; i++) {
      symbols.stand_in_work(1);
      using trace = startTrace(options);
      console.log(attributes().join());
      await Bun.sleep(5);
      trace.span("work", () => symbols.stand_in_work(kernels));
      await Bun.sleep(5);
      trace.save(file);
    }
  };
  const work = (options, kernels, settings) =>
    runTracing(working, { data: { options, kernels }, env: environment(settings) });

  test("has kernels, copies and fills on the host's clock, trace after trace", async () => {
    const result = await work({}, 1);
    for (const trace of [traceOf(result), readTrace(`${result.file}.0`)]) {
      const [span, ...activities] = trace.events;
      expect(activities.map(({ track, cat, name, args }) => [track, cat, name, args])).toEqual([
        ["GPU 1 (stream 7)", "kernel", "bunccl::fold<float>", { grid: "2×3×4", block: "5×6×7" }],
        ["GPU 1 (stream 8)", "copy", "copy to the GPU", { bytes: 5 * 2 ** 30 }],
        ["GPU 1 (stream 9)", "copy", "copy between GPUs", { bytes: 64 }],
        ["GPU 1 (stream 10)", "fill", "fill", { bytes: 32 }],
      ]);
      for (const activity of activities)
        expect(activity).toSatisfy(({ dur }) => dur > 1990 && isInside(activity, span));
    }
    expect(result.stderr).toBe("");
  });

  test("counts the records that found no buffer, had no times, or were past the limit", async () => {
    const full = await work({ limit: 100 }, 40_000);
    const [{ events, pastLimit, lostByCupti }] = traceOf(full).ranks;
    expect([events, events + pastLimit + lostByCupti, lostByCupti > 0, pastLimit > 0]).toEqual([
      101,
      40_004,
      true,
      true,
    ]);
    const unfinished = await work({}, 1, { STAND_IN_UNFINISHED: "3" });
    expect(traceOf(unfinished).dropped).toBe(3);
    expect(unfinished.stderr).toContain("dropped 3 kernels and copies");
  });

  test.each([
    ["130001", "9600000,25165824,250,25000"],
    ["19", "9600000,25165824,250,75000"],
  ])("scales the buffers of version %s, and no further for a second trace", async (version, sizes) => {
    const result = await work({ bufferScale: 3 }, 1, { STAND_IN_VERSION: version });
    expect(expectSuccess(result)).toBe(`${sizes}\n${sizes}\n`);
  });

  test("refuses to scale them once a GPU has a context", async () => {
    expectFailure(await work({ bufferScale: 3 }, 1, { STAND_IN_CONTEXT: "2" }), 1, "too late for bufferScale");
  });

  test("goes on without CUPTI if another profiler has it", async () => {
    const result = await work({}, 1, { STAND_IN_STATUS: "39" });
    expect(traceOf(result).events).toHaveLength(1);
    expect(result.stderr).toMatch(/host events only: cuptiActivityRegisterCallbacks failed.*Another profiler/);
  });

  test("under bunccl run, starts with the first GPU, so a script can still choose its GPUs", async () => {
    const body = async () => {
      process.env.CUDA_VISIBLE_DEVICES = "1";
      assert.equal(Device.count(), 1);
      using _gpu = new Device(0);
      const { symbols } = (await import("bun:ffi")).dlopen(process.env.BUNCCL_LIBCUDA, {
        stand_in_work: { args: ["i32"] },
        stand_in_attribute: { args: ["i32"], returns: "i32" },
      });
      assert.equal(symbols.stand_in_attribute(0), 6_400_000);
      symbols.stand_in_work(1);
    };
    const trace = traceOf(await runTraced(2, body, { flags: ["--trace-buffer-scale", "2"], env: environment() }));
    expect(
      trace
        .where({ cat: "kernel" })
        .map(({ rank }) => rank)
        .sort(),
    ).toEqual([0, 1]);
  });
});

needs("cuda", "a trace on a real GPU", () => {
  /** In microseconds. CUPTI only estimates how the GPU's clock lies to the host's. */
  const SLACK = 2000;
  const BYTES = 4 * 2 ** 20;
  const isOurs = ({ cat, name }) => cat === "kernel" && /bunccl.*(direct|push)/.test(name);

  /** Runs checks that, if they fail, show all that the run printed and recorded. */
  function check({ file, status, stdout, stderr }, checks, path = file) {
    try {
      expect(status).toBe(0);
      const trace = readTrace(path);
      expect(trace.ranks.flatMap(({ hostOnly }) => hostOnly ?? [])).toEqual([]);
      checks(trace);
      expect(trace.dropped).toBe(0);
    } catch (error) {
      const lines = existsSync(path) ? readFileSync(path, "utf8").split("\n") : ["There is no trace."];
      const recorded = lines.filter((line) => !line.includes("sort_index"));
      console.error([stdout, stderr, ...recorded.slice(0, -2).slice(0, 60), ...recorded.slice(-2)].join("\n"));
      throw error;
    }
  }

  const summing = async ({ file, bytes, isEarly }) => {
    const early = isEarly && startTrace({ bufferScale: 2 });
    using gpus = await DeviceGroup.open([0, 0], { transport: "ipc", timeout: 15_000 });
    const xs = gpus.devices.map((device) => device.alloc("float32", bytes / 4));
    const ones = new Float32Array(bytes / 4).fill(1);
    gpus.allReduce(xs);
    gpus.synchronize();
    for (let i = 0; i < (early ? 1 : 2); i++) {
      using trace = early || startTrace();
      // The pauses would show a time base that is wrong by more than the slack.
      await Bun.sleep(20);
      trace.span("write", () => {
        for (const x of xs) x.write(ones);
        gpus.synchronize();
      });
      await Bun.sleep(20);
      trace.span("sum", () => {
        gpus.allReduce(xs);
        gpus.synchronize();
      });
      await Bun.sleep(20);
      assert.equal(xs[1].read().at(-1), 2);
      console.log(trace.save(file));
    }
    assertFails(() => startTrace({ bufferScale: 2 }), "usage", /too late/);
  };

  function expectSumInPlace(trace) {
    const [[write], [sum]] = ["write", "sum"].map((name) => trace.where({ name }));
    const kernels = trace.events.filter((event) => isOurs(event) && isInside(event, sum, SLACK));
    expect(new Set(kernels.map(({ track }) => track)).size).toBe(2);
    expect(kernels).toMatchObject(
      Array(2).fill({ name: expect.stringMatching(/^bunccl::direct</), args: { block: "512×1×1" } }),
    );
    const copies = trace.where({ name: "copy to the GPU" }).filter((copy) => isInside(copy, write, SLACK));
    expect(bytesOf(copies)).toBe(2 * BYTES);
  }

  test("has our all-reduce kernel and a copy where they ran, with scaled buffers", async () => {
    check(await runTracing(summing, { data: { bytes: BYTES, isEarly: true } }), expectSumInPlace);
  });

  test("has them too if it starts after the GPU's first use, and a second time", async () => {
    const result = await runTracing(summing, { data: { bytes: BYTES } });
    for (const path of [result.file, `${result.file}.0`]) check(result, expectSumInPlace, path);
  });

  test("has each rank's kernel under bunccl run, after its GPU has been closed", async () => {
    const result = await runTraced(2, async () => {
      using comm = await init({ transport: "ipc", device: 0, timeout: 15_000 });
      const x = upload(comm.gpu, new Float32Array(1024).fill(1));
      comm.allReduce(x);
      assert.equal(x.read()[0], 2);
      comm.barrier();
    });
    check(result, (trace) => {
      for (const rank of [0, 1]) {
        const [[{ ts }], [{ ts: end }]] = ["allReduce", "barrier"].map((name) => trace.where({ rank, name }));
        expect(
          trace.where({ rank }).filter((event) => isOurs(event) && isInside(event, { ts, end }, SLACK)),
        ).not.toBeEmpty();
      }
    });
  });
});
