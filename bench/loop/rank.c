// One rank of MPI in the user's loop. Its arguments and its output are described in compare.ts.
#define _GNU_SOURCE
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum pattern { ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, GATHER, SCATTER, SEND_RECV,
               SCAN, EXCLUSIVE_SCAN, AND, OR, XOR };
static const char *const NAMES[] = {"all_reduce", "broadcast", "reduce",  "all_gather", "reduce_scatter",
                                    "alltoall",   "gather",    "scatter", "sendrecv",
                                    "scan",       "exclusive_scan", "and", "or", "xor"};
static int rank, size, next, previous;

// An awaited call is the non-blocking form, and a wait.
#define CALL(blocking, started, ...)                      \
  if (!awaited) MPI_##blocking(__VA_ARGS__, world);       \
  else MPI_##started(__VA_ARGS__, world, &requests[0]), MPI_Wait(requests, MPI_STATUS_IGNORE); \
  break

static void call(enum pattern pattern, int awaited, void *x, void *out, int count) {
  const MPI_Comm world = MPI_COMM_WORLD;
  MPI_Request requests[2];
  MPI_Status statuses[2];
  switch (pattern) {
    case ALL_REDUCE: CALL(Allreduce, Iallreduce, MPI_IN_PLACE, x, count, MPI_FLOAT, MPI_SUM);
    case BROADCAST: CALL(Bcast, Ibcast, x, count, MPI_FLOAT, 0);
    case REDUCE: CALL(Reduce, Ireduce, rank ? x : MPI_IN_PLACE, rank ? NULL : x, count, MPI_FLOAT, MPI_SUM, 0);
    case ALL_GATHER: CALL(Allgather, Iallgather, x, count, MPI_FLOAT, out, count, MPI_FLOAT);
    case REDUCE_SCATTER: CALL(Reduce_scatter_block, Ireduce_scatter_block, x, out, count, MPI_FLOAT, MPI_SUM);
    case ALL_TO_ALL: CALL(Alltoall, Ialltoall, x, count, MPI_FLOAT, out, count, MPI_FLOAT);
    case GATHER: CALL(Gather, Igather, x, count, MPI_FLOAT, out, count, MPI_FLOAT, 0);
    case SCATTER: CALL(Scatter, Iscatter, x, count, MPI_FLOAT, out, count, MPI_FLOAT, 0);
    case SCAN: CALL(Scan, Iscan, MPI_IN_PLACE, x, count, MPI_FLOAT, MPI_SUM);
    case EXCLUSIVE_SCAN: CALL(Exscan, Iexscan, MPI_IN_PLACE, x, count, MPI_FLOAT, MPI_SUM);
    case AND: CALL(Allreduce, Iallreduce, MPI_IN_PLACE, x, count, MPI_INT32_T, MPI_BAND);
    case OR: CALL(Allreduce, Iallreduce, MPI_IN_PLACE, x, count, MPI_INT32_T, MPI_BOR);
    case XOR: CALL(Allreduce, Iallreduce, MPI_IN_PLACE, x, count, MPI_INT32_T, MPI_BXOR);
    case SEND_RECV:
      if (!awaited) {
        MPI_Sendrecv(x, count, MPI_FLOAT, next, 0, out, count, MPI_FLOAT, previous, 0, world, statuses);
        break;
      }
      MPI_Irecv(out, count, MPI_FLOAT, previous, 0, world, &requests[0]);
      MPI_Isend(x, count, MPI_FLOAT, next, 0, world, &requests[1]);
      MPI_Waitall(2, requests, statuses);
  }
}

// What a block of the result holds.
static int expected(enum pattern pattern, size_t block) {
  int bits = 1;
  for (int input = 2; input <= size; input++) bits = pattern == AND ? bits & input : pattern == OR ? bits | input : bits ^ input;
  if (pattern >= AND) return bits;
  if (pattern >= SCAN) return (rank + 1) * (pattern == SCAN ? rank + 2 : rank) / 2;
  return strstr(NAMES[pattern], "reduce") ? size * (size + 1) / 2 : pattern == SEND_RECV ? previous + 1 : (int)block + 1;
}

static void measure(FILE *report, enum pattern pattern, int awaited, size_t bytes, double effort) {
  const char *name = NAMES[pattern];
  const size_t count = bytes / sizeof(float);
  const size_t inputs = strstr(name, "scatter") || pattern == ALL_TO_ALL ? count * size : count;
  const size_t outputs = strstr(name, "gather") || pattern == ALL_TO_ALL ? count * size : count;
  float *x = calloc(inputs, sizeof(float)), *out = pattern <= REDUCE || pattern >= SCAN ? x : calloc(outputs, sizeof(float));
  int *integers = pattern >= AND ? (int *)x : NULL;
  const int calls = 2 + effort / (4096 + bytes * size / 2);
  double times[5];
  for (int pass = 0; pass < 5; pass++) {
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    for (int left = calls - 1; left >= 0; left--) {
      if (integers) for (size_t i = 0; i < inputs; i++) integers[i] = rank + 1 + (left & 7);
      else for (size_t i = 0; i < inputs; i++) x[i] = rank + 1 + (left & 7);
      call(pattern, awaited, x, out, count);
    }
    times[pass] = (MPI_Wtime() - start) * 1e6 / calls;
  }
  size_t wrong = 0;
  // MPI_Exscan gives rank 0 nothing.
  const int has_result = rank ? pattern != REDUCE && pattern != GATHER : pattern != EXCLUSIVE_SCAN;
  for (size_t block = 0; block < outputs / count && has_result; block++) {
    const int value = expected(pattern, block);
    for (size_t i = 0; i < count; i++) wrong += (integers ? integers[i] : out[block * count + i]) != value;
  }
  fprintf(report, "%zu %f %f %f %f %f\n", wrong, times[0], times[1], times[2], times[3], times[4]);
  if (out != x) free(out);
  free(x);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  next = (rank + 1) % size;
  previous = (rank + size - 1) % size;
  char *path;
  FILE *report = asprintf(&path, "%s.%d", argv[1], rank) < 0 ? NULL : fopen(path, "w");
  for (char *name; (name = strsep(&argv[4], ","));) {
    const int awaited = strncmp(name, "async_", 6) == 0;
    enum pattern pattern = 0;
    while (strcmp(NAMES[pattern], name + 6 * awaited) != 0) pattern++;
    for (char *sizes = argv[3]; *sizes; sizes += *sizes == ',')
      measure(report, pattern, awaited, strtoul(sizes, &sizes, 10), atof(argv[2]));
  }
  fclose(report);
  return MPI_Finalize();
}
