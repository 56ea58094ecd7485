"""Schedules that are stepped in the wrong unit, and the healthy loops that look most like that."""

import copy

import torch
from torch.optim import lr_scheduler
from training import adam, classifier, epochs, steps, trainer_fit


def _scheduled(make, by_epoch=False, count=5):
    optimizer = adam(model := classifier())
    step = make(optimizer).step
    epochs(count, model, None if by_epoch else step, step if by_epoch else None, optimizer)


def cosine_by_batch():
    _scheduled(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5))  # cosine


def milestones_by_batch():
    _scheduled(lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 4]))


def warm_up_by_epoch():
    _scheduled(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 80)), by_epoch=True)


def schedule_ends_early():
    _scheduled(lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 80))


def scheduler_never_stepped():
    scheduler = lr_scheduler.StepLR(optimizer := adam(model := classifier()), 2)
    epochs(5, model, optimizer=scheduler.optimizer or optimizer)


def long_schedule_cut_short():
    _scheduled(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 50), by_epoch=True)


def warm_up_then_cosine():
    def make(optimizer):
        parts = lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=5), lr_scheduler.CosineAnnealingLR(optimizer, 195)
        return lr_scheduler.SequentialLR(optimizer, parts, [5])

    _scheduled(make)


def steep_decay_by_epoch():
    _scheduled(lambda optimizer: lr_scheduler.StepLR(optimizer, 2), by_epoch=True, count=8)


def halvings_by_batch():
    _scheduled(lambda optimizer: lr_scheduler.StepLR(optimizer, 5, 0.5))


def cycles_die_away():
    shape = {"mode": "triangular2", "cycle_momentum": False}
    _scheduled(lambda optimizer: lr_scheduler.CyclicLR(optimizer, 1e-7, 0.01, 3, **shape), count=15)


def cosine_of_one_epoch():
    _scheduled(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 40), count=6)


def trains_after_a_search():
    optimizer = torch.optim.SGD((model := classifier()).parameters(), 1e-5)
    (group,), first = optimizer.param_groups, copy.deepcopy(model.state_dict())
    steps(60, model, optimizer, after=lambda step: group.update(lr=min(1, group["lr"] * 1.5)))
    model.load_state_dict(first)
    group.update(lr=3e-4)
    epochs(12, model, optimizer=optimizer)


def cosine_after_a_warm_up_by_batch():
    def make(optimizer):
        parts = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 3)
        return lr_scheduler.SequentialLR(optimizer, parts, [2])

    _scheduled(make)


def rate_mistyped():
    epochs(4, model := classifier(), optimizer=adam(model, 3e-14))


def rate_is_zero():
    epochs(4, model := classifier(), optimizer=adam(model, 1 // 1000))


def trainer_steps_a_schedule_of_epochs():
    trainer_fit(schedule=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2))


def warm_up_never_ends():
    trainer_fit(warmup_steps=1_000_000, learning_rate=2e-5)


def trial_run_within_its_warm_up():
    trainer_fit(warmup_steps=10_000, learning_rate=2e-5)


def small_rate_after_a_search():
    optimizer = adam(model := classifier(), 1e-6)
    search = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.15)
    epochs(2, model, search.step, optimizer=optimizer)
    optimizer.param_groups[0].update(lr=5e-5, initial_lr=5e-5)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    epochs(5, model, after_epoch=cosine.step, optimizer=optimizer)
