"""The PyTorch side of ../pytorch.ts. It fits a line, and shares the weights with the job's last rank, which is Bun."""

import json
import os
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist

WEIGHTS = 8
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

if rank == size - 1:
    # All ranks must have the same NCCL, so Bun is given the file that PyTorch has loaded.
    if nccl := re.search(r"/\S*/libnccl\.so\S*", Path("/proc/self/maps").read_text()):
        os.environ.setdefault("BUNCCL_LIBNCCL", nccl[0])
    os.execvp("bun", ["bun", str(Path(__file__).parent.with_suffix(".ts"))])

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(device)
torch.set_default_device(device)
dist.init_process_group("nccl", device_id=device)

torch.manual_seed(0)
inputs = torch.randn(256, WEIGHTS)
targets = inputs @ (torch.arange(1, WEIGHTS + 1) / 10)
trained = torch.zeros(WEIGHTS, requires_grad=True)
for _ in range(100):
    (gradient,) = torch.autograd.grad((inputs @ trained - targets).square().mean(), trained)
    with torch.no_grad():
        trained -= 0.1 * gradient

for dtype in ["float32", "bfloat16"]:
    weights = trained.detach().to(getattr(torch, dtype))
    dist.broadcast(weights, src=0)

    sums = weights * (rank + 1)
    dist.all_reduce(sums)
    report = {"side": "PyTorch", "dtype": dtype, "weights": weights.tolist(), "sums": sums.tolist()}
    # In one write, so that no other rank's line gets into it.
    sys.stdout.write(json.dumps(report) + "\n")

dist.destroy_process_group()
