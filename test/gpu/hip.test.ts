// What differs on AMD's GPUs: with the real hipRTC and runtime, which need no GPU, and through the shim on the double.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { join } from "node:path";
import { libnvrtc } from "bunccl/ffi";
import { chooseVendor } from "../../ffi/vendor";
import { hipEnvironment, realGpusAsHip } from "../support/double";
import { KERNEL_INSTANCES } from "../support/kernels";
import { OPEN_MPI } from "../support/mpi";
import { full, needs, ROCM } from "../support/needs";
import {
  CLI,
  cacheWithKernels,
  expectSuccess,
  moduleOf,
  newFolder,
  passAlone,
  passJob,
  ROOT,
  run,
  runAlone,
  runJob,
} from "../support/processes";
import { assertFails } from "../support/reference";

setDefaultTimeout(240_000);

describe("the vendor", () => {
  test.each([
    ["", "cuda"],
    ["/dev/kfd CUDA_HOME", "hip"],
    ["/usr/bin/nvidia-smi ROCM_PATH", "cuda"],
    ["/dev/kfd /dev/nvidiactl ROCM_PATH", "cuda"],
    ["/usr/lib/wsl/lib/libcuda.so.1 /opt/rocm", "cuda"],
    ["HIPLIB_HOME", "hip"],
    ["BUNCCL_LIBCUDART /dev/kfd", "cuda"],
  ])("of a machine with %p is %s", (signs, vendor) => {
    expect(chooseVendor("", (sign) => signs.split(" ").includes(sign))).toBe(vendor);
  });

  test("can be named", () => {
    expect(chooseVendor("HIP ", () => true)).toBe("hip");
    assertFails(() => chooseVendor("rocm"), "usage", /BUNCCL_GPU must be cuda or hip, but got "rocm"/);
  });
});

