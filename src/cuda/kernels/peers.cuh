// What the kernels that wait for other ranks have in common.
#pragma once
#include "elements.cuh"

namespace bunccl {

constexpr int THREADS = BUNCCL_THREADS;
constexpr int MAX_RANKS = BUNCCL_MAX_RANKS;
constexpr int MAX_BLOCKS = BUNCCL_MAX_BLOCKS;

// In host memory. The host sets `abort`; a rank whose deadline passes names the peer that it waited for.
struct Status {
  uint32 abort;
  uint32 late[MAX_RANKS];
  // The `ticket` of the last kernel that has started.
  uint32 started;
};

// The clock is the host's, in milliseconds, and stands still while the process is suspended.
struct Deadline {
  Status* status;
  const uint32* clock;
  uint64 timeout_ms;
  // Unless it is 0, the host wants to know how far the GPU has got.
  uint64 ticket;
};

__device__ inline void report_start(const Deadline& deadline) {
  if (deadline.ticket && blockIdx.x == 0 && threadIdx.x == 0) store_relaxed(&deadline.status->started, deadline.ticket);
}

// Decides when one wait is given up.
struct Patience {
  const Deadline& deadline;
  uint64 slack_ms = 0;
  uint32 start = 0;
  uint32 spins = 0;

  // Called after each poll that fails. The host's flag is a bus round trip away, so it is read less often.
  __device__ bool has_run_out(int peer) { return is_due() && is_over(peer); }

  __device__ bool is_due() { return between_polls(), ++spins % 256 == 0; }

  __device__ bool is_over(int peer) {
    Status* status = deadline.status;
    const uint32 now = load_relaxed(deadline.clock), aborted = load_relaxed(&status->abort);
    if (start == 0) start = now;
    const bool overdue = now - start > deadline.timeout_ms + slack_ms;
    if (overdue) store_release(&status->late[peer], 1);
    if (!overdue && !aborted) return false;
    store_release(&status->abort, 1);
    return true;
  }
};

}  // namespace bunccl
