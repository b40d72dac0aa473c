import { hostname } from "node:os";
import * as z from "zod/mini";
import { MAX_JOB_RANKS } from "../core/call";
import { usageError } from "../core/error";
import { resolveTimeout } from "../core/settings";
import { type Rendezvous, showAddress } from "./rendezvous/address";
import { type HubThread, startHubThread } from "./rendezvous/hub-thread";
import { Member } from "./rendezvous/member";
import { jobSecret } from "./rendezvous/secret";
import type { Failure } from "./roster";

const POLL_MS = 10;
/** After a failure, how long the first machine keeps the rendezvous open for the others to wind down. */
const PARTING_MS = 10_000;

/** And how long after its own end, so that they get its last mail. */
const LAST_WORDS_MS = 1000;

const newsSchema = z.union([
  z.literal("finished"),
  z.strictObject({ rank: z.int(), exit: z.int(), text: z.string(), blames: z.optional(z.int()) }),
]);

/** The launchers of one job on several machines. The first also runs the rendezvous. */
export class Nodes implements Disposable {
  /** The job's number for this machine's first rank. */
  readonly firstRank: number;
  /** What ranks need to find each other. */
  readonly environment: Record<string, string>;
  readonly #member: Member;
  readonly #others: readonly number[];
  readonly #hub: HubThread | undefined;
  #failedAt = Number.POSITIVE_INFINITY;

  /** Waits for every machine's launcher. Each may start a different number of ranks. */
  static async join(rendezvous: Rendezvous, node: number, nodes: number, ranks: number): Promise<Nodes> {
    const secret = jobSecret();
    const hub = node === 0 ? await startHubThread(rendezvous, secret) : undefined;
    const reachable = hub?.rendezvous ?? rendezvous;
    const card = { host: hostname(), pid: process.pid, fd: 0, ranks };
    const member = await Member.join(
      reachable,
      secret,
      { room: "node", rank: node, size: nodes, card },
      resolveTimeout(undefined),
    );
    return new Nodes(reachable, node, member, hub);
  }

  private constructor({ host, ports, job }: Rendezvous, node: number, member: Member, hub: HubThread | undefined) {
    this.#member = member;
    this.#others = [...member.cards.keys()].filter((other) => other !== node);
    this.firstRank = this.#firstRankOf(node);
    const size = this.#firstRankOf(member.cards.length);
    if (size > MAX_JOB_RANKS) throw usageError(`The job has ${size} ranks, and the limit is ${MAX_JOB_RANKS}.`);
    this.environment = { BUNCCL_SIZE: String(size), BUNCCL_RENDEZVOUS: showAddress(host, ports), BUNCCL_JOB_ID: job };
    this.#hub = hub;
  }

  reportEnd(rank: number, fate: string): void {
    this.#member.reportEnd(rank, fate);
  }

  reportFailure(failure: Failure): void {
    this.#failedAt = Math.min(this.#failedAt, performance.now());
    this.#tell(failure);
  }

  /** Passes on the other machines' failures, until they have finished and so has `ownEnd`. */
  async follow(
    ownEnd: Promise<unknown>,
    onFailure: (failure: Failure) => void,
    isStopped: () => boolean,
  ): Promise<void> {
    const running = new Set(this.#others);
    const fail = (failure: Failure): void => {
      this.#failedAt = Math.min(this.#failedAt, performance.now());
      onFailure(failure);
    };
    let hasEnded = false;
    const finish = (): void => {
      hasEnded = true;
      if (!isStopped()) this.#tell("finished");
    };
    ownEnd.then(finish, finish);

    do {
      await Bun.sleep(POLL_MS);
      for (let next = this.#member.receive(); next; next = this.#member.receive()) {
        const news = newsSchema.parse(JSON.parse(new TextDecoder().decode(next.message)));
        if (news === "finished") running.delete(next.from);
        else fail(news);
      }
      for (const node of running) {
        const fate = this.#member.fateOf(node) ?? this.#member.outage;
        if (!fate) continue;
        running.delete(node);
        fail({
          rank: this.#firstRankOf(node),
          exit: 1,
          text: `the launcher of node ${node} (${this.#member.cards[node]!.host}) ${fate}`,
        });
      }
    } while (!hasEnded || (running.size > 0 && !isStopped() && performance.now() < this.#failedAt + PARTING_MS));
  }

  [Symbol.dispose](): void {
    this.#member.leave();
    this.#hub?.outlastMembers(LAST_WORDS_MS);
  }

  #tell(news: z.infer<typeof newsSchema>): void {
    this.#member.send(this.#others, Buffer.from(JSON.stringify(news)));
  }

  #firstRankOf(node: number): number {
    return this.#member.cards.slice(0, node).reduce((sum, { ranks }) => sum + ranks, 0);
  }
}
