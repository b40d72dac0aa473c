import { type Call, describeData } from "../../core/call";
import { BuncclError } from "../../core/error";
import { complete, type Operation, progress, type Steps } from "../../core/operation";
import type { ControlPlane } from "../../job/control/control-plane";
import { INLINE_BODY_BYTES, type LinkKind, NetworkLink } from "../../job/control/links";
import { LINGER_MS, type MachineSteps } from "../../job/control/machine-steps";
import type { WaitInfo } from "../../job/health/watchdog";
import type { MpiPeer } from "../../mpi/handle";
import { BACK_SHAPE, Channel } from "../shm/channel";
import type { ShmLayout } from "../shm/layout";
import type { HostChannel } from "../transport";
import { type ControlChannel, type ControlMessage, LinkControlChannel } from "./control-channel";

/** Long enough for one more look at what a rank on this machine did before it closed. */
const LAST_LOOK_MS = 1;

/** This rank's end of the way from one rank to another: its transfer under way, and control messages in both directions. */
export class PeerConnection implements WaitInfo {
  readonly peer: number;
  readonly sends: boolean;
  /** The ring from the sender to the receiver, if they are on one machine. */
  readonly ring: Channel | undefined;
  readonly slack = 0;
  readonly hint: string;
  mpi: MpiPeer | undefined;
  /** The transfer under way. */
  call!: Call;
  /** Whether the peer may be counting on this end to finish that transfer. */
  isEngaged = false;
  readonly #rank: number;
  readonly #machines: MachineSteps | undefined;
  /** The way from the sender to the receiver, if their control messages go through a network. */
  readonly #link: NetworkLink | undefined;
  #linger = 0;
  readonly #outgoing: ControlChannel;
  readonly #incoming: ControlChannel;
  /** It is undefined while data goes through the ring. */
  #waitingFor: "room" | "message" | "peer" | "gpu" | undefined;

  constructor({ members, machines, ring: { shared } }: ControlPlane, layout: ShmLayout, peer: number, sends: boolean) {
    const localPeer = members.localRankOf(peer);
    const [sender, receiver] = sends ? [shared.rank, localPeer] : [localPeer, shared.rank];
    const inMemory = (offset: number, shape = layout.forwardShape): Channel =>
      new Channel(shared, receiver, offset, shape, localPeer);
    const linked = (kind: LinkKind): ControlChannel => new LinkControlChannel(machines!.links.to(peer, kind));
    this.ring = localPeer < 0 ? undefined : inMemory(layout.forwardFrom(sender));
    const forward = this.ring ?? linked("forward");
    const back = this.ring ? inMemory(layout.backTo(sender), BACK_SHAPE) : linked("back");
    [this.#outgoing, this.#incoming] = sends ? [forward, back] : [back, forward];
    this.peer = peer;
    this.sends = sends;
    this.hint = sends ? "A send may wait for its recv, so ranks that send to each other need sendRecv or group. " : "";
    this.#rank = members.rank;
    this.#machines = this.ring ? undefined : machines;
    const link = this.#machines?.links.to(peer, "forward");
    this.#link = link instanceof NetworkLink ? link : undefined;
  }

  get linger(): number {
    const isOwed = this.#waitingFor === "message" && this.#machines?.isOwed(this.peer, this.sends ? "back" : "forward");
    return isOwed ? LINGER_MS : this.#linger;
  }

  /** A whole transfer of host bytes, if they are few enough to go with its announcement. */
  carry(address: number): Operation | undefined {
    const [link, { code, count, bytes }] = [this.#link, this.call];
    if (!link || bytes > INLINE_BODY_BYTES) return undefined;
    this.#wait(this.sends ? "peer" : "message");
    if (this.sends) {
      link.putInline(code, count, address, bytes);
      return { advance: () => link.isFlushed() };
    }
    const advance = (): boolean => {
      if (!link.arrived()) return false;
      if (link.code !== code || link.count !== count) throw this.mismatch(link);
      link.takeInline(address);
      return true;
    };
    return { advance };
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

  /** Starts a transfer that does not go straight through the ring: the receiver checks that it expects the same. */
  *announce(): Steps {
    if (this.sends) this.isEngaged = true;
    yield* this.sends ? this.sendControl(null) : this.receiveControl();
    this.isEngaged = true;
  }

  *sendControl(body: unknown): Steps {
    this.#waitingFor = "room";
    while (!this.#outgoing.hasRoom()) yield;
    this.#outgoing.put({ code: this.call.code, count: this.call.count, body });
    this.#wait("peer", LINGER_MS);
    while (!this.#outgoing.isFlushed()) yield;
    this.#wait("gpu");
    progress.count++;
  }

  *receiveControl<T>(): Steps<T> {
    this.#waitingFor = "message";
    while (!this.#incoming.arrived()) yield;
    this.#waitingFor = "gpu";
    progress.count++;
    const { code, count } = this.#incoming;
    if (code !== this.call.code || count !== this.call.count) throw this.mismatch({ code, count });
    return this.#incoming.take() as T;
  }

  /** Waits for something that the peer does, and does before it closes. */
  *until(isDone: () => boolean): Steps {
    this.#wait("peer", LAST_LOOK_MS);
    while (!isDone()) yield;
    this.#wait("gpu");
    progress.count++;
  }

  /** Sends or receives host bytes. With an `owner` they are scratch memory, which the channel may keep after a failure. */
  *move(channel: HostChannel, address: number, bytes: number, owner?: unknown): Steps {
    this.#wait(channel.usesRing ? undefined : "peer", channel.linger);
    if (owner && channel.moveScratch) yield* channel.moveScratch(address, bytes, owner);
    else yield* complete(channel.move(address, bytes), channel.poll);
    this.#wait("gpu");
  }

  begin(call: Call): void {
    this.call = call;
    this.isEngaged = false;
    this.#wait(undefined);
  }

  /** For a sender that has run ahead: the mismatch that its receiver is about to find, if that is known. */
  refusal(): BuncclError | undefined {
    const found = this.sends ? this.ring?.unwanted() : undefined;
    return found && this.mismatch(found.sent, found.wanted, this.#rank, this.peer);
  }

  mismatch(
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

  #wait(what: "message" | "peer" | "gpu" | undefined, linger = 0): void {
    this.#waitingFor = what;
    this.#linger = linger;
  }
}
