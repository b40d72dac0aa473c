import { BuncclError, note, showRanks } from "../../../core/error";
import { longWait, WaitClock } from "../../../core/wait-clock";
import type { OobTransport } from "../oob";
import { type Rendezvous, showAddress } from "./address";
import { interfaceWith, isLoopback } from "./interfaces";
import { armKillOnLoss } from "./kill-on-loss";
import {
  BODY_BYTES,
  CLIENT_FRAME_BYTES,
  type Claim,
  FrameReader,
  type FromServer,
  frame,
  fromServerSchema,
  isSameProof,
  jobDigest,
  newNonce,
  type PeerInfo,
  PROTOCOL,
  proofOf,
  REFUSAL,
  type ToServer,
} from "./protocol";
import { type Endpoint, PolledSocket, resolveHost } from "./socket";

/** How long one try waits for the server to speak. Tries run side by side, and are repeated until the deadline. */
const GREETING_MS = 3000;
const PARTING_MS = 1000;
/** How often a newcomer asks whether the job has started. */
const RETRY_MS = 50;
/** The resolver blocks for up to this long if its name servers are silent. */
const LOOKUP_MS = 30_000;

/** One connection to the rendezvous. */
export class RendezvousClient implements OobTransport {
  /** Every client's `PeerInfo`, once all have come. */
  peers: readonly PeerInfo[] = [];
  /** An address of this machine that another has talked to, if there is one. */
  provenAddress: string | undefined;
  /** For a newcomer: its number in the job, the rank that has claimed it, and why nobody will. */
  assignedRank: number | undefined;
  claimedBy: number | undefined;
  dismissal: string | undefined;
  /** The answer to `claimNewcomers`, once `receive` has come to it. */
  claimed: readonly number[] | undefined;
  readonly #endpoint: Endpoint;
  readonly #socket: PolledSocket;
  readonly #reader = new FrameReader(fromServerSchema);
  readonly #where: string;
  readonly #timeout: number;
  readonly #exitReasons = new Map<number, string>();
  readonly #unfinished = new Map<number, Uint8Array[]>();

