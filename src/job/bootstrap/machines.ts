// Which of a job's ranks are one machine: those that have opened the same memory.
import { readFileSync, readlinkSync } from "node:fs";
import { hostname } from "node:os";
import { BuncclError, hasCode } from "../../core/error";
import { WaitClock } from "../../core/wait-clock";
import { SharedFile } from "../../host/shared-file";
import { nap } from "../../host/wait";
import { peerLostError, timeoutError } from "../health/failure";
import { MAX_RANKS } from "../health/rank-table";
import { KIND, type Mailbox } from "./oob";
import type { Card } from "./rendezvous/protocol";

const UNSETTLED = -1;
/** Ranks have just met, so an answer is usually here within this many naps, and sooner than a timer's. */
const QUICK_LOOKS = 100;
/** Rank 0 knows who is late, so the others wait a little longer for it. */
const SLACK_MS = 1000;

/** What a rank tells the others. `offered` serves as its machine's memory, if it is the first there. */
export function ownCard(offered: SharedFile): Card {
  const boot = orNothing(() => readFileSync("/proc/sys/kernel/random/boot_id", "utf8"));
  const kernel = Bun.hash(boot + (process.env.BUNCCL_HOSTID ?? "")).toString(36);
  const network = orNothing(() => readlinkSync("/proc/self/ns/net"));
  const { pid, fd, id } = offered.place;
  return { host: hostname(), pid, fd, ranks: 1, memory: { id, kernel, network } };
}

/** Whether it is worth a try. A network and a name of its own make a container a machine, to its user as to MPI. */
function mayShare(a: Card, b: Card): boolean {
  return a.memory!.kernel === b.memory!.kernel && (a.memory!.network === b.memory!.network || a.host === b.host);
}

/**
 * Every rank runs it, and gets each rank's machine as the number of its first rank, and that rank's memory.
 *
 * In each round, a rank with no machine tries the memory of the first such rank that it may share with, which may be
 * itself. So there is one round, unless ranks are hidden from each other in /proc or belong to several users.
 */
export async function findMachines(
  cards: readonly Card[],
  rank: number,
  mailbox: Mailbox,
  timeout: number,
): Promise<{ machineOf: number[]; file: SharedFile }> {
  const gather = (own: number): Promise<number[]> => allGather(mailbox, rank, cards.length, own, timeout);
  let machineOf = cards.map(() => UNSETTLED);
  let file: SharedFile | undefined;
  using unlessFound = new DisposableStack();
  unlessFound.defer(() => file?.[Symbol.dispose]());

  for (let round = 0; machineOf.includes(UNSETTLED); round++) {
    if (round === 1) {
      SharedFile.serve();
      await gather(0);
      machineOf.fill(UNSETTLED);
    }
    let first = machineOf[rank]!;
    if (first === UNSETTLED) {
      first = cards.findIndex((card, other) => machineOf[other] === UNSETTLED && mayShare(card, cards[rank]!));
      file?.[Symbol.dispose]();
      file = undefined;
      file = openOffer(cards[first]!, first === rank, timeout);
    }
    const firsts = await gather(file ? first : UNSETTLED);
    machineOf = firsts.map((each) => (firsts[each] === each ? each : UNSETTLED));
  }
  for (const [first, { length }] of Map.groupBy(machineOf, (each) => each)) {
    if (length > MAX_RANKS)
      throw new BuncclError("unavailable", `${cards[first]!.host} has ${length} ranks, and the limit is ${MAX_RANKS}.`);
  }
  unlessFound.move();
  return { machineOf, file: file! };
}

/** A machine goes by its first rank's host name, with a number if an earlier machine has that name too. */
export function nameOfMachine(cards: readonly Card[], machineOf: readonly number[], rank: number): string {
  const first = machineOf[rank]!;
  const { host } = cards[first]!;
  const namesakes = cards.filter((card, other) => other < first && machineOf[other] === other && card.host === host);
  return namesakes.length === 0 ? host : `${host}#${namesakes.length + 1}`;
}

function openOffer({ pid, fd, memory }: Card, isOwn: boolean, timeout: number): SharedFile | undefined {
  try {
    return SharedFile.open({ pid, fd, id: memory!.id }, timeout);
  } catch (error) {
    if (isOwn || !hasCode(error, "unavailable")) throw error;
    return undefined;
  }
}

/** Gives every rank every rank's number. There are no boards yet, so it goes by mail, through rank 0. */
async function allGather(
  mailbox: Mailbox,
  rank: number,
  size: number,
  own: number,
  timeout: number,
): Promise<number[]> {
  const { courier } = mailbox;
  const peers = rank === 0 ? Array.from({ length: size - 1 }, (_, i) => i + 1) : [0];
  const tell = (numbers: number[]): void => mailbox.send(KIND.step, peers, Buffer.from(JSON.stringify(numbers)));
  const waitFor = async (missing: () => number[]): Promise<void> => {
    for (let looks = 0, clock = new WaitClock(); missing().length > 0; looks++) {
      for (let other = 0; other < size; other++) {
        const fate = courier.fateOf(other) ?? courier.outage;
        if (fate && other !== rank) throw peerLostError(other, fate, "init()");
      }
      if (clock.read() > timeout + (rank > 0 ? SLACK_MS : 0)) throw timeoutError(missing(), timeout, "init()");
      if (looks < QUICK_LOOKS) nap();
      else await Bun.sleep(1);
      mailbox.collect();
    }
  };

  if (rank > 0) tell([own]);
  await waitFor(() => peers.filter((from) => !mailbox.has(KIND.step, from)));
  const heard = peers.flatMap((from): number[] => JSON.parse(new TextDecoder().decode(mailbox.take(KIND.step, from))));
  if (rank > 0) return heard;
  tell([own, ...heard]);
  await waitFor(() => (courier.isFlushed() ? [] : peers));
  return [own, ...heard];
}

function orNothing(read: () => string): string {
  try {
    return read();
  } catch {
    return "";
  }
}
