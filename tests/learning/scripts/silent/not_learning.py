"""Steps that never come or change nothing, and the healthy loops that look most like that."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from training import DEVICE, adam, classifier, cross_entropy, descend, fit, rows, steps


def never_steps():
    optimizer = adam(model := classifier())
    for _ in range(100):
        optimizer.zero_grad()
        cross_entropy(model).backward()


def steps_later():
    whole = nn.Sequential(body := classifier(16, 16), head := classifier())
    for_body, for_head = adam(body), adam(head)
    steps(160, whole, for_head, after=lambda step: (step > 100 and for_body.step(), for_body.zero_grad()))


def saliency_with_an_optimizer():
    optimizer = adam(model := classifier())
    model.eval()
    for _ in range(100):
        optimizer.zero_grad()
        cross_entropy(model).backward()


def one_class():
    steps(
        100, classifier(16, 1), loss_of=lambda model: cross_entropy(model, (torch.randn(8, 16), torch.zeros(8).long()))
    )


def zero_loss_with_gradients():
    def advantage(model):
        scores = model(torch.randn(8, 16, device=DEVICE))[:, 0]
        return ((scores - scores.detach()).exp() * torch.tensor([1.0, -1.0] * 4, device=DEVICE)).mean()

    steps(100, loss_of=advantage)


def detached_generator():
    generator, critic = classifier(4, 2), classifier(2, 1)
    for_generator, for_critic = adam(generator), adam(critic)
    for _ in range(100):
        made = generator(torch.randn(8, 4, device=DEVICE)).detach()
        descend(for_critic, F.softplus(critic(made)).mean() + F.softplus(-critic(made + 2)).mean())
        descend(for_generator, F.softplus(-critic(made)).mean())


def scaler_skips_all(**options):
    optimizer, scaler = adam(model := classifier(), **options), torch.amp.GradScaler(DEVICE)
    for _ in range(150):
        points = model(torch.randn(8, 16, device=DEVICE))
        scaler.scale((points[:, None] - points).square().sum(-1).sqrt().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def scaler_skips_all_fused():
    scaler_skips_all(fused=True)


def _in_bfloat16(rate):
    model = classifier().bfloat16()
    batch = lambda: (torch.randn(8, 16).bfloat16(), torch.randint(4, (8,)))  # noqa: E731
    steps(100, model, adam(model, rate), lambda model: cross_entropy(model, batch()))


def rounded_away():
    _in_bfloat16(1e-6)


def large_enough_for_bfloat16():
    _in_bfloat16(1e-3)


def loss_built_anew():
    steps(60, loss_of=lambda model: torch.tensor(cross_entropy(model).item(), requires_grad=True))


class _ReadOnce(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows = iter(torch.rand(80, 1, 8))

    def __iter__(self):
        return self.rows


def stream_is_spent():
    fit(DataLoader(_ReadOnce(), 8), 4)


def stream_is_read_to_its_end():
    fit(DataLoader(_ReadOnce(), 8), 2)


def less_than_a_batch():
    fit(DataLoader(rows(count=7), 8, drop_last=True), 3)


def every_label_is_ignored():
    steps(100, loss_of=lambda model: cross_entropy(model, (torch.randn(8, 16), torch.full((8,), -100))))


def scale_is_held_too_high():
    optimizer, scaler = adam(model := classifier()), torch.amp.GradScaler(DEVICE, 2.0**127)
    for _ in range(100):
        optimizer.zero_grad()
        scaler.scale(100 * cross_entropy(model)).backward()
        scaler.step(optimizer)
        scaler.update(2.0**127)


def backward_forgotten():
    optimizer = adam(model := classifier())
    for _ in range(100):
        optimizer.zero_grad()
        cross_entropy(model)
        optimizer.step()  # empty-step


def estimates_its_gradients():
    optimizer = adam(model := classifier())
    for _ in range(100):
        loss = cross_entropy(model).item()
        for weight in model.parameters():
            weight.grad = loss * torch.randn_like(weight)
        optimizer.step()
        optimizer.zero_grad()


def plots_its_schedule():
    optimizer = adam(model := classifier())
    cross_entropy(model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for _ in range(200):
        optimizer.step()
        scheduler.step()
