import { libucp, UCX } from "../../ffi/ucx";
import type { Wire } from "../core/network";
import { struct } from "../host/struct";
import { NO_PARAMETERS, statusText, type UcxWorker } from "./worker";

const WHOLE_TAG = -1;

type Ranks = { readonly jobRanks: readonly number[]; readonly rank: number };

/** Machine code can use it for the peers that it has reached. A request below 0 is the status with which it failed. */
export class UcxWire extends struct({ status: "int", failedPeer: "int" }) implements Wire {
  readonly dataTags = 2 ** 51;
  readonly eagerBytes = 2 ** 30;
  private readonly handle: number;
  // By peer: its endpoint, and the first tags of the messages to it and from it.
  private readonly endpoints: Float64Array;
  private readonly sentTags: Float64Array;
  private readonly receivedTags: Float64Array;
  private readonly parameters = NO_PARAMETERS;
  private readonly inProgress = UCX.UCS_INPROGRESS;
  private readonly startSend = libucp.raw.ucp_tag_send_nbx;
  private readonly startSyncSend = libucp.raw.ucp_tag_send_sync_nbx;
  private readonly startReceive = libucp.raw.ucp_tag_recv_nbx;
  private readonly progress = libucp.raw.ucp_worker_progress;
  private readonly statusOf = libucp.raw.ucp_request_check_status;
  private readonly free = libucp.raw.ucp_request_free;
  readonly #worker: UcxWorker;
  readonly #commId: number;
  readonly #jobRanks: readonly number[];
  readonly #ownJobRank: number;

  /** It shares the tables of `like`, which is of the same communicator. */
  constructor(worker: UcxWorker, commId: number, { jobRanks, rank }: Ranks, like?: UcxWire) {
    super();
    this.handle = worker.handle;
    this.endpoints = like?.endpoints ?? new Float64Array(jobRanks.length);
    this.sentTags = like?.sentTags ?? new Float64Array(jobRanks.length);
    this.receivedTags = like?.receivedTags ?? new Float64Array(jobRanks.length);
    this.#worker = worker;
    this.#commId = commId;
    this.#jobRanks = jobRanks;
    this.#ownJobRank = jobRanks[rank]!;
  }

  /** A failure is mostly a peer's death, which the job soon hears of with its cause. */
  get problem(): string | undefined {
    return this.status === 0 ? undefined : `UCX cannot reach rank ${this.failedPeer} (${statusText(this.status)})`;
  }

  reach(peer: number, sends: boolean): void {
    if ((sends ? this.endpoints : this.receivedTags)[peer] !== 0) return;
    const jobRank = this.#jobRanks[peer]!;
    this.sentTags[peer] = this.#firstTag(this.#ownJobRank, jobRank);
    this.receivedTags[peer] = this.#firstTag(jobRank, this.#ownJobRank);
    if (sends) this.endpoints[peer] = this.#worker.endpointTo(jobRank);
  }

  send(address: number, bytes: number, to: number, tag: number, confirms: boolean): number {
    const whole = this.sentTags[to]! + tag;
    if (confirms) return this.startSyncSend(this.endpoints[to]!, address, bytes, whole, this.parameters);
    return this.startSend(this.endpoints[to]!, address, bytes, whole, this.parameters);
  }

  receive(address: number, bytes: number, from: number, tag: number): number {
    return this.startReceive(this.handle, address, bytes, this.receivedTags[from]! + tag, WHOLE_TAG, this.parameters);
  }

  poll(): void {
    this.progress(this.handle);
  }

  hasEnded(request: number, peer: number): boolean {
    // A status is one byte, and machine code gets the whole register.
    const status = request < 0 ? request : ((this.statusOf(request) + 128) & 255) - 128;
    if (status === 0) this.free(request);
    if (status !== 0 && status !== this.inProgress && this.status === 0) {
      this.status = status;
      this.failedPeer = peer;
    }
    return status === 0;
  }

  cancel(request: number): boolean {
    if (request < 0) return false;
    if (this.statusOf(request) === this.inProgress) libucp.raw.ucp_request_cancel(this.handle, request);
    const isInUse = this.statusOf(request) === this.inProgress;
    this.free(request);
    return isInUse;
  }

  /** UCX matches by tags alone, so they tell the communicator and the sender too. */
  #firstTag(from: number, to: number): number {
    return Number(Bun.hash(`${this.#worker.contacts.get(to)!.key} ${this.#commId} ${from}`) >> 12n);
  }
}
