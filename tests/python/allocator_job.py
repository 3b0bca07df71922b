"""A run on a real GPU, for test_gpu.py: python allocator_job.py DIRECTORY CASE LEAK

Its memory settles at 65% of what it may have, and then grows by LEAK of that in each step.
"""

import json
import sys
import time
from pathlib import Path

import torch

import ckpt

directory, case, leak = Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])
room = torch.cuda.mem_get_info()[0]
if case == "fraction":
    torch.cuda.set_per_process_memory_fraction(0.5)
    room //= 2


def take(share):
    return torch.empty(int(share * room), dtype=torch.uint8, device="cuda")


def run_step():
    for block in [take(0.03) for _ in range(10)]:
        block[:1].zero_()


if case == "graph":
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run_step()
    run_step = graph.replay

held, saved, ran_out = [take(0.25)], [], False
with ckpt.Manager(directory / "run", every=10_000, micro_batch_size=64) as manager:
    manager.track(weights=torch.zeros(1000, device="cuda"))
    at = manager.resume()
    try:
        while at.step < 600:
            held.append(take(0.0005 if at.step < 200 else leak))
            # On an integrated GPU, the driver counts these pages as used.
            if case == "page cache":
                (directory / f"{at.step}.data").write_bytes(bytes(16 << 20))
            run_step()
            torch.cuda.synchronize()
            time.sleep(0.006)
            at.advance(64)
            if manager.after_step(at).saved:
                saved.append(at.step)
    except torch.OutOfMemoryError:
        ran_out = True
    held.clear()
    size = manager.micro_batch_size
print(json.dumps({"step": at.step, "saved": saved, "ran_out": ran_out, "micro_batch_size": size}))
