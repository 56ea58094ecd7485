"""Validation on the training samples, and the healthy loops that look most like that."""

import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset
from training import adam, classes, classifier, cross_entropy, descend, epochs, evaluate, lightning_fit


def _validated(*held_out, data):
    model, loaders = classifier(), [DataLoader(part, 50) for part in held_out]
    epochs(3, model, after_epoch=lambda: [evaluate(model, loader) for loader in loaders], data=data)


def validated_on_a_copy():
    data = classes()
    _validated(TensorDataset(*(tensor[-200:].clone() for tensor in data.tensors)), data=data)


def scored_on_both():
    _validated(data := classes(), classes(200), data=data)


def held_out_without_a_loader():
    model, data, held_out = classifier(), classes(), classes(64).tensors
    loader, test = DataLoader(data, 64), torch.no_grad()(lambda: cross_entropy(model, held_out))
    epochs(3, model, after_epoch=lambda: (evaluate(model, loader), test()), data=data)


class _Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        return torch.rand(16), 0


def sanity_check_shares_random_numbers():
    lightning_fit(DataLoader(_Noise(), 40), DataLoader(_Noise(), 40), max_epochs=3)


def few_distinct_samples():
    bits = [torch.randint(2, (count, 4)).repeat(1, 4).float() for count in (1280, 200)]
    train, held_out = (TensorDataset(part, part[:, 0].long()) for part in bits)
    _validated(held_out, data=train)


def validated_on_a_copy_and_tested():
    model, data = classifier(), classes()
    leaking = DataLoader(Subset(data, range(200)), 50)
    epochs(3, model, after_epoch=lambda: evaluate(model, leaking), data=data)
    for loader in (leaking, leaking, DataLoader(classes(200), 50)):
        evaluate(model, loader)
    torch.no_grad()(model.eval())(torch.randn(1, 16))


def cross_validation():
    data = classes(600)
    for fold in range(3):
        held_out, rest = ([row for row in range(600) if (row % 3 == fold) is side] for side in (True, False))
        _validated(Subset(data, held_out), data=Subset(data, rest))


def fitted_on_all_in_the_end():
    data = classes()
    _validated(Subset(data, range(200)), data=Subset(data, range(200, 1280)))
    epochs(2, classifier(), data=data)


def validated_through_new_loaders():
    model, data, kept = classifier(), classes(), []

    def validate():
        kept.append(DataLoader([data[row] for row in range(200)], 50))
        evaluate(model, kept[-1])

    epochs(2, model, after_epoch=validate, data=data)


def _split_by_samplers(*parts):
    data, model = classes(), classifier()
    training, held_out = (DataLoader(data, 32, sampler=SubsetRandomSampler(part)) for part in parts)
    optimizer = adam(model)
    for _ in range(3):
        for batch in training:
            descend(optimizer, cross_entropy(model, batch))
        evaluate(model, held_out)


def samplers_overlap():
    _split_by_samplers(range(1000), range(280))


def samplers_split():
    _split_by_samplers(range(1000), range(1000, 1280))
