// The plainest timing loop, to hold `bunccl bench` against: calls in a row, out of place, finished, on the slowest rank.
// Usage: plain all_reduce|pingpong ITERATIONS FIRST_BYTES LAST_BYTES FACTOR [GPU...]. With WITH_NCCL it drives the GPUs.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int rank, ranks, is_pingpong;

#ifdef WITH_NCCL
#include <cuda_runtime_api.h>
#include <nccl.h>
#define CHECK(call) ((call) != 0 ? fprintf(stderr, "%s failed\n", #call), exit(1) : (void)0)

enum { MAX_RANKS = 32 };
static int devices[MAX_RANKS];
static ncclComm_t comms[MAX_RANKS];
static cudaStream_t streams[MAX_RANKS];
static void *xs[MAX_RANKS], *outs[MAX_RANKS];

static void start(int count, char **gpus) {
  for (; ranks < count; ranks++) {
    CHECK(cudaSetDevice(devices[ranks] = atoi(gpus[ranks])));
    CHECK(cudaStreamCreateWithFlags(&streams[ranks], cudaStreamNonBlocking));
  }
  CHECK(ncclCommInitAll(comms, ranks, devices));
}

static void allocate(size_t bytes) {
  for (int r = 0; r < ranks; r++) {
    CHECK(cudaSetDevice(devices[r]) || cudaFree(xs[r]) || cudaFree(outs[r]));
    CHECK(cudaMalloc(&xs[r], bytes) || cudaMalloc(&outs[r], bytes) || cudaMemset(xs[r], 0x3c + r, bytes));
    CHECK(cudaDeviceSynchronize());
  }
}

static void call(size_t count) {
  if (ranks > 1) CHECK(ncclGroupStart());
  for (int r = 0; r < ranks; r++) CHECK(ncclAllReduce(xs[r], outs[r], count, ncclFloat, ncclSum, comms[r], streams[r]));
  if (ranks > 1) CHECK(ncclGroupEnd());
}

static void finish(void) {
  for (int r = 0; r < ranks; r++) CHECK(cudaStreamSynchronize(streams[r]));
}

static void meet(void) {}
static double slowest(double time) { return time; }
static void end(void) {}
#else
#include <mpi.h>

static float *x, *out;

static void start(int count, char **gpus) {
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

static void allocate(size_t bytes) {
  free(x), free(out);
  // Two blocks from malloc lie 16 bytes more than whole pages apart, and some CPUs copy between those at half speed.
  x = memset(aligned_alloc(4096, bytes), 0x3c + rank, bytes);
  out = memset(aligned_alloc(4096, bytes), 0xa5, bytes);
}

static void call(size_t count) {
  if (!is_pingpong) MPI_Allreduce(x, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  if (!is_pingpong || rank > 1) return;
  if (rank == 0) MPI_Send(x, count, MPI_FLOAT, 1, 0, MPI_COMM_WORLD);
  MPI_Recv(out, count, MPI_FLOAT, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank == 1) MPI_Send(x, count, MPI_FLOAT, 0, 0, MPI_COMM_WORLD);
}

static void finish(void) {}
static void meet(void) { MPI_Barrier(MPI_COMM_WORLD); }
static double slowest(double time) { return MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD), time; }
static void end(void) { MPI_Finalize(); }
#endif

static double time_calls(size_t count, int iterations) {
  struct timespec from, to;
  meet();
  clock_gettime(CLOCK_MONOTONIC, &from);
  for (int i = 0; i < iterations; i++) call(count);
  finish();
  clock_gettime(CLOCK_MONOTONIC, &to);
  return slowest((to.tv_sec - from.tv_sec) * 1e6 + (to.tv_nsec - from.tv_nsec) / 1e3) / iterations / (1 + is_pingpong);
}

int main(int argc, char **argv) {
  const int iterations = atoi(argv[2]);
  is_pingpong = strcmp(argv[1], "pingpong") == 0;
  start(argc - 6, argv + 6);
  for (int cycle = 0; cycle < 3; cycle++) {
    for (size_t bytes = atol(argv[3]); bytes <= (size_t)atol(argv[4]); bytes *= atol(argv[5])) {
      allocate(bytes);
      time_calls(bytes / sizeof(float), iterations / 5);
      const double time = time_calls(bytes / sizeof(float), iterations);
      if (rank == 0) printf("%zu %f\n", bytes, time);
    }
  }
  end();
}
