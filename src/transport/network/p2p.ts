import type { Network, Pending } from "../../core/network";
import { progress, type Steps } from "../../core/operation";
import { KiB } from "../../core/size";
import { LINGER_MS } from "../../job/control/machine-steps";
import type { HostChannel } from "../transport";
import { Backlog } from "./backlog";
import { messageStream, type NetworkPeer } from "./stream";

/** After this much, even a short send of a schedule waits for its receive. */
const UNCONFIRMED_BYTES = 256 * KiB;

/** What a library may use until the process ends. */
const parked: unknown[] = [];

/** Each poll makes the library look at its devices, so channels that share a network share one. */
const polls = new WeakMap<Network, () => void>();

/** Host memory through a network's messages. */
export function connectNetwork(peer: NetworkPeer, sends: boolean, forSchedule: boolean): HostChannel {
  const { network, rank, tag } = peer;
  const window = forSchedule ? 16 : 2;
  const stream = messageStream(peer, sends, window);
  const backlog = new Backlog(1, UNCONFIRMED_BYTES, 0);
  return {
    window,
    linger: LINGER_MS,
    poll: polls.getOrInsertComputed(network, () => () => network.poll()),
    move: (address, bytes) => stream(address, bytes, forSchedule && backlog.isDue(0, bytes)),
    *moveScratch(address, bytes, owner): Steps {
      const pending: Pending = network[sends ? "send" : "receive"](address, bytes, rank, tag);
      try {
        for (network.poll(); !pending.isDone; network.poll()) yield;
        progress.count++;
      } finally {
        if (!pending.isDone) {
          network.abandon();
          parked.push(owner);
        }
      }
    },
  };
}
