import type { Buffers } from "../../core/bind";
import { type Call, FROM_ROOT, GATHERS, SCANS, SCATTERS, TO_ROOT, UNEVEN } from "../../core/call";
import type { Operation } from "../../core/operation";
import { struct } from "../../host/struct";
import { LEAD } from "../../job/control/step-ring";
import { PipelinedBroadcast } from "./broadcast";
import { PAYLOAD_BYTES, type ShmContext } from "./common";
import { Exchange } from "./exchange";
import { OneShot } from "./one-shot";
import { RankCall } from "./rank-call";
import { Scan } from "./scan";
import { SingleCopyScatter } from "./single-copy";
import { TwoShotAllReduce } from "./two-shot";

const [TWO_SHOT, BROADCAST, EXCHANGE, ONE_SHOT, SCAN, SINGLE_COPY] = [0, 1, 2, 3, 4, 5];

/** A call, and each algorithm that could run it. */
export class Algorithms extends struct({ chosen: "int" }) implements Operation {
  readonly shm: ShmContext;
  readonly call: RankCall;
  readonly oneShot: OneShot;
  readonly scan: Scan;
  /** The buffers of the call under way. Their owner lets go of the arrays. */
  buffers: Buffers | undefined;
  private readonly twoShot: TwoShotAllReduce;
  private readonly broadcast: PipelinedBroadcast;
  private readonly exchange: Exchange;
  private readonly singleCopy: SingleCopyScatter;

  constructor(shm: ShmContext) {
    super();
    this.shm = shm;
    this.call = new RankCall(shm.ring.rank, shm.ring.size);
    this.oneShot = new OneShot(shm, this.call);
    this.scan = new Scan(shm, this.call);
    this.twoShot = new TwoShotAllReduce(shm, this.call);
    this.broadcast = new PipelinedBroadcast(shm, this.call);
    this.exchange = new Exchange(shm, this.call);
    this.singleCopy = new SingleCopyScatter(shm, this.call);
  }

  /** Returns whether the call is for `startShort`. */
  prepare(call: Call, buffers: Buffers): boolean {
    this.call.prepare(call);
    this.call.place(buffers.inputAddress, buffers.outputAddress, call.bytes, 1);
    if (call.traits & SCANS) this.scan.prepare(call);
    else if ((call.flags & UNEVEN) === 0 && call.bytes <= this.oneShot.limit) return true;
    else this.call.prepareLong(call);
    this.buffers = buffers;
    return false;
  }

  startShort(): this {
    this.chosen = ONE_SHOT;
    this.oneShot.start();
    return this;
  }

  startScan(): this {
    this.chosen = SCAN;
    this.scan.start();
    return this;
  }

  start(): this {
    const { call } = this;
    if (call.has(SCANS)) return this.startScan();
    // Rewriting an array that a peer has only read, and not written, costs a pair more than its staging does.
    if (this.shm.ring.size === 2 && call.has(SCATTERS | GATHERS)) this.shm.windows.locateNone();
    if (this.#takesSingleCopy()) {
      this.chosen = SINGLE_COPY;
      this.singleCopy.start();
    } else if (call.has(SCATTERS | GATHERS) || (call.has(TO_ROOT) && this.shm.ring.size <= 3)) {
      // With more than a few senders, a root that combined everything by itself would hold them all up.
      this.chosen = EXCHANGE;
      this.exchange.start();
    } else if (call.has(FROM_ROOT)) {
      this.chosen = BROADCAST;
      this.broadcast.start();
    } else {
      this.chosen = TWO_SHOT;
      this.twoShot.start();
    }
    return this;
  }

  advance(): boolean {
    if (this.chosen === ONE_SHOT) return this.oneShot.advance();
    if (this.chosen === TWO_SHOT) return this.twoShot.advance();
    if (this.chosen === SCAN) return this.scan.advance();
    if (this.chosen === SINGLE_COPY) {
      if (!this.singleCopy.advance()) return false;
      if (this.shm.mayRead) return true;
      this.start();
    }
    return this.chosen === BROADCAST ? this.broadcast.advance() : this.exchange.advance();
  }

  abandon(): void {
    const { chosen, twoShot, call } = this;
    if (chosen === TWO_SHOT && twoShot.mayBeWritten)
      this.shm.windows.withdraw(this.buffers!.output, call.output, call.bytes);
  }

  /** The kernel's copy is slower than ours, so it needs several readers. A root with this much would have to wait for them anyway. */
  #takesSingleCopy(): boolean {
    const { call, shm } = this;
    const isLong = shm.ring.size > 3 && call.bytes * (shm.ring.size - 1) > LEAD * PAYLOAD_BYTES;
    return isLong && call.has(SCATTERS) && call.has(FROM_ROOT) && shm.mayRead;
  }
}
