import { existsSync, mkdirSync, readFileSync, renameSync } from "node:fs";
import { dirname, join } from "node:path";
import { ROOT } from "./processes";

/** Compiles a shared library, unless an earlier run has done so from the same command and `sources`. */
function built(name, command, sources, stdin = "") {
  const key = Bun.hash(
    JSON.stringify([process.arch, command, stdin, sources.map((path) => readFileSync(path, "utf8"))]),
  );
  const output = join(ROOT, "node_modules/.cache/bunccl-test", key.toString(16), name);
  if (existsSync(output)) return output;
  mkdirSync(dirname(output), { recursive: true });
  // Other test processes may be building it too.
  const draft = `${output}.${crypto.randomUUID()}`;
  const cmd = [...command, "-shared", "-fPIC", "-o", draft];
  const { success, stderr } = Bun.spawnSync({ cmd, stdin: Buffer.from(stdin) });
  if (!success) throw new Error(`${name} does not compile:\n${stderr}`);
  renameSync(draft, output);
  return output;
}

function buildDouble() {
  const folder = join(ROOT, "test/double");
  const files = [...new Bun.Glob("*").scanSync({ cwd: folder, absolute: true })].sort();
  const flags = ["-std=c++17", "-O1", "-w", "-fwrapv", "-U_FORTIFY_SOURCE", "-fvisibility=hidden", "-pthread"];
  // As one translation unit, it compiles three times faster.
  const whole = files.flatMap((path) => (path.endsWith(".cc") ? `#include "${path}"\n` : [])).join("");
  const library = built(
    "libdouble.so",
    ["c++", ...flags, `-DDOUBLE_FOLDER="${folder}"`, "-x", "c++", "-"],
    files,
    whole,
  );
  const overrides = ["CUDART", "CUDA", "NVRTC", "NCCL"].map((name) => [`BUNCCL_LIB${name}`, library]);
  // A real NVML would describe the real GPUs, so one without a driver is found first.
  const { BUNCCL_LIBNVML, STUB_MACHINE } = nvmlStub("broken");
  const LD_LIBRARY_PATH = [dirname(BUNCCL_LIBNVML), process.env.LD_LIBRARY_PATH].filter(Boolean).join(":");
  // Its times mean nothing, so only the tests of that choice let them make one.
  return {
    ...Object.fromEntries(overrides),
    STUB_MACHINE,
    LD_LIBRARY_PATH,
    CUDA_VISIBLE_DEVICES: undefined,
    HIP_VISIBLE_DEVICES: undefined,
    ROCR_VISIBLE_DEVICES: undefined,
    BUNCCL_GPU: "cuda",
    BUNCCL_AUTOTUNE: "0",
  };
}

let double: object | undefined;

/** The environment in which a process finds the GPUs of test/double in place of real ones. It is built on first use. */
export function doubleEnvironment(settings = {}) {
  double ??= buildDouble();
  return THROUGH_HIP ? hipEnvironment(settings) : { ...double, ...settings };
}

/** Whether the whole suite is to reach its GPUs, the double's and real ones, through the HIP table. */
export const THROUGH_HIP = Boolean(process.env.BUNCCL_TEST_HIP);

/** What makes HIP of the CUDA libraries that an environment names. Its NCCL plays RCCL. */
function hipShim({ BUNCCL_LIBNCCL, BUNCCL_LIBNVRTC }) {
  const [source, ptx] = ["test/double/hip.c", "src/cuda/kernels/ptx.cuh"].map((path) => join(ROOT, path));
  // Kernels are cached by their compiler's path, so each compiler beneath has a shim of its own.
  const flags = ["-O1", `-DPTX_FILE="${ptx}"`, `-DCOMPILER="${BUNCCL_LIBNVRTC}"`];
  const shim = built("libamdhip64.so.6", ["cc", ...flags, source], [source, ptx]);
  const overrides = ["HIP", "HIPRTC", "COMGR"].map((name) => [`BUNCCL_LIB${name}`, shim]);
  return { BUNCCL_GPU: "hip", BUNCCL_LIBRCCL: BUNCCL_LIBNCCL, ...Object.fromEntries(overrides) };
}

/** NVIDIA's real GPUs as AMD's. Another process finds the libraries, since one that has looked for them keeps to that vendor. */
export function realGpusAsHip() {
  const script = `const ffi = await import("${ROOT}/ffi/index.ts");
    const found = ["cuda", "cudart", "nvrtc", "nccl"].filter((name) => ffi["lib" + name].isInstalled());
    console.log(JSON.stringify(found.map((name) => ["BUNCCL_LIB" + name.toUpperCase(), ffi["lib" + name].path])));`;
  const { stdout } = Bun.spawnSync([process.execPath, "-e", script], { env: { ...process.env, BUNCCL_GPU: "cuda" } });
  const real = Object.fromEntries(JSON.parse(stdout.toString()));
  return real.BUNCCL_LIBCUDA ? { ...real, ...hipShim({ BUNCCL_LIBNCCL: "", ...real }) } : {};
}

/** The double's GPUs as AMD's, with the RCCL of ROCm 6.2. */
export function hipEnvironment(settings = {}) {
  double ??= buildDouble();
  const all = { ...double, DOUBLE_NCCL: "22005", ...settings };
  return { ...all, ...hipShim(all), ...settings };
}

/** The environment in which a process finds one of the machines of test/topology/nvml.c. */
export function nvmlStub(machine, ...flags) {
  const source = join(ROOT, "test/topology/nvml.c");
  return { BUNCCL_LIBNVML: built("libnvidia-ml.so.1", ["cc", ...flags, source], [source]), STUB_MACHINE: machine };
}
