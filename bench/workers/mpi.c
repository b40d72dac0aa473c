// One rank of MPI. Usage: mpi SOCKET MAX_BYTES
#include "worker.h"
#include <mpi.h>

int main(int argc, char **argv) {
  int rank, ranks;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  float *x = aligned_alloc(4096, atol(argv[2]));
  join(argv[1]);

  for (struct order order; next_order(&order);) {
    int is_broadcast = strcmp(order.pattern, "broadcast") == 0;
    size_t count = order.bytes / sizeof *x;
    double total = 0;
    // The first call is not timed.
    for (int shift = order.iterations; shift >= 0; shift--) {
      for (size_t i = 0; i < count; i++) x[i] = rank + 1 + shift;
      MPI_Barrier(MPI_COMM_WORLD);
      double start = now_us();
      if (is_broadcast) MPI_Bcast(x, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
      else MPI_Allreduce(MPI_IN_PLACE, x, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      if (shift < order.iterations) total += now_us() - start;
    }
    reply(total / order.iterations, count_wrong(x, count, is_broadcast, ranks));
  }
  return MPI_Finalize();
}
