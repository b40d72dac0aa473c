import { hostname } from "node:os";
import * as z from "zod/mini";
import { MAX_JOB_RANKS } from "../../core/call";
import { resolveTimeout } from "../../core/environment";
import { usageError } from "../../core/error";
import { nap } from "../../host/wait";
import { type Rendezvous, showAddress } from "../bootstrap/rendezvous/address";
import { Member } from "../bootstrap/rendezvous/client";
import { jobSecret } from "../bootstrap/rendezvous/secret";
import { type HubThread, startHubThread } from "../bootstrap/rendezvous/server-thread";
import type { Failure } from "../health/rank-table";

const POLL_MS = 10;
/** After a failure, how long the first machine keeps the rendezvous open for the others to wind down. */
const PARTING_MS = 10_000;

/** And how long after its own end, so that they get its last mail. */
const LAST_WORDS_MS = 1000;

/** Starts a parcel. News is JSON, which never starts so. */
const PARCEL = 0;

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
  /** The other launchers' node numbers. */
  readonly others: readonly number[];
  readonly #member: Member;
  readonly #parcels = new Map<number, Uint8Array[]>();
  readonly #hub: HubThread | undefined;
  /** If the survivors of a failure go on, so must the rendezvous. */
  keepsGoing = false;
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
    this.others = [...member.cards.keys()].filter((other) => other !== node);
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
    const running = new Set(this.others);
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
      for (let next = this.#nextNews(); next; next = this.#nextNews()) {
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
    } while (
      !hasEnded ||
      (running.size > 0 && !isStopped() && (this.keepsGoing || performance.now() < this.#failedAt + PARTING_MS))
    );
  }

  sendParcel(node: number, parcel: Uint8Array): void {
    this.#member.send([node], Buffer.concat([Uint8Array.of(PARCEL), parcel]));
  }

  /** Once the job has ended, blocks for a launcher's next parcel. There is none if it has gone, or is too late. */
  takeParcel(node: number, timeout: number): Uint8Array | undefined {
    for (const deadline = performance.now() + timeout; ; nap()) {
      while (this.#nextNews());
      const parcel = this.#parcels.get(node)?.shift();
      if (parcel || this.#member.fateOf(node) || this.#member.outage || performance.now() > deadline) return parcel;
    }
  }

  [Symbol.dispose](): void {
    this.#member.leave();
    this.#hub?.outlastMembers(LAST_WORDS_MS);
  }

  /** A launcher that has finished may send parcels while this one still follows, so they are put aside. */
  #nextNews(): ReturnType<Member["receive"]> {
    let next = this.#member.receive();
    for (; next?.message[0] === PARCEL; next = this.#member.receive())
      this.#parcels.getOrInsert(next.from, []).push(next.message.subarray(1));
    return next;
  }

  #tell(news: z.infer<typeof newsSchema>): void {
    this.#member.send(this.others, Buffer.from(JSON.stringify(news)));
  }

  #firstRankOf(node: number): number {
    return this.#member.cards.slice(0, node).reduce((sum, { ranks }) => sum + ranks, 0);
  }
}
