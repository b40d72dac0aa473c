import { hostname } from "node:os";
import * as z from "zod/mini";
import { MAX_JOB_RANKS } from "../../core/call";
import { resolveTimeout } from "../../core/environment";
import { usageError } from "../../core/error";
import { WaitClock } from "../../core/wait-clock";
import { nap } from "../../host/wait";
import type { Role } from "../bootstrap/placement";
import { type Rendezvous, showAddress } from "../bootstrap/rendezvous/address";
import { RendezvousClient } from "../bootstrap/rendezvous/client";
import { jobSecret } from "../bootstrap/rendezvous/secret";
import { type ServerThread, startServerThread } from "../bootstrap/rendezvous/server-thread";
import type { Failure } from "../health/rank-table";

const POLL_MS = 10;
/** After a failure, how long the first machine keeps the rendezvous open for the others to wind down. */
const PARTING_MS = 10_000;

/** And how long after its own end, so that they get its last message. */
const LAST_WORDS_MS = 1000;

/** Starts a blob. News is JSON, which never starts so. */
const BLOB = 0;

const newsSchema = z.union([
  // A launcher has finished, and its ranks have gone on without these.
  z.strictObject({ excused: z.array(z.int()) }),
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
  /** The ranks that those of other machines have gone on without. */
  readonly excused = new Set<number>();
  readonly #client: RendezvousClient;
  readonly #blobs = new Map<number, Uint8Array[]>();
  readonly #server: ServerThread | undefined;
  /** If the survivors of a failure go on, so must the rendezvous. */
  keepsGoing = false;
  #sinceFailure: WaitClock | undefined;
  #mayOutlast = false;

  /** Waits for every machine's launcher. Each may start a different number of ranks. */
  static async join(
    rendezvous: Rendezvous,
    node: number,
    nodes: number,
    ranks: number,
    secret = jobSecret(),
  ): Promise<Nodes> {
    const server = node === 0 ? await startServerThread(rendezvous, secret) : undefined;
    const reachable = server?.rendezvous ?? rendezvous;
    const info = { host: hostname(), pid: process.pid, fd: 0, ranks };
    const client = await RendezvousClient.join(
      reachable,
      secret,
      { room: "node", rank: node, size: nodes, info },
      resolveTimeout(undefined),
    );
    return new Nodes(reachable, node, client, server);
  }

  private constructor(
    { host, ports, job }: Rendezvous,
    node: number,
    client: RendezvousClient,
    server: ServerThread | undefined,
  ) {
    this.#client = client;
    this.others = [...client.peers.keys()].filter((other) => other !== node);
    this.firstRank = this.#firstRankOf(node);
    const size = this.#firstRankOf(client.peers.length);
    if (size > MAX_JOB_RANKS) throw usageError(`The job has ${size} ranks, and the limit is ${MAX_JOB_RANKS}.`);
    this.environment = {
      BUNCCL_SIZE: String(size),
      BUNCCL_RENDEZVOUS: showAddress(host, ports),
      BUNCCL_JOB_ID: job,
      BUNCCL_ROLE: "founder" satisfies Role,
    };
    this.#server = server;
  }

  reportEnd(rank: number, exitReason: string): void {
    this.#client.reportEnd(rank, exitReason);
  }

  reportFailure(failure: Failure): void {
    this.#sinceFailure ??= new WaitClock();
    this.#broadcast(failure);
  }

  /** Passes on the other machines' failures, until they have finished and so has `ownEnd`, which gives the ranks excused here. */
  async follow(
    ownEnd: Promise<number[]>,
    onFailure: (failure: Failure) => void,
    isStopped: () => boolean,
  ): Promise<void> {
    const running = new Set(this.others);
    const fail = (failure: Failure): void => {
      this.#sinceFailure ??= new WaitClock();
      onFailure(failure);
    };
    let hasEnded = false;
    const finish = (excused: number[]): void => {
      hasEnded = true;
      if (!isStopped()) this.#broadcast({ excused });
    };
    ownEnd.then(finish, () => finish([]));

    do {
      await Bun.sleep(POLL_MS);
      for (let next = this.#nextNews(); next; next = this.#nextNews()) {
        const news = newsSchema.parse(JSON.parse(new TextDecoder().decode(next.message)));
        if ("rank" in news) {
          fail(news);
          continue;
        }
        running.delete(next.from);
        for (const rank of news.excused) this.excused.add(rank);
      }
      for (const node of running) {
        const exitReason = this.#client.exitReasonOf(node) ?? this.#client.outage;
        if (!exitReason) continue;
        running.delete(node);
        fail({
          rank: this.#firstRankOf(node),
          exit: 1,
          text: `the launcher of node ${node} (${this.#client.peers[node]!.host}) ${exitReason}`,
        });
      }
    } while (
      !hasEnded ||
      (running.size > 0 && !isStopped() && (this.keepsGoing || (this.#sinceFailure?.read() ?? 0) < PARTING_MS))
    );
    this.#mayOutlast = (this.keepsGoing || !this.#sinceFailure) && !isStopped();
  }

  sendBlob(node: number, blob: Uint8Array): void {
    this.#client.send([node], Buffer.concat([Uint8Array.of(BLOB), blob]));
  }

  /** Once the job has ended, blocks for a launcher's next blob. There is none if it has gone, or is too late. */
  takeBlob(node: number, timeout: number): Uint8Array | undefined {
    for (const clock = new WaitClock(); ; nap()) {
      while (this.#nextNews());
      const blob = this.#blobs.get(node)?.shift();
      if (blob || this.#client.exitReasonOf(node) || this.#client.outage || clock.read() > timeout) return blob;
    }
  }

  [Symbol.dispose](): void {
    this.#client.leave();
    // Newcomers have launchers of their own, which this one does not follow.
    this.#server?.outlastClients(this.#mayOutlast ? undefined : LAST_WORDS_MS);
  }

  /** A launcher that has finished may send blobs while this one still follows, so they are put aside. */
  #nextNews(): ReturnType<RendezvousClient["receive"]> {
    let next = this.#client.receive();
    for (; next?.message[0] === BLOB; next = this.#client.receive())
      this.#blobs.getOrInsert(next.from, []).push(next.message.subarray(1));
    return next;
  }

  #broadcast(news: z.infer<typeof newsSchema>): void {
    this.#client.send(this.others, Buffer.from(JSON.stringify(news)));
  }

  #firstRankOf(node: number): number {
    return this.#client.peers.slice(0, node).reduce((sum, { ranks }) => sum + ranks, 0);
  }
}
