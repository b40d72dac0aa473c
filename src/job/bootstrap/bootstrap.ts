// How ranks with no parent in common first hear of each other: through MPI, or at a rendezvous.
import { libmpi } from "../../../ffi/mpi";
import { textOf } from "../../../ffi/struct";
import { atExit } from "../../core/exit";
import { MpiCommunicator } from "../../mpi/communicator";
import { MpiHandle } from "../../mpi/handle";
import { awaitFirstMessages, bridgeHint } from "../../mpi/network";
import type { Members } from "../control/members";
import { lightFuse } from "./kill-timer";
import { guardMpiStart, MpiOnDemand } from "./mpi-on-demand";
import { MpiCourier } from "./mpi-oob";
import type { Courier, Mailbox } from "./oob";
import type { Placement } from "./placement";
import { Member } from "./rendezvous/client";
import { type Card, newNonce, REFUSAL } from "./rendezvous/protocol";
import { jobSecret } from "./rendezvous/secret";
import { type HubThread, startHubThread } from "./rendezvous/server-thread";
import { resolveHost } from "./rendezvous/socket";
import { mayMeanAllAddresses, torchrunCheck } from "./torchrun";

const CARD_BYTES = 512;

export interface Introductions {
  readonly rank: number;
  readonly cards: readonly Card[];
  readonly courier: Courier;
  readonly throughMpi: boolean;
  readonly provenAddress?: string;
  /** Says that the job has turned out to span machines. */
  noteSpread?(): void;
  /** Set if the ranks met without MPI, and could still start it. */
  readonly openMpiOnDemand?: (members: Members, mailbox: Mailbox) => MpiOnDemand;
}

/** Waits for every rank. */
export async function introduce(placement: Placement, card: Card, timeout: number): Promise<Introductions> {
  if (placement.launcher === "mpirun") return throughMpi(card, timeout);
  return await (placement.hasPmi
    ? withPmi(placement, card, timeout)
    : atRendezvous(placement, card, timeout, jobSecret()));
}

/** Only the rendezvous tells of a death, and MPI may not work, so MPI helps only if the ranks cannot meet otherwise. */
async function withPmi(placement: Placement, card: Card, timeout: number): Promise<Introductions> {
  const rendezvous = placement.rendezvous!;
  const startMpi = (why: string): MpiCommunicator => {
    using _guard = guardMpiStart(timeout, why);
    return MpiCommunicator.world();
  };
  // All must decide alike, and a node often knows its own name even if no other does.
  const ends = process.env.BUNCCL_RENDEZVOUS ? [] : [rendezvous.host, placement.nodes!.at(-1)!];
  const nameless = ends.find((host) => !resolves(host));
  if (nameless && libmpi.isInstalled()) {
    startMpi(`because ${nameless} has no address, and BUNCCL_RENDEZVOUS gives none`);
    return throughMpi(card, timeout);
  }
  if (process.env.BUNCCL_SECRET) return await atRendezvous(placement, card, timeout, jobSecret());

  let secret = newNonce();
  try {
    secret = jobSecret();
  } catch {
    // The rendezvous turns this one down, as it does that of a machine with a home folder of its own.
  }
  const hub = placement.hosts ? await startHubThread(rendezvous, secret, { canShareSecret: true }) : undefined;
  try {
    return await asMember(placement, card, timeout, secret, hub);
  } catch (error) {
    if ((error as Error).cause !== REFUSAL.secret || !libmpi.isInstalled()) throw error;
  }
  const shared = Buffer.from(newNonce());
  startMpi(
    "to share a secret, because BUNCCL_SECRET is not set and ~/.bunccl/secret is not common to the machines",
  ).broadcast(shared);
  // Every rank has been turned away by now. Under another name, none can mistake that hub for the next.
  await hub?.close();
  const renamed = { ...rendezvous, job: `${rendezvous.job} through MPI` };
  return await atRendezvous({ ...placement, rendezvous: renamed }, card, timeout, shared.toString());
}

function resolves(host: string): boolean {
  try {
    return resolveHost(host, 0).length > 0;
  } catch {
    return false;
  }
}

function startWithin(timeout: number): MpiHandle {
  using _fuse = lightFuse(
    timeout,
    `bunccl: ending the job, because MPI has waited ${timeout} ms for a rank to call init(). Look at the other ranks' output. ` +
      "If that much delay is normal, raise the timeout option or BUNCCL_TIMEOUT.",
  );
  return MpiHandle.world();
}

function throughMpi(card: Card, timeout: number): Introductions {
  const world = startWithin(timeout);
  using _fuse = lightFuse(
    timeout,
    `bunccl: ending the job, because MPI has waited ${timeout} ms for a rank to call init(), or for its first message. ` +
      `${bridgeHint()}Look at the other ranks' output, and at the network between them.`,
  );
  awaitFirstMessages(world);
  const handle = world.duplicate();
  const all = Buffer.alloc(handle.size * CARD_BYTES);
  const slot = (rank: number): Buffer => all.subarray(rank * CARD_BYTES, (rank + 1) * CARD_BYTES);
  slot(handle.rank).write(JSON.stringify(card));
  MpiCommunicator.world().allGather(slot(handle.rank), all);
  const cards = Array.from({ length: handle.size }, (_, rank) => JSON.parse(textOf(slot(rank))) as Card);
  return { rank: handle.rank, cards, courier: new MpiCourier(handle), throughMpi: true };
}

async function atRendezvous(placement: Placement, card: Card, timeout: number, secret: string): Promise<Introductions> {
  const widens = mayMeanAllAddresses(placement);
  const hub = placement.hosts ? await startHubThread(placement.rendezvous!, secret, { widens }) : undefined;
  return await asMember(placement, card, timeout, secret, hub);
}

async function asMember(
  placement: Placement,
  card: Card,
  timeout: number,
  secret: string,
  hub: HubThread | undefined,
): Promise<Introductions> {
  const { rank, size, attempt } = placement;
  const rendezvous = hub?.rendezvous ?? placement.rendezvous!;
  const check = torchrunCheck(placement);
  const member = await Member.join(rendezvous, secret, { room: "rank", rank, size, card, attempt }, timeout, check);
  let spansMachines = placement.hasPmi ?? false;
  atExit("connections", (status) => {
    member.leave();
    // Other machines may still need the rendezvous, in communicators that this rank is no part of.
    if (status === 0 && spansMachines) hub?.outlastMembers();
  });
  return {
    rank,
    cards: member.cards,
    courier: member,
    throughMpi: false,
    provenAddress: member.provenAddress,
    noteSpread: () => {
      spansMachines = true;
    },
    openMpiOnDemand: placement.hasPmi ? (members, mailbox) => new MpiOnDemand(members, mailbox, timeout) : undefined,
  };
}
