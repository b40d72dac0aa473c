// How ranks with no parent in common first hear of each other: through MPI, or at a rendezvous.
import { libmpi } from "../../../ffi/mpi";
import { textOf } from "../../../ffi/struct";
import { attempt } from "../../core/error";
import { atExit } from "../../core/exit";
import { MpiCommunicator } from "../../mpi/communicator";
import { MpiHandle } from "../../mpi/handle";
import { awaitFirstMessages, bridgeHint } from "../../mpi/network";
import { claimRank } from "../../mpi/owner";
import type { Members } from "../control/members";
import { armKillTimer } from "./kill-timer";
import { guardMpiStart, MpiOnDemand } from "./mpi-on-demand";
import { MpiOob } from "./mpi-oob";
import type { OobChannel, OobTransport } from "./oob";
import type { Placement } from "./placement";
import { RendezvousClient } from "./rendezvous/client";
import { newNonce, type PeerInfo, REFUSAL } from "./rendezvous/protocol";
import { jobSecret } from "./rendezvous/secret";
import { type ServerThread, startServerThread } from "./rendezvous/server-thread";
import { resolveHost } from "./rendezvous/socket";
import { mayMeanAllAddresses, torchrunCheck } from "./torchrun";

const INFO_BYTES = 512;

export interface Bootstrap {
  readonly rank: number;
  readonly peers: readonly PeerInfo[];
  readonly transport: OobTransport;
  readonly throughMpi: boolean;
  readonly rendezvous?: RendezvousClient;
  readonly info?: PeerInfo;
  /** Says that the job has turned out to span machines. */
  noteSpread?(): void;
  /** Set if the ranks met without MPI, and could still start it. */
  readonly openMpiOnDemand?: (clients: Members, oob: OobChannel) => MpiOnDemand;
}

/** Waits for every rank. */
export async function bootstrap(placement: Placement, info: PeerInfo, timeout: number): Promise<Bootstrap> {
  if (placement.launcher === "mpirun") return throughMpi(info, timeout);
  // A second thread or process would start a rendezvous of its own, and be paired at random. `bunccl run` has just one.
  if (!placement.parent) claimRank();
  return await (placement.hasPmi
    ? withPmi(placement, info, timeout)
    : atRendezvous(placement, info, timeout, jobSecret()));
}

/** Only the rendezvous tells of a death, and MPI may not work, so MPI helps only if the ranks cannot meet otherwise. */
async function withPmi(placement: Placement, info: PeerInfo, timeout: number): Promise<Bootstrap> {
  const rendezvous = placement.rendezvous!;
  const startMpi = (why: string): MpiCommunicator => {
    using _guard = guardMpiStart(timeout, why);
    return MpiCommunicator.world();
  };
  // All must decide alike, and a node often knows its own name even if no other does.
  const ends = process.env.BUNCCL_RENDEZVOUS ? [] : [rendezvous.host, placement.nodes!.at(-1)!];
  const nameless = ends.find((host) => !attempt(() => resolveHost(host, 0))?.length);
  if (nameless && libmpi.isInstalled()) {
    startMpi(`because ${nameless} has no address, and BUNCCL_RENDEZVOUS gives none`);
    return throughMpi(info, timeout);
  }
  if (process.env.BUNCCL_SECRET) return await atRendezvous(placement, info, timeout, jobSecret());

  // The rendezvous turns a made-up one down, as it does that of a machine with a home folder of its own.
  const secret = attempt(jobSecret) ?? newNonce();
  const server = placement.hosts ? await startServerThread(rendezvous, secret, { canShareSecret: true }) : undefined;
  try {
    return await asClient(placement, info, timeout, secret, server);
  } catch (error) {
    if ((error as Error).cause !== REFUSAL.secret || !libmpi.isInstalled()) throw error;
  }
  const shared = Buffer.from(newNonce());
  startMpi(
    "to share a secret, because BUNCCL_SECRET is not set and ~/.bunccl/secret is not common to the machines",
  ).broadcast(shared);
  // Every rank has been turned away by now. Under another name, none can mistake that server for the next.
  await server?.close();
  const renamed = { ...rendezvous, job: `${rendezvous.job} through MPI` };
  return await atRendezvous({ ...placement, rendezvous: renamed }, info, timeout, shared.toString());
}

function startWithin(timeout: number): MpiHandle {
  using _killTimer = armKillTimer(
    timeout,
    `bunccl: ending the job, because MPI has waited ${timeout} ms for a rank to call init(). Look at the other ranks' output. ` +
      "If that much delay is normal, raise the timeout option or BUNCCL_TIMEOUT.",
  );
  return MpiHandle.world();
}

function throughMpi(info: PeerInfo, timeout: number): Bootstrap {
  const world = startWithin(timeout);
  using _killTimer = armKillTimer(
    timeout,
    `bunccl: ending the job, because MPI has waited ${timeout} ms for a rank to call init(), or for its first message. ` +
      `${bridgeHint()}Look at the other ranks' output, and at the network between them.`,
  );
  awaitFirstMessages(world);
  const handle = world.duplicate();
  const all = Buffer.alloc(handle.size * INFO_BYTES);
  const slot = (rank: number): Buffer => all.subarray(rank * INFO_BYTES, (rank + 1) * INFO_BYTES);
  slot(handle.rank).write(JSON.stringify(info));
  MpiCommunicator.world().allGather(slot(handle.rank), all);
  const peers = Array.from({ length: handle.size }, (_, rank) => JSON.parse(textOf(slot(rank))) as PeerInfo);
  return { rank: handle.rank, peers, transport: new MpiOob(handle), throughMpi: true };
}

async function atRendezvous(placement: Placement, info: PeerInfo, timeout: number, secret: string): Promise<Bootstrap> {
  const widens = mayMeanAllAddresses(placement);
  const server = placement.hosts ? await startServerThread(placement.rendezvous!, secret, { widens }) : undefined;
  return await asClient(placement, info, timeout, secret, server);
}

async function asClient(
  placement: Placement,
  info: PeerInfo,
  timeout: number,
  secret: string,
  server: ServerThread | undefined,
): Promise<Bootstrap> {
  const { rank, size, attempt } = placement;
  const rendezvous = server?.rendezvous ?? placement.rendezvous!;
  const check = torchrunCheck(placement);
  const client = await RendezvousClient.join(
    rendezvous,
    secret,
    { room: placement.isNewcomer ? "newcomer" : "rank", rank, size, info, attempt },
    timeout,
    check,
  );
  let spansMachines = placement.hasPmi ?? false;
  atExit("connections", (status) => {
    client.leave(status === 0);
    // Other machines may still need the rendezvous, in communicators that this rank is no part of.
    if (status === 0 && spansMachines) server?.outlastClients();
  });
  return {
    rank: client.assignedRank ?? rank,
    peers: client.peers,
    transport: client,
    throughMpi: false,
    rendezvous: client,
    info,
    noteSpread: () => {
      spansMachines = true;
    },
    openMpiOnDemand: placement.hasPmi ? (clients, oob) => new MpiOnDemand(clients, oob, timeout) : undefined,
  };
}
