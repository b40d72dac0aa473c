// Finds the libraries on this machine, and builds their workers.
import { existsSync } from "node:fs";
import { dirname, join } from "node:path";
import { libcudart, libnccl } from "bunccl/ffi";
import { ncclVersion } from "bunccl/nccl";
import { cpuMask, cpusIn } from "../src/host/wait";
import type { Entry } from "./contender";

const WORKERS = join(import.meta.dir, "workers");
const CLI = join(import.meta.dir, "../src/cli/main.ts");

export interface Setup {
  /** For sockets and compiled workers. */
  readonly folder: string;
  readonly maxBytes: number;
}

export interface HostOptions {
  /** Installations of MPI to use, in place of those on PATH. */
  readonly mpi: readonly string[];
  readonly gloo: boolean;
  readonly pin: boolean;
}

function skip(what: string, why: string): [] {
  console.error(`Leaving out ${what}: ${why}`);
  return [];
}

/** Returns the command's output, or undefined if it failed. */
function attempt(cmd: string[]): string | undefined {
  if (!Bun.which(cmd[0]!)) return undefined;
  const { success, stdout } = Bun.spawnSync({ cmd, env: { MPICH_CC: "cc", OMPI_CC: "cc", ...process.env } });
  return success ? stdout.toString() : undefined;
}

export function hostEntries(setup: Setup, ranks: number, { mpi, gloo, pin }: HostOptions): Entry[] {
  const ours = (name: string, arrays: string): Entry => ({
    name,
    role: "bunccl",
    workers: ranks,
    commands: (socket) => [
      [process.execPath, CLI, "run", "-n", `${ranks}`, join(WORKERS, "host.ts"), socket, `${setup.maxBytes}`, arrays],
    ],
  });
  // Debian installs several side by side, told apart by a suffix.
  const suffixed = ["mpicc.openmpi", "mpicc.mpich"].flatMap((name) => Bun.which(name) ?? []);
  const onPath = suffixed.length > 0 ? suffixed : ["mpicc"].flatMap((name) => Bun.which(name) ?? []);
  const compilers = mpi.length > 0 ? mpi.map((home) => join(home, "bin/mpicc")) : onPath;
  if (compilers.length === 0) skip("MPI", "there is no mpicc on PATH");
  return [
    ours("bunccl", "ordinary"),
    ours("bunccl alloc", "shared"),
    ...compilers.flatMap((compiler) => mpiEntry(setup, ranks, compiler)),
    ...(gloo ? glooEntry(setup, ranks) : []),
  ].map((entry) => ({ ...entry, pin }));
}

function mpiEntry({ folder, maxBytes }: Setup, ranks: number, compiler: string): Entry[] {
  const launcher = compiler.replace(/mpicc([^/]*)$/, "mpirun$1");
  const program = join(folder, `mpi-${Bun.hash(compiler)}`);
  const banner = attempt([launcher, "--version"]);
  const runPath = `-Wl,-rpath,${join(dirname(compiler), "../lib")}`;
  const built = attempt([compiler, "-O3", "-march=native", join(WORKERS, "mpi.c"), runPath, "-o", program]);
  if (banner === undefined || built === undefined) return skip(compiler, "it cannot build or launch a program");

  const isOpenMpi = /Open MPI|OpenRTE/.test(banner);
  const name = `${isOpenMpi ? "Open MPI" : "MPICH"} ${/\d+\.\d+(\.\d+)?/.exec(banner)?.[0]}`;
  if (ranks > cpusIn(cpuMask()).length) return skip(name, "there are more ranks than CPUs");
  const flags = isOpenMpi
    ? [
        "--allow-run-as-root",
        "--use-hwthread-cpus",
        "--bind-to",
        "none",
        "--mca",
        "pml",
        "ob1",
        "--mca",
        "btl",
        "self,vader",
      ]
    : [];
  const commands = (socket: string): string[][] => [
    [launcher, ...flags, "-n", `${ranks}`, program, socket, `${maxBytes}`],
  ];
  return [{ name, role: "peer", workers: ranks, commands }];
}

function glooEntry({ maxBytes }: Setup, ranks: number): Entry[] {
  const version = attempt(["python3", "-c", "import importlib.metadata as m; print(m.version('torch'))"]);
  if (!version) return skip("Gloo", "python3 has no PyTorch");
  const commands = (socket: string): string[][] =>
    Array.from({ length: ranks }, (_, rank) => [
      "python3",
      join(WORKERS, "gloo.py"),
      socket,
      `${maxBytes}`,
      `${rank}`,
      `${ranks}`,
    ]);
  const name = `Gloo (torch ${version.trim().split("+")[0]})`;
  return [{ name, role: "reference", workers: ranks, commands, environment: { GLOO_SOCKET_IFNAME: "lo" } }];
}

export function gpuEntries(setup: Setup, devices: readonly number[]): Entry[] {
  const ours = (name: string, role: Entry["role"], mode: string): Entry => ({
    name,
    role,
    workers: 1,
    commands: (socket) => [
      [process.execPath, join(WORKERS, "gpu.ts"), socket, `${setup.maxBytes}`, mode, ...devices.map(String)],
    ],
  });
  const shared = new Set(devices).size < devices.length;
  return [
    ours("bunccl", "bunccl", "ipc"),
    ...ncclEntries(setup, devices, shared),
    ...(shared ? [ours("copy", "reference", "copy")] : []),
  ];
}

function ncclEntries({ folder, maxBytes }: Setup, devices: readonly number[], shared: boolean): Entry[] {
  if (!libnccl.isInstalled()) return skip("NCCL", "it is not installed");
  const { code, text } = ncclVersion();
  if (shared && code < 23000) return skip(`NCCL ${text}`, "sharing a GPU needs 2.30 or later");

  const libraries = [libnccl.path, libcudart.path];
  const program = join(folder, "nccl");
  const flags = libraries.flatMap((path) => [
    path,
    `-I${join(dirname(path), "../include")}`,
    `-Wl,-rpath,${dirname(path)}`,
  ]);
  if (!existsSync(program) && attempt(["cc", "-O3", join(WORKERS, "nccl.c"), ...flags, "-o", program]) === undefined) {
    return skip("NCCL", "its worker needs a C compiler, nccl.h and CUDA's headers");
  }
  const entry = (name: string, environment: Record<string, string>): Entry => ({
    name,
    role: "peer",
    workers: 1,
    commands: (socket) => [[program, socket, `${maxBytes}`, ...devices.map(String)]],
    environment: {
      LD_LIBRARY_PATH: [dirname(libnccl.path), process.env.LD_LIBRARY_PATH].filter(Boolean).join(":"),
      ...environment,
    },
  });
  if (!shared) return [entry(`NCCL ${text}`, {})];
  // Ranks on one GPU hang unless all their blocks fit it together. Which count is best depends on the size.
  return [64, 128].map((total) => {
    const blocks = String(Math.floor(total / devices.length));
    const sharing = {
      NCCL_MULTI_RANK_GPU_ENABLE: "1",
      NCCL_NVLS_ENABLE: "0",
      NCCL_MIN_CTAS: blocks,
      NCCL_MAX_CTAS: blocks,
    };
    return entry(`NCCL ${text}, ${blocks} CTAs`, sharing);
  });
}
