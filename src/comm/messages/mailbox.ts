import { BuncclError, show, usageError } from "../../core/error";
import { progress } from "../../core/operation";
import { formatBytes, MiB } from "../../core/size";
import type { ControlPlane } from "../../job/control/control-plane";
import { peerLostError, timeoutError } from "../../job/health/failure";
import type { Job } from "../../job/job";
import { RemoteInlet, RemoteOutlet } from "../../transport/messages/remote";
import type { Rings } from "../../transport/messages/rings";
import type { CommContext } from "../rank/context";
import type { Tagged } from "./codec";
import { Peer, Receive, Send, type Waiter } from "./peer";
import type { Held } from "./unclaimed";

/** A receiver looks past this much of a sender's messages for the one that it wants. */
const UNCLAIMED_BYTES = 64 * MiB;
/** How many messages are read from one rank before other work gets a turn. */
const TURN_MESSAGES = 256;
const CLOSED = "closed its communicator or exited";

/**
 * Matches one communicator's messages with its receives. It takes no part in the communicator's failure: the loss of a
 * rank, or a deadline, ends only the calls concerned. Nothing here waits.
 */
export class Mailbox {
  readonly peers: readonly Peer[];
  /** The ranks whose loss has been thrown, and which the script has not gone on without yet. */
  readonly #lost: number[] = [];
  readonly #job: Job;
  readonly #control: ControlPlane;
  /** In the order made. */
  readonly #receives: Receive[] = [];
  readonly #sendingTo = new Set<Peer>();
  #fromAny = 0;
  #hasNew = false;
  /** Whose messages are read first, so that all get their turns. */
  #cursor = 0;

  constructor({ job, control, hasUcx }: CommContext, rings: Rings) {
    const { members, oob, commId } = control;
    this.#job = job;
    this.#control = control;
    const wire = hasUcx ? job.ucx.wireOf(commId, members) : undefined;
    this.peers = members.jobRanks.map((jobRank, rank) => {
      const local = members.localRankOf(rank);
      if (local >= 0) return new Peer(rank, rings.to(local), rings.from(local));
      const remote = () => ({
        oob: oob!,
        jobRank,
        rank,
        network: wire && job.ucx.networkOf(commId, members, wire),
      });
      return new Peer(rank, new RemoteOutlet(remote()), new RemoteInlet(remote()));
    });
  }

  get isPending(): boolean {
    return this.#receives.length > 0 || this.#sendingTo.size > 0;
  }

  /** Whether it has to be polled, as nothing would wake this rank. */
  get isBusy(): boolean {
    return this.#control.oob !== undefined && this.peers.some((peer) => peer.end === undefined && peer.isBusy);
  }

