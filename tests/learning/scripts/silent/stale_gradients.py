"""Gradients that are never cleared, or too often, and the healthy loops that look most like that."""

import torch
from torch import nn
from training import DEVICE, adam, classes, classifier, cross_entropy, lightning_fit, loader_of


def never_cleared():
    optimizer = adam(model := classifier())
    for _ in range(40):
        cross_entropy(model).backward()  # piles-up
        optimizer.step()


def loss_weights_never_cleared():
    model, centres = classifier(), nn.Linear(4, 4).to(DEVICE)
    optimizer = adam(both := nn.Sequential(model, centres))
    for _ in range(40):
        model.zero_grad()
        cross_entropy(both).backward()
        optimizer.step()


def cleared_in_accumulation():
    optimizer = adam(model := classifier())
    for step in range(1, 160):
        optimizer.zero_grad(set_to_none=False)
        cross_entropy(model).backward()
        if step % 4 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()


def cleared_before_the_step():
    optimizer = adam(model := classifier())
    for _ in range(100):
        cross_entropy(model).backward()
        optimizer.zero_grad()
        optimizer.step()


def cleared_through_data():
    optimizer = adam(model := classifier())
    for step in range(1, 120):
        cross_entropy(model).backward()
        if step % 3 == 0:
            optimizer.step()
            for weight in model.parameters():
                weight.grad.data.zero_()


def sharpness_aware():
    optimizer = adam(model := classifier())
    for _ in range(60):
        batch, kept = classes(32).tensors, [weight.data for weight in model.parameters()]
        for is_trial in (True, False):
            optimizer.zero_grad()
            cross_entropy(model, batch).backward()
            for weight, before in zip(model.parameters(), kept, strict=True):
                weight.data = before + 0.05 * weight.grad if is_trial else before
        optimizer.step()


def trains_against_attacks():
    optimizer = adam(model := classifier())
    for _ in range(60):
        inputs, labels = classes(32).tensors
        for _ in range(3):
            optimizer.zero_grad()
            cross_entropy(model, (inputs.requires_grad_(), labels)).backward()
            inputs = (inputs + 0.01 * inputs.grad.sign()).detach()
        optimizer.step()


def merges_task_gradients():
    optimizer = adam(model := classifier())
    for _ in range(60):
        tasks = []
        for _ in range(2):
            optimizer.zero_grad()
            cross_entropy(model).backward()
            tasks.append([weight.grad.clone() for weight in model.parameters()])
        for weight, one, other in zip(model.parameters(), *tasks, strict=True):
            weight.grad.copy_(one + other)
        optimizer.step()


def second_order():
    model, batch = classifier(), classes(64).tensors
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := cross_entropy(model, batch)).backward()
        return loss

    for _ in range(60):
        optimizer.step(closure)


def lightning_accumulates():
    lightning_fit(loader_of(classes(), 8), max_epochs=2, accumulate_grad_batches=4, gradient_clip_val=0.5)


def _steps_once_an_epoch(clears_each_batch):
    optimizer, loader = adam(model := classifier()), loader_of(classes(), 4)
    for _ in range(5):
        optimizer.zero_grad()
        for batch in loader:
            if clears_each_batch:
                optimizer.zero_grad()
            cross_entropy(model, batch).backward()
        optimizer.step()  # outside-the-loop


def step_outside_the_loop():
    _steps_once_an_epoch(clears_each_batch=True)


def accumulates_a_whole_epoch():
    _steps_once_an_epoch(clears_each_batch=False)


def measures_importance_between_tasks():
    optimizer = adam(model := classifier())
    for step in range(420):
        optimizer.zero_grad()
        cross_entropy(model).backward()
        if step % 70 < 30:
            optimizer.step()


def clips_each_sample():
    optimizer = adam(model := classifier())
    for _ in range(30):
        totals = [torch.zeros_like(weight) for weight in model.parameters()]
        for _ in range(16):
            optimizer.zero_grad()
            cross_entropy(model, classes(1).tensors).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            totals = [total + weight.grad for total, weight in zip(totals, model.parameters(), strict=True)]
        for total, weight in zip(totals, model.parameters(), strict=True):
            weight.grad = total
        optimizer.step()
