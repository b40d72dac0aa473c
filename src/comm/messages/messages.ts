import { noFTL } from "bun:jsc";
import { LIBC, libc } from "../../../ffi/libc";
import { checkOptionNames, checkRank } from "../../core/arguments";
import { timeoutOption } from "../../core/environment";
import { attempt, callSite, show, thrownAt, usageError } from "../../core/error";
import { isTurnDue, noteTurn, turnIfDue } from "../../core/event-loop";
import { Alarm } from "../../host/alarm";
import { hasSignal, heedSignals, heedSignalsBefore } from "../../host/signals";
import { dozeFor, nap, pollAfter, sleepOn, yieldCpu } from "../../host/wait";
import type { ControlPlane } from "../../job/control/control-plane";
import { closedError } from "../../job/health/failure";
import { DORMANT_MS, hasQueuedOps, heedSignalsInCall, idleHooks, progressAll } from "../../job/progress";
import { Rings } from "../../transport/messages/rings";
import type { CommContext } from "../rank/context";
import type { AsyncRecvValueOptions, RecvValueOptions, SendValueOptions } from "../types";
import type { Tag } from "./codec";
import { FrameWriter } from "./frames";
import { Mailbox } from "./mailbox";
import { type Peer, Receive, Send, type Waiter } from "./peer";
import type { Message } from "./unclaimed";

const SEND_OPTIONS = ["tag", "timeout"];
const RECEIVE_OPTIONS = ["from", "tag", "timeout"];
const ASYNC_RECEIVE_OPTIONS = [...RECEIVE_OPTIONS, "signal"];

const NOTE_MS = 5000;
/** How often calls look at their peers and deadlines. */
const INSPECT_MS = 1;
/** How long asynchronous calls are polled before an alarm takes over, and how long they may keep the event loop waiting. */
const [POLLED_MS, TURN_MS] = [0.5, 0.05];

/** A communicator's `sendValue` and `recvValue`: their arguments, and their waits, which sleep until a peer writes. */
export class Messages implements Disposable {
  readonly #control: ControlPlane;
  readonly #rings: Rings;
  readonly #mailbox: Mailbox;
  /** It is readable when another machine may have sent something. */
  readonly #socket: number | undefined;
  /** They wake the event loop. */
  #alarms: Alarm[] = [];
  #timer: Timer | undefined;
  #isTurnComing = false;
  #isClosed = false;
  #isBlocking = false;
  #inspectedAt = 0;
  #movedAt = 0;

