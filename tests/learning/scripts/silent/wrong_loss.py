"""Losses that are given the wrong numbers, and the healthy loops that look most like that."""

import torch
import torch.nn.functional as F
from torch import nn
from training import classes, classifier, lightning_fit, loader_of, steps


def softmax_twice():
    steps(20, nn.Sequential(classifier(), nn.Softmax(1)))


def sigmoid_twice_under_lightning():
    def loss_of(model, batch):
        steady = F.mse_loss(scores := model(batch[0]), batch[0][:, :4])
        return steady + F.binary_cross_entropy_with_logits(scores.sigmoid()[:, 0], batch[1].float() / 4)  # second-loss

    lightning_fit(loader_of(classes()), loss_of=loss_of, max_epochs=1)


def scores_as_logarithms():
    steps(20, loss_of=lambda model: F.nll_loss(model(torch.randn(8, 16)), torch.randint(4, (8,))))


def _regress(loss):
    steps(20, classifier(16, 1), loss_of=lambda model: loss(model(inputs := torch.randn(8, 16)), inputs[:, 0]))


def column_against_row():
    _regress(F.l1_loss)


def column_against_row_by_hand():
    _regress(lambda guess, target: ((guess - target) ** 2).mean())


def pairwise_losses():
    def ranking(guess, target):
        apart, wanted = guess - guess.T, target[:, None] - target
        energy = 2 * (guess - target).abs().mean() - apart.abs().mean()
        return (apart - wanted).square().mean() + F.relu(1 - apart * wanted.sign()).mean() + energy

    _regress(ranking)


def softmax_router():
    def routed(model):
        gates, experts = model(torch.randn(8, 16)).chunk(2, 1)
        return F.cross_entropy(gates.softmax(1) * experts, torch.randint(2, (8,)))

    steps(20, loss_of=routed)


def as_many_quantiles_as_samples():
    def pinball(model):
        errors = torch.randn(8, 8, 1) - model(torch.randn(8, 16))[:, None]
        return (errors.square() * (torch.rand(8) - (errors < 0).float()).abs()).mean()

    steps(20, classifier(16, 8), loss_of=pinball)


def softmax_across_the_batch():
    model = nn.Sequential(classifier(), nn.LogSoftmax(0))
    steps(20, model, loss_of=lambda model: F.nll_loss(model(torch.randn(8, 16)), torch.randint(4, (8,))))


def softmax_both_ways():
    def contrast(model):
        scores = model(inputs := torch.randn(8, 16)) @ inputs[:, :4].T
        return sum(F.nll_loss(scores.log_softmax(dimension), torch.arange(8)) for dimension in (0, 1))

    steps(20, loss_of=contrast)


def sigmoid_upsampled():
    def loss_of(model):
        masks = F.interpolate(model(torch.randn(8, 16)).sigmoid().view(8, 1, 2, 2), scale_factor=2, mode="bilinear")
        return F.binary_cross_entropy_with_logits(masks.clamp(0.01, 0.99), torch.ones_like(masks))

    steps(20, loss_of=loss_of)


def _mean_of_three(activation):
    def loss_of(model):
        return F.cross_entropy(activation(model(torch.randn(8, 16)).view(8, 3, 4)).mean(1), torch.randint(4, (8,)))

    steps(20, classifier(16, 12), loss_of=loss_of)


def softmax_averaged():
    _mean_of_three(nn.Softmax(2))


def spike_rates():
    class Sigmoid(torch.autograd.Function):
        forward = staticmethod(lambda context, potential: (potential > 0).float())
        backward = staticmethod(lambda context, gradient: gradient / 4)

    _mean_of_three(Sigmoid.apply)


def gate_beside_the_scores():
    def loss_of(model):
        scores = model(torch.randn(8, 16))
        return F.cross_entropy(torch.cat([scores[:, :1].sigmoid(), scores[:, 1:]], 1), torch.randint(4, (8,)))

    steps(20, loss_of=loss_of)


def _distil(loss):
    """How far the student ends from its targets."""
    inputs = torch.randn(64, 16)
    targets = inputs[:, :4].softmax(1)
    model, _ = steps(200, loss_of=lambda model: loss(model(inputs), targets))
    return (model(inputs).softmax(1) - targets).abs().mean()


def divergence_of_probabilities():
    assert _distil(lambda scores, targets: nn.KLDivLoss(reduction="sum")(scores.softmax(1), targets)) > 0.1  # diverges


def divergence_of_logarithms():
    assert _distil(lambda scores, targets: F.kl_div(scores.log_softmax(1), targets, reduction="batchmean")) < 0.02


def expected_cost_by_hand():
    _distil(lambda scores, targets: (targets - targets * scores.softmax(1)).mean() + F.cross_entropy(scores, targets))
