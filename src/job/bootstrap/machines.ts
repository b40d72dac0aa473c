// Which of a job's ranks are one machine: those that have opened the same memory.
import { readFileSync, readlinkSync } from "node:fs";
import { hostname } from "node:os";
import { attempt, BuncclError, hasCode } from "../../core/error";
import { WaitClock } from "../../core/wait-clock";
import { cpuMask } from "../../host/cpus";
import { SharedFile } from "../../host/shared-file";
import { nap } from "../../host/wait";
import { peerLostError, timeoutError } from "../health/failure";
import { MAX_RANKS } from "../health/rank-table";
import { KIND, type OobChannel } from "./oob";
import type { PeerInfo } from "./rendezvous/protocol";

const UNSETTLED = -1;
/** Ranks have just met, so an answer is usually here within this many naps, and sooner than a timer's. */
const QUICK_LOOKS = 100;
/** Rank 0 knows who is late, so the others wait a little longer for it. */
const SLACK_MS = 1000;

/** What a rank tells the others. `offered` serves as its machine's memory, if it is the first there. */
export function ownInfo(offered: SharedFile): PeerInfo {
  const boot = attempt(() => readFileSync("/proc/sys/kernel/random/boot_id", "utf8")) ?? "";
  const kernel = Bun.hash(boot + (process.env.BUNCCL_HOSTID ?? "")).toString(36);
  const network = attempt(() => readlinkSync("/proc/self/ns/net")) ?? "";
  const { pid, fd, id } = offered.place;
  return {
    host: hostname(),
    pid,
    fd,
    ranks: 1,
    memory: { id, kernel, network },
    cpus: `${kernel} ${Bun.hash(cpuMask())}`,
  };
}

/** Whether it is worth a try. A network and a name of its own make a container a machine, to its user as to MPI. */
function mayShare(a: PeerInfo, b: PeerInfo): boolean {
  return a.memory!.kernel === b.memory!.kernel && (a.memory!.network === b.memory!.network || a.host === b.host);
}

/**
 * Every rank runs it, and gets each rank's machine as the number of its first rank, and that rank's memory.
 *
 * In each round, a rank with no machine tries the memory of the first such rank that it may share with, which may be
 * itself. So there is one round, unless ranks are hidden from each other in /proc or belong to several users.
 */
export async function findMachines(
  peers: readonly PeerInfo[],
  rank: number,
  oob: OobChannel,
  timeout: number,
): Promise<{ machineOf: number[]; file: SharedFile }> {
  const gather = (own: number): Promise<number[]> => allGather(oob, rank, peers.length, own, timeout);
  let machineOf = peers.map(() => UNSETTLED);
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
      first = peers.findIndex((info, other) => machineOf[other] === UNSETTLED && mayShare(info, peers[rank]!));
      file?.[Symbol.dispose]();
      file = undefined;
      file = openOffer(peers[first]!, first === rank, timeout);
    }
    const firsts = await gather(file ? first : UNSETTLED);
    machineOf = firsts.map((each) => (firsts[each] === each ? each : UNSETTLED));
  }
  for (const [first, { length }] of Map.groupBy(machineOf, (each) => each)) {
    if (length > MAX_RANKS)
      throw new BuncclError("unavailable", `${peers[first]!.host} has ${length} ranks, and the limit is ${MAX_RANKS}.`);
  }
  unlessFound.move();
  return { machineOf, file: file! };
}

/** For ranks of which only some know their machines. Each of the rest joins the first that it may share memory with. */
export function assignMachines(
  jobRanks: readonly number[],
  ranks: readonly { readonly info: PeerInfo; readonly machine: number | undefined }[],
): number[] {
  const machines: number[] = [];
  for (const [i, { info, machine }] of ranks.entries())
    machines.push(machine ?? machines[ranks.findIndex((other) => mayShare(other.info, info))] ?? jobRanks[i]!);
  return machines;
}

/** A machine goes by its first rank's host name, with a number if an earlier machine has that name too. */
export function nameOfMachine(peers: readonly PeerInfo[], machineOf: readonly number[], rank: number): string {
  const first = machineOf[rank]!;
  const { host } = peers[first]!;
  const namesakes = peers.filter((info, other) => other < first && machineOf[other] === other && info.host === host);
  return namesakes.length === 0 ? host : `${host}#${namesakes.length + 1}`;
}

function openOffer({ pid, fd, memory }: PeerInfo, isOwn: boolean, timeout: number): SharedFile | undefined {
  try {
    return SharedFile.open({ pid, fd, id: memory!.id }, timeout);
  } catch (error) {
    if (isOwn || !hasCode(error, "unavailable")) throw error;
    return undefined;
  }
}

/** Gives every rank every rank's number. There are no step rings yet, so it goes out of band, through rank 0. */
async function allGather(oob: OobChannel, rank: number, size: number, own: number, timeout: number): Promise<number[]> {
  const { transport } = oob;
  const peers = rank === 0 ? Array.from({ length: size - 1 }, (_, i) => i + 1) : [0];
  const send = (numbers: number[]): void => oob.send(KIND.step, peers, Buffer.from(JSON.stringify(numbers)));
  const waitFor = async (missing: () => number[]): Promise<void> => {
    for (let looks = 0, clock = new WaitClock(); missing().length > 0; looks++) {
      for (let other = 0; other < size; other++) {
        const exitReason = transport.exitReasonOf(other) ?? transport.outage;
        if (exitReason && other !== rank) throw peerLostError(other, exitReason, "init()");
      }
      if (clock.read() > timeout + (rank > 0 ? SLACK_MS : 0)) throw timeoutError(missing(), timeout, "init()");
      if (looks < QUICK_LOOKS) nap();
      else await Bun.sleep(1);
      oob.collect();
    }
  };

  if (rank > 0) send([own]);
  await waitFor(() => peers.filter((from) => !oob.has(KIND.step, from)));
  const received = peers.flatMap((from): number[] => JSON.parse(new TextDecoder().decode(oob.take(KIND.step, from))));
  if (rank > 0) return received;
  send([own, ...received]);
  await waitFor(() => (transport.isFlushed() ? [] : peers));
  return [own, ...received];
}
