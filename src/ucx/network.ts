import { libucp, UCX } from "../../ffi/ucx";
import type { Network, Pending } from "../core/network";
import { NO_PARAMETERS, statusText, type UcxWorker } from "./worker";

interface Request {
  readonly handle: number;
  readonly peer: number;
  isDone: boolean;
}

const DONE: Pending = { isDone: true };
const NEVER: Pending = { isDone: false };
const WHOLE_TAG = -1;

export class UcxNetwork implements Network {
  readonly dataTags = 2 ** 51;
  readonly eagerBytes = 2 ** 30;
  problem: string | undefined;
  readonly #worker: UcxWorker;
  readonly #commId: number;
  readonly #jobRanks: readonly number[];
  readonly #ownJobRank: number;
  readonly #requests: Request[] = [];
  /** By peer, the first tags of the messages to it and from it. */
  readonly #firstTags: [number[], number[]] = [[], []];

  constructor(worker: UcxWorker, commId: number, { jobRanks, rank }: { jobRanks: readonly number[]; rank: number }) {
    this.#worker = worker;
    this.#commId = commId;
    this.#jobRanks = jobRanks;
    this.#ownJobRank = jobRanks[rank]!;
  }

  send(address: number, bytes: number, to: number, tag: number, confirms?: boolean): Pending {
    const peer = this.#jobRanks[to]!;
    this.#firstTags[0][to] ??= this.#firstTag(this.#ownJobRank, peer);
    const send = confirms ? libucp.raw.ucp_tag_send_sync_nbx : libucp.raw.ucp_tag_send_nbx;
    return this.#started(
      send(this.#worker.endpointTo(peer), address, bytes, this.#firstTags[0][to] + tag, NO_PARAMETERS),
      to,
    );
  }

  receive(address: number, bytes: number, from: number, tag: number): Pending {
    this.#firstTags[1][from] ??= this.#firstTag(this.#jobRanks[from]!, this.#ownJobRank);
    const whole = this.#firstTags[1][from] + tag;
    return this.#started(
      libucp.raw.ucp_tag_recv_nbx(this.#worker.handle, address, bytes, whole, WHOLE_TAG, NO_PARAMETERS),
      from,
    );
  }

  poll(): void {
    const requests = this.#requests;
    if (requests.length > 0) this.#worker.progress();
    for (let i = requests.length - 1; i >= 0; i--) {
      const request = requests[i]!;
      const status = libucp.raw.ucp_request_check_status(request.handle);
      if (status === UCX.UCS_INPROGRESS) continue;
      libucp.raw.ucp_request_free(request.handle);
      request.isDone = this.#hasPassed(status, request.peer);
      requests[i] = requests.at(-1)!;
      requests.pop();
    }
  }

  abandon(): boolean {
    let isInUse = false;
    for (const { handle } of this.#requests.splice(0)) {
      libucp.raw.ucp_request_cancel(this.#worker.handle, handle);
      isInUse ||= libucp.raw.ucp_request_check_status(handle) === UCX.UCS_INPROGRESS;
      libucp.raw.ucp_request_free(handle);
    }
    return isInUse;
  }

  #started(handle: number, peer: number): Pending {
    if (handle <= 0) return this.#hasPassed(handle, peer) ? DONE : NEVER;
    const request = { handle, peer, isDone: false };
    this.#requests.push(request);
    return request;
  }

  /** A failure is mostly a peer's death, which the job soon hears of with its cause. */
  #hasPassed(status: number, peer: number): boolean {
    if (status !== 0) this.problem ??= `UCX cannot reach rank ${peer} (${statusText(status)})`;
    return status === 0;
  }

  /** UCX matches by tags alone, so they tell the communicator and the sender too. */
  #firstTag(from: number, to: number): number {
    return Number(Bun.hash(`${this.#worker.contacts.get(to)!.key} ${this.#commId} ${from}`) >> 12n);
  }
}
