// One rank of NCCL. Usage: nccl SOCKET MAX_BYTES DEVICE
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

static ncclComm_t comm;
static cudaStream_t stream;
static float *x, *out, *host;

static void run(const struct order *order, int iterations) {
  float *result = order->pattern == LOOP ? out : x;
  for (int i = 0; i < iterations; i++) {
    if (order->pattern == BROADCAST) CHECK(ncclBroadcast(x, x, order->count, ncclFloat, 0, comm, stream));
    else CHECK(ncclAllReduce(x, result, order->count, ncclFloat, ncclSum, comm, stream));
  }
  CHECK(cudaStreamSynchronize(stream));
}

static size_t verify(const struct order *order) {
  for (size_t i = 0; i < order->count; i++) host[i] = 1;
  CHECK(cudaMemcpyAsync(x, host, order->count * sizeof *host, cudaMemcpyDefault, stream));
  CHECK(cudaStreamSynchronize(stream));
  run(order, 1);
  CHECK(cudaMemcpy(host, order->pattern == LOOP ? out : x, order->count * sizeof *host, cudaMemcpyDefault));
  return count_wrong(host, order, 1);
}

int main(int argc, char **argv) {
  size_t max_bytes = atol(argv[2]);
  int device = atoi(argv[3]);
  CHECK(cudaSetDevice(device));
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  CHECK(cudaMalloc((void **)&x, max_bytes));
  CHECK(cudaMalloc((void **)&out, max_bytes));
  CHECK(ncclCommInitAll(&comm, 1, &device));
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
  CHECK(ncclCommDestroy(comm));
}
