# PyTorch's side of bench/studies/copies.ts. For each line, [name, bytes, calls], it answers with the µs of one call.
import functools
import json
import os
import sys
import time

import torch


@functools.lru_cache(maxsize=1)
def calls_for(size):
    host = torch.ones(size, dtype=torch.uint8)
    zeros = functools.partial(torch.zeros, size, dtype=torch.uint8, device=torch.device("cuda", 0))
    x = zeros()
    return {
        "write": lambda: x.copy_(host),
        "read(out)": lambda: host.copy_(x),
        "read()": x.cpu,
        "alloc, close": zeros,
        "alloc, fill, close": lambda: zeros().fill_(1),
    }


for line in sys.stdin:
    name, size, calls = json.loads(line)
    call = calls_for(size)[name]
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    os.write(1, b"%f\n" % ((time.perf_counter() - start) * 1e6 / calls))
