"""A PyTorch rank for join.test.ts. It is "eager" or "lazy", and all-reduces numbers of its own."""

import os
import sys

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
device = torch.device("cuda", rank)
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device if sys.argv[1] == "eager" else None)
x = torch.tensor([1.0, 2.0, 3.0]) * 10**rank
dist.all_reduce(x)
sys.stdout.write(f"{rank}: {','.join(str(int(value)) for value in x)}\n")
sys.stdout.flush()
dist.destroy_process_group()
