// How ranks come to reach each other through UCX.
import { attempt, BuncclError, showRanks } from "../../core/error";
import { TAG } from "../../core/network";
import { outcomeOf, type Steps } from "../../core/operation";
import { WaitClock } from "../../core/wait-clock";
import { returnBlock, takeBlock } from "../../host/blocks";
import { isContainerBridge } from "../../host/machine";
import { UcxNetwork } from "../../ucx/network";
import { UcxWire } from "../../ucx/wire";
import { UcxWorker } from "../../ucx/worker";
import type { ControlPlane } from "../control/control-plane";
import type { Members } from "../control/members";
import { recall } from "../lending";
import { idleHooks } from "../progress";
import { interfaceWith, isLoopback, isRouted, ownInterfaces } from "./rendezvous/interfaces";

/** How long a first message may take, before UCX is taken not to get through. */
const GREETING_MS = 10_000;

/** A job's hold on UCX. */
export class UcxAccess {
  /** Why the ranks that last tried cannot use it. */
  problem: BuncclError | undefined;
  readonly #netInterfaces: string | undefined;
  #worker: UcxWorker | undefined;

  /** `address` is one of this machine's that the other ranks reach, if one is known. */
  constructor(address: string | undefined) {
    this.#netInterfaces = address ? interfaceWith(address) : outwardInterfaces().join() || undefined;
  }

  /** Every rank of `control` runs it, and all learn whether they can use UCX from now on. */
  *connect(control: ControlPlane): Steps<boolean> {
    const { jobRanks } = control.members;
    const open = () =>
      outcomeOf(
        () => this.#open().contact,
        (error) => (error as Error).message,
      );
    const outcomes = yield* control.allGatherResults(open);
    let failures = outcomes.map((outcome) => ("failure" in outcome ? outcome.failure : undefined));
    if (!failures.some(Boolean)) {
      for (const [rank, outcome] of outcomes.entries())
        if ("value" in outcome) this.#worker!.contacts.getOrInsert(jobRanks[rank]!, outcome.value);
      const failure = control.members.size > 1 ? yield* this.#greet(control) : undefined;
      failures = yield* control.allGatherResults(() => failure);
    }
    const ranks = failures.flatMap((failure, rank) => (failure ? control.watchdog.nameOf(rank) : []));
    const message = `UCX does not work for ${showRanks(ranks)}. ${failures.find(Boolean)}`;
    this.problem = ranks.length > 0 ? new BuncclError("unavailable", message, { ranks }) : undefined;
    return ranks.length === 0;
  }

  networkOf(commId: number, members: Members, like?: UcxWire): UcxNetwork {
    return new UcxNetwork(this.#worker!, new UcxWire(this.#worker!, commId, members, like));
  }

  /** It is for the operations of a queue, which never has two threads. */
  wireOf(commId: number, members: Members): UcxWire {
    return new UcxWire(this.#worker!, commId, members);
  }

  #open(): UcxWorker {
    if (!this.#worker) {
      this.#worker = new UcxWorker(this.#netInterfaces, recall);
      // A peer may be connecting, or reading what this rank has sent.
      idleHooks.add(() => this.#worker!.progress());
    }
    return this.#worker;
  }

  /** Each rank sends a byte to the next, as a firewall may let only the rendezvous through. Returns what went wrong. */
  *#greet({ commId, members }: ControlPlane): Steps<string | undefined> {
    const { rank, size } = members;
    const [network, block, clock] = [this.networkOf(commId, members), takeBlock(2), new WaitClock()];
    const received = network.receive(block, 1, (rank + size - 1) % size, TAG.greeting);
    const sent = attempt(() => network.send(block + 1, 1, (rank + 1) % size, TAG.greeting));
    try {
      for (; sent && !network.problem && clock.read() < GREETING_MS; yield) {
        network.poll();
        if (sent.isDone && received.isDone) return undefined;
      }
    } finally {
      if (!network.abandon()) returnBlock(block, 2);
    }
    const where = process.env.UCX_NET_DEVICES ?? this.#netInterfaces;
    return (
      `${network.problem ?? "Its first message did not get through"}${where ? ` on ${where}` : ""}. It listens on a free ` +
      "port of each rank: open a range in the firewall and name it in UCX_TCP_PORT_RANGE, or set UCX_NET_DEVICES."
    );
  }
}

/** Those that Open MPI has been given by name, or else those that another machine might reach. */
function outwardInterfaces(): string[] {
  const isOutward = (address: string): boolean => isRouted(address) && !isLoopback(address);
  const outward = Object.entries(ownInterfaces()).flatMap(([name, addresses]) =>
    addresses.some(isOutward) ? name : [],
  );
  const given = outward.filter((name) => process.env.OMPI_MCA_btl_tcp_if_include?.split(",").includes(name));
  return given.length > 0 ? given : outward.filter((name) => !isContainerBridge(name));
}
