// One rank of MPI, making all-reduces in a row. Usage: mpi SOCKET
#include "worker.h"
#include <mpi.h>

int main(int argc, char **argv) {
  int rank, ranks;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  join(argv[1]);

  for (struct order order; next_order(&order);) {
    float x[order.count];
    for (size_t i = 0; i < order.count; i++) x[i] = rank + 1;
    MPI_Allreduce(MPI_IN_PLACE, x, order.count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    const size_t wrong = count_wrong(x, &order, ranks);
    memset(x, 0, sizeof x);
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = now_us();
    for (int i = 0; i < order.iterations; i++)
      MPI_Allreduce(MPI_IN_PLACE, x, order.count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    reply((now_us() - start) / order.iterations, wrong);
  }
  return MPI_Finalize();
}
