// Schedules on the GPU: one chunk's reduce for a host that drives them, and a kernel that runs a rank's whole part.
#include "peers.cuh"

namespace bunccl {

constexpr int MAX_INPUTS = BUNCCL_MAX_INPUTS;
constexpr uint64 GRANULE_BYTES = BUNCCL_GRANULE_BYTES;

// One chunk of one step. With a single input it is a copy.
struct LocalOp {
  uint64 count;
  uint64 inputs;
  // Bit 0 is for the output, and the next for the inputs. A wide place holds partial results of narrow floats as float32.
  uint64 wide;
  // Likewise, the places that hold partial results. The other terms of an average of floats get `headroom` bits of room.
  uint64 partial;
  uint64 divisor;
  uint64 headroom;
  char* places[1 + MAX_INPUTS];
};

// How many times the size of an element those of a place are, given its bit of `wide`.
template <class T> __device__ uint64 widening(uint64 wide) { return wide & 1 ? sizeof(widen(T())) / sizeof(T) : 1; }

template <class T> constexpr bool IS_NARROW = false;
template <> constexpr bool IS_NARROW<float16> = true;
template <> constexpr bool IS_NARROW<bfloat16> = true;
template <> constexpr bool IS_NARROW<float8e4m3> = true;
template <> constexpr bool IS_NARROW<float8e5m2> = true;

// Each of these does the packs from `first` up to `end`, `stride` apart.
template <class P> __device__ void copy_packs(char* to, const char* from, uint64 first, uint64 end, uint64 stride) {
  // Four loads in flight for each thread fill the memory system.
  for (; first + 3 * stride < end; first += 4 * stride) {
    P packs[4];
#pragma unroll
    for (int u = 0; u < 4; u++) packs[u] = reinterpret_cast<const P*>(from)[first + u * stride];
#pragma unroll
    for (int u = 0; u < 4; u++) reinterpret_cast<P*>(to)[first + u * stride] = packs[u];
  }
  for (; first < end; first += stride) reinterpret_cast<P*>(to)[first] = reinterpret_cast<const P*>(from)[first];
}

template <class T, class Op, int N>
__device__ void reduce_packs(const LocalOp& op, uint64 first, uint64 end, uint64 stride) {
  using Sums = Pack<decltype(widen(T())), N>;
  constexpr bool SCALES = Total<T, Op>::AVERAGES_FLOATS;
  const float scale = headroom_scale(op.headroom);
  const auto load = [&](int place, uint64 at) {
    if (IS_NARROW<T> && op.wide >> place & 1) return reinterpret_cast<const Sums*>(op.places[place])[at];
    const Pack<T, N> pack = reinterpret_cast<const Pack<T, N>*>(op.places[place])[at];
    Sums sums;
#pragma unroll
    for (int i = 0; i < N; i++) {
      sums.lanes[i] = widen(pack.lanes[i]);
      if constexpr (SCALES) sums.lanes[i] = times(sums.lanes[i], op.partial >> place & 1 ? 1 : scale);
    }
    return sums;
  };
  for (uint64 at = first; at < end; at += stride) {
    Sums sums = load(1, at), next = load(2, at);
    Total<T, Op> totals[N];
#pragma unroll
    for (int i = 0; i < N; i++) totals[i].start(sums.lanes[i]);
    for (int place = 3;; place++) {
#pragma unroll
      for (int i = 0; i < N; i++) totals[i].add(next.lanes[i]);
      if (place > op.inputs) break;
      next = load(place, at);
    }
    if (IS_NARROW<T> && op.wide & 1) {
#pragma unroll
      for (int i = 0; i < N; i++) sums.lanes[i] = totals[i].value;
      reinterpret_cast<Sums*>(op.places[0])[at] = sums;
      continue;
    }
    Pack<T, N> result;
#pragma unroll
    for (int i = 0; i < N; i++) totals[i].finish(result.lanes[i], int(op.divisor), op.partial & 1 ? 1 : scale);
    reinterpret_cast<Pack<T, N>*>(op.places[0])[at] = result;
  }
}

// Thread `thread` of `threads` does its share: 16 bytes at a time if all places allow it, and the rest one by one.
template <class T, class Op> __device__ void perform(const LocalOp& op, uint64 thread, uint64 threads) {
  constexpr int N = 16 / sizeof(T);
  uint64 skew = 0;
  for (int place = 0; place <= op.inputs; place++) skew |= uint64(op.places[place]) % 16;
  if (op.inputs > 1) {
    const uint64 packs = skew == 0 ? op.count / N : 0;
    reduce_packs<T, Op, N>(op, thread, packs, threads);
    reduce_packs<T, Op, 1>(op, packs * N + thread, op.count, threads);
  } else if (op.places[0] != op.places[1]) {
    const uint64 count = op.count * widening<T>(op.wide), packs = skew == 0 ? count / N : 0;
    copy_packs<Pack<uint32, 4>>(op.places[0], op.places[1], thread, packs, threads);
    copy_packs<T>(op.places[0], op.places[1], packs * N + thread, count, threads);
  }
}

template <class T, class Op> __global__ void __launch_bounds__(THREADS) combine(const __grid_constant__ LocalOp op) {
  perform<T, Op>(op, uint64(blockIdx.x) * THREADS + threadIdx.x, uint64(gridDim.x) * THREADS);
}

// The rest is the interpreter. A task is done by one worker on its sender's GPU, which writes to the receiver's memory.
// Every chunk is split into stripes. A worker is a block for each, and a stripe waits only for the same stripe.

// A counter holds the call's number above these bits, and its finished chunks in them, so it never needs resetting.
constexpr int CHUNK_BITS = 24;

// A rank that never comes is named by those next to it, before ranks further on can name them.
constexpr uint64 RELAY_SLACK_MS = 250;

struct BarrierFlags {
  // The last call that each neighbour's kernel has started.
  uint64 entered[MAX_RANKS];
  // Set for good by any rank that gives up.
  uint32 aborted;
};

struct Neighbour {
  uint64 rank;
  BarrierFlags* barrier;
};

struct Operand {
  // For a range of a buffer: a position in `Run::buffers`, and an offset in units. `depth` is 0.
  // For a ring: its address, and the bytes from one chunk's position to the next.
  uint64 base;
  uint64 offset;
  uint64 depth;
};

struct Wait {
  // One for each stripe.
  const uint64* counters;
  uint64 lag;
  uint64 rank;
};

struct Task {
  uint64 stage;
  uint64 offset;
  uint64 length;
  uint64 inputs;
  uint64 wide;
  uint64 partial;
  uint64 divisor;
  uint64 headroom;
  // The output, and then the inputs.
  const Operand* operands;
  const Wait* waits;
  uint64 wait_count;
  // Its counters on the sender's GPU and on the receiver's, and for each stripe the bytes that it has ever written.
  uint64* counters[2];
  uint64* written;
};

// One rank's part of a schedule, for any size. It stays in GPU memory.
struct DevicePlan {
  uint64 rank;
  uint64 units;
  uint64 stages;
  BarrierFlags* barrier;
  const Neighbour* neighbours;
  uint64 neighbour_count;
  // Messages come first, as they do within a round.
  const Task* tasks;
  uint64 task_count;
  // For the messages that come to this rank.
  const Wait* arrivals;
  uint64 arrival_count;
};

struct Run {
  const DevicePlan* plan;
  uint64 call;
  uint64 count;
  uint64 chunks;
  uint64 stripes;
  Deadline deadline;
  // This rank's input, and then the outputs of the members that it writes to.
  char* buffers[1 + MAX_RANKS];
};

__device__ inline uint64 divide_up(uint64 a, uint64 b) { return (a + b - 1) / b; }
__device__ inline uint64 lesser(uint64 a, uint64 b) { return a < b ? a : b; }

// Returns false if the collective has been given up.
__device__ inline bool await(const Run& run, const uint64* word, uint64 value, int rank, uint64 slack_ms) {
  const DevicePlan& plan = *run.plan;
  for (Patience patience{run.deadline, slack_ms};;) {
    if (load_relaxed(&plan.barrier->aborted)) break;
    if (load_acquire(word) >= value) return true;
    if (patience.has_run_out(rank)) break;
  }
  // Every rank that leaves says so, or a neighbour that starts late would still write to its buffers.
  store_release(&plan.barrier->aborted, 1);
  for (int n = 0; n < plan.neighbour_count; n++) store_release(&plan.neighbours[n].barrier->aborted, 1);
  return false;
}

// The whole block waits until `chunks`, less each wait's lag, have finished.
__device__ inline bool await_all(const Run& run, const Wait* waits, uint64 count, uint64 chunks) {
  bool met = true;
  for (uint64 w = threadIdx.x; met && w < count; w += THREADS) {
    const Wait& wait = waits[w];
    if (chunks <= wait.lag) continue;
    const uint64 value = (run.call << CHUNK_BITS) + chunks - wait.lag;
    met = await(run, wait.counters + blockIdx.x % run.stripes, value, int(wait.rank), RELAY_SLACK_MS);
  }
  return __syncthreads_and(met);
}

// Says where one place of this stripe's piece is. It cuts ranges as `Pieces` does on the host.
template <class T> __device__ void locate(LocalOp& op, const Run& run, const Task& task, uint64 chunk, int place) {
  constexpr uint64 GRANULE = GRANULE_BYTES / sizeof(T);
  const uint64 units = run.plan->units;
  const auto element_at = [&](uint64 unit) {
    const uint64 granules = divide_up(unit % units * divide_up(run.count, GRANULE), units);
    return unit / units * run.count + lesser(run.count, granules * GRANULE);
  };
  const uint64 elements = element_at(task.offset + task.length) - element_at(task.offset);
  const uint64 granules = divide_up(elements, GRANULE);
  const auto start_of = [&](uint64 c) { return lesser(elements, divide_up(granules * c, run.chunks) * GRANULE); };
  const uint64 start = start_of(chunk), size = start_of(chunk + 1) - start;
  // A stripe has the same part of a ring's position for every chunk, since it waits for no other stripe to leave it.
  const uint64 span = divide_up(divide_up(granules, run.chunks), run.stripes) * GRANULE;
  const uint64 skipped = lesser(size, blockIdx.x % run.stripes * span);

  const Operand& operand = task.operands[place];
  op.places[place] = operand.depth == 0
                          ? run.buffers[operand.base] + (element_at(operand.offset) + start + skipped) * sizeof(T)
                          : (char*)operand.base + chunk % operand.depth * operand.offset +
                                (skipped * sizeof(T) * widening<T>(task.wide >> place));
  if (place > 0) return;
  op.count = lesser(span, size - skipped);
  op.inputs = task.inputs;
  op.wide = task.wide;
  op.partial = task.partial;
  op.divisor = task.divisor;
  op.headroom = task.headroom;
}

// All blocks of all ranks must be resident. Each takes its tasks in the order of strict rounds, so none can deadlock.
template <class T, class Op> __global__ void __launch_bounds__(THREADS, 2) interpret(const __grid_constant__ Run run) {
  __shared__ LocalOp op;
  const DevicePlan& plan = *run.plan;
  const uint64 stripe = blockIdx.x % run.stripes, worker = blockIdx.x / run.stripes, workers = gridDim.x / run.stripes;

  // A neighbour whose kernel has started has its input ready, and has done with its output and its rings.
  bool met = true;
  if (threadIdx.x < plan.neighbour_count) {
    const Neighbour& neighbour = plan.neighbours[threadIdx.x];
    if (blockIdx.x == 0) store_release(&neighbour.barrier->entered[plan.rank], run.call);
    met = await(run, &plan.barrier->entered[neighbour.rank], run.call, int(neighbour.rank), 0);
  }
  if (!__syncthreads_and(met)) return;

  for (uint64 round = 0; round + 1 < plan.stages + run.chunks; round++) {
    for (uint64 t = worker; t < plan.task_count; t += workers) {
      const Task& task = plan.tasks[t];
      const uint64 chunk = round - task.stage;
      if (round < task.stage || chunk >= run.chunks) continue;
      // Other warps do the sums while the first one waits.
      if (threadIdx.x >= THREADS - 1 - task.inputs) locate<T>(op, run, task, chunk, THREADS - 1 - threadIdx.x);
      if (!await_all(run, task.waits, task.wait_count, chunk + 1)) return;
      perform<T, Op>(op, threadIdx.x, THREADS);
      if (threadIdx.x == THREADS - 1) task.written[stripe] += op.count * sizeof(T) * widening<T>(op.wide);
      // The block's writes come before its signal.
      __syncthreads();
      if (threadIdx.x < 2) store_release(task.counters[threadIdx.x] + stripe, (run.call << CHUNK_BITS) + chunk + 1);
    }
  }
  if (worker == 0) await_all(run, plan.arrivals, plan.arrival_count, run.chunks);
}

}  // namespace bunccl
