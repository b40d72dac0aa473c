import { existsSync, readdirSync } from "node:fs";
import { atThreadExit, LIBC, libc, openForThread } from "../../ffi/libc";
import { readAddress, stableAddressOf } from "../../ffi/struct";
import { libucp, UCX, ucp_ep_params_t, ucp_params_t, ucp_request_param_t, ucp_worker_params_t } from "../../ffi/ucx";
import { nativeError } from "../core/error";
import { atExit } from "../core/exit";
import { WaitClock } from "../core/wait-clock";
import { viewOf } from "../host/memory";
import { nap } from "../host/wait";

const API_VERSION = [1, 13] as const;
const RDMA_DEVICES = "/sys/class/infiniband";

/** How often a rank that is idle in its event loop lets UCX answer its peers. */
const IDLE_POLL_MS = 50;
/** How long a rank waits at its exit for its last messages to be read. */
const PARTING_MS = 5000;

export const NO_PARAMETERS = ucp_request_param_t.pack({});

export const statusText = (status: number): string => libucp.raw.ucs_status_string(status) ?? `status ${status}`;

const ucp = libucp.checked((name, status) =>
  nativeError("unavailable", { function: name, status, text: statusText(status) }, "UCX_LOG_LEVEL=info shows more."),
);

/** How to reach a rank. UCX's endpoints check nobody, so its tags depend on a `key` that only the job's ranks are told. */
export interface UcxContact {
  readonly address: Uint8Array;
  readonly key: string;
}

/** One rank's end of UCX, for all its communicators. Peers are ranks of the job. */
export class UcxWorker {
  readonly handle: number;
  readonly contact: UcxContact;
  readonly contacts = new Map<number, UcxContact>();
  /** Call before this thread uses it. Another may have been moving a call. */
  readonly claim: () => void;
  readonly #endpoints = new Map<number, number>();

  /** It listens on `netInterfaces`, which commas part, and on RDMA devices. With none, or with `UCX_NET_DEVICES`, that is left to UCX. */
  constructor(netInterfaces: string | undefined, claim: () => void) {
    this.claim = claim;
    using cleanup = new DisposableStack();
    // Ranks that are threads have one environment, so they take turns. The file is one that nothing else locks.
    const lock = openForThread("/proc/self/limits");
    libc.raw.flock(lock, LIBC.LOCK_EX);
    cleanup.defer(() => void libc.raw.flock(lock, LIBC.LOCK_UN));
    // Only the variables have the same names in all versions. They go again, as an MPI or NCCL may use UCX too.
    for (const [name, value] of Object.entries(settingsFor(netInterfaces))) {
      if (!value || process.env[name] !== undefined) continue;
      libc.raw.setenv(name, value, 1);
      cleanup.defer(() => void libc.raw.unsetenv(name));
    }
    libucp.load();
    const config = cleanup.adopt(
      readAddress((out) => ucp.ucp_config_read(null, null, out)),
      libucp.raw.ucp_config_release,
    );
    const features = ucp_params_t.pack({ field_mask: UCX.UCP_PARAM_FIELD_FEATURES, features: UCX.UCP_FEATURE_TAG });
    const context = readAddress((out) => ucp.ucp_init_version(...API_VERSION, features, config, out));
    if (!Bun.isMainThread) atThreadExit(libucp.addressOf("ucp_cleanup"), context);
    const mode = ucp_worker_params_t.pack({
      field_mask: UCX.UCP_WORKER_PARAM_FIELD_THREAD_MODE,
      thread_mode: UCX.UCS_THREAD_MODE_SERIALIZED,
    });
    this.handle = readAddress((out) => ucp.ucp_worker_create(context, mode, out));
    if (!Bun.isMainThread) atThreadExit(libucp.addressOf("ucp_worker_destroy"), this.handle);

    const bytes = new BigUint64Array(1);
    const address = readAddress((out) => ucp.ucp_worker_get_address(this.handle, out, bytes));
    this.contact = { address: new Uint8Array(viewOf(address, Number(bytes[0]))).slice(), key: crypto.randomUUID() };
    libucp.raw.ucp_worker_release_address(this.handle, address);
    setInterval(() => this.progress(), IDLE_POLL_MS).unref();
    atExit("connections", (status) => status === 0 && this.#flush());
  }

  progress(): void {
    this.claim();
    libucp.raw.ucp_worker_progress(this.handle);
  }

  /** It connects in the background, at the first use. */
  endpointTo(peer: number): number {
    return this.#endpoints.get(peer) ?? this.#connect(peer);
  }

  #connect(peer: number): number {
    this.claim();
    const parameters = ucp_ep_params_t.pack({
      field_mask:
        UCX.UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
        UCX.UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
        UCX.UCP_EP_PARAM_FIELD_ERR_HANDLER,
      address: stableAddressOf(this.contacts.get(peer)!.address),
      err_mode: UCX.UCP_ERR_HANDLING_MODE_PEER,
      // Messages tell of their own failures, so any function will do that has no effect.
      "err_handler.cb": libc.addressOf("getpagesize"),
    });
    const endpoint = readAddress((out) => ucp.ucp_ep_create(this.handle, parameters, out));
    this.#endpoints.set(peer, endpoint);
    return endpoint;
  }

  /** A send that has finished may still be in UCX's buffers. */
  #flush(): void {
    this.claim();
    const request = libucp.raw.ucp_worker_flush_nbx(this.handle, NO_PARAMETERS);
    const isPending = (): boolean => request > 0 && libucp.raw.ucp_request_check_status(request) === UCX.UCS_INPROGRESS;
    for (const clock = new WaitClock(); isPending() && clock.read() < PARTING_MS; nap()) this.progress();
  }
}

function settingsFor(netInterfaces: string | undefined): Record<string, string | undefined> {
  const ports = (existsSync(RDMA_DEVICES) ? readdirSync(RDMA_DEVICES) : []).flatMap((device) =>
    readdirSync(`${RDMA_DEVICES}/${device}/ports`).map((port) => `${device}:${port}`),
  );
  const isTcp = ports.length === 0;
  return {
    // It would write among the script's output, as when a peer dies while it connects.
    UCX_LOG_FILE: "stderr",
    UCX_NET_DEVICES: netInterfaces && [netInterfaces, ...ports].join(),
    // A machine's own ranks have shared memory, and GPUs are not its business.
    UCX_TLS: isTcp ? "tcp" : "ib,tcp",
    // Without this, connecting to a port behind a firewall blocks for minutes.
    UCX_TCP_CONN_NB: "y",
    // Over TCP, a message goes in one write, with no handshake before it.
    UCX_TCP_TX_SEG_SIZE: "272K",
    UCX_TCP_RX_SEG_SIZE: "272K",
    UCX_RNDV_THRESH: isTcp ? "inf" : undefined,
    UCX_ZCOPY_THRESH: isTcp ? "4K" : undefined,
  };
}
