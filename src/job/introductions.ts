// How ranks with no parent in common first hear of each other: through MPI, or at a rendezvous.
import { hostname } from "node:os";
import { launchedFor, libmpi } from "../../ffi/mpi";
import { textOf } from "../../ffi/struct";
import { atExit } from "../core/exit";
import { MpiCommunicator } from "../mpi/communicator";
import { MpiHandle } from "../mpi/handle";
import type { Courier } from "./mail";
import { MpiCourier } from "./mpi-courier";
import type { Placement } from "./placement";
import { startHubThread } from "./rendezvous/hub-thread";
import { Member } from "./rendezvous/member";
import type { Card } from "./rendezvous/protocol";
import { jobSecret } from "./rendezvous/secret";

const CARD_BYTES = 512;

export interface Introductions {
  readonly rank: number;
  readonly cards: readonly Card[];
  readonly courier: Courier;
  readonly throughMpi: boolean;
  readonly provenAddress?: string;
}

/** srun has MPI if it sets up PMI, and that is worth starting only between machines. */
function meetsThroughMpi({ launcher, isLocal }: Placement): boolean {
  return (
    launcher === "mpirun" || (launcher === "srun" && !isLocal && launchedFor() !== undefined && libmpi.isInstalled())
  );
}

/** Waits for every rank. Each offers `fd` as the memory for its machine. */
export async function introduce(placement: Placement, fd: number, timeout: number): Promise<Introductions> {
  const card = { host: hostname(), pid: process.pid, fd, ranks: 1 };
  return meetsThroughMpi(placement) ? throughMpi(card) : await atRendezvous(placement, card, timeout);
}

function throughMpi(card: Card): Introductions {
  const handle = MpiHandle.world().duplicate();
  const all = Buffer.alloc(handle.size * CARD_BYTES);
  const slot = (rank: number): Buffer => all.subarray(rank * CARD_BYTES, (rank + 1) * CARD_BYTES);
  slot(handle.rank).write(JSON.stringify(card));
  MpiCommunicator.world().allGather(slot(handle.rank), all);
  const cards = Array.from({ length: handle.size }, (_, rank) => JSON.parse(textOf(slot(rank))) as Card);
  return { rank: handle.rank, cards, courier: new MpiCourier(handle), throughMpi: true };
}

async function atRendezvous(placement: Placement, card: Card, timeout: number): Promise<Introductions> {
  const { rank, size, hosts } = placement;
  let rendezvous = placement.rendezvous!;
  const secret = jobSecret();
  // A machine's own name often stands for a loopback address there, so the hub does not listen by name.
  const address = rendezvous.host === "127.0.0.1" ? rendezvous.host : undefined;
  const hub = hosts ? await startHubThread({ ...rendezvous, address, secret }) : undefined;
  if (hub) rendezvous = { ...rendezvous, host: "127.0.0.1", ports: [hub.port] };

  const member = await Member.join(rendezvous, secret, { room: "rank", rank, size, card }, timeout);
  const spansMachines = member.cards.some(({ host }) => host !== card.host);
  atExit("connections", (status) => {
    member.leave();
    // Other machines may still need the rendezvous, in communicators that this rank is no part of.
    if (status === 0 && spansMachines) hub?.outlastMembers();
  });
  return { rank, cards: member.cards, courier: member, throughMpi: false, provenAddress: member.provenAddress };
}
