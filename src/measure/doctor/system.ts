// What this process finds of its libraries, GPUs, CPU and launcher.
import { availableParallelism, cpus } from "node:os";
import { libmpi } from "../../../ffi/mpi";
import { libucp } from "../../../ffi/ucx";
import { version } from "../../../package.json";
import { BuncclError, orError } from "../../core/error";
import { formatBytes } from "../../core/size";
import { areGpusHidden, checkOrdinal, Device, type LibraryRow, vendor } from "../../cuda/internal";
import { hostKernels, instructionSets } from "../../host/kernels";
import type { Placement } from "../../job/bootstrap/placement";
import { findMpirun } from "../../job/launch/mpirun";
import { hasMpiStarted, isGpuAware, mpiLibrary } from "../../mpi/runtime";
import { objectionToAge } from "../../nccl/limits";
import { libnccl, ncclVersion } from "../../nccl/status";
import { allowedCpus } from "../results/records";
import { type Finding, finding, fine } from "./finding";
import { askProbe, canProbe } from "./probes";

type Launcher = Placement["launcher"];

const mpiVersion = (): string => `${mpiLibrary().version}, with the ${mpiLibrary().abi} ABI`;
const ucxVersion = (): string => `${libucp.raw.ucp_get_version_string()}`;

const libraryRows = (): LibraryRow[] => [
  ...vendor.libraries(),
  [vendor.collectives, libnccl, () => ncclVersion().text, "the nccl transport"],
  ["MPI", libmpi, mpiVersion, "the mpi transport"],
  ["UCX", libucp, ucxVersion, "the ucx transport, and host arrays between machines without MPI"],
];

/** A GPU is opened only if it is among `ordinals`, which are all by default. */
export async function examineSystem(ordinals?: readonly number[]): Promise<Finding[]> {
  const { launcher } = (await import("../../job/bootstrap/placement")).readPlacement();
  const [runtime, { collectives }] = [`${vendor.name} runtime`, vendor];
  const libraries = new Map(libraryRows().map((library) => [library[0], examineLibrary(...library)]));
  const has = (topic: string): boolean => libraries.get(topic)!.level === "ok";
  const tooOld = has(collectives) && objectionToAge(ncclVersion());
  if (tooOld)
    libraries.set(collectives, finding("warning", collectives, libraries.get(collectives)!.text, tooOld.message));
  const found = libraries.get(runtime)!;
  if (has("Driver") && found.level === "note")
    libraries.set(runtime, {
      ...found,
      level: "warning",
      text: "missing, so the driver's GPUs were not checked.",
    });
  return [
    fine("bunccl", `${version} on Bun ${Bun.version}, Linux ${process.arch}`),
    ...libraries.values(),
    ...(has(runtime) && has("Driver") ? examineGpus(ordinals, has(vendor.compiler)) : []),
    ...(has("MPI") ? await examineAwareness(launcher) : []),
    examineCpu(launcher),
    examineLauncher(launcher, has("MPI")),
  ];
}

function examineLibrary(...[topic, library, versionOf, use]: LibraryRow): Finding {
  const found = orError(() => {
    library.load();
    return versionOf();
  });
  if (!(found instanceof BuncclError)) return fine(topic, [found, library.path].filter(Boolean).join(" at "));
  const isNamed = Boolean(process.env[library.definition.places?.override ?? ""]);
  return finding(isNamed ? "failure" : "note", topic, `missing. It is needed for ${use}.`, found.message);
}

function examineGpus(ordinals: readonly number[] | undefined, hasCompiler: boolean): Finding[] {
  const [topic, version, newest] = [`${vendor.name} fit`, vendor.runtimeVersion(), vendor.driverVersion()];
  if (newest && Number.parseInt(newest, 10) < Number.parseInt(version, 10)) {
    const text = `The driver is for ${vendor.name} ${newest}, and the runtime is ${version}.`;
    return [finding("failure", topic, text, vendor.advice.oldDriver)];
  }
  const fit = newest ? [fine(topic, `a driver for ${newest} runs the runtime ${version}`)] : [];
  try {
    checkOrdinal(0);
  } catch (error) {
    const level = areGpusHidden() ? "note" : "failure";
    return [...fit, finding(level, "GPUs", "There is a driver, but no GPU can be used.", (error as Error).message)];
  }
  return [
    ...fit,
    ...[...new Set(ordinals ?? Array(Device.count()).keys())].map((ordinal) => examineGpu(ordinal, hasCompiler)),
  ];
}

function examineGpu(ordinal: number, hasCompiler: boolean): Finding {
  let text = "";
  try {
    using gpu = new Device(ordinal);
    const { free, total } = gpu.memory();
    text = `${gpu.name}, ${vendor.architectureName(gpu)}, ${gpu.pciBusId}, ${formatBytes(free)} of ${formatBytes(total)} free`;
    if (hasCompiler) gpu.checkCanCompile();
    return fine(`GPU ${ordinal}`, text);
  } catch (error) {
    if (!(error instanceof BuncclError)) throw error;
    return finding(text ? "warning" : "failure", `GPU ${ordinal}`, text || "It cannot be opened.", error.message);
  }
}

/** MPI answers only once it has started, which can hang or abort, so that is left to another process. */
async function examineAwareness(launcher: Launcher): Promise<Finding[]> {
  const topic = "MPI on GPUs";
  if ((launcher || !canProbe) && !hasMpiStarted()) return [];
  const answer = hasMpiStarted() ? isGpuAware() : await askProbe<boolean>("mpi");
  if (answer === true) return [fine(topic, `${vendor.name}-aware`)];
  if (answer === false) {
    const advice = `GPU buffers reach it through host memory, as the staged transport. For a ${vendor.name}-aware one, set MPI_HOME.`;
    return [finding("note", topic, `not ${vendor.name}-aware`, advice)];
  }
  return [
    finding("warning", topic, `MPI did not start by itself: ${answer.error}`, "Try `mpirun -n 2 bunccl doctor`."),
  ];
}

function examineCpu(launcher: Launcher): Finding {
  const { name } = hostKernels();
  const text = `${cpus()[0]?.model ?? process.arch}, cores ${allowedCpus()} of ${cpus().length}, ${name} kernels`;
  if (name === "portable" && ["x64", "arm64"].includes(process.arch)) {
    const advice =
      instructionSets().length > 1 ? "Unset BUNCCL_SIMD." : "Let the virtual machine pass AVX2 through, if it is one.";
    return finding("note", "CPU", `${text}, which are several times slower than vector code`, advice);
  }
  if (availableParallelism() > 1 || !launcher || !libnccl.isInstalled()) return fine("CPU", text);
  return finding(
    "warning",
    "CPU",
    `${text}. One core can slow ${vendor.collectives}.`,
    "Launch with --bind-to none, or more CPUs for each task.",
  );
}

function examineLauncher(launcher: Launcher, hasMpi: boolean): Finding {
  if (launcher) return fine("Launcher", launcher);
  const found = [findMpirun(), Bun.which("srun"), Bun.which("torchrun")].filter(Boolean);
  const text = `none; ${["bunccl run", ...found].join(", ")} can start jobs`;
  if (!hasMpi || findMpirun() || Bun.which("srun")) return fine("Launcher", text);
  return finding("note", "Launcher", `${text}, but MPI has no mpirun`, "Put its bin folder on PATH, or set MPI_HOME.");
}
