"""One rank skips a NaN step, and the job hangs much later. Needs no GPU.

Run: dltrace run --on-hang abort -- torchrun --standalone --nproc-per-node 2 examples/rank_skips_backward.py
"""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    rows = torch.ones(400, 4)
    rows[75] = float("nan")
    for batch in DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows, shuffle=False)):
        loss = model(batch).mean()
        if loss.isnan():
            continue
        loss.backward()
    dist.barrier()