  constructor(context: CommContext) {
    const { shared } = context.control.ring;
    const { oob } = context.control;
    this.#control = context.control;
    this.#rings = new Rings(context.ringsAddress, shared.rank, shared.size);
    this.#mailbox = new Mailbox(context, this.#rings);
    this.#socket = oob && context.job.rendezvous?.fd;
    // Another communicator's call may be the one to read the socket.
    if (oob) oob.onMessage = () => this.#timer && this.#wake();
    idleHooks.add(this.#whileIdle);
    // What is done while a message is on its way gains nothing from the JIT's last tier.
    const { inspect, addReceive } = this.#mailbox;
    for (const method of [
      this.receive,
      this.#startReceive,
      this.#block,
      this.#advance,
      this.#rest,
      inspect,
      addReceive,
    ])
      noFTL(method);
  }

  send(value: unknown, to: number | null, options: SendValueOptions | undefined): void {
    if (hasSignal()) heedSignals();
    const send = this.#startSend(value, to, options);
    if (send && !send.isDone) this.#block(send);
    this.#flushLater();
  }

  sendAsync(value: unknown, to: number | null, options: SendValueOptions | undefined): Promise<void> {
    const send = this.#startSend(value, to, options);
    this.#flushLater();
    if (!send || send.isDone) return turnIfDue() ?? Promise.resolve();
    try {
      send.writer.keep();
    } catch (error) {
      this.#mailbox.fail(send, error);
      throw error;
    }
    return this.#promise(send, undefined, true);
  }

  receive(options: RecvValueOptions | undefined): Message {
    if (hasSignal()) heedSignals();
    return this.#block(this.#startReceive(options, RECEIVE_OPTIONS));
  }

  /** It takes its message in the same instant as it resolves, so an abort never loses one. */
  receiveAsync(options: AsyncRecvValueOptions | undefined): Promise<Message> {
    const signal = options?.signal;
    if (signal !== undefined && !(signal instanceof AbortSignal))
      throw usageError(`signal must be an AbortSignal, but got ${show(signal)}.`);
    signal?.throwIfAborted();
    return this.#promise(this.#startReceive(options, ASYNC_RECEIVE_OPTIONS), signal, isTurnDue());
  }

  /** Sends a note to some ranks at once, and then gives those that come from any, for as long as they come promptly. */
  swapNotes(note: unknown, ranks: readonly number[]): IteratorObject<Message> {
    const run = <T>(waiter: Waiter<T>, add: () => void): T | undefined =>
      attempt(() => {
        waiter.isNote = true;
        add();
        return this.#block(waiter);
      });
    for (const rank of ranks) {
      const send = new Send(this.#peer("to", rank), new FrameWriter(null, note), NOTE_MS);
      run(send, () => this.#mailbox.addSend(send));
    }
    const next = (): IteratorResult<Message> => {
      const receive = new Receive(undefined, null, NOTE_MS);
      const value = ranks.length > 0 ? run(receive, () => this.#mailbox.addReceive(receive)) : undefined;
      return value ? { value } : { done: true, value };
    };
    return Iterator.from({ next });
  }

  [Symbol.dispose](): void {
    this.#isClosed = true;
    idleHooks.delete(this.#whileIdle);
    this.#disarm();
    this.#mailbox.close(closedError());
  }

  #startSend(value: unknown, to: number | null, options: SendValueOptions | undefined): Send | undefined {
    checkOptionNames(options, SEND_OPTIONS);
    const [tag, timeout] = [checkTag(options?.tag) ?? 0, this.#timeoutOf(options)];
    if (to === null) return undefined;
    const send = new Send(this.#peer("to", to), new FrameWriter(tag, value), timeout);
    this.#mailbox.addSend(send);
    return send;
  }

  #startReceive(options: RecvValueOptions | undefined, known: readonly string[]): Receive {
    checkOptionNames(options, known);
    const peer = options?.from === undefined ? undefined : this.#peer("from", options.from);
    const receive = new Receive(peer, checkTag(options?.tag), this.#timeoutOf(options));
    this.#mailbox.addReceive(receive);
    return receive;
  }

  #peer(role: string, rank: number): Peer {
    const { peers } = this.#mailbox;
    return peers[checkRank(role, rank, peers.length)]!;
  }

  #timeoutOf(options: RecvValueOptions | undefined): number {
    return timeoutOption(options) ?? this.#control.watchdog.timeout;
  }

  /** Returns the milliseconds for which nothing has moved. A rank that always has messages must hear of a death too. */
  #advance(): number {
    const now = performance.now();
    if (now - this.#inspectedAt > INSPECT_MS) {
      this.#inspectedAt = now;
      this.#mailbox.inspect();
    }
    if (this.#mailbox.advance()) this.#movedAt = now;
    return now - this.#movedAt;
  }

  #block<T>(waiter: Waiter<T>): T {
    const { shared } = this.#control.ring;
    this.#movedAt = performance.now();
    this.#isBlocking = true;
    try {
      for (let idle = this.#advance(); !waiter.isDone; idle = this.#advance()) {
        for (let spin = 0; spin < shared.spins && !this.#control.oob && !this.#mailbox.advance(); spin++);
        if (waiter.isDone) break;
        this.#rest(idle, waiter);
      }
    } catch (error) {
      this.#mailbox.fail(waiter, error);
      throw error;
    } finally {
      this.#isBlocking = false;
    }
    if (!waiter.hasFailed) return waiter.result as T;
    heedSignalsBefore(waiter.error);
    throw waiter.error;
  }

  #rest(idle: number, { peer }: Waiter<unknown>): void {
    const { ring, members } = this.#control;
    const othersIdle = hasQueuedOps() ? progressAll() : undefined;
    heedSignalsInCall();
    if (othersIdle === 0 || 1000 * idle <= ring.shared.awakeMicroseconds) {
      ring.shared.keepApartFrom(
        peer ? members.localRankOf(peer.rank) : ring.shared.size === 2 ? 1 - ring.shared.rank : -1,
      );
      yieldCpu();
      return;
    }
    for (const hook of idleHooks) hook();
    const hasOthers = hasQueuedOps() || pending.size > Number(pending.has(this));
    if (!this.#arm()) return;
    if (this.#isDeaf(hasOthers) && idle < DORMANT_MS) nap();
    else this.#sleep(this.#isDeaf(hasOthers) ? pollAfter(idle) : dozeFor(idle));
  }

  #sleep(milliseconds: number): void {
    const { doorbell } = this.#rings;
    if (this.#socket === undefined || this.#control.oob!.transport.outage) {
      sleepOn(doorbell, 1, milliseconds);
      return;
    }
    using alarm = this.#control.ring.shared.size > 1 ? Alarm.onWord(doorbell, 1) : undefined;
    libc.raw.poll(Int32Array.of(this.#socket, LIBC.POLLIN, alarm?.fd ?? -1, LIBC.POLLIN), 2, Math.ceil(milliseconds));
  }

  /** Whether something may come that would not wake this rank. */
  #isDeaf(hasOthers: boolean): boolean {
    return hasOthers || this.#mailbox.isBusy || (this.#control.oob !== undefined && this.#socket === undefined);
  }

  #promise<T>(waiter: Waiter<T>, signal: AbortSignal | undefined, waitsForTurn: boolean): Promise<T> {
    const { promise, resolve, reject } = Promise.withResolvers<T>();
    const abort = (): void => this.#mailbox.fail(waiter, signal!.reason);
    let site: ReturnType<typeof callSite> | undefined;
    waiter.onDone = () => {
      signal?.removeEventListener("abort", abort);
      if (!this.#mailbox.isPending) this.#disarm();
      if (!waiter.hasFailed) resolve(waiter.result as T);
      else reject(signal?.aborted ? waiter.error : thrownAt(site, waiter.error));
    };
    this.#movedAt = performance.now();
    if (!waitsForTurn) this.#advance();
    if (waiter.isDone) return promise;
    site = callSite();
    signal?.addEventListener("abort", abort);
    this.#wake();
    return promise;
  }

  /** MPI may need polling for a message that it has taken. */
  #flushLater(): void {
    if (this.#control.oob?.transport.isFlushed() === false) this.#wake();
  }

  readonly #wake = (): void => {
    this.#disarm();
    pending.add(this);
    if (!this.#isTurnComing) setImmediate(this.#turn);
    this.#isTurnComing = true;
  };

  readonly #turn = (): void => {
    const mailbox = this.#mailbox;
    this.#isTurnComing = false;
    this.#timer = undefined;
    if (this.#isClosed) return;
    noteTurn();
    let idle = this.#advance();
    for (const end = idle + TURN_MS; idle > 0 && idle < Math.min(end, POLLED_MS); idle = this.#advance()) yieldCpu();
    if (!mailbox.isPending && !mailbox.isBusy) this.#disarm();
    else if (idle < POLLED_MS || !this.#arm() || this.#isTurnComing) this.#wake();
    else this.#doze(idle);
  };

  /** Asks the peers to ring the doorbell, and returns whether there is still nothing to do. */
  #arm(): boolean {
    this.#rings.arm();
    if (!this.#mailbox.advance()) return true;
    this.#movedAt = performance.now();
    return false;
  }

  #doze(idle: number): void {
    if (this.#alarms.length === 0) {
      const hearsOthers = this.#socket !== undefined && !this.#control.oob!.transport.outage;
      const alarms = [Alarm.onWord(this.#rings.doorbell, 1), ...(hearsOthers ? [Alarm.onSocket(this.#socket!)] : [])];
      this.#alarms = alarms.map((alarm) => alarm.listen(this.#wake));
    }
    this.#timer = setTimeout(this.#turn, this.#isDeaf(false) ? pollAfter(idle) : dozeFor(idle));
  }

  #disarm(): void {
    pending.delete(this);
    if (this.#timer) clearTimeout(this.#timer);
    this.#timer = undefined;
    while (this.#alarms.length > 0) this.#alarms.pop()![Symbol.dispose]();
  }

  /** A peer may need these calls to move before it does what another wait of this rank's is for. */
  readonly #whileIdle = (): void => {
    while (!this.#isBlocking && this.#mailbox.isPending && this.#advance() < POLLED_MS) yieldCpu();
  };
}

/** Those that have asynchronous calls. */
const pending = new Set<Messages>();

function checkTag(tag: Tag | undefined): Tag | undefined {
  // Adding zero turns -0 into 0, so that the two are one tag.
  if (typeof tag === "number" && Number.isFinite(tag)) return tag + 0;
  if (tag === undefined || typeof tag === "string") return tag;
  throw usageError(`A tag is a finite number or a string, but got ${show(tag)}.`);
}