needs("rocm", "the real ROCm", () => {
  const unset = ["HIP", "HIPRTC", "COMGR", "RCCL"].map((name) => [`BUNCCL_LIB${name}`, undefined]);
  const env = { ...Object.fromEntries(unset), BUNCCL_GPU: "hip", ROCM_PATH: ROCM, HIP_VISIBLE_DEVICES: "-1" };
  const options = (data) => ({ env, data, timeout: 200_000 });

  full.test.each(["gfx90a", "gfx942"])("compiles every kernel for %s", async (processor) => {
    // Each gets every template, and every other one of its further instances.
    const templates = Map.groupBy(KERNEL_INSTANCES, ([, name]) => name).values();
    const kernels = [...templates].flatMap((all) =>
      all.filter((_, i) => i === 0 || i % 2 === +(processor === "gfx90a")),
    );
    const script = async ({ kernels, processor }) => {
      const { builtinCompilation } = await import("../../src/cuda/kernels/builtin");
      const { compileToCubin } = await import("../../src/cuda/nvrtc");
      // Starting the compiler takes longer than most kernels do, so a file's are compiled together.
      for (const group of Map.groupBy(kernels, ([file]) => file).values()) {
        const all = group.map((kernel) => builtinCompilation(...kernel, processor));
        const source = `${all[0].source}\n__device__ const void* all[] = {${all.map(({ name }) => `(void*)&${name}`)}};`;
        const image = Buffer.from(compileToCubin({ ...all[0], source }).image).toString("latin1");
        assert(image.includes(`amdgcn-amd-amdhsa--${processor}`));
        assert.equal(new Set(image.match(/_ZN6bunccl\w+\.kd/g)).size, new Set(all.map(({ name }) => name)).size);
      }
    };
    await passAlone(script, options({ kernels, processor }));
  });

  full.test("compiles a defined operator, and refuses what would abort the process", async () => {
    const script = async () => {
      const { builtinCubin } = await import("../../src/cuda/kernels/builtin");
      const { compileToCubin } = await import("../../src/cuda/nvrtc");
      const type = { name: "float32", accumulator: { name: "float32" } };
      const fold = (expression) => builtinCubin("local.cu", "fold", ["float32", { type, expression }], "gfx942");
      assert.match(fold("hypotf(a, b)").symbol, /fold.*user/);
      assertFails(() => fold("a + c"), "usage", /hiprtcCompileProgram.*gpu:1.*undeclared identifier 'c'/s);
      const compile = (architecture, flags) =>
        compileToCubin({ source: "__global__ void k() {}", name: "k", headers: {}, flags, architecture });
      assertFails(() => compile("gfx999", []), "unavailable", /hipRTC \d.* \(gfx999\).*ROCM_PATH/);
      assertFails(() => compile("gfx90a", ["--gpu-architecture=sm_90"]), "usage", /leave out "--gpu-arch/);
    };
    await passAlone(script, options());
  });

  test("has every function that is bound, and says what to do without a GPU", async () => {
    const script = async () => {
      const { libcuda, libcudart, libhip, libnvrtc } = await import("../../ffi");
      for (const library of [libcuda, libcudart, libhip, libnvrtc]) {
        const { functions, symbolOf = String } = library.definition;
        for (const name in functions) assert.equal(library.has(name), symbolOf(name) !== undefined, name);
      }
      assert.equal(Device.count(), 0);
      assertFails(() => new Device(), "unavailable", /^hipGetDeviceCount.*HIP_VISIBLE_DEVICES.*\/dev\/kfd/);
    };
    await passAlone(script, options());
  });

  full.test("is found by doctor", async () => {
    const { stdout } = await run([...CLI, "doctor"], { env: { ...env, ROCM_PATH: "", HIPLIB_HOME: ROCM } });
    expect(stdout).toMatch(/ok +ROCm runtime +\d+\.\d+ at \S+libamdhip64.*ok +hipRTC .*libhiprtc.* RCCL /s);
    expect(stdout).not.toMatch(/CUDA|NV/);
  });
});

/** Sums twice, on a group of `devices` or in a job, and prints the way of a short call and whether the trial ran. */
async function sum({ devices, transport }) {
  const { Trial } = await import("../../src/comm/select/trial");
  const { EFFORT } = await import("../../src/comm/select/first-use");
  Object.assign(EFFORT, { milliseconds: 200_000, timeout: 20_000, rounds: 120, turns: 1, sizes: [4096] });
  let isTried = false;
  beforeCalls(Trial, "run", () => (isTried = true));
  using on = devices ? await DeviceGroup.open(devices, { transport }) : await init({ transport });
  const ranks = devices ? on.devices.map((gpu, rank) => [{ gpu }, rank]) : [[on, on.rank]];
  for (const length of [1000, 300_000]) {
    const xs = ranks.map(([owner, rank]) => arraysOf(owner, "gpu").from(rank, length));
    on.allReduce(devices ? xs : xs[0]);
    for (const x of xs) assertSameBits(x.read(), int32Sum(length, on.size));
  }
  const way = on.explain("allReduce", { bytes: 4096, ...(!devices && { on: "gpu" }) }).transport;
  if (!on.rank) console.log(way, isTried ? "tested" : "untested");
}

needs("double", "the HIP table", () => {
  const through = (settings, data) => ({ env: hipEnvironment(settings), data });

  test("numbers GPUs by both of ROCm's variables, and tells apart those without a serial number", async () => {
    const script = () => {
      Object.assign(process.env, { ROCR_VISIBLE_DEVICES: "3,1,2", HIP_VISIBLE_DEVICES: "2,0" });
      const gpus = [0, 1].map((ordinal) => new Device(ordinal));
      console.log(gpus.map((gpu) => `${gpu.vendor} ${gpu.uuid} ${gpu.multiprocessors}`).join());
      assertFails(() => new Device(2), "usage", /ROCR_VISIBLE_DEVICES is "3,1,2", HIP_VISIBLE_DEVICES is "2,0"/);
      process.env.HIP_VISIBLE_DEVICES = "1";
      assertFails(() => Device.count(), "usage", /HIP_VISIBLE_DEVICES was changed after ROCm had started/);
    };
    expect(await passAlone(script, through())).toBe("hip GPU-0000000000000003 8,hip GPU-0000000000000004 8\n");
    expect(await passAlone(script, through({ SHIM_NO_SERIAL: "1" }))).toBe(
      "hip GPU-0000:12:00.0 8,hip GPU-0000:13:00.0 8\n",
    );
  });

  test("sets what RCCL needs, and overlooks CUDA's variable beside HIP's", async () => {
    const script = async () => {
      Object.assign(process.env, { CUDA_VISIBLE_DEVICES: "", HIP_VISIBLE_DEVICES: "0" });
      const { areGpusHidden } = await import("../../src/cuda/runtime");
      console.log(Device.count(), areGpusHidden(), process.env.HSA_NO_SCRATCH_RECLAIM);
    };
    expect(await passAlone(script, through())).toBe("1 false 1\n");
  });

  full.test("wraps memory, checks a kernel's parameters, and refuses by name what ROCm lacks", async () => {
    const script = async () => {
      using gpu = new Device(0);
      const x = upload(gpu, Int32Array.of(1, 2, 3, 4));
      assertFails(() => gpu.wrap(x.address + 4, "int32", 1000), "usage", /bytes of its allocation left/);
      const source = "__global__ void add(int* x, int n) { x[threadIdx.x] += n; }";
      const add = gpu.compile(source, "add", ["int32*", "int32"]);
      add.launch({ grid: 1, block: 3, sharedBytes: 60_000 }, gpu.wrap(x.address + 4, "int32", 3), 10);
      assert.deepEqual([...x.read()], [1, 12, 13, 14]);
      assertFails(() => gpu.compile(source, "add", ["int32*"]), "usage", /parameters differ: \[8\] were declared/);
      assertFails(() => gpu.alloc("uint8", 2 ** 40), "unavailable", /^hipMalloc failed/);
      await assertRejects(DeviceGroup.open([0, 0], { transport: "nccl" }), "unavailable", /RCCL .* shared GPU/);
      const [comm] = await NcclCommunicator.openAll([gpu]);
      assertFails(() => comm.allReduce(gpu.alloc("float8e4m3", 4)), "usage", /RCCL cannot reduce float8e4m3/);
      comm.close();
    };
    await passAlone(script, through({ DOUBLE_NCCL: "23203" }));
  });

  full.needs("nvrtc", "over the real NVRTC", () => {
    test("gets NVIDIA's machine code for a kernel that waits", async () => {
      const script = async () => {
        const { builtinCubin } = await import("../../src/cuda/kernels/builtin");
        const { image } = builtinCubin("push.cu", "push", ["float32", "sum", 1, 2], "gfx90a");
        console.log(Buffer.from(image).includes(".nv.info"));
      };
      expect(await passAlone(script, through({ BUNCCL_LIBNVRTC: libnvrtc.path, BUNCCL_CACHE: newFolder() }))).toBe(
        "true\n",
      );
    });
  });

  full.test("does without our kernels on a GPU that hipRTC does not know", async () => {
    const options = through({ SHIM_PROCESSOR: "gfx999", BUNCCL_AUTOTUNE: "" }, { devices: [0, 1] });
    expect(await passAlone(sum, options)).toBe("nccl untested\n");
  });

  full.describe("auto", () => {
    describe.each([true, false])("in a group: %p", (isGroup) => {
      function observer(gpus) {
        const cache = cacheWithKernels();
        return (settings, data) => {
          const options = through({ DOUBLE_GPUS: String(gpus), BUNCCL_CACHE: cache, ...settings }, data);
          if (!isGroup) return runJob(2, sum, options);
          return runAlone(sum, { ...options, data: { ...data, devices: [0, gpus - 1] } });
        };
      }

      test("starts from RCCL, and leaves it only after the first-use test", async () => {
        const observe = observer(2);
        expect(expectSuccess(await observe({ DOUBLE_NCCL_MS: "60" }))).toBe("nccl untested\n");
        expect(expectSuccess(await observe({ DOUBLE_NCCL_MS: "60", BUNCCL_AUTOTUNE: "" }))).toBe("ipc tested\n");
      });

      test("tests our kernels once where ranks share a GPU", async () => {
        const observe = observer(1);
        expect(expectSuccess(await observe({}, { transport: "ipc" }))).toBe("ipc untested\n");
        expect(expectSuccess(await observe())).toBe("ipc tested\n");
        expect(expectSuccess(await observe())).toBe("ipc untested\n");
      });

      test("refuses kernels that fail the test, if RCCL is too old to take their place", async () => {
        const observe = observer(2);
        const { status, stderr } = await observe({ DOUBLE_NCCL: "21701", DOUBLE_BAD_KERNEL: "push wrong 30" });
        expect([status, stderr]).toEqual([1, expect.stringMatching(/kernels gave a wrong result\. Install RCCL/)]);
        expect(expectSuccess(await observe({ DOUBLE_NCCL: "21701" }))).toBe("ipc tested\n");
      });
    });
  });

  full.test("moves threads' transfers with no kernel, since the first-use test does not cover that one", async () => {
    const module = moduleOf((comm) => {
      const [{ from }, peer] = [arraysOf(comm, "gpu"), 1 - comm.rank];
      for (let seed = 0; seed < 8; seed++) {
        const out = from(9, 1000);
        comm.sendRecv(from(comm.rank, 1000, seed), peer, out, peer);
        assertSameBits(out.read(), inputOf("int32", 1000, peer, { seed }));
      }
    });
    const env = hipEnvironment({ DOUBLE_GPUS: "1", DOUBLE_BAD_KERNEL: "transfer lost 3" });
    await passAlone(({ module }) => spawn(module, { ranks: 2, threads: true }), { data: { module }, env });
  });

  full.test("takes buffers through the host in a job with both vendors", async () => {
    const script = async ({ rank }) => {
      process.env.BUNCCL_GPU = ["cuda", "hip"][rank];
      using named = await init({ transport: "nccl" });
      assertFails(() => named.allReduce(named.gpu.alloc("int32", 1)), "unavailable", /NVIDIA's GPUs with AMD's/);
      using comm = await init();
      const x = arraysOf(comm, "gpu").from(rank, 1000);
      comm.allReduce(x);
      assertSameBits(x.read(), int32Sum(1000, 2));
      assert.equal(comm.transports.gpu, "staged");
    };
    await passJob(2, script, through());
  });

  full.test("keeps stream waits out of a graph", async () => {
    const script = async () => {
      using comm = await init({ transport: "ipc" });
      const x = comm.gpu.alloc("int32", 4);
      comm.allReduce(x);
      assertFails(() => comm.gpu.capture(() => comm.allReduce(x)), "unavailable", /hipStreamWaitValue64 in a graph/);
    };
    await passJob(2, script, through({ DOUBLE_GPUS: "1" }));
  });

  full.test("has doctor, check and bench speak of ROCm", async () => {
    const env = hipEnvironment({ DOUBLE_GPUS: "1" });
    expect(expectSuccess(await run([...CLI, "doctor"], { env }))).toMatch(/RCCL +2\.20\.5.*GPU 0 .*gfx90a/s);
    const checked = await run([...CLI, "check", "--quick", "--only", "graph"], { env, cwd: newFolder() });
    expect(expectSuccess(checked)).toMatch(
      /group\/graph-ipc.* ok\n(.*\n)*.*skipped: RCCL.*\n.*skipped: HIP cannot put/,
    );
    const header = expectSuccess(await run([...CLI, "bench", "-b", "64", "-e", "64", "-n", "1", "-w", "0"], { env }));
    expect(header).toMatch(/rocm 6\.3/i);
  });
});

full.onGpus("through the HIP table", (gpus, isReal) => {
  const asHip = (count) =>
    isReal ? { ...gpus(count), ...realGpusAsHip() } : hipEnvironment({ DOUBLE_GPUS: `${count}` });

  test.each([
    ["on one GPU, by our kernel", 1, { rehearse: true }, "ipc"],
    ...(isReal ? [] : [["on eight, over RCCL", 8, { algorithm: "planned" }, "nccl"]]),
  ])("an MI250X machine's plans run %s", async (_, gpus, options, transport) => {
    const script = async ({ options, transport }) => {
      const count = 100_003;
      using group = await DeviceGroup.open([0, 3, 4], { topology: "mi250x", helpers: "rest", ...options });
      assert.equal(group.devices[0].vendor, "hip");
      const inputs = inputsOf("int32", count, 3);
      const xs = uploadEach(group, inputs);
      const before = group.traffic();
      group.allReduce(xs);
      for (const x of xs) assertSameBits(x.read(), reduced("int32", "sum", inputs));
      const plan = group.explain("allReduce", { bytes: 4 * count });
      assert(plan.trees.length > 1 && plan.helpers.length > 0);
      assert.equal(plan.transport, transport);
      assert.deepEqual(trafficSince(before, group.traffic()), plannedTraffic(plan.schedule, count, 4));
    };
    await passAlone(script, { env: asHip(gpus), data: { options, transport } });
  });

  needs("openmpi", "under Open MPI", () => {
    test("HiCCL's example runs", async () => {
      const command = [...OPEN_MPI.command(16), process.execPath, join(ROOT, "examples/hierarchical.ts"), "1"];
      const env = { ...OPEN_MPI.env, ...asHip(8) };
      expect(expectSuccess(await run(command, { env, timeout: 200_000 }))).toMatch(/mpi, ipc, ipc\s+validated: all/);
    });
  });
});
