"""One rank of Gloo in the user's loop, through PyTorch. Its arguments and its output are described in compare.ts."""

import os
import sys
import time

import torch
import torch.distributed as dist

path, effort, sizes, patterns = sys.argv[1:]
rank, size = int(os.environ["BUNCCL_RANK"]), int(os.environ["BUNCCL_SIZE"])
torch.set_num_threads(1)
dist.init_process_group("gloo", init_method=f"file://{path}.store", rank=rank, world_size=size)

with open(f"{path}.{rank}", "w") as report:
    for pattern in patterns.split(","):
        for size_in_bytes in map(int, sizes.split(",")):
            x = torch.zeros(size_in_bytes // 4)
            # Its small calls take a hundred times as long as the others', and no compiler has to warm up.
            calls = 2 + min(50, int(float(effort) / (4096 + size_in_bytes * size / 2)))
            times = []
            for _ in range(5):
                dist.barrier()
                start = time.perf_counter()
                for left in reversed(range(calls)):
                    x.fill_(rank + 1 + (left & 7))
                    dist.broadcast(x, 0) if pattern == "broadcast" else dist.all_reduce(x)
                times.append(1e6 * (time.perf_counter() - start) / calls)
            wrong = int((x != (1 if pattern == "broadcast" else size * (size + 1) // 2)).sum())
            print(wrong, *times, file=report)

dist.destroy_process_group()
