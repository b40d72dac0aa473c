// How MPI ends. A Worker that is terminated, or that the process outlives, runs no more JavaScript, and neither does an
// isolated test file. So this is C, which Bun's built-in compiler makes, and which the process calls as it exits.
import type { Library, Pointer } from "bun:ffi";
import { libmpi, MPI_ROOM, mpiAbi, mpiConstants } from "../../ffi/mpi";
import { atExit } from "../core/exit";
import { compileC } from "../host/compile-c";
import { mapPrivate, viewOf } from "../host/memory";
// biome-ignore lint/suspicious/noTsIgnore: a user's project may declare such files, and then there is no error
// @ts-ignore
import source from "./ending.c" with { type: "text" };

/** The words of a ledger of out-of-band messages. `sentTo` is the first of one for each rank. */
export const LEDGER = { received: 0, hasSeenFailure: 1, isClosed: 2, sentTo: 3 } as const;

const SYMBOLS = {
  arm: { args: [], returns: "void" },
  set_oob: { args: ["i64", "ptr"], returns: "void" },
  abort_job: { args: ["i64", "i32"], returns: "void" },
  end: { args: ["i32"], returns: "void" },
} as const;

let compiled: Library<typeof SYMBOLS> | undefined;

function routines(): Library<typeof SYMBOLS>["symbols"] {
  const macros = Object.entries({
    ...mpiConstants(),
    ...LEDGER,
    DLSYM: libmpi.addressOf("dlsym"),
    LIBRARY: libmpi.load(),
    IS_MPICH: Number(mpiAbi() === "mpich"),
    STATUS_BYTES: MPI_ROOM.MPI_Status,
    SYS_gettid: process.arch === "arm64" ? 178 : 186,
  });
  compiled ??= compileC(source, SYMBOLS, macros);
  return compiled.symbols;
}

/** Has MPI finalized on a clean exit of this thread or process, and the job aborted on any other. */
export function endMpiAtExit(): void {
  const { arm, end } = routines();
  arm();
  atExit("connections", end);
}

/** Ends every rank, once the launcher has read what this one printed. */
export function abortMpi(comm: number, status: number): void {
  routines().abort_job(comm, status);
}

/** Where the messages on a communicator of all ranks are counted, so that what is left can be taken before MPI ends. */
export function openLedger(comm: number, size: number): Int32Array {
  const bytes = 4 * (LEDGER.sentTo + size);
  const address = mapPrivate(bytes);
  compiled?.symbols.set_oob(comm, address as Pointer);
  return new Int32Array(viewOf(address, bytes));
}
