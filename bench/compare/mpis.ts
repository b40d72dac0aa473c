// Finds the MPIs on this machine, and builds C programs against each.
import { existsSync, realpathSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { attempt, skip } from "../support";

export interface Mpi {
  readonly name: string;
  /** What starts a program on this machine, with the launcher's own defaults for all else. */
  launcher(ranks: number): string[];
  /** Returns the program's path. */
  build(source: string): string | undefined;
}

const LAUNCHERS = ["mpirun.openmpi", "mpirun.mpich"];

/** `homes` are the roots of installations, in place of those on PATH. */
export function findMpis(homes: readonly string[], folder: string): Mpi[] {
  const paths = homes.length > 0 ? homes.map((home) => join(home, "bin")) : process.env.PATH!.split(":");
  const launchers = paths.flatMap((path) => {
    // Open MPI takes its prefix from the path that it was started by, and refuses that of /bin.
    const here = existsSync(path) ? launchersIn(realpathSync(path)) : [];
    return here.length === 0 && homes.length > 0 ? skip("an MPI", `there is no mpirun in ${path}`) : here;
  });
  const all = launchers.map((path) => ({
    path,
    name: nameOf(path),
    compiler: path.replace(/(?:mpirun|mpiexec.hydra)([^/]*)$/, "mpicc$1"),
  }));
  const found = [...new Map(all.map((each) => [each.name, each])).values()];
  if (homes.length === 0 && found.length === 0) skip("MPI", "there is no mpirun on PATH");
  // Intel's runtime comes without headers, and has MPICH's ABI.
  const mpich = found.find(({ name }) => name.startsWith("MPICH"))?.compiler ?? "mpicc.mpich";

  return found.map(({ path, name, compiler }) => ({
    name,
    launcher: (ranks) => [...commandOf(path, name), "-n", `${ranks}`],
    build(source) {
      const program = join(folder, `${basename(source)}-${Bun.hash(path)}`);
      const library = join(dirname(path), "../lib");
      const isBare = name.startsWith("Intel") && !existsSync(compiler);
      const steps = [
        [isBare ? mpich : compiler, "-O3", "-march=native", "-c", source, "-o", `${program}.o`],
        [isBare ? "cc" : compiler, `${program}.o`, ...(isBare ? [join(library, "libmpi.so")] : [])],
      ];
      steps[1]!.push(`-Wl,-rpath,${library}`, "-o", program);
      if (steps.every((cmd) => attempt(cmd) !== undefined)) return program;
      skip(name, "it cannot build a program");
      return undefined;
    },
  }));
}

function launchersIn(PATH: string): string[] {
  // Intel's mpirun is a script that takes any hydra on PATH.
  if (Bun.which("impi_info", { PATH })) return [join(PATH, "mpiexec.hydra")];
  // Debian installs several side by side, told apart by a suffix.
  const suffixed = LAUNCHERS.flatMap((name) => Bun.which(name, { PATH }) ?? []);
  return suffixed.length > 0 ? suffixed : [Bun.which("mpirun", { PATH }) ?? []].flat();
}

function nameOf(launcher: string): string {
  const banner = attempt([launcher, "--version"]) ?? "";
  const vendor = /Open MPI|OpenRTE/.test(banner) ? "Open MPI" : banner.includes("Intel") ? "Intel MPI" : "MPICH";
  return `${vendor} ${/\d+\.\d+(\.\d+)?/.exec(banner)?.[0]}`;
}

function commandOf(launcher: string, name: string): string[] {
  if (name.startsWith("Open MPI")) return [launcher, "--allow-run-as-root", "--use-hwthread-cpus"];
  if (name.startsWith("MPICH")) return [launcher];
  return [launcher, "-bootstrap", "fork", "-localhost", "127.0.0.1", "-genv", "I_MPI_FABRICS", "shm"];
}
