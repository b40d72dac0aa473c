import { BuncclError, hasCode } from "../../core/error";
import type { Network, Wire } from "../../core/network";
import { complete, type Operation, Procedure, progress, type Steps } from "../../core/operation";
import { WaitClock } from "../../core/wait-clock";
import type { OobChannel } from "../bootstrap/oob";
import { decodeFailure } from "../health/failure";
import type { Watchdog } from "../health/watchdog";
import { Barrier } from "./barrier";
import { gatherOnRing, pack, unpack } from "./gather";
import { Histories, type History } from "./histories";
import { type Link, type LinkKind, Links } from "./links";
import type { Members } from "./members";
import { LEAD, type StepRing } from "./step-ring";

/** Those nearest to a late rank can name it best, so a wait that may be second-hand lasts some of these longer. */
const SLACK_MS = 1000;
/** How long a wait lasts before it asks its peers for their calls, and how far apart its later questions get. */
const [FIRST_QUESTION_MS, LONGEST_PAUSE_MS] = [250, 8000];
/** How long the messages of a rank that has closed may still be on their way. */
export const LINGER_MS = 5000;
/** By then the rendezvous has told of a peer that is unreachable because it has gone. */
const UNREACHABLE_MS = 30_000;
/** A rank that only sends stops after this many calls, for a step in which all hear from all. */
const MOST_UNHEARD = 64;
/** Running ahead takes a message from each leader to every rank elsewhere, so it is for small jobs. */
const [MOST_MACHINES, MOST_EXTRA_MESSAGES] = [8, 128];
const NOTHING = new Uint8Array();

/** What a rank says as it closes. */
interface LastWords {
  readonly history: History;
  readonly sent: Partial<Record<LinkKind, Record<number, number>>>;
}

/** An operation between machines, which can say whom it is waiting for there. */
export interface RemoteOperation extends Operation {
  awaited(): number[];
  readonly wire?: Wire | undefined;
}

/**
 * An even number of machines can hear from all in as few rounds by swapping in pairs (Knödel, 1975). Over TCP that is
 * quicker, as each message carries the acknowledgement of the last.
 */
export function partnerOf(machine: number, machines: number, distance: number): number | undefined {
  const step = 2 * distance > machines ? 1 : 2 * distance - 1;
  return machines % 2 === 1 ? undefined : (machine + (machine % 2 === 0 ? step : machines - step)) % machines;
}

/**
 * The steps of a communicator that spans machines. Each machine's ranks meet on their ring, and the machines' leaders
 * pass on what they know, in rounds whose distances double. So a step takes a leader log M messages.
 *
 * A leader that has run ahead may be busy elsewhere when it should pass something on, so for such a step each sends to every rank.
 */
export class MachineSteps {
  readonly canPost: boolean;
  readonly histories: Histories;
  readonly links: Links;
  readonly #members: Members;
  readonly #ring: StepRing;
  readonly #oob: OobChannel;
  readonly #watchdog: Watchdog;
  readonly #barrier: Barrier;
  readonly #machine: number;
  readonly #lastWords = new Map<number, LastWords>();
  /** The steps that have been posted, and whose other parts this rank has not seen. The first `#ahead` were launched. */
  readonly #unmatched: { readonly number: number; readonly digest: number; readonly leaders: number[] }[] = [];
  #ahead = 0;
  /** The parts of calls in a row that some rank may have left without hearing from all. */
  #unheard = 0;
  /** The leaders that a step is waiting for. */
  #partners: number[] = [];
  #remote: RemoteOperation | undefined;
  #firstStep = 0;
  readonly #stall = new WaitClock();
  #stalledAt = -1;
  #nextQuestion = 0;

  constructor(members: Members, ring: StepRing, oob: OobChannel, watchdog: Watchdog, network: Network | undefined) {
    const { machines, locals, size, jobRanks } = members;
    this.histories = new Histories(members, oob, ring);
    this.links = new Links(members, oob, network);
    this.#members = members;
    this.#ring = ring;
    this.#oob = oob;
    this.#watchdog = watchdog;
    this.#barrier = new Barrier(ring);
    this.#machine = machines.indexOf(locals);
    this.canPost =
      machines.length <= MOST_MACHINES && (machines.length - 1) * (size - machines.length) <= MOST_EXTRA_MESSAGES;
    oob.onClosed = (jobRank, body) => {
      const words = JSON.parse(new TextDecoder().decode(body)) as LastWords;
      this.#lastWords.set(jobRanks.indexOf(jobRank), words);
      this.histories.hear(jobRanks.indexOf(jobRank), words.history);
    };
  }

  /** The ring compares the digest, so a machine's ranks agree on all their calls too. */
  begin(number: number, code: number, signature: number): void {
    this.histories.record(code, signature);
    this.#ring.begin(number, code, this.histories.digest);
    this.#firstStep = this.#ring.posted;
    this.#stalledAt = -1;
  }

