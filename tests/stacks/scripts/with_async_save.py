"""A checkpoint's collectives run on another thread, and on a group of their own, while DDP trains on."""

import itertools
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader, DistributedSampler
from training import BATCH, Rows, fit, new_model, say

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(new_model())
group, steps, saving = dist.new_group(), itertools.count(), []


def after_step(loss):
    dist.all_reduce(loss)
    say(loss)
    if (step := next(steps)) % 3 == 0:
        if saving:
            saving.pop().result()
        saving.append(dcp.async_save(model.state_dict(), checkpoint_id=f"step{step}", process_group=group))


fit(model, DataLoader(Rows(), BATCH, sampler=DistributedSampler(Rows()), num_workers=2), after_step=after_step)
saving.pop().result()
dist.destroy_process_group()
time.sleep(0.1)  # or a thread of gloo may abort the exit
