import { exportEnvironment } from "./libc";
import { Library } from "./library";
import { fn } from "./signature";
import { struct } from "./struct";

/** Call before loading a library that may load UCX, which would take over the signals of Bun's JIT and WebAssembly. */
export function keepSignalsFromUcx(): void {
  process.env.UCX_ERROR_SIGNALS ??= "";
  process.env.UCX_DEBUG_SIGNO ??= "0";
  exportEnvironment("UCX_");
}

const PARAMETERS = "const ucp_request_param_t*";

/** UCX's messages with tags, from version 1.13. A call that starts one returns 0, a negative status or a request. */
export const libucp = new Library({
  name: "UCX",
  places: { override: "BUNCCL_LIBUCX", names: ["libucp.so.0"], homes: ["UCX_HOME", "CONDA_PREFIX"] },
  advice: "Install the package libucx0 (Debian and Ubuntu) or ucx (Fedora and conda-forge), set UCX_HOME to its root",
  beforeLoad: keepSignalsFromUcx,
  functions: {
    ucp_get_version_string: fn("const char*"),
    ucs_status_string: fn("const char*", "ucs_status_t"),
    ucp_config_read: fn("ucs_status_t", "const char*", "const char*", "ucp_config_t**"),
    ucp_config_release: fn("void", "ucp_config_t*"),
    ucp_init_version: fn(
      "ucs_status_t",
      "unsigned int",
      "unsigned int",
      "const ucp_params_t*",
      "const ucp_config_t*",
      "ucp_context_h*",
    ),
    ucp_cleanup: fn("void", "ucp_context_h"),

    ucp_worker_create: fn("ucs_status_t", "ucp_context_h", "const ucp_worker_params_t*", "ucp_worker_h*"),
    ucp_worker_destroy: fn("void", "ucp_worker_h"),
    ucp_worker_get_address: fn("ucs_status_t", "ucp_worker_h", "ucp_address_t**", "size_t*"),
    ucp_worker_release_address: fn("void", "ucp_worker_h", "ucp_address_t*"),
    ucp_worker_progress: fn("unsigned int", "ucp_worker_h"),
    ucp_worker_flush_nbx: fn("ucs_status_ptr_t", "ucp_worker_h", PARAMETERS),
    ucp_ep_create: fn("ucs_status_t", "ucp_worker_h", "const ucp_ep_params_t*", "ucp_ep_h*"),

    ucp_tag_send_nbx: fn("ucs_status_ptr_t", "ucp_ep_h", "const void*", "size_t", "ucp_tag_t", PARAMETERS),
    ucp_tag_send_sync_nbx: fn("ucs_status_ptr_t", "ucp_ep_h", "const void*", "size_t", "ucp_tag_t", PARAMETERS),
    ucp_tag_recv_nbx: fn("ucs_status_ptr_t", "ucp_worker_h", "void*", "size_t", "ucp_tag_t", "ucp_tag_t", PARAMETERS),
    ucp_request_check_status: fn("ucs_status_t", "void*"),
    ucp_request_cancel: fn("void", "ucp_worker_h", "void*"),
    ucp_request_free: fn("void", "void*"),
  },
});

/** The values of the macros and enumerators that bunccl uses. */
export const UCX = {
  UCS_INPROGRESS: 1,
  UCS_THREAD_MODE_SERIALIZED: 1,
  UCP_PARAM_FIELD_FEATURES: 1,
  UCP_FEATURE_TAG: 1,
  UCP_WORKER_PARAM_FIELD_THREAD_MODE: 1,
  UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: 1,
  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: 2,
  UCP_EP_PARAM_FIELD_ERR_HANDLER: 4,
  UCP_ERR_HANDLING_MODE_PEER: 1,
} as const;

// UCX reads only the fields that a struct's mask names.
export const ucp_params_t = struct("ucp_params_t", { field_mask: 8, features: 8 });
export const ucp_worker_params_t = struct("ucp_worker_params_t", { field_mask: 8, thread_mode: 4 });
export const ucp_ep_params_t = struct("ucp_ep_params_t", {
  field_mask: 8,
  address: 8,
  err_mode: 4,
  "err_handler.cb": 8,
  "err_handler.arg": 8,
});
export const ucp_request_param_t = struct("ucp_request_param_t", { op_attr_mask: 4 });
