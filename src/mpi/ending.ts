// How MPI ends. A Worker that is terminated, or that the process outlives, runs no more JavaScript, and neither does an
// isolated test file. So this is C, which Bun's built-in compiler makes, and which the process calls as it exits.
import { cc, type Pointer } from "bun:ffi";
import { writeSync } from "node:fs";
import { libmpi, MPI_ROOM, type MpiConstants, mpiAbi } from "../../ffi/mpi";
import { atExit } from "../core/exit";
import { mapPrivate, viewOf } from "../host/memory";
import { SharedFile } from "../host/shared-file";

/** The words of a mail ledger. `sentTo` is the first of one for each rank. */
export const LEDGER = { received: 0, hasSeenFailure: 1, isClosed: 2, sentTo: 3 } as const;

/** How long a rank that has seen a failure waits at exit for the others, one of which may be stuck for good. */
const PARTING_SECONDS = 10;
/** How long an exiting process lets its Worker end MPI by itself. */
const WORKER_MS = 1000;
/** Long enough for a thread or a rank to leave the MPI call that it is in. */
const QUIET_MS = 50;

const sourceFor = (constants: MpiConstants): string => `
  ${Object.entries(constants)
    .map(([name, value]) => `static const long ${name} = ${value}L;`)
    .join("\n")}
  enum { ${Object.entries(LEDGER).map(([name, index]) => `${name} = ${index}`)} };

  // A user's machine may have no headers and nothing to link with, so functions are looked up in the loaded library.
  #define FIND(name) ((void* (*)(long, const char*))${libmpi.addressOf("dlsym")}L)(${libmpi.load()}L, #name)
  #define CALL(name) ((int (*)())FIND(name))
  #define THREAD CALL(syscall)(${process.arch === "arm64" ? 178 : 186}L)

  static int rank, size, owner;
  static volatile int is_ending, *ledger;
  static long mail, mutex[8];

  static void give_up(int signal) {
    static const char text[] = "bunccl: ending the job, because some ranks did not reach their exit after a failure.\\n";
    CALL(write)(2, text, sizeof text - 1);
    CALL(_exit)(1);
  }

  // MPI must not be finalized with mail under way, so ranks add up what was sent to each, and take it all.
  static void drain(void) {
    long request, status[${MPI_ROOM.MPI_Status / 8}];
    int is_added = 0, has_mail, bytes;
    CALL(MPI_Iallreduce)(MPI_IN_PLACE, ledger + sentTo, size, MPI_INT32_T, MPI_SUM, mail, &request);
    while (!is_added || ledger[sentTo + rank] != ledger[received]) {
      if (!is_added) CALL(MPI_Test)(&request, &is_added, status);
      CALL(MPI_Iprobe)(MPI_ANY_SOURCE, 0, mail, &has_mail, status);
      if (!has_mail) {
        CALL(usleep)(50);
        continue;
      }
      CALL(MPI_Get_count)(status, MPI_BYTE, &bytes);
      void* message = ((void* (*)(long))FIND(malloc))(bytes);
      CALL(MPI_Recv)(message, bytes, MPI_BYTE, *(int*)((char*)status + MPI_SOURCE), 0, mail, status);
      CALL(free)(message);
      ledger[received]++;
    }
    CALL(MPI_Barrier)(mail);
  }

  void end(int status) {
    int is_finalized;
    CALL(MPI_Finalized)(&is_finalized);
    // Finalizing waits for every rank, so a rank that is failing would hang those that wait for it in a collective.
    if (status != 0 && size > 1) {
      if (!is_finalized && !is_ending) CALL(MPI_Abort)(MPI_COMM_WORLD, status);
      return;
    }
    CALL(pthread_mutex_lock)(mutex);
    if (!is_finalized && !is_ending) {
      is_ending = 1;
      if (ledger && ledger[hasSeenFailure]) {
        CALL(signal)(14, give_up);
        CALL(alarm)(${PARTING_SECONDS});
      }
      if (ledger) drain();
      // Over UCX's sockets, MPICH 4 hangs if one rank starts to finalize while another is still in any other MPI call.
      if (${Number(mpiAbi() === "mpich")} && size > 1) CALL(usleep)(${1000 * QUIET_MS});
      CALL(MPI_Finalize)();
      CALL(alarm)(0);
    }
    CALL(pthread_mutex_unlock)(mutex);
  }

  static int runs_elsewhere(void) { return !is_ending && owner != THREAD && CALL(kill)(owner, 0) == 0; }

  static void on_exit(void* unused, int status) {
    for (int ms = 0; status == 0 && ms < ${WORKER_MS} && runs_elsewhere(); ms++) CALL(usleep)(1000);
    if (ledger && runs_elsewhere()) {
      ledger[isClosed] = 1;
      CALL(usleep)(${1000 * QUIET_MS});
    }
    end(status);
  }

  void arm(void) {
    owner = THREAD;
    CALL(MPI_Comm_rank)(MPI_COMM_WORLD, &rank);
    CALL(MPI_Comm_size)(MPI_COMM_WORLD, &size);
    // Bun ends through quick_exit, and glibc gives its handlers the status.
    CALL(__cxa_at_quick_exit)(on_exit, 0L);
  }

  void set_mail(long comm, int* words) {
    mail = comm;
    ledger = words;
  }`;

const SYMBOLS = {
  arm: { args: [], returns: "void" },
  set_mail: { args: ["i64", "ptr"], returns: "void" },
  end: { args: ["i32"], returns: "void" },
} as const;

let compiled: ReturnType<typeof cc<typeof SYMBOLS>> | undefined;

/** Has MPI finalized on a clean exit of this thread or process, and the job aborted on any other. */
export function endMpiAtExit(constants: MpiConstants): void {
  using file = SharedFile.create(0);
  writeSync(file.fd, sourceFor(constants));
  compiled = cc({ source: `/proc/self/fd/${file.fd}`, flags: ["-nostdlib", "-nostdinc"], symbols: SYMBOLS });
  compiled.symbols.arm();
  atExit("connections", compiled.symbols.end);
}

/** Where the mail on a communicator of all ranks is counted, so that what is left can be taken before MPI ends. */
export function openLedger(comm: number, size: number): Int32Array {
  const bytes = 4 * (LEDGER.sentTo + size);
  const address = mapPrivate(bytes);
  compiled?.symbols.set_mail(comm, address as Pointer);
  return new Int32Array(viewOf(address, bytes));
}
