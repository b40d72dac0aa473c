// An ordinary MPI program, which makes the same calls as mixed.test.ts and checks what it gets.
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define TYPES(X)                                                                                      \
  X(0, int8_t, MPI_INT8_T) X(1, uint8_t, MPI_UINT8_T) X(2, int16_t, MPI_INT16_T)                      \
  X(3, uint16_t, MPI_UINT16_T) X(4, int32_t, MPI_INT32_T) X(5, uint32_t, MPI_UINT32_T)                \
  X(6, int64_t, MPI_INT64_T) X(7, uint64_t, MPI_UINT64_T) X(8, float, MPI_FLOAT) X(9, double, MPI_DOUBLE)
#define PUT(id, T, datatype) if (kind == id) ((T*)array)[i] = value;
#define GET(id, T, datatype) if (kind == id) return ((T*)array)[i];
#define DATATYPE(id, T, datatype) datatype,

enum { MOST_RANKS = 3, LONGEST = 20000, POISON = 99 };

static int rank, size, kind, op;
static double x[MOST_RANKS * (LONGEST + MOST_RANKS)], out[MOST_RANKS * (LONGEST + MOST_RANKS)];

static void put(void* array, int i, int value) { TYPES(PUT) }
static double get(void* array, int i) { TYPES(GET) return 0; }
static int input(int from, int i) { return (from * 2 + i) % 5 + 1; }

static int combined(int i) {
  int a = input(0, i);
  for (int from = 1; from < size; from++) {
    const int b = input(from, i);
    a = op == 0 ? a + b : op == 1 ? a * b : (op == 2) == (a < b) ? a : b;
  }
  return a;
}

static void fill(int length) {
  for (int i = 0; i < size * (length + size); i++) put(x, i, input(rank, i)), put(out, i, POISON);
}

// `count` elements of the output from `at` on are those of a rank's input from `first` on, or for rank -1, of the reduction.
static void expect(const char* call, int at, int count, int from, int first) {
  for (int i = 0; i < count; i++) {
    if (get(out, at + i) == (from < 0 ? combined(first + i) : input(from, first + i))) continue;
    fprintf(stderr, "C's rank %d: %s of type %d has %g at %d\n", rank, call, kind, get(out, at + i), at + i);
    MPI_Abort(MPI_COMM_WORLD, 3);
  }
}

static void collectives(MPI_Comm comm, MPI_Datatype type, int n) {
  const MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX};
  const int root = size - 1;
  int counts[MOST_RANKS], starts[MOST_RANKS], own[MOST_RANKS], places[MOST_RANKS];
  for (int r = 0; r < size; r++) {
    counts[r] = n + r, starts[r] = r ? starts[r - 1] + counts[r - 1] : 0;
    own[r] = n + rank, places[r] = r * (n + rank);
  }
  for (op = 0; op < 4; op++) {
    fill(n), MPI_Allreduce(x, out, n, type, ops[op], comm), expect("allReduce", 0, n, -1, 0);
    fill(n), MPI_Reduce(x, out, n, type, ops[op], root, comm), expect("reduce", 0, rank == root ? n : 0, -1, 0);
    fill(n), MPI_Reduce_scatter_block(x, out, n, type, ops[op], comm), expect("reduceScatter", 0, n, -1, rank * n);
    fill(n), MPI_Reduce_scatter(x, out, counts, type, ops[op], comm), expect("with counts", 0, n + rank, -1, starts[rank]);
  }
  fill(n), MPI_Bcast(rank == root ? x : out, n, type, root, comm), expect("broadcast", 0, rank == root ? 0 : n, root, 0);
  fill(n), MPI_Scatter(x, n, type, out, n, type, root, comm), expect("scatter", 0, n, root, rank * n);
  fill(n), MPI_Scatterv(x, counts, starts, type, out, n + rank, type, root, comm);
  expect("scatter with counts", 0, n + rank, root, starts[rank]);
  fill(n), MPI_Allgather(x, n, type, out, n, type, comm);
  for (int r = 0; r < size; r++) expect("allGather", r * n, n, r, 0);
  fill(n), MPI_Allgatherv(x, n + rank, type, out, counts, starts, type, comm);
  for (int r = 0; r < size; r++) expect("allGather with counts", starts[r], counts[r], r, 0);
  fill(n), MPI_Gather(x, n, type, out, n, type, root, comm);
  for (int r = 0; r < size && rank == root; r++) expect("gather", r * n, n, r, 0);
  fill(n), MPI_Gatherv(x, n + rank, type, out, counts, starts, type, root, comm);
  for (int r = 0; r < size && rank == root; r++) expect("gather with counts", starts[r], counts[r], r, 0);
  fill(n), MPI_Alltoall(x, n, type, out, n, type, comm);
  for (int r = 0; r < size; r++) expect("allToAll", r * n, n, r, rank * n);
  fill(n), MPI_Alltoallv(x, counts, starts, type, out, own, places, type, comm);
  for (int r = 0; r < size; r++) expect("allToAll with counts", places[r], n + rank, r, starts[rank]);
  MPI_Barrier(comm);
}

static void transfers(MPI_Comm comm, MPI_Datatype type, int n) {
  const int next = (rank + 1) % size, previous = (rank + size - 1) % size;
  fill(n), MPI_Sendrecv(x, n, type, next, 20 + rank, out, n, type, previous, 20 + previous, comm, MPI_STATUS_IGNORE);
  expect("sendRecv", 0, n, previous, 0);
  for (int tag = 0; tag <= 7; tag += 7) {
    fill(n);
    if (rank == 0) MPI_Send(x, n, type, next, tag, comm);
    MPI_Recv(out, n, type, previous, tag, comm, MPI_STATUS_IGNORE), expect("recv", 0, n, previous, 0);
    if (rank != 0) MPI_Send(x, n, type, next, tag, comm);
  }
}

int main(void) {
  MPI_Init(NULL, NULL);
  const MPI_Datatype types[] = {TYPES(DATATYPE)};
  MPI_Comm reversed;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
  for (kind = 0; kind < 10; kind++) {
    const MPI_Comm comm = kind % 2 ? reversed : MPI_COMM_WORLD;
    const int n = kind == 2 || kind == 8 ? LONGEST : kind == 5 ? 0 : 7;
    MPI_Comm_rank(comm, &rank);
    collectives(comm, types[kind], n);
    transfers(comm, types[kind], n);
  }
  MPI_Comm_free(&reversed);
  puts("C agrees");
  return MPI_Finalize();
}
