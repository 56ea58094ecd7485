"""What a checkpoint holds, and how its keys fit a model."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from dltrace.agent.peek import batches, parameters, schedules, tensors
from dltrace.agent.peek.objects import field, is_a, torch
from dltrace.agent.peek.tensors import Tensor, hidden

_MOST_KEYS, _MOST_PARTS, _DEEPEST = 20_000, 16, 3
_MARKED, _MARK_LENGTH = 2, 8  # matrices of a state, and numbers of each
_MOST_COMPARED = 2000
Shape = tuple[int, ...]


def parts(checkpoint: object, depth: int = 0) -> Iterator[object]:
    """Itself and the containers within it."""
    if entries := batches.items(checkpoint, _MOST_PARTS):
        yield checkpoint
        for key, value in entries if depth < _DEEPEST else ():
            if not (type(key) is str and key in ("state", "param_groups")):
                yield from parts(value, depth + 1)


class OptimizerState(NamedTuple):
    weights: int
    rate: float | None  # as it was set up
    present_rate: float | None
    has_state: bool
    keeps_state: bool


def optimizer_state(optimizer: object) -> OptimizerState:
    present_rate = schedules.rate(optimizer)
    rate = schedules.rate(optimizer, "initial_lr") or present_rate
    has_state = bool(batches.items(field(optimizer, "state"), 1))
    has_moments = any("betas" in group for group in parameters.groups(optimizer))
    keeps_state = has_moments or bool(schedules.rate(optimizer, "momentum"))
    return OptimizerState(len(parameters.held_by([optimizer])), rate, present_rate, has_state, keeps_state)


def saved_optimizer(value: Any) -> OptimizerState | None:
    """If it is an optimizer's `state_dict()`."""
    if type(value) is not dict or "param_groups" not in value:
        return None
    return optimizer_state(SimpleNamespace(param_groups=value["param_groups"], state=value.get("state")))


class Marks(NamedTuple):
    matrices: int
    numbers: dict[Shape, list[object]]  # by shape, the first few of a matrix that alone has it


@hidden
def marks(weights: Iterable[object], shapes: Iterable[Shape] | None = None) -> Marks:
    """Enough to know these weights again, whatever their names and their dtype."""
    whole = (weight for weight in weights if type(weight) in (Tensor, tensors.Parameter))
    matrices = [tensor for tensor in map(tensors.floats, whole) if tensor is not None and tensor.ndim > 1]
    counts = collections.Counter(tuple(matrix.shape) for matrix in matrices)
    single = {shape: matrix for matrix in matrices if counts[shape := tuple(matrix.shape)] == 1}
    numbers = {}
    for shape in [shape for shape in (single if shapes is None else shapes) if shape in single][:_MARKED]:
        if (matrix := single[shape]).is_contiguous():
            middle = matrix.view(-1)[matrix.numel() // 2 :][:_MARK_LENGTH]  # an embedding's first row may be padding
            if middle.is_cuda or tensors.sampled(middle, _MARK_LENGTH) is not None:  # else it is a mapped file's
                numbers[shape] = list(middle.float().unbind())
    return Marks(len(matrices), numbers)


@hidden
def is_own(model: object, state: Any) -> bool:
    """Whether it holds the very weights of the model, so that to load it changes none."""
    named = parameters.named(model) if is_a(state, dict) else []
    sides = ((dict.get(state, one.name), one.weight) for one in named)
    return bool(named) and all(0 < tensors.memory_of(given) == tensors.memory_of(own) for given, own in sides)


def names(state: object) -> list[str]:
    return keys([key for key, _ in batches.items(state, _MOST_COMPARED)])


def holds_model(checkpoint: object) -> bool:
    """One that was pickled whole."""
    return any(is_a(part, torch.nn.Module) for part in (checkpoint, *values(checkpoint)[:_MOST_PARTS]))


def values(state: object) -> list[object]:
    return [value for _, value in batches.items(state, _MOST_KEYS)] if is_a(state, dict) else []


def keys(found: Any) -> list[str]:
    found = sorted(key for key in found if type(key) is str) if type(found) is set else found
    return [key for _, key in batches.items(found, _MOST_KEYS) if type(key) is str]


def renaming(missing: list[str], unexpected: list[str]) -> tuple[str, str, int]:
    """The part of the checkpoint's keys and the part of the model's that set most of them apart, and how many."""
    by_ending = collections.defaultdict(list)
    for key in missing[:_MOST_COMPARED]:
        by_ending[tuple(key.split(".")[-2:])].append(key.split("."))
    votes: collections.Counter[tuple[str, str]] = collections.Counter()
    for key in unexpected[:_MOST_COMPARED]:
        saved = key.split(".")
        pairs = [_apart(saved, own) for own in by_ending[tuple(saved[-2:])][:256] + by_ending[(saved[-1],)]]
        votes.update([min(pairs, key=lambda pair: (all(pair), len(pair[0] + pair[1])))] if pairs else [])
    (saved_part, own_part), count = votes.most_common(1)[0] if votes else (("", ""), 0)
    return saved_part, own_part, count


def _apart(saved: list[str], own: list[str]) -> tuple[str, str]:
    """Both without their common end."""
    while saved and own and saved[-1] == own[-1]:
        saved, own = saved[:-1], own[:-1]
    return "".join(f"{part}." for part in saved), "".join(f"{part}." for part in own)