  /**
   * Connects, proves itself, and waits for all of its room. The server may start later than its clients. `check` is
   * called while it waits, and may throw. The error for a refusal has the reason as its `cause`.
   */
  static async join(
    rendezvous: Rendezvous,
    secret: string,
    claim: Claim,
    timeout: number,
    check = (): void => {},
  ): Promise<RendezvousClient> {
    for (const clock = new WaitClock(); ; ) {
      const { client, nonce } = await RendezvousClient.#find(rendezvous, claim, timeout, clock, check);
      let isAdmitted = false;
      try {
        check();
        await client.#prove(secret, claim, nonce, clock);
        isAdmitted = true;
        await client.#awaitOthers(claim, clock, check);
        return client;
      } catch (error) {
        // After a restart, the last attempt's server may still answer, or end halfway through the handshake.
        const { cause } = error as Error;
        const wasLeftOver = cause === REFUSAL.over || (!cause && !isAdmitted && client.#socket.problem);
        client.#socket[Symbol.dispose]();
        if (cause === REFUSAL.early && clock.read() < timeout - RETRY_MS) await Bun.sleep(RETRY_MS);
        else if (!(claim.attempt && wasLeftOver)) throw error;
      }
    }
  }

  static async #find(
    { host, ports, job }: Rendezvous,
    claim: Claim,
    timeout: number,
    clock: WaitClock,
    check: () => void,
  ): Promise<{ client: RendezvousClient; nonce: string }> {
    const problems = new Map<string, string>();
    let found: { client: RendezvousClient; nonce: string } | undefined;

    const failedFor = (time: string): string => {
      const tried = [...Map.groupBy(problems, ([, problem]) => problem)].map(
        ([problem, [first]]) => `${first![0]}: ${problem}`,
      );
      return (
        `${nameOf(claim)} ${time} to reach the rendezvous at ${showAddress(host, ports)} (${tried.join("; ")}). ` +
        "Check that the first machine has started, that this is its address, and that no firewall is in the way."
      );
    };
    // Of a job's many ranks, only the last says that it is still trying.
    let speaks = claim.room !== "rank" || claim.rank === claim.size - 1;

    const keepTrying = async (port: number): Promise<void> => {
      for (let pause = 5; !found && clock.read() < timeout; pause = Math.min(250, 2 * pause)) {
        check();
        let endpoints: Endpoint[] = [];
        try {
          endpoints = resolveHost(host, port);
        } catch (error) {
          problems.set(host, (error as Error).message);
        }
        clock.read(LOOKUP_MS);
        await Promise.all(endpoints.map((endpoint) => tryOnce(endpoint, port)));
        if (!found) await Bun.sleep(pause);
        if (clock.read(pause) < longWait(timeout) || found || !speaks) continue;
        speaks = false;
        note(failedFor(`has been trying for ${Math.round(clock.read() / 1000)} s`));
      }
    };
    const tryOnce = async (endpoint: Endpoint, port: number): Promise<void> => {
      const client = new RendezvousClient(endpoint, showAddress(host, [port]), timeout);
      const from = interfaceWith(client.#socket.localAddress);
      const end = Math.min(timeout, clock.read() + GREETING_MS);
      const head = await client.#nextHead(() => Boolean(found) || clock.read() > end);
      const problem = head ? objectionTo(head, job) : (client.#socket.problem ?? "no answer");
      if (!found && !problem && head?.type === "bunccl") found = { client, nonce: head.nonce };
      else client.#socket[Symbol.dispose]();
      const where = `${showAddress(endpoint.address, [port])}${from ? ` through ${from}` : ""}`;
      if (problem && !(problem === "no answer" && end === timeout && problems.has(where))) problems.set(where, problem);
    };
    await Promise.all(ports.map(keepTrying));
    if (found) return found;
    throw new BuncclError("timeout", failedFor(`tried for ${timeout} ms`), { ranks: claim.room === "rank" ? [0] : [] });
  }

  private constructor(endpoint: Endpoint, where: string, timeout: number) {
    this.#endpoint = endpoint;
    this.#socket = new PolledSocket(endpoint);
    this.#where = where;
    this.#timeout = timeout;
  }

  send(to: readonly number[], message: Uint8Array): void {
    for (let done = 0; done < message.length; done += BODY_BYTES) {
      const more = done + BODY_BYTES < message.length;
      this.#say({ type: "message", to: [...to], more }, message.subarray(done, done + BODY_BYTES));
    }
  }

  isFlushed(): boolean {
    return true;
  }

  receive(): { from: number; message: Uint8Array } | undefined {
    for (let next = this.#next(); next; next = this.#next()) {
      const { head, body } = next;
      if (head.type === "gone") this.#exitReasons.set(head.rank, head.exitReason);
      else if (head.type === "claimed") this.claimed = head.ranks;
      else if (head.type === "claimed-by") this.claimedBy = head.rank;
      else if (head.type === "refused") this.dismissal = head.reason;
      else if (head.type === "called") this.#noteAddress(head.at);
      if (head.type !== "message") continue;
      const pieces = this.#unfinished.getOrInsert(head.from, []);
      pieces.push(body);
      if (head.more) continue;
      this.#unfinished.delete(head.from);
      return { from: head.from, message: Buffer.concat(pieces) };
    }
    return undefined;
  }

  exitReasonOf(rank: number): string | undefined {
    return this.#exitReasons.get(rank);
  }

  get outage(): string | undefined {
    return this.#socket.problem && `was cut off with the rendezvous at ${this.#where} (${this.#socket.problem})`;
  }

  armKillOnLoss(message: string): Disposable {
    return armKillOnLoss(this.#socket.fd, message);
  }

  /** It is readable when `receive` has more. */
  get fd(): number {
    return this.#socket.fd;
  }

  get lostRanks(): number[] {
    return [...this.#exitReasons.keys()];
  }

  /** For a newcomer: it is waiting to be let in. */
  enlist(): void {
    this.claimedBy = undefined;
    this.#say({ type: "enlist" });
  }

  /** Asks for so many of those that wait, or for all. */
  claimNewcomers(count: number | undefined): void {
    this.claimed = undefined;
    this.#say({ type: "claim", count });
  }

  /** For a launcher: one of its ranks has ended. */
  reportEnd(rank: number, exitReason: string): void {
    this.#say({ type: "ended", rank, exitReason });
  }

  /** What is still on its way when it gives up may be lost. */
  leave(isPatient = false): void {
    this.#socket.part(isPatient ? Math.max(PARTING_MS, this.#timeout) : PARTING_MS);
  }

  /** Returns the nonce by which the server knows it. A machine never falls silent to itself. */
  async #openKeepalive(clock: WaitClock): Promise<string | undefined> {
    if (isLoopback(this.#endpoint.address)) return undefined;
    const second = new RendezvousClient(this.#endpoint, this.#where, this.#timeout);
    this.#socket.keepalive = second.#socket;
    const head = await second.#nextHead(() => clock.read() > this.#timeout + GREETING_MS);
    if (head?.type === "bunccl") return head.nonce;
    this.#socket.problem ??= second.#socket.problem ?? "no answer";
    return undefined;
  }

  async #prove(secret: string, claim: Claim, serverNonce: string, clock: WaitClock): Promise<void> {
    const [nonce, keepalive] = [newNonce(), await this.#openKeepalive(clock)];
    this.#say({ type: "join", claim, nonce, keepalive, proof: proofOf(secret, "client", serverNonce, nonce, claim) });
    const head = await this.#nextHead(() => clock.read() > this.#timeout + GREETING_MS);
    if (head?.type === "welcome" && isSameProof(head.proof, proofOf(secret, "server", serverNonce, nonce, claim))) {
      this.#reader.limit = CLIENT_FRAME_BYTES;
      return;
    }
    const reason =
      head?.type === "refused" ? head.reason : head ? "it does not hold the job's secret" : this.#socket.problem;
    throw this.#refusal(claim, reason ?? "no answer", head !== undefined);
  }

  #refusal(claim: Claim, reason: string, wasAnswered = true): BuncclError {
    const message = `${nameOf(claim)} cannot join the rendezvous at ${this.#where}: ${reason}.`;
    return new BuncclError("unavailable", message, wasAnswered ? { cause: reason } : {});
  }

  async #awaitOthers(claim: Claim, clock: WaitClock, check: () => void): Promise<void> {
    const { room } = claim;
    const named = (ranks: number[]): string => showRanks(ranks).replace("rank", room);
    const details = (ranks: number[]): { ranks: number[] } => ({ ranks: room === "rank" ? ranks : [] });
    const where = `at the rendezvous at ${this.#where}`;
    const waitUntil = async (end: number): Promise<FromServer | undefined> => {
      const head = await this.#nextHead(() => {
        check();
        return clock.read() > end;
      });
      if (head) return head;
      this.#say({ type: "ask-missing" });
      return await this.#nextHead(() => clock.read() > this.#timeout + GREETING_MS);
    };
    const speaks = room !== "newcomer" && claim.rank === 0;
    let head = await waitUntil(speaks ? longWait(this.#timeout) : this.#timeout);
    if (speaks && head?.type === "missing") {
      const wait = `has been waiting ${Math.round(clock.read() / 1000)} s for ${named(head.ranks)} ${where}`;
      note(`${nameOf(claim)} ${wait}. Each needs that address and the job's secret.`);
      head = await waitUntil(this.#timeout);
    }
    if (head?.type === "start" || head?.type === "admitted") {
      if (head.type === "start") this.peers = head.peers;
      else this.assignedRank = head.rank;
      this.#noteAddress(head.calledAt);
      return;
    }
    if (head?.type === "refused") throw this.#refusal(claim, head.reason);
    if (head?.type === "gone") {
      const message = `Lost ${named([head.rank])}: it ${head.exitReason} while others waited for it ${where}. Look at its output for the cause.`;
      throw new BuncclError("peer-lost", message, details([head.rank]));
    }
    if (head?.type === "missing") {
      const message = `Waited ${this.#timeout} ms for ${named(head.ranks)} ${where}. If that much delay is normal, raise BUNCCL_TIMEOUT.`;
      throw new BuncclError("timeout", message, details(head.ranks));
    }
    throw new BuncclError(
      "peer-lost",
      `Lost ${named([0])}: it ${this.outage ?? `stopped answering ${where}`}.`,
      details([0]),
    );
  }

  #noteAddress(calledAt: string | undefined): void {
    const address = calledAt && interfaceWith(calledAt) ? calledAt : this.#socket.localAddress;
    this.provenAddress = isLoopback(address) ? undefined : address;
  }

  #say(head: ToServer, body?: Uint8Array): void {
    this.#socket.write(frame(head, body), this.#timeout);
  }

  #next(): { head: FromServer; body: Uint8Array } | undefined {
    try {
      for (;;) {
        const next = this.#reader.next();
        const chunk = next ? undefined : this.#socket.read();
        if (!chunk) return next;
        this.#reader.push(chunk);
      }
    } catch {
      this.#socket.problem ??= "it does not speak bunccl's protocol";
      return undefined;
    }
  }

  async #nextHead(givesUp: () => boolean): Promise<FromServer | undefined> {
    for (;;) {
      const next = this.#next();
      if (next || this.#socket.problem || givesUp()) return next?.head;
      await Bun.sleep(1);
    }
  }
}

function objectionTo(head: FromServer, job: string): string | undefined {
  if (head.type !== "bunccl" || head.protocol !== PROTOCOL) return "it runs another version of bunccl";
  return head.job === jobDigest(job) ? undefined : "it belongs to another job";
}

function nameOf({ room, rank }: Claim): string {
  return room === "newcomer" ? "A newcomer" : `${room === "rank" ? "Rank" : "Node"} ${rank}`;
}
