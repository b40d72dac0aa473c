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
  // A count of tiles, which is back at 0 when all have been taken.
  uint32 taken;
};

// A stream may do the waiting by itself, before the kernel and after it.
enum Waits : uint64 { NEVER, MEETS, LINGERS };

template <int RANKS> struct Meeting {
  uint64 rank;
  Waits waits;
  Deadline deadline;
  Signals* signals[RANKS];
};

template <int WIDTH> struct Task {
  // Tiles hold the elements from `head` to `tail`. Those before and after, up to `count`, are too few for a vector.
  uint64 head;
  uint64 tail;
  uint64 count;
  // Whether every buffer is aligned to 16 bytes at `head`.
  uint32 is_aligned;
  // How many of its tiles are this rank's.
  uint32 tiles;
  const void* inputs[WIDTH];
  // Null where a rank wants no result, or has it already.
  void* outputs[WIDTH];
};

// One task that spans all ranks' buffers, or a task for each rank that joins just two.
template <int WIDTH, int RANKS> struct Work {
  // This rank has `tiles` in all, each of `tile` elements. Of a task it has every `workers`th one, from number `worker` on.
  uint32 tiles, tile, worker, workers;
  // Its blocks start with the tiles from `first` on. Those from `second` on go to whichever block is free, by this count.
  uint32 first, second;
  uint32* taken;
  // Whether the next kernel may wait beside this one all through its work.
  uint64 is_short;
  Task<WIDTH> tasks[RANKS / WIDTH];
};

// Run by thread `peer` of a block. Returns false if the collective has been given up.
template <int RANKS> __device__ bool meet(const Meeting<RANKS>& meeting, int peer, uint32 barrier, bool has_written) {
  Signals* own = meeting.signals[meeting.rank];
  uint32* signal = &meeting.signals[peer]->reached[blockIdx.x][meeting.rank];
  // What earlier kernels wrote is visible already, and a release costs a fence.
  has_written ? store_release(signal, barrier) : store_relaxed(signal, barrier);

  for (Patience patience{meeting.deadline};;) {
    if (int32(load_acquire(&own->reached[blockIdx.x][peer]) - barrier) >= 0) return true;
    if (!patience.has_run_out(peer)) continue;
    for (int r = 0; r < RANKS; r++) store_release(&meeting.signals[r]->aborted, 1);
    return false;
  }
}

template <int RANKS> __device__ bool barrier(const Meeting<RANKS>& meeting, uint32 number, bool has_written) {
  bool met = threadIdx.x >= RANKS || threadIdx.x == meeting.rank || meet(meeting, threadIdx.x, number, has_written);
  return __syncthreads_and(met);
}

// After giving up. A peer that came at that very moment may be writing to this rank's output, and will end by itself.
// The first polls take far longer than its signal needs to get here.
template <int RANKS> __device__ void linger(const Meeting<RANKS>& meeting, uint32 passed) {
  constexpr uint32 LEAST_POLLS = 256, MOST_POLLS = 1 << 22;
  const uint32 peer = threadIdx.x;
  if (meeting.waits != LINGERS || peer >= RANKS || peer == meeting.rank) return;
  store_release(&meeting.signals[peer]->reached[blockIdx.x][meeting.rank], passed + 2);
  const uint32* reached = &meeting.signals[meeting.rank]->reached[blockIdx.x][peer];
  for (uint32 polls = 0; (load_acquire(reached) == passed + 1 || polls < LEAST_POLLS) && polls < MOST_POLLS; polls++) {}
}

