// Whole calls as machine code, compiled from the same TypeScript that otherwise runs them.
import { bind } from "../../../../ffi/bind";
import { fn } from "../../../../ffi/signature";
import type { Buffers } from "../../../core/bind";
import type { Call } from "../../../core/call";
import type { NativeOperation, Operation } from "../../../core/operation";
import { hasMachineCode } from "../../../host/kernels";
import type { Struct } from "../../../host/struct";
import { loadMethod } from "../../../host/x86/compiled";
import type { ControlPlane } from "../../../job/control/control-plane";
import type { FastCollective, FastRun, FastTransfer } from "../../transport";
import { Algorithms } from "../algorithms";
import type { ShmContext } from "../common";
import type { Pipe } from "../pipe";
import { WholeCollective } from "./collective";
import { LentCollective } from "./lent-collective";
import { LentTransfer } from "./lent-transfer";
import { TEXTS } from "./texts";
import { WholeTransfer } from "./transfer";

const RUN = fn("int", "typed array", "typed array", "typed array", "size_t", "size_t");
/** By class and method. */
const compiled = new Map<unknown, Map<string, FastRun>>();

function compile(owner: Struct, method: string): FastRun {
  owner.link();
  const make = (): FastRun => bind(loadMethod(TEXTS, owner, method), RUN);
  return compiled.getOrInsert(owner.constructor, new Map()).getOrInsertComputed(method, make);
}

export function fastCollective(shm: ShmContext, control: ControlPlane): FastCollective | undefined {
  return hasMachineCode() ? new WholeCollective(shm, control, compile) : undefined;
}

export function lentCollective(
  shm: ShmContext,
  control: ControlPlane,
  call: Call,
  buffers: Buffers,
  started: Operation | undefined,
): NativeOperation | undefined {
  const algorithms = started instanceof WholeCollective ? started.algorithms : (started ?? new Algorithms(shm));
  if (!hasMachineCode() || !(algorithms instanceof Algorithms)) return undefined;
  const lent = new LentCollective(algorithms, control, compile);
  return started ? lent : lent.wait(call, buffers);
}

/** `transfer` is the channel's, from `fastTransfer`. */
export function lentTransfer(
  transfer: FastTransfer,
  call: Call,
  address: number,
  hasStarted: boolean,
): NativeOperation {
  const lent = new LentTransfer(transfer as WholeTransfer, compile);
  return hasStarted ? lent : lent.wait(call, address);
}

export function fastTransfer(pipe: Pipe, control: ControlPlane, number: number): FastTransfer | undefined {
  return hasMachineCode() ? new WholeTransfer(pipe, control, number, compile) : undefined;
}
