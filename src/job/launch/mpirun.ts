import { join } from "node:path";

/** Open MPI 4 and 5 would refuse more ranks than cores, and root, which is the usual user in a container. */
const PERMISSIONS = {
  OMPI_MCA_rmaps_base_oversubscribe: "1",
  PRTE_MCA_rmaps_default_mapping_policy: ":oversubscribe",
  OMPI_ALLOW_RUN_AS_ROOT: "1",
  OMPI_ALLOW_RUN_AS_ROOT_CONFIRM: "1",
};

/** A rank that drives a GPU has threads of NCCL's and the driver's, which one core would slow. */
const UNBOUND = { OMPI_MCA_hwloc_base_binding_policy: "none", PRTE_MCA_hwloc_default_binding_policy: "none" };

export function findMpirun(): string | undefined {
  const { MPI_HOME, PATH } = process.env;
  return Bun.which("mpirun", { PATH: MPI_HOME ? join(MPI_HOME, "bin") : PATH }) ?? undefined;
}

/** Turns this process into MPI's launcher, with `size` copies of a command as its ranks. */
export function becomeMpirun(mpirun: string, size: number, command: readonly string[], onGpus: boolean): never {
  const environment = { ...PERMISSIONS, ...(onGpus && UNBOUND), ...process.env };
  return process.execve!(mpirun, [mpirun, "-n", String(size), ...command], environment);
}
