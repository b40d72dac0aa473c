import { libc } from "../../../ffi/libc";
import { COLLECTIVE, ON_GPU } from "../../core/call";
import { usageError } from "../../core/error";
import { complete, Procedure, type Steps } from "../../core/operation";
import type { TransportChoice, TransportName } from "../../core/transports";
import { DeviceArray, type Stream } from "../../cuda/internal";
import { checkMemoryIsFree, discard } from "../../host/memory";
import { isPutOff } from "../../host/signals";
import { allocateRegion, NOWHERE, type RankSchedule, type Region } from "../../transport/schedule/rank-schedule";
import type { Engine } from "../rank/engine";
import type { Request } from "../rank/request";
import type { ScheduleComm } from "../rank/schedule-comm";
import type { AnyBuffer } from "../types";
import type { ProgramBuffers } from "./buffers";

/** One run's memory. */
export interface Binding {
  readonly timeout?: number | undefined;
  /** In the order of the schedule's buffers. */
  readonly arrays: readonly AnyBuffer[];
  /** An input that is copied first: into the buffer at this position or, if it is that buffer, to somewhere safe. */
  readonly copied?: { readonly from: AnyBuffer; readonly position: number } | undefined;
}

/** Runs one rank's part in a compiled program as a collective of its communicator, and owns its scratch. */
export class ProgramRunner implements Disposable {
  readonly engine: Engine;
  readonly rankSchedule: RankSchedule;
  readonly buffers: ProgramBuffers;
  closed = false;
  readonly #comm: ScheduleComm;
  readonly #number: number;
  readonly #enqueuer: TransportName | undefined;
  #scratch: Region;
  #pending = 0;

  /** `number` is the call that compiled it. It throws if a transport cannot reach a peer. */
  constructor(
    engine: Engine,
    comm: ScheduleComm,
    rankSchedule: RankSchedule,
    buffers: ProgramBuffers,
    transports: readonly TransportChoice[],
    number: number,
  ) {
    this.engine = engine;
    this.rankSchedule = rankSchedule;
    this.buffers = buffers;
    this.#comm = comm;
    this.#number = number;
    this.#enqueuer = buffers.device && comm.enqueuerOf(transports);
    const { rank, phases } = rankSchedule;
    for (const { sender, receiver, transport } of this.#enqueuer ? [] : phases.flatMap(({ tasks }) => tasks))
      if (sender !== receiver) comm.channel(sender + receiver - rank, sender === rank, transport, !!buffers.device);
    this.#scratch = this.#allocate(rankSchedule.scratchBytes);
    engine.dependents.add(this);
  }

  checkOpen(): void {
    if (this.closed) throw usageError("This program was used after it, or its communicator, was closed.");
  }

  run(binding: Binding, stream: Stream | undefined, rankSchedule = this.rankSchedule): void {
    const request = this.#request(binding, stream, rankSchedule);
    for (const array of stream ? request.others : []) (array as DeviceArray).order.collective?.wait();
    this.engine.run(request);
  }

  async start(binding: Binding, stream: Stream | undefined): Promise<void> {
    const request = this.#request(binding, stream, this.rankSchedule);
    request.measureBuffers();
    this.#pending++;
    try {
      await this.engine.start(request);
    } finally {
      this.#pending--;
      if (this.closed) this[Symbol.dispose]();
    }
  }

  /** A run that is pending keeps the scratch until it has finished. */
  [Symbol.dispose](): void {
    this.closed = true;
    this.engine.dependents.delete(this);
    if (this.#pending > 0 || isPutOff(() => this[Symbol.dispose]())) return;
    this.#release(this.#scratch, this.rankSchedule.scratchBytes);
    this.#scratch = this.rankSchedule.scratch = NOWHERE;
  }

  #request(binding: Binding, stream: Stream | undefined, rankSchedule: RankSchedule): Request {
    this.checkOpen();
    const request = this.engine.newRequest();
    request.call.set(COLLECTIVE.run, undefined, this.#number);
    request.timeout = binding.timeout;
    request.others = [...binding.arrays, ...(binding.copied ? [binding.copied.from] : [])];
    if (stream) {
      stream.device.refuseInCapture("A composed program");
      request.call.flags = ON_GPU;
      request.buffers.stream = stream;
    }
    request.operation = new Procedure(this.#steps(request, binding, stream, rankSchedule));
    return request;
  }

  *#steps(
    { call, buffers, others }: Request,
    { arrays, copied }: Binding,
    stream: Stream | undefined,
    rankSchedule: RankSchedule,
  ): Steps {
    const { collectives, context } = this.engine;
    yield* complete(context.control.matchCall());
    if (stream) collectives.orderOnGpu(buffers);
    for (const array of stream ? others : []) (array as DeviceArray).order.startOn(stream!);
    const regions = arrays.map((array): Region => ({ array, address: this.buffers.memory.addressOf(array) }));
    let copy = NOWHERE;
    try {
      if (copied) {
        const { from, position } = copied;
        if (arrays[position] === from) regions[position] = copy = this.#allocate(from.byteLength);
        const [target, source] = [regions[position]!.address, this.buffers.memory.addressOf(from)];
        if (stream) (regions[position]!.array as DeviceArray).order.startOn(stream);
        if (stream) stream.copy(target, source, from.byteLength);
        else libc.raw.memcpy(target, source, from.byteLength);
      }
      [rankSchedule.buffers, rankSchedule.scratch] = [regions, this.#scratch];
      const comm = this.#comm;
      yield* collectives.planned.within(comm, call, comm.run(rankSchedule, stream, this.#enqueuer));
    } finally {
      rankSchedule.buffers = [];
      this.#release(copy, copied?.from.byteLength ?? 0);
    }
  }

  #allocate(bytes: number): Region {
    if (bytes === 0) return NOWHERE;
    const { device } = this.buffers;
    if (!device) checkMemoryIsFree(bytes, "the scratch of this program, which a deeper pipeline would cut down,");
    return allocateRegion(device, bytes);
  }

  #release({ array, address }: Region, bytes: number): void {
    if (array instanceof DeviceArray) array.close();
    else if (array) discard(address, bytes);
  }
}
