"""Two ranks whose replicas drift apart, fail together or stay healthy."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from training import BAD, DEVICE, STEPS, classifier, descend, error_of, fit, network, rows, sgd, spoiled, steps, train


def replica():
    model = DistributedDataParallel(network())  # wraps
    torch.manual_seed(dist.get_rank())
    return model


def ranks_one_nan():
    fit(DataLoader(rows(bad=81 if dist.get_rank() else None), 4), model=replica())


def ranks_bypass():
    train((model := replica()).module, sgd(model))


def ranks_bypass_one_of_two():
    first, second = replica(), replica()
    optimizer = sgd(nn.ModuleList([first, second]))
    for _ in range(STEPS):
        (error_of(first) + error_of(second.module)).backward()
        optimizer.step()
        optimizer.zero_grad()


def ranks_bypass_at_times():
    optimizer = sgd(model := replica())
    for step in range(STEPS):
        error_of(model.module if step % 2 else model).backward()
        optimizer.step()
        optimizer.zero_grad()


def ranks_one_steps():
    train(model := replica(), sgd(model), may_step=lambda step: dist.get_rank() == 0)


def ranks_own_rates():
    train(model := replica(), sgd(model, lr=0.01 * (1 + dist.get_rank())))


def ranks_one_clips():
    model = replica()
    train(
        model, sgd(model), may_step=lambda step: dist.get_rank() or nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    )


def ranks_never_sync():
    with (model := replica()).no_sync():
        train(model, sgd(model))


def ranks_never_wrapped(model=None):
    data = rows()
    fit(DataLoader(data, 2, sampler=DistributedSampler(data)), model=model)


def ranks_average_by_hand():
    """Each keeps a last layer of its own."""
    model = network()
    for parameter in model[0].parameters():
        parameter.register_hook(lambda gradient: dist.all_reduce(total := gradient.contiguous() / 2) or total)
    ranks_never_wrapped(model)


def ranks_accumulate():
    """Over more batches on one rank than on the other, with buffers of their own."""
    model = DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(8), network()).to(DEVICE), broadcast_buffers=False)
    torch.manual_seed(dist.get_rank())
    optimizer = sgd(model)
    for _ in range(STEPS):
        with model.no_sync():
            for _ in range(1 + dist.get_rank()):
                error_of(model).backward()
        error_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def ranks_local_sgd():
    model = replica()
    optimizer = sgd(model)
    for _ in range(6):
        with model.no_sync():
            train(model, optimizer, steps=11)
        for parameter in model.parameters():
            dist.all_reduce(parameter.data.div_(2))


def ranks_join():
    with (model := replica()).join():
        train(model, sgd(model), steps=20 + 40 * dist.get_rank())


def ranks_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    train(model := replica(), ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(dist.get_rank())
    return fully_shard(model, mesh=dist.device_mesh.init_device_mesh(DEVICE, (2,)))


def ranks_fsdp():
    model = sharded(network())
    train(model, sgd(model), may_step=lambda step: nn.utils.clip_grad_norm_(model.parameters(), 1) is not None)


def ranks_fsdp_nan():
    train(model := sharded(network()), sgd(model), spoiled(model, when=[BAD] * dist.get_rank()))


def ranks_sharded_too_late():
    optimizer = sgd(model := network())
    train(sharded(model), optimizer)


def ranks_tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2,))
    train(model := parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}), sgd(model))


def _resumes_sharded(loads_schedule):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    for has_saved in (False, True):
        optimizer = torch.optim.AdamW((model := sharded(network())).parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 30))
        if has_saved:
            weights, moments = get_state_dict(model, optimizer)
            state = {"weights": weights, "moments": moments, "schedule": schedule.state_dict()}
            checkpoint.load(state, checkpoint_id="last")
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
            if loads_schedule:
                schedule.load_state_dict(state["schedule"])
        for _ in range(STEPS):
            descend(optimizer, error_of(model))
            schedule.step()
        weights, moments = get_state_dict(model, optimizer)
        checkpoint.save(
            {"weights": weights, "moments": moments, "schedule": schedule.state_dict()}, checkpoint_id="last"
        )


def ranks_fsdp_schedule_restarts():
    _resumes_sharded(loads_schedule=False)


def ranks_fsdp_resumes():
    _resumes_sharded(loads_schedule=True)


def ranks_softmax_with_unused_parameters():
    model = DistributedDataParallel(nn.Sequential(classifier(), nn.Softmax(1)), find_unused_parameters=True)
    steps(20, model)
