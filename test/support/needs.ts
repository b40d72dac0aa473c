import { describe, test } from "bun:test";
import { existsSync, readFileSync, realpathSync } from "node:fs";
import { availableParallelism } from "node:os";
import { dirname, join } from "node:path";
import { Device } from "bunccl";
import { gpuVendor, libcudart, libnccl, libnvrtc } from "bunccl/ffi";
import { ncclVersion } from "bunccl/nccl";
import { instructionSets } from "../../src/host/kernels";
import { hasArmBun } from "./arm64";
import { doubleEnvironment, THROUGH_HIP } from "./double";
import { MPIS, OPEN_MPI } from "./mpi";

/** The folders of headers that are installed beside the libraries, or under the usual roots. */
export function includeFolders() {
  const beside = [libcudart, libnvrtc, libnccl].filter((l) => l.isInstalled()).map((l) => dirname(dirname(l.path)));
  const roots = [...beside, process.env.NCCL_HOME, process.env.CUDA_HOME, "/usr/local/cuda", "/usr"];
  const folders = ["include", "targets/x86_64-linux/include", "extras/CUPTI/include"];
  return [process.env.BUNCCL_TEST_CUPTI, ...roots]
    .filter(Boolean)
    .flatMap((root) => folders.map((folder) => join(root, folder)));
}

/** A ROCm installation, which the tests name only where they want it. */
export const ROCM = process.env.BUNCCL_TEST_ROCM ?? process.env.ROCM_PATH ?? "/opt/rocm";

const hasHeader = (name) => includeFolders().some((folder) => existsSync(join(folder, name)));

/** The Python that torchrun runs on, which therefore has torch. */
export function torchPython() {
  const torchrun = realpathSync(Bun.which("torchrun"));
  const [, named] = /^#!(\S*python\S*)/.exec(readFileSync(torchrun, "utf8")) ?? [];
  return named ?? join(dirname(torchrun), "python3");
}

const TORCH_HAS_NCCL = "import torch; assert torch.cuda.is_available() and torch.distributed.is_nccl_available()";

const PROBES = {
  // Plain `bun test` is the quick tier.
  full: () => Boolean(process.env.BUNCCL_TEST_FULL),
  cuda: () => Device.count() > 0,
  // For what only CUDA or NCCL has or says, on the double too.
  nvidia: () => !THROUGH_HIP && process.env.BUNCCL_GPU !== "hip",
  "two-gpus": () => Device.count() > 1,
  "two-cores": () => availableParallelism() > 1,
  nccl: () => has("cuda") && libnccl.isInstalled(),
  "nccl-fp8": () => has("nccl") && has("nvidia") && ncclVersion().code >= 22400,
  "nccl-windows": () => has("nccl") && libnccl.has("ncclCommWindowRegister"),
  "nccl-registration": () => has("nccl") && libnccl.has("ncclCommRegister"),
  "nccl-ranks": () => has("nccl") && (has("two-gpus") || (has("nvidia") && ncclVersion().code >= 23000)),
  nvrtc: () => gpuVendor() === "cuda" && libnvrtc.isInstalled(),
  rocm: () => existsSync(join(ROCM, "lib/libhiprtc.so")),
  "hip-header": () => has("cc") && existsSync(join(ROCM, "include/hip/hip_runtime_api.h")),
  "rccl-header": () => has("hip-header") && existsSync(join(ROCM, "include/rccl/rccl.h")),
  cc: () => Boolean(Bun.which("cc") && Bun.which("c++")),
  chromium: () => Boolean(Bun.which("chromium")),
  git: () => Boolean(Bun.which("git")),
  headers: () => has("cc") && ["cuda.h", "cuda_runtime_api.h", "nvrtc.h", "nccl.h"].every(hasHeader),
  "nvml-header": () => has("cc") && hasHeader("nvml.h"),
  "cupti-header": () => has("cc") && ["cupti_activity.h", "cuda.h"].every(hasHeader),
  typescript: () => existsSync(join(import.meta.dir, "../../node_modules/typescript")),
  jax: () => existsSync(join(import.meta.dir, "../../node_modules/@jax-js")),
  samples: () => Boolean(process.env.BUNCCL_SAMPLES),
  double: () => has("cc"),
  mpi: () => MPIS.length > 0,
  openmpi: () => OPEN_MPI !== undefined,
  "openmpi-4": () => / 4\./.test(OPEN_MPI?.name),
  "cuda-mpi": () => has("cuda") && MPIS.some(({ takesGpus }) => takesGpus()),
  torchrun: () => Boolean(Bun.which("torchrun")),
  "cuda-torch": () => has("torchrun") && has("cuda") && Bun.spawnSync([torchPython(), "-c", TORCH_HAS_NCCL]).success,
  slurm: () => has("netns") && existsSync(`${process.env.BUNCCL_TEST_SLURM ?? ""}/usr/sbin/slurmctld`),
  netns: () =>
    Boolean(Bun.which("ip")) && Bun.spawnSync(["unshare", "--net", "--mount", "--pid", "--fork", "true"]).success,
  containers: () => has("netns") && Bun.spawnSync(["unshare", "--user", "--map-root-user", "--net", "true"]).success,
  "other-user": () =>
    process.getuid() === 0 && Bun.spawnSync([process.execPath, "-e", "process.setuid(65534)"]).success,
  ucx: () => Bun.spawnSync(["/sbin/ldconfig", "-p"]).stdout.includes("libucs.so.0 "),
  "ucx-header": () => has("cc") && Bun.file("/usr/include/ucp/api/ucp.h").size > 0,
  taskset: () => Boolean(Bun.which("taskset")),
  timens: () => has("netns") && Bun.spawnSync(["unshare", "--time", "--fork", "true"]).success,
  objdump: () => process.arch === "x64" && Boolean(Bun.which("objdump")),
  avx2: () => instructionSets().includes("avx2"),
  avx512: () => instructionSets().includes("avx512"),
  neon: () => instructionSets().includes("neon"),
  "arm-objdump": () => Boolean(Bun.which("aarch64-linux-gnu-objdump")),
  qemu: hasArmBun,
};