  /** Sends what there is room for. */
  addSend(send: Send): void {
    const { peer } = send;
    this.#excuseLost();
    // A rank that only sends would never hear of an end on another machine.
    if (peer.outlet instanceof RemoteOutlet) this.#control.oob!.collect();
    if (peer.end === undefined && this.#endOf(peer) !== undefined) this.#noteEnds();
    if (peer.end !== undefined) throw this.#lossOf(peer, send);
    send.isDone = peer.sends.length === 0 && send.writer.advance(peer.outlet);
    if (send.isDone) return;
    send.writer.hold();
    peer.sends.push(send);
    this.#sendingTo.add(peer);
  }

  /** It takes no message until `advance`. */
  addReceive(receive: Receive): void {
    this.#excuseLost();
    this.#receives.push(receive);
    this.#count(receive, 1);
    this.#hasNew = true;
  }

  /** Does what can be done, and returns whether anything moved. */
  advance(): boolean {
    const { peers } = this;
    const before = progress.count;
    if (this.#hasNew) this.#matchNew();
    if (this.isPending) this.#control.oob?.collect();
    if (this.#sendingTo.size > 0) for (const peer of this.#sendingTo) this.#write(peer);
    for (
      let i = 0, at = this.#cursor;
      i < peers.length && this.isPending;
      i++, at = at + 1 < peers.length ? at + 1 : 0
    ) {
      const peer = peers[at]!;
      for (let n = 0; n < TURN_MESSAGES && this.#wants(peer) && this.#read(peer); n++);
    }
    return progress.count !== before;
  }

  /** Ends the calls that have lost their peer, or have waited too long. */
  inspect(): void {
    const { watchdog } = this.#control;
    this.#noteEnds();
    // What came while the script was busy is in time.
    if (this.#waiters.some(({ waited, timeout }) => waited > timeout)) this.advance();
    for (const waiter of this.#waiters) {
      if (waiter instanceof Receive && waiter.isNew) continue;
      const { peer, waited, timeout } = waiter;
      const awaited = peer ? [peer.rank] : [];
      if (waited > timeout) {
        const named = awaited.map((rank) => watchdog.nameOf(rank));
        this.fail(waiter, timeoutError(named, timeout, this.#describe(waiter), this.#hintFor(waiter)));
      } else if (!waiter.onDone) {
        this.#checkCanFinish(waiter);
      }
      if (!waiter.isDone)
        watchdog.mention(awaited, { describe: () => this.#describe(waiter), slack: 0 }, waited, timeout);
    }
  }

  fail(waiter: Waiter<unknown>, error: unknown): void {
    if (waiter.isDone) return;
    waiter.error = error;
    waiter.hasFailed = true;
    this.#finish(waiter);
  }

  close(error: BuncclError): void {
    for (const waiter of this.#waiters) this.fail(waiter, error);
    for (const peer of this.peers) peer.close();
  }

  get #waiters(): Waiter<unknown>[] {
    return [...this.#receives, ...this.#sendingTo.values().flatMap(({ sends }) => sends)];
  }

  /** A sender that is held back reads too, so that two ranks can send each other long values before they receive. */
  #wants({ receives, unclaimed, end }: Peer): boolean {
    return (
      receives + this.#fromAny + this.#sendingTo.size > 0 && unclaimed.bytes < UNCLAIMED_BYTES && end === undefined
    );
  }

  #write({ sends, outlet }: Peer): void {
    const before = progress.count;
    for (let send = sends[0]; send; send = sends[0]) {
      try {
        if (!send.writer.advance(outlet)) break;
        this.#finish(send);
      } catch (error) {
        this.fail(send, error);
      }
    }
    if (progress.count !== before) for (const send of sends) send.noteProgress();
  }

  /** Returns whether a whole message has come. */
  #read(peer: Peer): boolean {
    const before = progress.count;
    let tagged: Tagged | undefined;
    try {
      tagged = peer.reader.read();
    } catch (cause) {
      const message = `A message from rank ${this.#nameOf(peer)} cannot be read: ${(cause as Error).message}`;
      for (const receive of this.#receivesFrom(peer))
        this.fail(receive, new BuncclError("unavailable", message, { cause }));
    }
    if (tagged) this.#deliver(peer, tagged);
    else if (progress.count !== before)
      for (const receive of this.#receivesFrom(peer)) if (receive.takes(peer.reader.tag)) receive.noteProgress();
    return tagged !== undefined;
  }

  #receivesFrom(peer: Peer): Receive[] {
    return this.#receives.filter((receive) => (receive.peer ?? peer) === peer);
  }

  #deliver(peer: Peer, [tag, value]: Tagged): void {
    const message = { value, from: peer.rank, tag: tag ?? 0 };
    for (const receive of this.#receives) {
      if (receive.isNew || (receive.peer ?? peer) !== peer || !receive.takes(tag)) continue;
      this.#cursor = (peer.rank + 1) % this.peers.length;
      receive.result = message;
      this.#finish(receive);
      return;
    }
    peer.heldFor(tag).add(message, peer.reader.bytes);
  }

  #matchNew(): void {
    this.#hasNew = false;
    for (let i = 0; i < this.#receives.length; ) {
      const receive = this.#receives[i]!;
      if (receive.isNew) this.#match(receive);
      if (!receive.isDone) i++;
    }
  }

  /** A rank's death is told once its last matching message has been taken, and before any other rank's message. */
  #match(receive: Receive): void {
    const { peer: named, tag } = receive;
    let oldest: Held | undefined;
    let ended = 0;
    receive.isNew = false;
    for (let rank = named?.rank ?? 0, last = named?.rank ?? this.peers.length - 1; rank <= last; rank++) {
      const peer = this.peers[rank]!;
      const held = peer.heldFor(tag).find(tag ?? undefined);
      if (held && held.order < (oldest?.order ?? Number.POSITIVE_INFINITY)) oldest = held;
      if (held || peer.end === undefined) continue;
      ended++;
      if (!named && (!peer.hasDied || peer.isReported || receive.isNote)) continue;
      peer.isReported ||= !named;
      this.fail(receive, this.#lossOf(peer, receive));
      return;
    }
    if (oldest) {
      receive.result = this.peers[oldest.message.from]!.heldFor(tag).remove(oldest);
      this.#finish(receive);
    } else if (ended > 0 && ended === this.peers.length - 1 && !this.#hasMailFromSelf()) {
      const message = `No rank is left to send anything to ${this.#describe(receive)}: all the others have closed or ended. `;
      this.fail(receive, new BuncclError("peer-lost", (message + (this.#tagHint(receive) ?? "")).trim()));
    }
  }

  #hasMailFromSelf(): boolean {
    const own = this.peers[this.#control.members.rank]!;
    return own.sends.length > 0 || own.reader.inlet.next() !== 0;
  }

  /** The end of a rank is heard of only after all that it sent. */
  #noteEnds(): void {
    this.#control.oob?.collect();
    for (const peer of this.peers) {
      const end = peer.hasDied ? undefined : this.#endOf(peer);
      if (end === undefined || end === peer.end) continue;
      while (peer.end === undefined && peer.reader.inlet.next() !== 0) {
        const before = progress.count;
        if (!this.#read(peer) && progress.count === before) break;
      }
      // It may have taken a long message whole, and said so just before it left.
      if (peer.sends[0]?.writer.isSent(peer.outlet)) this.#finish(peer.sends[0]);
      peer.end = end;
      peer.hasDied = end !== CLOSED;
      peer.close();
      for (const send of [...peer.sends]) this.fail(send, this.#lossOf(peer, send));
      for (const receive of this.#receives) receive.isNew = this.#hasNew = true;
    }
  }

  #endOf({ rank }: Peer): string | undefined {
    const { members, watchdog } = this.#control;
    if (rank === members.rank) return undefined;
    const exitReason = this.#job.exitReasonOf(members.jobRanks[rank]!);
    if (!watchdog.hasClosed(rank)) return exitReason;
    return this.#job.hasExitedBadly(members.jobRanks[rank]!) ? "exited with an error" : CLOSED;
  }

  /** While a call blocks, nothing else of this rank's can send it a message, or make room for one. */
  #checkCanFinish(waiter: Waiter<unknown>): void {
    const own = this.peers[this.#control.members.rank]!;
    const isFull = ({ unclaimed }: Peer): boolean => unclaimed.bytes >= UNCLAIMED_BYTES;
    const isSpent = (peer: Peer): boolean =>
      isFull(peer) || peer.end !== undefined || (peer === own && !this.#hasMailFromSelf());
    const peers = waiter.peer ? [waiter.peer] : this.peers;
    if (waiter instanceof Send ? waiter.peer !== own || !isFull(own) : !peers.every(isSpent)) return;
    if (waiter instanceof Receive && peers.some((peer) => peer.end !== undefined) && !peers.some(isFull)) {
      waiter.isNew = this.#hasNew = true;
      return;
    }
    const reason = this.#fullHint(peers) ?? "Only this rank could send such a message, and it has not. ";
    this.fail(waiter, usageError(`${this.#describe(waiter)} would wait for ever. ${reason.trim()}`));
  }

  #hintFor(waiter: Waiter<unknown>): string {
    if (waiter instanceof Send) return "That rank has yet to receive the earlier messages, or to begin on this one. ";
    return (
      this.#fullHint(waiter.peer ? [waiter.peer] : this.peers) ??
      this.#tagHint(waiter) ??
      "To wait while the peers live, pass { timeout: Infinity }. "
    );
  }

  /** A tag that is spelt in two ways looks like a message that never came. */
  #tagHint(waiter: Waiter<unknown>): string | undefined {
    if (waiter instanceof Send || waiter.isNote) return undefined;
    const peer = (waiter.peer ? [waiter.peer] : this.peers).find(({ unclaimed }) => unclaimed.bytes > 0);
    const tag = peer?.unclaimed.find(undefined)?.message.tag;
    return (
      peer && `Rank ${this.#nameOf(peer)} has sent a message with the tag ${show(tag)}, which nobody has received. `
    );
  }

  #fullHint(peers: readonly Peer[]): string | undefined {
    const full = peers.find(({ unclaimed }) => unclaimed.bytes >= UNCLAIMED_BYTES);
    return (
      full &&
      `Rank ${this.#nameOf(full)} is held back by ${formatBytes(UNCLAIMED_BYTES)} of its messages that nobody has received. Receive those first. `
    );
  }

  #lossOf(peer: Peer, waiter: Waiter<unknown>): BuncclError {
    const jobRank = this.#control.members.jobRanks[peer.rank]!;
    if (!waiter.isNote) {
      if (peer.hasDied) this.#job.noteFailure(jobRank);
      else this.#job.blame(jobRank);
      if (!this.#lost.includes(jobRank)) this.#lost.push(jobRank);
    }
    return peerLostError(this.#nameOf(peer), peer.end!, this.#describe(waiter), this.#tagHint(waiter));
  }

  /** A script that makes another call has gone on without them, as it would by `shrink()`. */
  #excuseLost(): void {
    if (this.#lost.length > 0) this.#job.excuse(this.#lost.splice(0));
  }

  #finish(waiter: Waiter<unknown>): void {
    if (waiter instanceof Send) {
      remove(waiter.peer.sends, waiter);
      if (waiter.peer.sends.length === 0) this.#sendingTo.delete(waiter.peer);
    } else {
      remove(this.#receives, waiter);
      this.#count(waiter, -1);
    }
    waiter.isDone = true;
    progress.count++;
    waiter.onDone?.();
  }

  #count({ peer }: Waiter<unknown>, change: number): void {
    if (peer) peer.receives += change;
    else this.#fromAny += change;
  }

  #nameOf({ rank }: Peer): number {
    return this.#control.watchdog.nameOf(rank);
  }

  #describe(waiter: Waiter<unknown>): string {
    const { peer } = waiter;
    const own = this.#control.watchdog.nameOf(this.#control.members.rank);
    if (waiter instanceof Send) return `rank ${own}'s sendValue(to ${this.#nameOf(waiter.peer)})`;
    const { tag } = waiter as Receive;
    return `rank ${own}'s recvValue(from ${peer ? this.#nameOf(peer) : "any rank"}${tag === undefined ? "" : `, tag ${show(tag)}`})`;
  }
}

function remove(list: unknown[], item: unknown): void {
  if (list.length === 1) list.pop();
  else if (list[0] === item) list.shift();
  else list.splice(list.indexOf(item), 1);
}
