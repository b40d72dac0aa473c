"""One rank of Gloo, through PyTorch. Usage: gloo.py SOCKET MAX_BYTES RANK RANKS"""

import os
import socket
import sys
import time

import torch
import torch.distributed as dist

path, max_bytes, rank, ranks = sys.argv[1], *map(int, sys.argv[2:])
torch.set_num_threads(1)
dist.init_process_group("gloo", init_method=f"file://{path}.store", rank=rank, world_size=ranks)
memory = torch.empty(max_bytes // 4)

with socket.socket(socket.AF_UNIX) as conductor:
    conductor.connect(path)
    conductor.sendall(f"{os.getpid()}\n".encode())
    for order in conductor.makefile():
        pattern, size, iterations = order.split()
        x = memory[: int(size) // 4]
        times = []
        for shift in range(int(iterations), -1, -1):
            x.fill_(rank + 1 + shift)
            dist.barrier()
            start = time.perf_counter()
            if pattern == "broadcast":
                dist.broadcast(x, 0)
            else:
                dist.all_reduce(x)
            times.append(time.perf_counter() - start)
        wrong = int((x != (1 if pattern == "broadcast" else ranks * (ranks + 1) // 2)).sum())
        conductor.sendall(f"{1e6 * sum(times[1:]) / int(iterations)} {wrong}\n".encode())

dist.destroy_process_group()