  get slack(): number {
    if (this.histories.isDisputed) return 4 * SLACK_MS;
    const { length } = this.#awaitedElsewhere();
    const near = length > 0 ? 1 : this.#ring.checked === this.#firstStep ? 0 : 2;
    const awaited = this.awaited();
    const areWaiting = awaited.length > 0 && awaited.every((rank) => this.histories.answered.has(rank));
    return (areWaiting ? 3 : near) * SLACK_MS;
  }

  /** A rank that closed before it had made the awaited call has nothing on its way. */
  get linger(): number {
    const number = this.#unmatched[0]?.number ?? this.#ring.calls;
    const isShort = (rank: number): boolean => (this.#lastWords.get(rank)?.history.last ?? number) < number;
    const awaited = this.#awaitedElsewhere();
    return awaited.length > 0 && !awaited.some(isShort) ? LINGER_MS : 0;
  }

  get hint(): string | undefined {
    const problem = this.#remote?.wire?.problem ?? this.links.network?.problem;
    return problem && `${problem}. `;
  }

  get isAhead(): boolean {
    return this.#ahead > 0;
  }

  awaited(): number[] {
    if (this.histories.isDisputed) return [];
    return [...this.#ring.missing().map((localRank) => this.#members.locals[localRank]!), ...this.#awaitedElsewhere()];
  }

  describe(): string {
    return this.histories.describe(this.#unmatched[0]?.number);
  }

  /** Whether a rank that has closed sent more on a link than this rank has taken. */
  isOwed(peer: number, kind: LinkKind): boolean {
    return (this.#lastWords.get(peer)?.sent[kind]?.[this.#members.rank] ?? 0) > this.links.to(peer, kind).taken;
  }

  /** For a rank that closes: the mismatch that it has yet to throw, if what has come shows one. */
  lastLook(): BuncclError | undefined {
    if (this.#watchdog.failure) return undefined;
    this.#oob.collect();
    const published = this.#oob.failure && decodeFailure(this.#oob.failure);
    if (published)
      return published.code === "mismatch" && published.ranks.includes(this.#members.rank) ? published : undefined;
    return this.histories.isDisputed ? this.histories.verdict(false) : undefined;
  }

  lastWords(): Uint8Array {
    const sent = { forward: this.links.sentCounts("forward"), back: this.links.sentCounts("back") };
    return Buffer.from(JSON.stringify({ history: this.histories.own(this.#unheard + LEAD), sent } satisfies LastWords));
  }

  /** Runs a part of the current call whose messages carry the digest. It `reachesAll` if every rank hears from every other. */
  run(operation: RemoteOperation, reachesAll: boolean): Operation {
    const mustCatchUp = this.mustCatchUp(reachesAll);
    this.#unheard = reachesAll ? 0 : this.#unheard + 1;
    return mustCatchUp ? new Procedure(this.#catchUp(operation)) : this.#watch(operation, operation);
  }

  /** Whether the next such part is followed by a barrier. */
  mustCatchUp(reachesAll: boolean): boolean {
    return !reachesAll && this.#unheard + 1 >= MOST_UNHEARD;
  }

  *#catchUp(operation: RemoteOperation): Steps {
    yield this.#watch(operation, operation);
    yield this.barrier();
  }

  /** Where ranks disagree the operation never finishes, and they get a `mismatch`. */
  #watch(operation: Operation, remote?: RemoteOperation): Operation {
    let isStuck = false;
    const advance = (): boolean => {
      this.#remote = remote;
      try {
        if (!isStuck && (this.#unmatched.length === 0 || this.hasMatched()) && operation.advance()) return true;
      } catch (error) {
        if (!hasCode(error, "mismatch") || error === this.#watchdog.failure) throw error;
        // The ring knows only this machine's ranks.
        isStuck = true;
        this.histories.dispute();
      }
      return this.#stalled();
    };
    return { advance, abandon: () => operation.abandon?.() };
  }

  barrier(): Operation {
    this.#unheard = 0;
    return this.#watch(new Procedure(this.#meet()));
  }

  *gather(own: Uint8Array): Steps<Uint8Array[]> {
    const procedure = new Procedure(this.#gather(own));
    yield* complete(this.#watch(procedure));
    return procedure.result;
  }

  /** Tells the other machines of the current call, once this one's ranks have made it. */
  *post(): Steps {
    while (!this.hasMatched() && this.#unmatched.length >= LEAD) yield;
    const { rank, locals, machines } = this.#members;
    const [earlier, others] = [this.#unmatched.splice(0), machines.filter((machine) => machine !== locals)];
    try {
      yield* complete(this.#watch(new Procedure(this.#tell(rank === locals[0] ? others.flat() : []))));
    } finally {
      this.#unmatched.push(...earlier);
    }
    this.#unmatched.push({
      number: this.#ring.calls,
      digest: this.histories.digest,
      leaders: others.map(([first]) => first!),
    });
  }

  runAhead(): void {
    this.#ahead = this.#unmatched.length;
  }

  /** Whether all machines have posted every step that this one has. Throws `mismatch` if they disagreed on one. */
  hasMatched(): boolean {
    for (let step = this.#unmatched[0]; step; step = this.#unmatched[0]) {
      const { leaders, digest } = step;
      while (leaders.length > 0 && this.#take(this.links.to(leaders.at(-1)!, "step"), digest)) leaders.pop();
      if (leaders.length > 0) return this.#stalled();
      this.#unmatched.shift();
      if (this.#ahead > 0) this.#ahead--;
    }
    return true;
  }

  #awaitedElsewhere(): number[] {
    return this.#unmatched[0]?.leaders.slice(-1) ?? this.#remote?.awaited() ?? this.#partners;
  }

  /** Asks the awaited ranks for their calls now and then, and throws once a dispute has been settled. */
  #stalled(): false {
    const { histories } = this;
    const verdict = histories.isDisputed && histories.verdict();
    if (verdict) throw this.#watchdog.fail(verdict);
    const position = progress.count + this.#ring.checked;
    if (this.#stalledAt !== position) {
      this.#stalledAt = position;
      this.#stall.restart();
      this.#nextQuestion = Math.min(FIRST_QUESTION_MS, this.#watchdog.timeout / 4);
      if (histories.answered.size > 0) histories.answered.clear();
    } else if (this.#stall.read() > this.#nextQuestion) {
      this.#nextQuestion += Math.min(this.#nextQuestion, LONGEST_PAUSE_MS);
      if (this.hint && this.#stall.read() > UNREACHABLE_MS)
        throw new BuncclError("native", `${this.hint}Look at the network between the machines.`);
      histories.ask(this.awaited());
    }
    return false;
  }

  *#meet(): Steps {
    const { rank, locals } = this.#members;
    if (locals.length > 1) yield this.#barrier.start();
    if (rank === locals[0]) yield* this.#disseminate(undefined);
    if (locals.length > 1) yield this.#barrier.start();
  }

  *#tell(ranks: readonly number[]): Steps {
    yield this.#barrier.start();
    for (const rank of ranks) this.links.to(rank, "step").put(0, this.histories.digest);
    for (const rank of ranks) {
      for (this.#partners = [rank]; !this.links.to(rank, "step").isFlushed(); ) yield;
    }
    this.#partners = [];
  }

  *#gather(own: Uint8Array): Steps<Uint8Array[]> {
    const { rank, size, locals, machines } = this.#members;
    const here = locals.length > 1 ? yield* gatherOnRing(this.#ring, own) : [own];
    let batches = [pack(here)];
    if (rank === locals[0]) yield* this.#disseminate(batches);
    if (locals.length > 1) {
      const [remote] = yield* gatherOnRing(this.#ring, rank === locals[0] ? pack(batches.slice(1)) : NOTHING);
      batches = [batches[0]!, ...unpack(remote!)];
    }
    const all = Array<Uint8Array>(size);
    for (const [i, batch] of batches.entries()) {
      const machine = machines[(this.#machine + i) % machines.length]!;
      for (const [j, bytes] of unpack(batch).entries()) all[machine[j]!] = bytes;
    }
    return all;
  }

  /** Adds the batch of each machine after this one, in turn, to `batches`. */
  *#disseminate(batches: Uint8Array[] | undefined): Steps {
    const { machines } = this.#members;
    const [{ length }, { digest }] = [machines, this.histories];
    for (let distance = 1; distance < length; distance *= 2) {
      const partner = batches ? undefined : partnerOf(this.#machine, length, distance);
      const to = machines[partner ?? (this.#machine + length - distance) % length]![0]!;
      const from = machines[partner ?? (this.#machine + distance) % length]![0]!;
      const [outgoing, incoming] = [this.links.to(to, "step"), this.links.to(from, "step")];
      outgoing.put(0, digest, batches && pack(batches.slice(0, length - distance)));
      this.#partners = [from];
      let body = this.#take(incoming, digest);
      for (; !body; body = this.#take(incoming, digest)) yield;
      batches?.push(...unpack(body));
      for (this.#partners = [to]; !outgoing.isFlushed(); ) yield;
    }
    this.#partners = [];
  }

  /** The body of the next message, once it has come, unless its sender has made other calls. */
  #take(link: Link, digest: number): Uint8Array | undefined {
    if (!link.arrived()) return undefined;
    if (link.count !== digest) return void this.histories.dispute();
    progress.count++;
    return link.take();
  }
}
