import { expect } from "bun:test";
import { mkdirSync, mkdtempSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import * as reference from "./reference";

export const ROOT = join(import.meta.dir, "../..");
export const CLI = [process.execPath, join(ROOT, "src/cli/main.ts")];

export const newFolder = () => mkdtempSync(join(tmpdir(), "t-"));

export function writeFile(name, text, folder = newFolder()) {
  writeFileSync(join(folder, name), text);
  return join(folder, name);
}

const IMPORTS = `
import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { Device, DeviceGroup, defineOperator, init, spawn } from "${ROOT}/src/index.ts";
import { group, NcclCommunicator } from "${ROOT}/src/nccl/index.ts";
import { MpiCommunicator, mpiLibrary } from "${ROOT}/src/mpi/index.ts";
import { adder, guardedArray, slowFill, touchedGpus, upload, uploadEach, useOnly } from "${ROOT}/test/support/gpu.ts";
import { assertAccumulatesWide, plannedTraffic, sweepSubset, trafficSince } from "${ROOT}/test/support/planned.ts";
import { checkPrograms, checkStandard } from "${ROOT}/test/support/composed.ts";
import * as kit from "${ROOT}/src/measure/index.ts";
import { startTrace } from "${ROOT}/src/measure/index.ts";
import { assertAverages } from "${ROOT}/test/support/averages.ts";
import { beforeCalls, killSelf, killSelfIn, untilStopped } from "${ROOT}/test/support/faults.ts";
import { sweepPatterns } from "${ROOT}/test/support/patterns.ts";
import { arraysOf } from "${ROOT}/test/support/scenarios.ts";
import { sweepCommunicator, sweepGroup } from "${ROOT}/test/support/sweep.ts";
import { ${Object.keys(reference)} } from "${ROOT}/test/support/reference.ts";`;

/** A script is saved outside the tree, where the relative paths of its `import()` calls would lead nowhere. */
const sourceOf = (body) => `${body}`.replace(/(?<=import\(["`])(\.\.\/)+/g, `${ROOT}/`);

/** Saves a function as a script. It sees nothing of its file but the names imported above, and `data`. */
export function scriptOf(body, data) {
  const rank =
    "Number(process.env.BUNCCL_RANK ?? process.env.RANK ?? process.env.OMPI_COMM_WORLD_RANK ?? process.env.PMI_RANK)";
  const settings = `{ rank: ${rank}, ...${JSON.stringify(data ?? {})} }`;
  return writeFile("script.ts", `${IMPORTS}\nawait (${sourceOf(body)})(${settings});`);
}

/** The same for a module whose default export is the function. */
export const moduleOf = (body) => writeFile("rank.ts", `${IMPORTS}\nexport default ${sourceOf(body)};`);

export function start(cmd, { env, ...options } = {}) {
  const defaults = { stdout: "pipe", stderr: "pipe", timeout: 100_000, killSignal: "SIGKILL" };
  return Bun.spawn({ cmd, env: { ...process.env, ...env }, ...defaults, ...options });
}

export async function finish(child) {
  const [stdout, stderr, status] = await Promise.all([child.stdout.text(), child.stderr.text(), child.exited]);
  return { stdout, stderr, status };
}

export const run = (cmd, options) => finish(start(cmd, options));

export function startJob(size, body, { data, ...options } = {}) {
  return start([...CLI, "run", "-n", String(size), scriptOf(body, data)], options);
}

export const runJob = (size, body, options) => finish(startJob(size, body, options));

/** The same, but the launcher does not end the other ranks when one fails. */
export const keepGoing = (size, body, { data, ...options } = {}) =>
  run([...CLI, "run", "-n", String(size), "--keep-going", scriptOf(body, data)], options);

export function expectSuccess({ stdout, stderr, status }) {
  expect({ status, stderr: status === 0 ? "" : stdout + stderr }).toEqual({ status: 0, stderr: "" });
  return stdout;
}

/** `message` is a pattern, or a part of the text. */
export function expectFailure({ status, stderr }, expectedStatus, message) {
  expect(stderr).toMatch(message);
  expect(status, stderr).toBe(expectedStatus);
}

/** Runs a job whose ranks assert for themselves, and returns its output. */
export const passJob = async (size, body, options) => expectSuccess(await runJob(size, body, options));

export const runAlone = (body, { data, ...options } = {}) => run([process.execPath, scriptOf(body, data)], options);

export const passAlone = async (body, options) => expectSuccess(await runAlone(body, options));

/** Runs a function as a job under one of `MPIS`. Launchers give ranks a terminal, so colour is turned off. */
export function runMpi(mpi, size, body, { data, env, ...options } = {}) {
  return run([...mpi.command(size), process.execPath, scriptOf(body, data)], {
    ...options,
    env: { NO_COLOR: "1", ...mpi.env, ...env },
  });
}

export const passMpi = async (...args) => expectSuccess(await runMpi(...args));

/** Runs a command as each rank of a job of this machine, under PyTorch's launcher. By default its agent runs the store. */
export function torchrun(size, command, { flags, env } = {}) {
  flags ??= `--master-addr 127.0.0.1 --master-port ${freePort()}`;
  const PATH = `${dirname(process.execPath)}:${process.env.PATH}`;
  return run(["torchrun", "--nproc-per-node", `${size}`, ...flags.split(" "), "--no-python", ...command], {
    env: { PATH, ...env },
  });
}

/** A process that has ended but has not been reaped does not count. */
export function isRunning(pid) {
  try {
    return !/\) Z/.test(readFileSync(`/proc/${pid}/stat`, "utf8"));
  } catch {
    return false;
  }
}

export async function expectGone(pids) {
  for (let i = 0; i < 2000 && pids.some(isRunning); i++) await Bun.sleep(10);
  expect(pids.filter(isRunning)).toEqual([]);
}

export const sortedLines = (text) => text.trim().split(/\r?\n/).sort();

/** A port on this machine that nothing listens on. */
export function freePort() {
  using server = Bun.listen({ hostname: "127.0.0.1", port: 0, socket: { data() {} } });
  return server.port;
}

/** A cache with its own tuning folder, which shares the compiled kernels. */
export function cacheWithKernels() {
  const cache = newFolder();
  const kernels = join(process.env.BUNCCL_CACHE, "kernels");
  mkdirSync(kernels, { recursive: true });
  symlinkSync(kernels, join(cache, "kernels"));
  return cache;
}
