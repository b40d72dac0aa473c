# mpi4py's side of bench/studies/messages.ts. It prints the median pass's microseconds for a round trip.
import json
import statistics
import sys
import time

from mpi4py import MPI

value, trips, passes = json.loads(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
comm = MPI.COMM_WORLD
rank = comm.rank
times = []
for _ in range(passes):
    start = time.perf_counter()
    for _ in range(trips):
        if rank == 0:
            comm.send(value, 1)
            comm.recv(source=1)
        else:
            comm.recv(source=0)
            comm.send(value, 0)
    times.append(1e6 * (time.perf_counter() - start) / trips)
if rank == 0:
    print(statistics.median(times))
