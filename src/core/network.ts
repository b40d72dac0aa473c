// Messages between a communicator's ranks, as MPI and UCX both give them.

export interface Pending {
  readonly isDone: boolean;
}

/** What messages are for. Those of one tag keep their order from each rank to each other. */
export const TAG = {
  transfer: 0,
  gpuCollective: 1,
  step: 2,
  forward: 3,
  back: 4,
  greeting: 5,
  message: 6,
  data: 8,
} as const;

/**
 * Messages that are polled together, and fail together. A library cannot take one back, so it is given only memory
 * that is bunccl's own.
 */
export interface Network {
  /** Why a message cannot get through, if one cannot. It then stays pending. */
  readonly problem?: string | undefined;
  /** A send that `confirms` finishes only once its receive has started. */
  send(address: number, bytes: number, to: number, tag: number, confirms?: boolean): Pending;
  /** The message may be shorter. */
  receive(address: number, bytes: number, from: number, tag: number): Pending;
  poll(): void;
  /** Gives up on the pending messages. Returns whether the library may go on using their memory. */
  abandon(): boolean;
}

/** The same messages as numbered requests, so that machine code can move them. A request of 0 has finished at once. */
export interface Wire extends Pick<Network, "problem"> {
  /** How many tags there are from `TAG.data` on. */
  readonly dataTags: number;
  /** A longer message may stop halfway, for a round trip in which the link is idle. */
  readonly eagerBytes: number;
  /** It comes before the first message to a peer, or from it. */
  reach(peer: number, sends: boolean): void;
  send(address: number, bytes: number, to: number, tag: number, confirms: boolean): number;
  receive(address: number, bytes: number, from: number, tag: number): number;
  poll(): void;
  /** Once it has returned true, the request is gone. */
  hasEnded(request: number, peer: number): boolean;
  /** Gives up on a request. Returns whether the library may go on using its memory. */
  cancel(request: number): boolean;
}

/** A wire that only JavaScript can use. Its requests are cancelled all together. */
export function wireOver(network: Network & Pick<Wire, "dataTags" | "eagerBytes">): Wire {
  const requests: Pending[] = [];
  let underWay = 0;
  const add = (request: Pending): number => {
    if (underWay++ === 0) requests.length = 0;
    return requests.push(request);
  };
  return {
    dataTags: network.dataTags,
    eagerBytes: network.eagerBytes,
    reach() {},
    send: (address, bytes, to, tag, confirms) => add(network.send(address, bytes, to, tag, confirms)),
    receive: (address, bytes, from, tag) => add(network.receive(address, bytes, from, tag)),
    poll: () => network.poll(),
    hasEnded: (request) => requests[request - 1]!.isDone && underWay-- > 0,
    cancel: () => network.abandon(),
  };
}
