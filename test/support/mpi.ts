import { existsSync } from "node:fs";
import { dirname, join } from "node:path";

/** Debian installs both, told apart by a suffix. BUNCCL_TEST_MPI adds the roots of others, parted by colons. */
function launchers() {
  const suffixed = ["mpirun.openmpi", "mpirun.mpich"].flatMap((name) => Bun.which(name) ?? []);
  const others = (process.env.BUNCCL_TEST_MPI ?? "").split(":").filter(Boolean);
  return [
    ...(suffixed.length > 0 ? suffixed : [Bun.which("mpirun")].filter(Boolean)),
    ...others.map((root) => join(root, "bin/mpirun")),
  ];
}

function describeLauncher(launcher) {
  const banner = Bun.spawnSync([launcher, "--version"]).stdout.toString();
  const isOpenMpi = /Open MPI|OpenRTE/.test(banner);
  const name = `${isOpenMpi ? "Open MPI" : "MPICH"} ${/\d+\.\d+(\.\d+)?/.exec(banner)[0]}`;
  const openMpiFlags = [
    "--allow-run-as-root",
    "--oversubscribe",
    "--bind-to",
    "none",
    "--mca",
    "mpi_yield_when_idle",
    "1",
  ];
  const found = {
    name,
    abi: isOpenMpi ? "openmpi" : "mpich",
    launcher,
    compiler: launcher.replace(/mpirun([^/]*)$/, "mpicc$1"),
    // MPICH spins, so more ranks than cores would take minutes.
    ranks: isOpenMpi ? 3 : 2,
    command: (size) => [launcher, ...(isOpenMpi ? openMpiFlags : []), "-n", String(size)],
    env: isOpenMpi ? { OMPI_MCA_pml: "ob1", OMPI_MCA_coll: "^ucc,hcoll" } : {},
    takesGpus() {
      const info = join(dirname(launcher), "ompi_info");
      return (
        isOpenMpi &&
        /mpi_built_with_cuda_support:value:true/.test(Bun.spawnSync([info, "--parsable", "--all"]).stdout.toString())
      );
    },
  };
  const standard = join(dirname(launcher), "../lib/libmpi_abi.so.1");
  if (!existsSync(standard)) return [found];
  return [
    found,
    {
      ...found,
      name: `${name} through the standard ABI`,
      abi: "standard",
      compiler: `${found.compiler}_abi`,
      env: { BUNCCL_LIBMPI: standard },
    },
  ];
}

/** Every MPI that the tests run under. */
export const MPIS = launchers().flatMap(describeLauncher);

/** For tests that need more ranks than cores, or its settings. */
export const OPEN_MPI = MPIS.find(({ abi }) => abi === "openmpi");
