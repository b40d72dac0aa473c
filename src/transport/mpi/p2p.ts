import { KiB } from "../../core/size";
import { TAG } from "../../mpi/handle";
import { RequestPool, Requests } from "../../mpi/requests";
import { messageStream } from "../../mpi/stream";
import type { PeerConnection } from "../p2p/peer-connection";
import type { HostChannel, RankContext } from "../transport";

/** MPI keeps short messages that nobody expects yet, without limit. After this much, a schedule's send waits for its receive. */
const UNCONFIRMED_BYTES = 256 * KiB;

/** Each test makes MPI poll its network, so a communicator's messages are all tested with one. They also fail together. */
const pools = new WeakMap<RankContext, { readonly pool: RequestPool; readonly poll: () => void }>();

/** Host memory through MPI's non-blocking messages. */
export function connectMpi(context: RankContext, { mpi, sends }: PeerConnection, forSchedule: boolean): HostChannel {
  const { handle, rank, tag = TAG.transfer } = mpi!;
  const { pool, poll } = pools.getOrInsertComputed(context, () => {
    const pool = new RequestPool();
    return { pool, poll: () => pool.poll() };
  });
  const window = forSchedule ? 16 : 4;
  const stream = messageStream(mpi!, pool, sends, window);
  let unconfirmed = forSchedule ? 0 : Number.NEGATIVE_INFINITY;
  return {
    window,
    linger: 5000,
    poll,
    move(address, bytes) {
      const confirms = unconfirmed + bytes >= UNCONFIRMED_BYTES;
      unconfirmed = confirms ? 0 : unconfirmed + bytes;
      return stream(address, bytes, confirms);
    },
    moveScratch: (address, bytes, owner) =>
      handle[sends ? "send" : "receive"](new Requests(owner), address, bytes, rank, tag).wait(),
  };
}
