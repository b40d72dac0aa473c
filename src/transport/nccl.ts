import { libnccl, NCCL } from "../../ffi/nccl";
import { type Call, COLLECTIVE } from "../core/call";
import { type ElementType, elementType } from "../core/element";
import type { Operation } from "../core/operation";
import { OPERATORS, operatorId } from "../core/operator";
import { MiB } from "../core/size";
import type { DeviceArray } from "../cuda/array";
import { loadBuiltin } from "../cuda/builtin";
import type { Device } from "../cuda/device";
import { LaunchShape, type Module, ParameterBlock } from "../cuda/module";
import type { Stream } from "../cuda/stream";
import { abandonGroup, endGroup, startGroup } from "../nccl/group";
import { NcclHandle } from "../nccl/handle";
import { ncclOp, ncclType } from "../nccl/status";
import type { DeviceBuffers } from "./device-buffers";
import { FINISHED, type Transport } from "./transport";

/** How many 16-bit elements are widened at a time. */
const ROUND = (32 * MiB) / 4;
const THREADS = 256;
const [SUM, AVG] = [operatorId("sum"), operatorId("avg")];

interface Widening {
  readonly wide: ElementType;
  readonly toWide: readonly Module[];
  readonly fromWide: readonly Module[];
}

/** GPU memory through NCCL, with every rank in this process. */
export class NcclTransport implements Transport<DeviceBuffers> {
  readonly name = "nccl";
  readonly #devices: readonly Device[];
  readonly #handles: readonly NcclHandle[];
  readonly #widenings = new Map<number, Widening>();
  readonly #shape = new LaunchShape();
  readonly #parameters = new ParameterBlock([1, 1, 1, 1]);
  #scratch: readonly DeviceArray[] | undefined;

  constructor(devices: readonly Device[], timeout: number) {
    this.#devices = devices;
    this.#handles = NcclHandle.openAll(devices, timeout);
  }

  start(call: Call, buffers: DeviceBuffers): Operation {
    if (call.collective === COLLECTIVE.allReduce && this.#needsWidening(call)) this.#allReduceWidened(call, buffers);
    else this.#enqueue(call, buffers, call.type, call.count, call.op, undefined);
    return FINISHED;
  }

  close(): void {
    for (const handle of this.#handles) handle.close();
  }

  /** One grouped call on all ranks, over their own buffers or over `scratch`. */
  #enqueue(
    call: Call,
    buffers: DeviceBuffers,
    type: ElementType,
    count: number,
    op: number,
    scratch: readonly DeviceArray[] | undefined,
  ): void {
    const { ncclAllReduce, ncclBroadcast } = libnccl.raw;
    startGroup();
    try {
      for (let rank = 0; rank < this.#handles.length; rank++) {
        const handle = this.#handles[rank]!;
        const from = scratch ? scratch[rank]!.address : buffers.inputs[rank]!;
        const to = scratch ? from : buffers.outputs[rank]!;
        const stream = handle.on(buffers.streams[rank]!);
        if (call.collective === COLLECTIVE.broadcast) {
          handle.accept(
            "ncclBroadcast",
            ncclBroadcast(from, to, call.bytes, NCCL.ncclUint8, call.root, handle.comm, stream),
          );
        } else {
          handle.accept(
            "ncclAllReduce",
            ncclAllReduce(from, to, count, ncclType(type), ncclOp(op), handle.comm, stream),
          );
        }
      }
    } catch (error) {
      abandonGroup();
      throw error;
    }
    endGroup();
  }

  /** NCCL has no 16-bit integers, and rounds 16-bit floats at every hop. One hop, or a comparison, rounds no more. */
  #needsWidening({ type, op }: Call): boolean {
    if (type.bytes !== 2) return false;
    if (type.kind !== "float" || op === AVG) return true;
    return this.#handles.length > 2 && OPERATORS[op] !== "min" && OPERATORS[op] !== "max";
  }

  #allReduceWidened(call: Call, buffers: DeviceBuffers): void {
    const { wide, toWide, fromWide } = this.#wideningFor(call);
    const { inputs, outputs, streams } = buffers;
    this.#scratch ??= this.#devices.map((device) => device.alloc("uint32", ROUND));
    const scratch = this.#scratch;
    for (let rank = 0; rank < scratch.length; rank++) scratch[rank]!.order.useOn(streams[rank]!);

    for (let done = 0; done < call.count; done += ROUND) {
      const count = Math.min(ROUND, call.count - done);
      for (let rank = 0; rank < scratch.length; rank++) {
        this.#convert(toWide[rank]!, streams[rank]!, scratch[rank]!.address, inputs[rank]! + 2 * done, count);
      }
      this.#enqueue(call, buffers, wide, count, call.op === AVG ? SUM : call.op, scratch);
      for (let rank = 0; rank < scratch.length; rank++) {
        this.#convert(fromWide[rank]!, streams[rank]!, outputs[rank]! + 2 * done, scratch[rank]!.address, count);
      }
    }
  }

  #convert(module: Module, stream: Stream, to: number, from: number, count: number): void {
    this.#parameters.set(0, to);
    this.#parameters.set(1, from);
    this.#parameters.set(2, count);
    this.#parameters.set(3, this.#handles.length);
    this.#shape.blockX = THREADS;
    this.#shape.gridX = Math.ceil(count / THREADS);
    module.launch(stream, this.#shape, this.#parameters);
  }

  #wideningFor({ code, type, op }: Call): Widening {
    let widening = this.#widenings.get(code);
    if (!widening) {
      const wide = elementType(type.kind === "float" ? "float32" : "int32");
      const finish = op === AVG ? "avg" : "sum";
      widening = {
        wide,
        toWide: loadBuiltin(this.#devices, "convert.cu", "to_wide", [type.name, wide.name]),
        fromWide: loadBuiltin(this.#devices, "convert.cu", "from_wide", [type.name, wide.name, finish]),
      };
      this.#widenings.set(code, widening);
    }
    return widening;
  }
}
