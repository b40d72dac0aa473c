import type { Buffers } from "../../core/bind";
import { type BlockCollective, type Call, SCANS } from "../../core/call";
import type { TypedArray } from "../../core/element";
import { FINISHED, type NativeOperation, type Operation, type Steps } from "../../core/operation";
import { isDefined } from "../../core/operator";
import { newArray } from "../../core/size";
import type { ControlPlane } from "../../job/control/control-plane";
import { shareSegment } from "../../job/control/share";
import type { StepRing } from "../../job/control/step-ring";
import type { FastCollective, Transport } from "../transport";
import { Algorithms } from "./algorithms";
import { ShmContext } from "./common";
import type { ShmLayout } from "./layout";
import { isScannedBySlices } from "./scan";
import { Slices } from "./slices";

const fast = (): typeof import("./fast") => require("./fast");
const folds = (): typeof import("../fold/host") => require("../fold/host");

const isBuiltFromMoves = (call: Call): boolean => call.has(SCANS) && isScannedBySlices(call.size, call.bytes);

/** Host arrays between the processes of one machine. Its steps carry the call, so it needs no other agreement. */
export class ShmTransport implements Transport<Buffers> {
  readonly name = "shm";
  readonly context: ShmContext;
  readonly #algorithms: Algorithms;

  constructor(ring: StepRing, layout: ShmLayout) {
    const staging = Float64Array.from({ length: ring.size }, (_, rank) => ring.shared.addressIn(rank, layout.staging));
    this.context = new ShmContext(ring, new Slices(staging));
    this.#algorithms = new Algorithms(this.context);
  }

  start(call: Call, buffers: Buffers): Operation {
    const { inputAddress, outputAddress } = buffers;
    const { ring, windows, memcpy } = this.context;
    // The algorithms go by traits, which tell only these and scans apart.
    call.name satisfies "allReduce" | "reduce" | "broadcast" | BlockCollective;
    if (isBuiltFromMoves(call)) return folds().foldOnHost(this, ring.rank, call, buffers);
    if (ring.size === 1 && !call.has(SCANS)) {
      if (outputAddress !== inputAddress) memcpy(outputAddress, inputAddress, call.bytes);
      return FINISHED;
    }
    const algorithms = this.#algorithms;
    if (algorithms.prepare(call, buffers)) return algorithms.startShort();
    windows.locate(buffers.input, buffers.output, ring.shared.isPaced);
    return algorithms.start();
  }

  openFastPath(control: ControlPlane): FastCollective | undefined {
    if (this.context.ring.size === 1) return undefined;
    return fast().fastCollective(this.context, control);
  }

  lend(control: ControlPlane, call: Call, buffers: Buffers, started?: Operation): NativeOperation | undefined {
    return this.context.ring.size === 1 || isDefined(call.op) || isBuiltFromMoves(call)
      ? undefined
      : fast().lentCollective(this.context, control, call, buffers, started);
  }

  /** Makes an array on every rank, which the others on its machine can reach. */
  *alloc(control: ControlPlane, { type, count, bytes }: Call): Steps<TypedArray> {
    const segment = (yield* shareSegment(control, control.members.locals, bytes, "comm.alloc"))!;
    if (bytes > 0) return this.context.windows.adopt(segment, type, count);
    segment.unmap();
    return newArray(type.name, 0);
  }

  close(): void {}
}