export const required = (process.env.BUNCCL_REQUIRE ?? "").split(/[\s,]+/).filter(Boolean);
for (const name of required) {
  if (!(name in PROBES)) throw new Error(`BUNCCL_REQUIRE names ${name}. It knows: ${Object.keys(PROBES).join(", ")}.`);
}

const known = new Map();

export function has(name) {
  if (!known.has(name)) known.set(name, PROBES[name]());
  return known.get(name);
}

const skipped = (title, name) => `${title} (needs ${name === "full" ? "BUNCCL_TEST_FULL=1" : name})`;

/** A `describe` for tests that need something. Without it they skip, or fail if BUNCCL_REQUIRE names it. */
export function needs(name, title, body) {
  if (has(name)) return describe(title, body);
  if (!required.includes(name)) return describe.skip(skipped(title, name), body);
  test(title, () => {
    throw new Error(`BUNCCL_REQUIRE names ${name}, which this machine lacks.`);
  });
}

/**
 * The same tests on the double's GPUs and on real ones. `body` gets `gpus(count)`, the environment for ranks that
 * have that many GPUs between them. Real GPUs are as many as there are, up to that.
 */
export function onGpus(title, body, group = needs) {
  group("double", `${title}, on the double`, () =>
    body((count) => doubleEnvironment({ DOUBLE_GPUS: String(count) }), false),
  );
  const visible = (count) => (process.env.CUDA_VISIBLE_DEVICES ?? "0,1,2,3,4,5,6,7").split(",").slice(0, count).join();
  group("cuda", `${title}, on a real GPU`, () =>
    body((count) => ({ CUDA_VISIBLE_DEVICES: visible(count), ...ON_LOOPBACK }), true),
  );
}

const testNeeding = (name, runner = test) =>
  has(name)
    ? runner
    : Object.assign((title, body) => test.skip(skipped(title, name), body), {
        each: (cases) => (title, body) => test.skip.each(cases)(skipped(title, name), body),
      });

/** `test` or `full.test`, for what a run through the HIP table leaves out. */
export const onNvidia = (runner) => testNeeding("nvidia", runner);

/** The forms of the same names, for tests that plain `bun test` leaves out. */
export const full = {
  test: testNeeding("full"),
  describe: (title, body) => needs("full", title, body),
  needs: (name, title, body) => needs(has(name) ? "full" : name, title, body),
  onGpus: (title, body) => onGpus(title, body, full.needs),
};

/** As `each`, for cases that start with a transport and put several ranks on what may be one real GPU. NCCL needs 2.30 for that. */
export function eachSharing(isReal, cases, runner = test) {
  const usesNccl = (args) => isReal && [args].flat()[0] === "nccl";
  return (title, body) => {
    runner.each(cases.filter((args) => !usesNccl(args)))(title, body);
    if (isReal) needs("nccl-ranks", "with NCCL", () => runner.each(cases.filter(usesNccl))(title, body));
  };
}

export const ON_LOOPBACK = { NCCL_SOCKET_IFNAME: "lo", NCCL_IB_DISABLE: "1" };

/** Wraps a rank's script. Any NCCL lets two "machines" use one GPU, and joins them through sockets. */
export const apart = (script) =>
  `(settings) => { process.env.NCCL_HOSTID = "host" + settings.rank; return (${script})(settings); }`;
