"""torch.distributed over NCCL, with one rank making all-reduces in a row. Usage: torch-nccl.py SOCKET"""

import os
import socket
import sys
import time

import torch
import torch.distributed as dist

path = sys.argv[1]
dist.init_process_group("nccl", init_method=f"file://{path}.store", rank=0, world_size=1, device_id=torch.device("cuda", 0))

with socket.socket(socket.AF_UNIX) as conductor:
    conductor.connect(path)
    conductor.sendall(f"{os.getpid()}\n".encode())
    for order in conductor.makefile():
        _, size, iterations = order.split()
        x = torch.ones(int(size) // 4, device="cuda")
        dist.all_reduce(x)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(int(iterations)):
            dist.all_reduce(x)
        torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        conductor.sendall(f"{1e6 * elapsed / int(iterations)} {int((x != 1).sum())}\n".encode())

dist.destroy_process_group()
