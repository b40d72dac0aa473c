// All ranks of NCCL, in one thread. Usage: nccl SOCKET MAX_BYTES DEVICE...
#include "worker.h"
#include <cuda_runtime_api.h>
#include <nccl.h>

#define CHECK(call)                                              \
  do {                                                           \
    int status = (call);                                         \
    if (status != 0) {                                           \
      fprintf(stderr, "%s failed with status %d\n", #call, status); \
      exit(1);                                                   \
    }                                                            \
  } while (0)

enum { MAX_RANKS = 32 };
static int ranks, devices[MAX_RANKS];
static ncclComm_t comms[MAX_RANKS];
static cudaStream_t streams[MAX_RANKS];
static float *xs[MAX_RANKS], *host;

static void run(int is_broadcast, size_t count, int iterations) {
  for (int i = 0; i < iterations; i++) {
    CHECK(ncclGroupStart());
    for (int r = 0; r < ranks; r++) {
      if (is_broadcast) CHECK(ncclBroadcast(xs[r], xs[r], count, ncclFloat, 0, comms[r], streams[r]));
      else CHECK(ncclAllReduce(xs[r], xs[r], count, ncclFloat, ncclSum, comms[r], streams[r]));
    }
    CHECK(ncclGroupEnd());
  }
  for (int r = 0; r < ranks; r++) CHECK(cudaStreamSynchronize(streams[r]));
}

static size_t verify(int is_broadcast, size_t count) {
  for (int r = 0; r < ranks; r++) {
    for (size_t i = 0; i < count; i++) host[i] = r + 1;
    CHECK(cudaMemcpyAsync(xs[r], host, count * sizeof *host, cudaMemcpyDefault, streams[r]));
    CHECK(cudaStreamSynchronize(streams[r]));
  }
  run(is_broadcast, count, 1);
  CHECK(cudaMemcpy(host, xs[ranks - 1], count * sizeof *host, cudaMemcpyDefault));
  return count_wrong(host, count, is_broadcast, ranks);
}

int main(int argc, char **argv) {
  size_t max_bytes = atol(argv[2]);
  ranks = argc - 3;
  for (int r = 0; r < ranks; r++) {
    CHECK(cudaSetDevice(devices[r] = atoi(argv[3 + r])));
    CHECK(cudaStreamCreateWithFlags(&streams[r], cudaStreamNonBlocking));
    CHECK(cudaMalloc((void **)&xs[r], max_bytes));
  }
  CHECK(ncclCommInitAll(comms, ranks, devices));
  CHECK(cudaMallocHost((void **)&host, max_bytes));
  join(argv[1]);

  for (struct order order, last = {0}; next_order(&order); last = order) {
    int is_broadcast = strcmp(order.pattern, "broadcast") == 0;
    size_t count = order.bytes / sizeof *host, wrong = 0;
    // Each case is verified once, before its first timing.
    if (order.bytes != last.bytes || strcmp(order.pattern, last.pattern) != 0) wrong = verify(is_broadcast, count);
    run(is_broadcast, count, 2);
    double start = now_us();
    run(is_broadcast, count, order.iterations);
    reply((now_us() - start) / order.iterations, wrong);
  }
  for (int r = 0; r < ranks; r++) CHECK(ncclCommDestroy(comms[r]));
}