// The block reduces some elements of the inputs in rank order, in packs of N, and writes each result to every output.
// One thread reads and writes each position, so an output may be its input. A single input is copied bit for bit.
template <class T, class Op, int INPUTS, int N, int UNROLL, int WIDTH>
__device__ void process(const Task<WIDTH>& task, uint64 begin, uint32 count) {
  using P = Pack<T, N>;
  const uint32 packs = count / N;
#pragma unroll 1
  for (uint32 base = threadIdx.x; base < packs; base += UNROLL * THREADS) {
    // All the loads are in flight together. So they come first, and past the end they read the first position again.
    P packs_of[INPUTS][UNROLL];
    P(&results)[UNROLL] = packs_of[0];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      const uint32 at = base + u * THREADS < packs ? base + u * THREADS : base;
#pragma unroll
      for (int r = 0; r < INPUTS; r++) packs_of[r][u] = reinterpret_cast<const P*>(static_cast<const T*>(task.inputs[r]) + begin)[at];
    }
#pragma unroll
    for (int u = 0; INPUTS > 1 && u < UNROLL; u++) {
      Total<T, Op> totals[N];
#pragma unroll
      for (int i = 0; i < N; i++) totals[i].start(widen(results[u].lanes[i]));
#pragma unroll
      for (int r = 1; r < INPUTS; r++) {
#pragma unroll
        for (int i = 0; i < N; i++) totals[i].add(widen(packs_of[r][u].lanes[i]));
      }
#pragma unroll
      for (int i = 0; i < N; i++) totals[i].finish(results[u].lanes[i], INPUTS);
    }
#pragma unroll
    for (int r = 0; r < WIDTH; r++) {
      if (task.outputs[r] == nullptr) continue;
      P* output = reinterpret_cast<P*>(static_cast<T*>(task.outputs[r]) + begin);
#pragma unroll
      for (int u = 0; u < UNROLL; u++) {
        if (base + u * THREADS < packs) output[base + u * THREADS] = results[u];
      }
    }
  }
}

template <class T, class Op, int INPUTS, int WIDTH, int RANKS> __device__ void process_tile(const Work<WIDTH, RANKS>& work, uint32 number) {
  int t = 0;
  while (WIDTH < RANKS && number >= work.tasks[t].tiles) number -= work.tasks[t++].tiles;
  const Task<WIDTH>& task = work.tasks[t];
  const uint64 index = uint64(number) * work.workers + work.worker;
  const uint64 begin = task.head + index * work.tile;
  const uint32 count = begin >= task.tail ? 0 : task.tail - begin < work.tile ? task.tail - begin : work.tile;
  // The memory system is full with eight vectors in flight for each thread, or sixteen elements.
  constexpr int UNROLL = WIDTH == 1 ? 8 : INPUTS == 1 ? 4 : (INPUTS + 7) / INPUTS;
  if (task.is_aligned) process<T, Op, INPUTS, 16 / sizeof(T), UNROLL>(task, begin, count);
  else process<T, Op, INPUTS, 1, (INPUTS + 15) / INPUTS>(task, begin, count);
#pragma unroll 1
  for (int edge = 0; index == 0 && edge < 2; edge++) {
    process<T, Op, INPUTS, 1, 1>(task, edge ? task.tail : 0, edge ? task.count - task.tail : task.head);
  }
}

// The launch bounds keep a block within half of a multiprocessor, and the host launches at most one for each.
template <class T, class Op, int INPUTS, int WIDTH, int RANKS>
__global__ void __launch_bounds__(THREADS, 2)
    direct(const __grid_constant__ Meeting<RANKS> meeting, const __grid_constant__ Work<WIDTH, RANKS> work) {
  __shared__ uint32 next_tiles[2];
  Signals* own = meeting.signals[meeting.rank];
  follow_earlier_kernel();
  if (meeting.waits) report_start(meeting.deadline);
  const uint32 passed = own->epoch[blockIdx.x];
  // A rank that comes after the others gave up finds their barrier complete, or its stream's waits released. It must not
  // touch their buffers.
  if (!__syncthreads_and(load_relaxed(&own->aborted) == 0)) return;
  if (meeting.waits && !barrier(meeting, passed + 1, false)) return linger(meeting, passed);
  // The two grids may fill the GPU, so the next kernel is let in only once this one is sure to end soon.
  if (work.is_short) admit_next_kernel();

  // Some multiprocessors get more of the memory's bandwidth than others, so each block takes the next tile that is free.
  const uint32 tiles = work.tiles;
  for (uint32 tile = work.first + blockIdx.x, turn = 0; tile < tiles; tile = next_tiles[turn], turn ^= 1) {
    const uint32 next = threadIdx.x == 0 && tiles > work.second ? atomicInc(work.taken, tiles - 1) : 0;
    process_tile<T, Op, INPUTS>(work, tile);
    if (threadIdx.x == 0) next_tiles[turn] = work.second + next;
    // The block's writes also come before its signal.
    __syncthreads();
  }
  if (!meeting.waits) return;

  admit_next_kernel();
  if (!barrier(meeting, passed + 2, WIDTH > 1)) return linger(meeting, passed);
  if (threadIdx.x == 0) own->epoch[blockIdx.x] = passed + 2;
}

}  // namespace bunccl
