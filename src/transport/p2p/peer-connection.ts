import { type Call, describeData } from "../../core/call";
import { BuncclError } from "../../core/error";
import { complete, progress, type Steps } from "../../core/operation";
import { KIND } from "../../job/bootstrap/oob";
import type { ControlPlane } from "../../job/control/control-plane";
import type { WaitInfo } from "../../job/health/watchdog";
import { type MpiHandle, TAG } from "../../mpi/handle";
import { RequestPool, Requests } from "../../mpi/requests";
import { MessageStream } from "../../mpi/stream";
import { BACK_SHAPE, Channel } from "../shm/channel";
import type { ShmContext } from "../shm/common";
import type { ShmLayout } from "../shm/layout";
import { Pipe } from "../shm/pipe";
import { type ControlChannel, type ControlMessage, OobControlChannel } from "./control-channel";

/** How long MPI may still be delivering a message after the other end has closed. */
export const MPI_LINGER_MS = 5000;

/** The pieces of a transfer that MPI has at once. */
const MPI_WINDOW = 4;

/** This rank's end of the way from one rank to another: control messages in both directions, and host bytes in one. */
export class PeerConnection implements WaitInfo {
  readonly peer: number;
  readonly sends: boolean;
  /** Set if host bytes go through shared memory. It compares the calls by itself. */
  readonly pipe: Pipe | undefined;
  readonly slack = 0;
  readonly hint: string;
  /** The transfer under way. */
  call!: Call;
  /** Whether the peer may be counting on this end to finish that transfer. */
  isEngaged = false;
  readonly #rank: number;
  #mpi: { handle: MpiHandle; peer: number; tag: number } | undefined;
  readonly #outgoing: ControlChannel;
  readonly #incoming: ControlChannel;
  readonly #forward: ControlChannel;
  #overMpi: { readonly pool: RequestPool; readonly stream: MessageStream } | undefined;
  #waitingFor: "room" | "message" | "mpi" | "gpu" | undefined;

