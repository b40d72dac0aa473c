// What a job or a run may leave behind.
import { readdirSync, readFileSync } from "node:fs";
import { expectSuccess, ROOT, run } from "../support/processes";

/** The driver's own bookkeeping moves a little. One leaked context is hundreds of MiB. */
const GPU_SLACK_BYTES = 8 * 2 ** 20;
/** Files in /dev/shm that tests in other processes may make meanwhile. No job here uses MPI or PyTorch. */
const OF_OTHER_TESTS = /^(vader_segment|sm_segment|open_mpi|mpich|ucx_|psm|torch_|sem\.|__KMP)/;
const OF_REAL_GPUS = /^(nccl-|cuda)/;

/** Looks until the list is empty, since the kernel and the driver clean up a little after a process has gone. */
export async function lasting(look) {
  for (const end = performance.now() + 5000; ; await Bun.sleep(50)) {
    const found = await look();
    if (found.length === 0 || performance.now() > end) return found;
  }
}

/** The live processes in the process group of `leader`. */
export function processesOf(leader) {
  return readdirSync("/proc")
    .filter((name) => /^\d+$/.test(name))
    .flatMap((pid) => {
      const stat = statOf(pid);
      return stat?.group === leader && stat.state !== "Z" ? [Number(pid)] : [];
    });
}

export function statOf(pid) {
  try {
    const [state, , group] = readFileSync(`/proc/${pid}/stat`, "utf8").split(") ").at(-1).split(" ");
    return { state, group: Number(group) };
  } catch {
    return undefined;
  }
}

async function freeGpuBytes(env) {
  const script = `import { Device } from "${ROOT}/src/index.ts"; console.log(String(new Device(0).memory().free));`;
  return Number(expectSuccess(await run([process.execPath, "-e", script], { env })));
}

/** Notes what all jobs share, and returns a function that says what has changed. `gpuEnv` is for a run on GPUs. */
export async function watchMachine(gpuEnv, isReal) {
  const files = new Set(readdirSync("/dev/shm"));
  const isOurs = (name) => !files.has(name) && !OF_OTHER_TESTS.test(name) && (isReal || !OF_REAL_GPUS.test(name));
  const free = gpuEnv && (await freeGpuBytes(gpuEnv));
  return () =>
    lasting(async () => {
      const lost = gpuEnv ? free - (await freeGpuBytes(gpuEnv)) : 0;
      return [
        ...readdirSync("/dev/shm").flatMap((name) => (isOurs(name) ? `leftover file: /dev/shm/${name}` : [])),
        ...(lost <= GPU_SLACK_BYTES ? [] : [`leftover GPU memory: ${lost} bytes`]),
      ];
    });
}
