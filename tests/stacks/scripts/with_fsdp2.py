"""FSDP2 shards each layer."""

import time

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from training import BATCH, Rows, fit, new_model

dist.init_process_group("gloo")
model, mesh = new_model(), init_device_mesh("cpu", (dist.get_world_size(),))
for part in (model[0], model[2], model):
    fully_shard(part, mesh=mesh)
fit(model, DataLoader(Rows(), BATCH, sampler=DistributedSampler(Rows()), num_workers=2))
dist.destroy_process_group()
time.sleep(0.1)  # or a thread of gloo may abort the exit
