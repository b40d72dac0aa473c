// NCCL, with all ranks in one thread or, given RANK and RANKS, one in each process. Usage: nccl SOCKET MAX_BYTES DEVICE...
// The pattern `loop` is an all-reduce out of place.
#include "worker.h"
#include <cuda_runtime_api.h>
#include <nccl.h>

#define CHECK(call)                                                 \
  do {                                                              \
    int status = (call);                                            \
    if (status != 0) {                                              \
      fprintf(stderr, "%s failed with status %d\n", #call, status); \
      exit(1);                                                      \
    }                                                               \
  } while (0)

enum { MAX_RANKS = 32 };
// This process drives `driven` ranks, from `first` on.
static int first, driven, ranks, devices[MAX_RANKS];
static ncclComm_t comms[MAX_RANKS];
static cudaStream_t streams[MAX_RANKS];
static float *xs[MAX_RANKS], *outs[MAX_RANKS], *host;

static void run(const struct order *order, int iterations) {
  float **results = order->pattern == LOOP ? outs : xs;
  for (int i = 0; i < iterations; i++) {
    if (driven > 1) CHECK(ncclGroupStart());
    for (int r = 0; r < driven; r++) {
      if (order->pattern == BROADCAST) CHECK(ncclBroadcast(xs[r], xs[r], order->count, ncclFloat, 0, comms[r], streams[r]));
      else CHECK(ncclAllReduce(xs[r], results[r], order->count, ncclFloat, ncclSum, comms[r], streams[r]));
    }
    if (driven > 1) CHECK(ncclGroupEnd());
  }
  for (int r = 0; r < driven; r++) CHECK(cudaStreamSynchronize(streams[r]));
}

static size_t verify(const struct order *order) {
  for (int r = 0; r < driven; r++) {
    for (size_t i = 0; i < order->count; i++) host[i] = first + r + 1;
    CHECK(cudaMemcpyAsync(xs[r], host, order->count * sizeof *host, cudaMemcpyDefault, streams[r]));
    CHECK(cudaStreamSynchronize(streams[r]));
  }
  run(order, 1);
  CHECK(cudaMemcpy(host, (order->pattern == LOOP ? outs : xs)[driven - 1], order->count * sizeof *host, cudaMemcpyDefault));
  return count_wrong(host, order, ranks);
}

// Rank 0 leaves the id in a file beside the socket.
static void join_processes(const char *socket) {
  char path[256], draft[256];
  ncclUniqueId id;
  FILE *file;
  snprintf(path, sizeof path, "%s.id", socket);
  snprintf(draft, sizeof draft, "%s.draft", socket);
  if (first == 0) {
    CHECK(ncclGetUniqueId(&id));
    CHECK(!(file = fopen(draft, "w")) || fwrite(&id, sizeof id, 1, file) != 1 || fclose(file) || rename(draft, path));
  }
  while (!(file = fopen(path, "r"))) usleep(1000);
  CHECK(fread(&id, sizeof id, 1, file) != 1 || fclose(file));
  CHECK(ncclCommInitRank(comms, ranks, id, first));
}

int main(int argc, char **argv) {
  size_t max_bytes = atol(argv[2]);
  driven = argc - 3;
  first = getenv("RANKS") ? atoi(getenv("RANK")) : 0;
  ranks = getenv("RANKS") ? atoi(getenv("RANKS")) : driven;
  for (int r = 0; r < driven; r++) {
    CHECK(cudaSetDevice(devices[r] = atoi(argv[3 + r])));
    CHECK(cudaStreamCreateWithFlags(&streams[r], cudaStreamNonBlocking));
    CHECK(cudaMalloc((void **)&xs[r], max_bytes));
    CHECK(cudaMalloc((void **)&outs[r], max_bytes));
  }
  if (ranks > driven) join_processes(argv[1]);
  else CHECK(ncclCommInitAll(comms, ranks, devices));
  CHECK(cudaMallocHost((void **)&host, max_bytes));
  join(argv[1]);

  for (struct order order, last = {0}; next_order(&order); last = order) {
    // Each case is verified once, before its first timing.
    size_t wrong = order.count != last.count || order.pattern != last.pattern ? verify(&order) : 0;
    run(&order, 2);
    double start = now_us();
    run(&order, order.iterations);
    reply((now_us() - start) / order.iterations, wrong);
  }
  for (int r = 0; r < driven; r++) CHECK(ncclCommDestroy(comms[r]));
}
