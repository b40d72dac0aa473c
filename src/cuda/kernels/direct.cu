// Collectives over memory that the ranks have mapped from each other. Each rank launches its own
// kernel: it waits for its peers' kernels to start, does its share, and waits for them to do theirs.
#include "peers.cuh"

namespace bunccl {

// One for each rank, in its GPU's memory. A rank spins only on its own, and block b meets only the peers' block b.
struct Signals {
  // The last barrier that each peer's block has reached.
  uint32 reached[MAX_BLOCKS][MAX_RANKS];
  // The last barrier that this rank's block passed. It is not an argument, so a replayed launch moves on too.
  uint32 epoch[MAX_BLOCKS];
  // Set for good by any rank that gives up.
  uint32 aborted;
};

template <int RANKS> struct Meeting {
  uint64 rank;
  // 0 if the stream has done the waiting, and will do it again afterwards.
  uint64 waits;
  Deadline deadline;
  Signals* signals[RANKS];
};

template <int WIDTH> struct Task {
  // This rank's position among the `workers` that share the data, or `workers` if it is not one.
  uint64 worker;
  uint64 workers;
  // The elements before `head` and from `tail` on go one by one. Those between go 16 bytes at a time.
  uint64 head;
  uint64 tail;
  uint64 count;
  const void* inputs[WIDTH];
  // Null where a rank wants no result, or has it already.
  void* outputs[WIDTH];
};

// One task that spans all ranks' buffers, or a task for each rank that joins just two.
template <int WIDTH, int RANKS> struct Work { Task<WIDTH> tasks[RANKS / WIDTH]; };

// Run by thread `peer` of a block. Returns false if the collective has been given up.
template <int RANKS> __device__ bool meet(const Meeting<RANKS>& meeting, int peer, uint32 barrier) {
  Signals* own = meeting.signals[meeting.rank];
  store_release(&meeting.signals[peer]->reached[blockIdx.x][meeting.rank], barrier);

  for (Patience patience{meeting.deadline};;) {
    // A rank that comes after the others gave up finds their barrier complete, and must not touch their buffers.
    if (load_relaxed(&own->aborted)) return false;
    if (int32(load_acquire(&own->reached[blockIdx.x][peer]) - barrier) >= 0) return true;
    if (!patience.has_run_out(peer)) continue;
    for (int r = 0; r < RANKS; r++) store_release(&meeting.signals[r]->aborted, 1);
  }
}

template <int RANKS> __device__ bool barrier(const Meeting<RANKS>& meeting, uint32 number) {
  bool met = threadIdx.x >= RANKS || threadIdx.x == meeting.rank || meet(meeting, threadIdx.x, number);
  return __syncthreads_and(met);
}

// Reduces the inputs in rank order, in packs of N elements, and writes each result to every output. One thread
// reads and writes each position, so an output may be its input. A single input is copied bit for bit.
template <class T, class Op, int INPUTS, int N, int UNROLL, int WIDTH>
__device__ void process(const Task<WIDTH>& task, uint64 begin, uint64 end) {
  using P = Pack<T, N>;
  const uint64 packs = (end - begin) / N;
  const uint64 stride = task.workers * gridDim.x * THREADS;
  const uint64 first = (task.worker * gridDim.x + blockIdx.x) * THREADS + threadIdx.x;

  for (uint64 base = first; base < packs; base += UNROLL * stride) {
    P results[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      // Reading the first position again, in place of a branch, keeps all the loads in flight together.
      const uint64 at = base + u * stride < packs ? base + u * stride : base;
      auto load = [&](int r) { return reinterpret_cast<const P*>(static_cast<const T*>(task.inputs[r]) + begin)[at]; };
      results[u] = load(0);
      if constexpr (INPUTS > 1) {
        Total<T, Op> totals[N];
#pragma unroll
        for (int i = 0; i < N; i++) totals[i].start(widen(results[u].lanes[i]));
#pragma unroll
        for (int r = 1; r < INPUTS; r++) {
          const P next = load(r);
#pragma unroll
          for (int i = 0; i < N; i++) totals[i].add(widen(next.lanes[i]));
        }
#pragma unroll
        for (int i = 0; i < N; i++) totals[i].finish(results[u].lanes[i], INPUTS);
      }
    }
#pragma unroll
    for (int r = 0; r < WIDTH; r++) {
      if (task.outputs[r] == nullptr) continue;
      P* output = reinterpret_cast<P*>(static_cast<T*>(task.outputs[r]) + begin);
#pragma unroll
      for (int u = 0; u < UNROLL; u++) {
        if (base + u * stride < packs) output[base + u * stride] = results[u];
      }
    }
  }
}

// The launch bounds keep a block within half of a multiprocessor, and the host launches at most one for each.
template <class T, class Op, int INPUTS, int WIDTH, int RANKS>
__global__ void __launch_bounds__(THREADS, 2)
    direct(const __grid_constant__ Meeting<RANKS> meeting, const __grid_constant__ Work<WIDTH, RANKS> work) {
  Signals* own = meeting.signals[meeting.rank];
  const uint32 passed = own->epoch[blockIdx.x];
  // A stream's waits are released when a collective is given up, and the peers' buffers are then not to be touched.
  if (meeting.waits ? !barrier(meeting, passed + 1) : load_relaxed(&own->aborted)) return;

#pragma unroll 1
  for (int t = 0; t < RANKS / WIDTH; t++) {
    const Task<WIDTH>& task = work.tasks[t];
    if (task.worker == task.workers) continue;
    // Four loads in flight for each thread fill the memory system.
    constexpr int UNROLL = INPUTS >= 4 ? 1 : 4 / INPUTS;
    process<T, Op, INPUTS, 16 / sizeof(T), UNROLL>(task, task.head, task.tail);
    process<T, Op, INPUTS, 1, UNROLL>(task, 0, task.head);
    process<T, Op, INPUTS, 1, 1>(task, task.tail, task.count);
  }
  if (!meeting.waits) return;

  // The block's writes come before its signal.
  __syncthreads();
  if (barrier(meeting, passed + 2) && threadIdx.x == 0) own->epoch[blockIdx.x] = passed + 2;
}

}  // namespace bunccl
