import { existsSync, readFileSync, readlinkSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { exportEnvironment } from "./libc";
import { Library } from "./library";
import { rootOf } from "./search";
import { fn } from "./signature";
import { keepSignalsFromUcx } from "./ucx";

const FILES = {
  openmpi: ["libmpi.so.40"],
  // Debian renames it, so that both can be installed.
  mpich: ["libmpi.so.12", "libmpich.so.12"],
  standard: ["libmpi_abi.so.1", "libmpi_abi.so.0"],
} as const;

/** The calls that may tell whether a library takes each vendor's GPU pointers. */
export const GPU_QUERIES = {
  cuda: ["MPIX_Query_cuda_support"],
  hip: ["MPIX_Query_rocm_support", "MPIX_Query_hip_support"],
} as const;

/** How a library spells its handles and constants. */
export type MpiAbi = keyof typeof FILES;

/** The programs that start ranks on a machine. */
const LAUNCHERS = /^(prte|prterun|prted|orterun|orted|hydra_pmi_proxy)$/;

/** The family of MPI that can talk to whatever started this process, if any can. */
export function launchedFor(): "openmpi" | "mpich" | undefined {
  if (process.env.OMPI_COMM_WORLD_SIZE) return "openmpi";
  if (process.env.PMI_SIZE || process.env.PMI_PORT) return "mpich";
  return process.env.PMIX_RANK ? "openmpi" : undefined;
}

/** The processes above this one, nearest first, up to and including its launcher. */
function* ancestors(): Generator<{ pid: number; program: string }> {
  try {
    for (let pid = process.ppid; pid > 0; ) {
      const program = readlinkSync(`/proc/${pid}/exe`);
      yield { pid, program };
      if (LAUNCHERS.test(basename(program))) return;
      pid = Number(/^PPid:\s*(\d+)/m.exec(readFileSync(`/proc/${pid}/status`, "utf8"))![1]);
    }
  } catch {
    // An ancestor that belongs to another user is no launcher of ours.
  }
}

/** The processes above this one that the launcher takes for the same rank. */
export function ancestorsInRank(): number[] {
  return [...ancestors()].filter(({ program }) => !LAUNCHERS.test(basename(program))).map(({ pid }) => pid);
}

/** The installation that the launcher came from. Two versions of one MPI have the same file name. */
function launcherRoot(): string | undefined {
  const launcher = ancestors().find(({ program }) => LAUNCHERS.test(basename(program)));
  return launcher && dirname(dirname(launcher.program));
}

function* search(): Generator<string> {
  const family = launchedFor();
  const every = Object.values(FILES).flat();
  const matching = family ? [...FILES[family], ...FILES.standard] : every;
  const folders = ["lib", "lib64", `lib/${process.arch === "arm64" ? "aarch64" : "x86_64"}-linux-gnu`];
  const under = (root: string, names: Iterable<string>): string[] =>
    [...names].flatMap((name) => folders.map((folder) => join(root, folder, name)));

  if (process.env.MPI_HOME) return yield* under(process.env.MPI_HOME, new Set([...matching, ...every]));
  const root = launcherRoot();
  if (root) yield* under(root, matching);
  yield* matching;
  const onPath = rootOf("mpirun");
  if (onPath) yield* under(onPath, matching).filter((file) => existsSync(file));
}

/** A buffer that is sent, and one that is received into, each with its count and type. */
const SENT = ["const void*", "int", "MPI_Datatype"] as const;
const RECEIVED = ["void*", "int", "MPI_Datatype"] as const;
/** The same with a count and a displacement for each rank. */
const SENT_V = ["const void*", "const int*", "const int*", "MPI_Datatype"] as const;
const RECEIVED_V = ["void*", "const int*", "const int*", "MPI_Datatype"] as const;
const REDUCED = ["const void*", ...RECEIVED, "MPI_Op"] as const;
const PEER_AND_TAG = ["int", "int"] as const;
const STARTED = ["MPI_Comm", "MPI_Request*"] as const;

/** Open MPI, MPICH or the standard ABI, to match the launcher if there is one. `mpiConstants()` has its handles. */
export const libmpi = new Library({
  name: "MPI",
  places: { override: "BUNCCL_LIBMPI", names: [], search },
  advice: "Install Open MPI or MPICH (the one whose launcher you use), set MPI_HOME to its root",
  // Open MPI's plugins expect to find it there.
  global: true,
  beforeLoad: () => {
    keepSignalsFromUcx();
    // Open MPI's vector code for integers saturates narrow sums. SSE, SSE2, AVX and AVX512F keep that for floats.
    process.env.OMPI_MCA_op_avx_support ??= "0x113";
    for (const prefix of ["OMPI_", "MPICH_", "MPIR_", "FI_", "CUDA_"]) exportEnvironment(prefix);
  },
  functions: {
    MPI_Init: fn("int", "int*", "char***"),
    MPI_Initialized: fn("int", "int*"),
    MPI_Finalized: fn("int", "int*"),
    MPI_Finalize: fn("int"),
    MPI_Abort: fn("int", "MPI_Comm", "int"),
    MPI_Get_library_version: fn("int", "char*", "int*"),
    MPI_Error_string: fn("int", "int", "char*", "int*"),
    /** From MPI 5. */
    MPI_Abi_get_version: fn("int", "int*", "int*"),
    /** An extension, in both families. */
    MPIX_Query_cuda_support: fn("int"),
    /** The same for AMD's GPUs, in Open MPI and in MPICH. */
    MPIX_Query_rocm_support: fn("int"),
    MPIX_Query_hip_support: fn("int"),

    MPI_Comm_rank: fn("int", "MPI_Comm", "int*"),
    MPI_Comm_size: fn("int", "MPI_Comm", "int*"),
    MPI_Comm_split: fn("int", "MPI_Comm", "int", "int", "MPI_Comm*"),
    MPI_Comm_group: fn("int", "MPI_Comm", "MPI_Group*"),
    MPI_Group_incl: fn("int", "MPI_Group", "int", "const int*", "MPI_Group*"),
    MPI_Group_free: fn("int", "MPI_Group*"),
    MPI_Comm_create_group: fn("int", "MPI_Comm", "MPI_Group", "int", "MPI_Comm*"),
    MPI_Comm_free: fn("int", "MPI_Comm*"),
    MPI_Comm_get_attr: fn("int", "MPI_Comm", "int", "void*", "int*"),
    MPI_Comm_set_errhandler: fn("int", "MPI_Comm", "MPI_Errhandler"),

    MPI_Barrier: fn("int", "MPI_Comm"),
    MPI_Allreduce: fn("int", ...REDUCED, "MPI_Comm"),
    MPI_Bcast: fn("int", ...RECEIVED, "int", "MPI_Comm"),
    MPI_Reduce: fn("int", ...REDUCED, "int", "MPI_Comm"),
    MPI_Reduce_scatter_block: fn("int", ...REDUCED, "MPI_Comm"),
    MPI_Allgather: fn("int", ...SENT, ...RECEIVED, "MPI_Comm"),
    MPI_Alltoall: fn("int", ...SENT, ...RECEIVED, "MPI_Comm"),
    MPI_Gather: fn("int", ...SENT, ...RECEIVED, "int", "MPI_Comm"),
    MPI_Scatter: fn("int", ...SENT, ...RECEIVED, "int", "MPI_Comm"),
    MPI_Reduce_scatter: fn("int", "const void*", "void*", "const int*", "MPI_Datatype", "MPI_Op", "MPI_Comm"),
    MPI_Allgatherv: fn("int", ...SENT, ...RECEIVED_V, "MPI_Comm"),
    MPI_Alltoallv: fn("int", ...SENT_V, ...RECEIVED_V, "MPI_Comm"),
    MPI_Gatherv: fn("int", ...SENT, ...RECEIVED_V, "int", "MPI_Comm"),
    MPI_Scatterv: fn("int", ...SENT_V, ...RECEIVED, "int", "MPI_Comm"),
    MPI_Reduce_local: fn("int", ...REDUCED),
    MPI_Sendrecv: fn("int", ...SENT, ...PEER_AND_TAG, ...RECEIVED, ...PEER_AND_TAG, "MPI_Comm", "MPI_Status*"),
    MPI_Send: fn("int", ...SENT, ...PEER_AND_TAG, "MPI_Comm"),
    MPI_Recv: fn("int", ...RECEIVED, ...PEER_AND_TAG, "MPI_Comm", "MPI_Status*"),

    MPI_Ibarrier: fn("int", ...STARTED),
    MPI_Iallreduce: fn("int", ...REDUCED, ...STARTED),
    MPI_Ireduce: fn("int", ...REDUCED, "int", ...STARTED),
    MPI_Ibcast: fn("int", ...RECEIVED, "int", ...STARTED),
    MPI_Iallgather: fn("int", ...SENT, ...RECEIVED, ...STARTED),
    MPI_Isend: fn("int", ...SENT, ...PEER_AND_TAG, ...STARTED),
    MPI_Issend: fn("int", ...SENT, ...PEER_AND_TAG, ...STARTED),
    MPI_Irecv: fn("int", ...RECEIVED, ...PEER_AND_TAG, ...STARTED),
    MPI_Iprobe: fn("int", ...PEER_AND_TAG, "MPI_Comm", "int*", "MPI_Status*"),
    MPI_Test: fn("int", "MPI_Request*", "int*", "MPI_Status*"),
    MPI_Testsome: fn("int", "int", "MPI_Request*", "int*", "int*", "MPI_Status*"),
    MPI_Waitall: fn("int", "int", "MPI_Request*", "MPI_Status*"),
    MPI_Cancel: fn("int", "MPI_Request*"),
    MPI_Get_count: fn("int", "const MPI_Status*", "MPI_Datatype", "int*"),
  },
});

/** Each constant in Open MPI, where a handle is the address of a symbol, in MPICH, and in the standard ABI. */
const CONSTANTS = {
  MPI_COMM_WORLD: ["ompi_mpi_comm_world", 0x44000000, 0x101],
  MPI_COMM_SELF: ["ompi_mpi_comm_self", 0x44000001, 0x102],
  MPI_ERRORS_RETURN: ["ompi_mpi_errors_return", 0x54000001, 0x143],

  MPI_BYTE: ["ompi_mpi_byte", 0x4c00010d, 0x247],
  MPI_INT8_T: ["ompi_mpi_int8_t", 0x4c000137, 0x240],
  MPI_UINT8_T: ["ompi_mpi_uint8_t", 0x4c00013b, 0x241],
  MPI_INT16_T: ["ompi_mpi_int16_t", 0x4c000238, 0x248],
  MPI_UINT16_T: ["ompi_mpi_uint16_t", 0x4c00023c, 0x249],
  MPI_UINT32_T: ["ompi_mpi_uint32_t", 0x4c00043d, 0x251],
  MPI_UINT64_T: ["ompi_mpi_uint64_t", 0x4c00083e, 0x259],
  MPI_INT32_T: ["ompi_mpi_int32_t", 0x4c000439, 0x250],
  MPI_INT64_T: ["ompi_mpi_int64_t", 0x4c00083a, 0x258],
  MPI_FLOAT: ["ompi_mpi_float", 0x4c00040a, 0x210],
  MPI_DOUBLE: ["ompi_mpi_double", 0x4c00080b, 0x214],

  MPI_SUM: ["ompi_mpi_op_sum", 0x58000003, 0x21],
  MPI_PROD: ["ompi_mpi_op_prod", 0x58000004, 0x24],
  MPI_MIN: ["ompi_mpi_op_min", 0x58000002, 0x22],
  MPI_MAX: ["ompi_mpi_op_max", 0x58000001, 0x23],
  MPI_BAND: ["ompi_mpi_op_band", 0x58000006, 0x28],
  MPI_BOR: ["ompi_mpi_op_bor", 0x58000008, 0x29],
  MPI_BXOR: ["ompi_mpi_op_bxor", 0x5800000a, 0x2a],

  MPI_IN_PLACE: [1, -1, 1],
  MPI_STATUS_IGNORE: [0, 1, 0],
  MPI_ANY_SOURCE: [-1, -2, -1],
  MPI_ANY_TAG: [-1, -1, -2],
  MPI_TAG_UB: [0, 0x64400001, 501],
  MPI_UNDEFINED: [-32766, -32766, -32766],
  /** The offsets of these fields in an `MPI_Status`. */
  MPI_SOURCE: [0, 8, 0],
  MPI_TAG: [4, 12, 4],
} as const;

/** Handles and sentinels as the loaded library spells them. They differ between ABIs, and may between processes. */
export type MpiConstants = Readonly<Record<keyof typeof CONSTANTS, number>>;

/** Enough room for each, in every ABI. */
export const MPI_ROOM = { MPI_Status: 32, MPI_MAX_ERROR_STRING: 512, MPI_MAX_LIBRARY_VERSION_STRING: 8192 } as const;

/** Tells the loaded library's ABI. MPICH 5's own has the standard's version call too, and answers it with -1. */
export function mpiAbi(): MpiAbi {
  const [major, minor] = [new Int32Array(1), new Int32Array(1)];
  if (libmpi.has("MPI_Abi_get_version")) libmpi.raw.MPI_Abi_get_version(major, minor);
  if (major[0]! > 0) return "standard";
  return libmpi.has(CONSTANTS.MPI_COMM_WORLD[0]) ? "openmpi" : "mpich";
}

/** The constants of the loaded library. */
export function mpiConstants(): MpiConstants {
  const column = Object.keys(FILES).indexOf(mpiAbi());
  const entries = Object.entries(CONSTANTS).map(([name, values]) => {
    const value = values[column]!;
    return [name, typeof value === "string" ? libmpi.addressOf(value) : value];
  });
  return Object.fromEntries(entries);
}
