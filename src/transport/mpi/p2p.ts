import type { Operation, Steps } from "../../core/operation";
import { KiB } from "../../core/size";
import { TAG } from "../../mpi/handle";
import { RequestPool, Requests } from "../../mpi/requests";
import { MessageStream } from "../../mpi/stream";
import type { MpiPeer, PeerConnection } from "../p2p/peer-connection";
import type { HostChannel, RankContext } from "../transport";

/** MPI keeps short messages that nobody expects yet, without limit. After this much, a schedule's send waits for its receive. */
const UNCONFIRMED_BYTES = 256 * KiB;

/** Each test makes MPI poll its network, so a communicator's messages are all tested with one. They also fail together. */
const pools = new WeakMap<RankContext, { readonly pool: RequestPool; readonly poll: () => void }>();

/** Host memory through MPI's non-blocking messages. */
export class MpiChannel implements HostChannel {
  readonly window: number;
  readonly linger = 5000;
  readonly poll: () => void;
  readonly #peer: MpiPeer;
  readonly #sends: boolean;
  readonly #stream: MessageStream;
  #unconfirmed: number;

  constructor(context: RankContext, { mpi, sends }: PeerConnection, forSchedule: boolean) {
    const { pool, poll } = pools.getOrInsertComputed(context, () => {
      const pool = new RequestPool();
      return { pool, poll: () => pool.poll() };
    });
    this.poll = poll;
    this.window = forSchedule ? 16 : 4;
    this.#peer = mpi!;
    this.#sends = sends;
    this.#stream = new MessageStream(mpi!.handle, pool, mpi!.rank, sends, this.window, mpi!.tag);
    this.#unconfirmed = forSchedule ? 0 : Number.NEGATIVE_INFINITY;
  }

  move(address: number, bytes: number): Operation {
    const confirms = this.#unconfirmed + bytes >= UNCONFIRMED_BYTES;
    this.#unconfirmed = confirms ? 0 : this.#unconfirmed + bytes;
    return this.#stream.move(address, bytes, confirms);
  }

  moveScratch(address: number, bytes: number, owner: unknown): Steps {
    const { handle, rank, tag = TAG.transfer } = this.#peer;
    return handle[this.#sends ? "send" : "receive"](new Requests(owner), address, bytes, rank, tag).wait();
  }
}
