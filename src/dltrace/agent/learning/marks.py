"""Compares saved weights with a model's present ones, by marks: a few numbers of a few matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from dltrace.agent.learning.audits import Audits, Number
from dltrace.agent.peek.checkpoints import Shape

Marks = dict[Shape, list[Number]]
Pairs = list[tuple[list[Number], list[Number]]]  # a saved mark and the present one


class State(NamedTuple):
    matrices: int
    marks: Marks
    keys: list[str]


def read(audits: Audits, tensors: dict[Shape, list[object]]) -> Marks:
    return {shape: audits.read(few) for shape, few in tensors.items()}


def shapes(states: list[State]) -> list[Shape]:
    return [shape for state in states for shape in state.marks]


def pairs(states: list[State], now: Marks) -> Pairs:
    return [(state.marks[shape], now[shape]) for state in states for shape in state.marks if shape in now]


def likenesses(compared: Pairs) -> Iterator[tuple[float, float]]:
    """The relative distance and the cosine between each saved mark and the present one."""
    for numbers in compared:
        saved, now = ([number.value for number in side] for side in numbers)
        if (sizes := math.hypot(*saved) * math.hypot(*now)) > 0:
            product = sum(one * other for one, other in zip(saved, now, strict=True))
            yield math.dist(saved, now) / math.hypot(*saved), product / sizes
