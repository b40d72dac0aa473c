import { dirname, join } from "node:path";
import { newFolder, ROOT } from "./processes";

let library: string | undefined;
let withoutNvml = {};

/** The environment in which a process finds the GPUs of test/double in place of real ones. It is built on first use. */
export function doubleEnvironment(settings = {}) {
  if (!library) {
    const folder = join(ROOT, "test/double");
    const sources = [...new Bun.Glob("*.cc").scanSync({ cwd: folder, absolute: true })];
    const flags = [
      "-std=c++17",
      "-O1",
      "-w",
      "-fwrapv",
      "-U_FORTIFY_SOURCE",
      "-fvisibility=hidden",
      "-shared",
      "-fPIC",
      "-pthread",
    ];
    // As one translation unit, it compiles three times faster.
    const whole = sources.map((source) => `#include "${source}"\n`).join("");
    const output = join(newFolder(), "libdouble.so");
    const cmd = ["c++", ...flags, `-DDOUBLE_FOLDER="${folder}"`, "-x", "c++", "-", "-o", output];
    const { success, stderr } = Bun.spawnSync({ cmd, stdin: Buffer.from(whole) });
    if (!success) throw new Error(`The double does not compile:\n${stderr}`);
    library = output;
    // A real NVML would describe the real GPUs, so one without a driver is found first.
    const { BUNCCL_LIBNVML, STUB_MACHINE } = nvmlStub("broken");
    const path = [dirname(BUNCCL_LIBNVML), process.env.LD_LIBRARY_PATH].filter(Boolean).join(":");
    withoutNvml = { STUB_MACHINE, LD_LIBRARY_PATH: path };
  }
  const overrides = ["CUDART", "CUDA", "NVRTC", "NCCL"].map((name) => [`BUNCCL_LIB${name}`, library]);
  return { ...Object.fromEntries(overrides), ...withoutNvml, CUDA_VISIBLE_DEVICES: undefined, ...settings };
}

/** The environment in which a process finds one of the machines of test/topology/nvml.c. */
export function nvmlStub(machine, ...flags) {
  const output = join(newFolder(), "libnvidia-ml.so.1");
  const cmd = ["cc", "-shared", "-fPIC", ...flags, join(ROOT, "test/topology/nvml.c"), "-o", output];
  if (!Bun.spawnSync(cmd).success) throw new Error("The stand-in for NVML does not compile.");
  return { BUNCCL_LIBNVML: output, STUB_MACHINE: machine };
}
