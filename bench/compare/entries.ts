// Finds the libraries on this machine, and builds their workers.
import { dirname, join } from "node:path";
import { cpuMask, cpusIn } from "../../src/host/wait";
import type { Entry } from "./contender";

export const WORKERS = join(import.meta.dir, "../workers");
export const CLI = join(import.meta.dir, "../../src/cli/main.ts");

export interface Setup {
  /** For sockets and compiled workers. */
  readonly folder: string;
  readonly maxBytes: number;
}

interface HostOptions {
  /** Installations of MPI to use, in place of those on PATH. */
  readonly mpi: readonly string[];
  readonly patterns: readonly string[];
  readonly gloo: boolean;
  readonly pin: boolean;
}

export function skip(what: string, why: string): [] {
  console.error(`Leaving out ${what}: ${why}`);
  return [];
}

/** Returns the command's output, or undefined if it failed. */
export function attempt(cmd: string[]): string | undefined {
  if (!Bun.which(cmd[0]!)) return undefined;
  const { success, stdout } = Bun.spawnSync({ cmd, env: { MPICH_CC: "cc", OMPI_CC: "cc", ...process.env } });
  return success ? stdout.toString() : undefined;
}

export function hostEntries(setup: Setup, ranks: number, { mpi, patterns, gloo, pin }: HostOptions): Entry[] {
  const ours = (name: string, arrays: string): Entry => ({
    name,
    role: "bunccl",
    workers: ranks,
    commands: (socket) => [
      [
        process.execPath,
        CLI,
        "run",
        "-n",
        `${ranks}`,
        join(WORKERS, "host.ts"),
        socket,
        `${setup.maxBytes}`,
        arrays,
        patterns.join(),
      ],
    ],
  });
  const glooHasAll = patterns.every((pattern) => pattern === "all_reduce" || pattern === "broadcast");
  return [
    ours("bunccl", "ordinary"),
    ours("bunccl alloc", "shared"),
    ...mpiCompilers(mpi).flatMap((compiler) => mpiEntries(setup, ranks, compiler).slice(0, 1)),
    ...(gloo && glooHasAll ? glooEntry(setup, ranks) : []),
  ].map((entry) => ({ ...entry, pin }));
}

export function mpiCompilers(homes: readonly string[]): string[] {
  const found = (homes.length > 0 ? homes.map((home) => join(home, "bin")) : [process.env.PATH]).flatMap((PATH) => {
    // Debian installs several side by side, told apart by a suffix.
    const suffixed = ["mpicc.openmpi", "mpicc.mpich"].flatMap((name) => Bun.which(name, { PATH }) ?? []);
    return suffixed.length > 0 ? suffixed : (Bun.which("mpicc", { PATH }) ?? []);
  });
  return found.length > 0
    ? found
    : skip("MPI", `there is no mpicc ${homes.length > 0 ? `under ${homes.join(" or ")}` : "on PATH"}`);
}

/** One MPI from C, and then through bunccl/mpi. */
export function mpiEntries({ folder, maxBytes }: Setup, ranks: number, compiler: string): Entry[] {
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
  const launch = (...program: string[]): Pick<Entry, "workers" | "commands"> => ({
    workers: ranks,
    commands: (socket) => [[launcher, ...flags, "-n", `${ranks}`, ...program, socket, `${maxBytes}`]],
  });
  return [
    { name, role: "peer", ...launch(program) },
    { name: "bunccl/mpi", role: "bunccl", ...launch(process.execPath, join(WORKERS, "thin-mpi.ts")) },
  ];
}

export function torchVersion(): string | undefined {
  return attempt(["python3", "-c", "import importlib.metadata as m; print(m.version('torch'))"])?.trim().split("+")[0];
}

function glooEntry({ maxBytes }: Setup, ranks: number): Entry[] {
  const version = torchVersion();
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
  const name = `Gloo (torch ${version})`;
  return [{ name, role: "reference", workers: ranks, commands, environment: { GLOO_SOCKET_IFNAME: "lo" } }];
}
