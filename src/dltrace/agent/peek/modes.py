"""Which of a model's layers act differently in training mode and in eval mode."""

from __future__ import annotations

from dltrace.agent.peek import batches, objects, parameters
from dltrace.agent.peek.objects import attributes, is_a, torch

# The names under which attention, recurrent layers and stochastic depth keep their rates.
_RATES = ("dropout", "attention_dropout", "drop_prob")


def is_training(module: object) -> bool:
    return attributes(module).get("training") is not False


def uncompiled(module: object) -> object:
    """The wrapper that `torch.compile` returns has no mode of its own."""
    inner = dict(batches.items(attributes(module).get("_modules"), 1)).get("_orig_mod")
    return module if inner is None else inner


def has_layers(module: object) -> bool:
    children = attributes(module).get("_modules")
    return is_a(children, dict) and dict.__len__(children) > 0  # type: ignore[arg-type]


def _drops(layer: object) -> bool:
    names = ("p",) if is_a(layer, torch.nn.modules.dropout._DropoutNd) else _RATES
    return any(type(rate := attributes(layer).get(name)) is float and 0 < rate < 1 for name in names)


def affected(model: object, trained: set[int], is_training: bool) -> list[str]:
    """Those in that mode among the trained weights, by id: a BatchNorm that has some, or dropout beside some."""
    in_mode = (named for named in parameters.named(model) if named.is_training == is_training)
    names = [f".{named.name}" for named in in_mode if id(named.weight) in trained]
    holders = {name[:end] for name in names for end, character in enumerate(name) if character == "."}
    found = []
    for prefix, layer in parameters.layers(model) if names else ():
        path = f".{prefix}"[:-1]
        has_statistics = attributes(layer).get("track_running_stats") is True and path in holders
        is_near = path.rpartition(".")[0] in holders
        if objects.field(layer, "training") is is_training and (has_statistics or (is_near and _drops(layer))):
            found.append(f"{path[1:]} ({type(layer).__name__})".lstrip())
    return found