  /** Host bytes go through `mpi`, if it is given. */
  constructor(
    control: ControlPlane,
    shm: ShmContext,
    layout: ShmLayout,
    peer: number,
    sends: boolean,
    mpi: MpiHandle | undefined,
  ) {
    const { members, oob } = control;
    const { shared } = control.ring;
    const localPeer = members.localRankOf(peer);
    const [sender, receiver] = sends ? [shared.rank, localPeer] : [localPeer, shared.rank];
    let back: ControlChannel;
    if (localPeer < 0) {
      this.#forward = new OobControlChannel(oob!, KIND.forward, members.jobRanks[peer]!);
      back = new OobControlChannel(oob!, KIND.back, members.jobRanks[peer]!);
    } else {
      const channel = new Channel(
        shared,
        shared.addressIn(receiver, layout.forwardFrom(sender)),
        layout.forwardShape,
        localPeer,
      );
      this.#forward = channel;
      back = new Channel(shared, shared.addressIn(receiver, layout.backTo(sender)), BACK_SHAPE, localPeer);
      if (!mpi) this.pipe = new Pipe(shm, channel, sends, (code, count) => this.#mismatch({ code, count }));
    }
    [this.#outgoing, this.#incoming] = sends ? [this.#forward, back] : [back, this.#forward];
    this.peer = peer;
    this.sends = sends;
    this.hint = sends ? "A send may wait for its recv, so ranks that send to each other need sendRecv or group. " : "";
    this.#rank = members.rank;
    if (mpi) this.useMpi(mpi, peer, TAG.transfer);
  }

  /** Host bytes go through `handle` from here on, in which the peer has this number. */
  useMpi(handle: MpiHandle, peer: number, tag: number): void {
    this.#mpi = { handle, peer, tag };
  }

  get carriesHostBytes(): boolean {
    return this.pipe !== undefined || this.#mpi !== undefined;
  }

  get position(): number {
    return this.#forward instanceof Channel ? this.#forward.position : 0;
  }

  get linger(): number {
    return this.#waitingFor === "mpi" ? MPI_LINGER_MS : 0;
  }

  awaited(): number[] {
    if (this.#waitingFor === "gpu") return [];
    const waitingFor = this.#waitingFor ?? (this.sends ? "room" : "message");
    const canGoOn =
      waitingFor === "room" ? this.#outgoing.hasRoom(0) : waitingFor === "message" && this.#incoming.arrived(0);
    return canGoOn ? [] : [this.peer];
  }

  describe(): string {
    const data = describeData(this.call.code, this.call.count);
    return `rank ${this.#rank}'s ${this.sends ? `send(${data}, to ${this.peer})` : `recv(${data}, from ${this.peer})`}`;
  }

  /** Starts a transfer that does not go straight through the pipe: the receiver checks that it expects the same. */
  *announce(): Steps {
    if (this.sends) this.isEngaged = true;
    yield* this.sends ? this.sendControl(null) : this.receiveControl();
    this.isEngaged = true;
  }

  *sendControl(body: unknown): Steps {
    this.#waitingFor = "room";
    while (!this.#outgoing.hasRoom()) yield;
    this.#outgoing.put({ code: this.call.code, count: this.call.count, body });
    this.#waitingFor = "mpi";
    while (!this.#outgoing.isFlushed()) yield;
    this.#waitingFor = "gpu";
    progress.count++;
  }

  *receiveControl<T>(): Steps<T> {
    this.#waitingFor = "message";
    while (!this.#incoming.arrived()) yield;
    this.#waitingFor = "gpu";
    progress.count++;
    const { code, count } = this.#incoming;
    if (code !== this.call.code || count !== this.call.count) throw this.#mismatch({ code, count });
    return this.#incoming.take() as T;
  }

  /** Sends or receives host bytes. They are touched only while the steps run. */
  *move(address: number, bytes: number): Steps {
    this.#waitingFor = this.pipe ? undefined : "mpi";
    yield* this.pipe
      ? complete(this.pipe.start(this.call.code, this.call.count, address, bytes))
      : this.#stream(address, bytes);
    this.#waitingFor = "gpu";
  }

  /** The same for scratch memory, which MPI gets as it is, and may use for good if the steps are abandoned. */
  *moveScratch(address: number, bytes: number, owner: unknown): Steps {
    if (this.pipe) return yield* this.move(address, bytes);
    this.#waitingFor = "mpi";
    const requests = new Requests(owner);
    const { handle, peer, tag } = this.#mpi!;
    yield* handle[this.sends ? "send" : "receive"](requests, address, bytes, peer, tag).wait();
    this.#waitingFor = "gpu";
  }

  *#stream(address: number, bytes: number): Steps {
    if (!this.#overMpi) {
      const pool = new RequestPool();
      const { handle, peer, tag } = this.#mpi!;
      this.#overMpi = { pool, stream: new MessageStream(handle, pool, peer, this.sends, MPI_WINDOW, tag) };
    }
    const { pool, stream } = this.#overMpi;
    const message = stream.move(address, bytes);
    let hasFinished = false;
    try {
      for (pool.poll(); !message.advance(); pool.poll()) yield;
      hasFinished = true;
    } finally {
      if (!hasFinished) for (const each of [message, pool]) each.abandon!();
    }
  }

  begin(call: Call): void {
    this.call = call;
    this.isEngaged = false;
    this.#waitingFor = undefined;
  }

  /** For a sender that has run ahead: the mismatch that its receiver is about to find, if that is known. */
  refusal(): BuncclError | undefined {
    const found = this.sends && this.#forward instanceof Channel ? this.#forward.unwanted() : undefined;
    return found && this.#mismatch(found.sent, found.wanted, this.#rank, this.peer);
  }

  #mismatch(
    sent: ControlMessage,
    wanted: ControlMessage = this.call,
    sender = this.peer,
    receiver = this.#rank,
  ): BuncclError {
    return new BuncclError(
      "mismatch",
      `Rank ${sender} sent ${describeData(sent.code, sent.count)}, but rank ${receiver} expected ` +
        `${describeData(wanted.code, wanted.count)}. Each recv must match the next send from that rank.`,
      { ranks: [this.peer, this.#rank].sort((a, b) => a - b) },
    );
  }
}
