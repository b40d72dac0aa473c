// One rank of MPI. Usage: mpi SOCKET MAX_BYTES
#include "worker.h"
#include <mpi.h>

static int rank, ranks;
static float *x, *out;

static void call(enum pattern pattern, size_t count) {
  const MPI_Comm world = MPI_COMM_WORLD;
  switch (pattern) {
    case BROADCAST: MPI_Bcast(x, count, MPI_FLOAT, 0, world); break;
    case ALL_GATHER: MPI_Allgather(x, count, MPI_FLOAT, out, count, MPI_FLOAT, world); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(x, out, count, MPI_FLOAT, MPI_SUM, world); break;
    case ALL_TO_ALL: MPI_Alltoall(x, count, MPI_FLOAT, out, count, MPI_FLOAT, world); break;
    case PING_PONG:
      if (rank == 0) MPI_Send(x, count, MPI_FLOAT, 1, 0, world);
      if (rank <= 1) MPI_Recv(out, count, MPI_FLOAT, 1 - rank, 0, world, MPI_STATUS_IGNORE);
      if (rank == 1) MPI_Send(x, count, MPI_FLOAT, 0, 0, world);
      break;
    default: MPI_Allreduce(MPI_IN_PLACE, x, count, MPI_FLOAT, MPI_SUM, world);
  }
}

static void fill(size_t count, float value) {
  for (size_t i = 0; i < count; i++) x[i] = value;
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  x = aligned_alloc(4096, atol(argv[2]));
  out = aligned_alloc(4096, atol(argv[2]));
  join(argv[1]);

  for (struct order order; next_order(&order);) {
    const enum pattern pattern = order.pattern;
    const size_t count = order.count, inputs = pattern == REDUCE_SCATTER || pattern == ALL_TO_ALL ? count * ranks : count;
    double total = 0;
    // The first call is not timed.
    for (int shift = pattern == LOOP ? 0 : order.iterations; shift >= 0; shift--) {
      fill(inputs, rank + 1 + shift);
      MPI_Barrier(MPI_COMM_WORLD);
      double start = now_us();
      call(pattern, count);
      if (shift < order.iterations) total += now_us() - start;
    }
    const size_t wrong = count_wrong(pattern <= BROADCAST ? x : out, &order, rank, ranks);
    if (pattern == LOOP) {
      fill(count, 0);
      MPI_Barrier(MPI_COMM_WORLD);
      total = -now_us();
      for (int i = 0; i < order.iterations; i++) MPI_Allreduce(MPI_IN_PLACE, x, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      total += now_us();
    }
    reply(total / order.iterations, wrong);
  }
  return MPI_Finalize();
}
