// How ranks with no parent in common first hear of each other: through MPI, or at a rendezvous.
import { launchedFor, libmpi } from "../../ffi/mpi";
import { textOf } from "../../ffi/struct";
import { atExit } from "../core/exit";
import { MpiCommunicator } from "../mpi/communicator";
import { MpiHandle } from "../mpi/handle";
import { awaitFirstMessages, bridgeHint } from "../mpi/network";
import { lightFuse } from "./fuse";
import type { Courier } from "./mail";
import { MpiCourier } from "./mpi-courier";
import type { Placement } from "./placement";
import { startHubThread } from "./rendezvous/hub-thread";
import { Member } from "./rendezvous/member";
import type { Card } from "./rendezvous/protocol";
import { jobSecret } from "./rendezvous/secret";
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
}

/** srun has MPI if it sets up PMI, and that is worth starting only between machines. */
function meetsThroughMpi({ launcher, isLocal }: Placement): boolean {
  return (
    launcher === "mpirun" || (launcher === "srun" && !isLocal && launchedFor() !== undefined && libmpi.isInstalled())
  );
}

/** Waits for every rank. */
export async function introduce(placement: Placement, card: Card, timeout: number): Promise<Introductions> {
  return meetsThroughMpi(placement) ? throughMpi(card, timeout) : await atRendezvous(placement, card, timeout);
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

async function atRendezvous(placement: Placement, card: Card, timeout: number): Promise<Introductions> {
  const { rank, size, hosts, attempt } = placement;
  let rendezvous = placement.rendezvous!;
  const secret = jobSecret();
  const check = torchrunCheck(placement);
  const hub = hosts ? await startHubThread(rendezvous, secret, { widens: mayMeanAllAddresses(placement) }) : undefined;
  rendezvous = hub?.rendezvous ?? rendezvous;

  const member = await Member.join(rendezvous, secret, { room: "rank", rank, size, card, attempt }, timeout, check);
  let spansMachines = false;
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
  };
}
