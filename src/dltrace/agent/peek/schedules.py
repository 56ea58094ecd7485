"""Learning rates, and where their schedulers stand."""

from __future__ import annotations

import functools
from typing import Any

from dltrace.agent.peek import batches, objects, parameters
from dltrace.agent.peek.objects import field, is_a

_MOST_GROUPS = 64
_LENGTHS = ("T_max", "total_steps", "total_iters")


def _largest(values: list[Any]) -> float | None:
    """None if one is a tensor, or if the optimizer works its rate out by itself."""
    if not values or not all(is_a(value, float) or type(value) is int for value in values):
        return None
    return max(float.__float__(value) if is_a(value, float) else float(value) for value in values)


def _items(container: object) -> list[tuple[object, object]]:
    return batches.items(container, _MOST_GROUPS)


def rate(optimizer: object, key: str = "lr") -> float | None:
    """The largest among its groups."""
    return _largest([group.get(key) for group in parameters.groups(optimizer)])


def drives(scheduler: object, optimizer: object) -> bool:
    """Directly, or through a framework's wrapper round the optimizer."""
    given = field(scheduler, "optimizer")
    return optimizer is not None and any(held is optimizer for held in (given, *objects.attributes(given).values()))


def last_rate(scheduler: object) -> float | None:
    """As the scheduler last worked it out."""
    return _largest([value for _, value in _items(field(scheduler, "_last_lr"))])


def position(scheduler: object) -> float:
    return objects.number(scheduler, "last_epoch") or 0


def length(scheduler: object) -> int:
    """The calls after which it has nothing more to do; 0 if it has no end, or only its own code could tell."""
    stored = objects.attributes(scheduler)
    function: Any = next((function for _, function in _items(stored.get("lr_lambdas"))), None)
    lengths: list[Any] = [stored.get(name) for name in _LENGTHS] + [key for key, _ in _items(stored.get("milestones"))]
    if type(function) is functools.partial:  # as transformers makes them
        lengths.append(function.keywords.get("num_training_steps"))
    return int(max((number for number in lengths if type(number) in (int, float) and 0 < number < 1e15), default=0))
