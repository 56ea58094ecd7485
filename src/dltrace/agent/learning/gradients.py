"""What becomes of an optimizer's gradients between two of its steps, and whether a step moves the weights."""

from __future__ import annotations

import math
import weakref
from functools import partial
from time import monotonic

from dltrace.agent.learning.audits import AuditProbe, Number, has_long_rounds
from dltrace.agent.peek import gradients, parameters, stacks
from dltrace.agent.steps.loop import Loop, Optimizer
from dltrace.journal import events
from dltrace.journal.events import DROPPED, ERASED, KEPT, USED, ZERO
from dltrace.journal.frames import Frame

_REPEATS = 3  # rounds in a row; a loop may throw one bad step's gradients away
_SAME = 1e-3  # the difference in direction that clipping's rounding makes
_Norms = list[Number]  # of a sample of the gradients, and of half of that sample


class _Pass:
    def __init__(self, before: _Norms, updates: int) -> None:
        self.before, self.after, self.updates = before, before, updates
        self.site: Frame | None = None
        self.weights: _Norms = []
        self.is_for_an_input = False

    @property
    def adds(self) -> bool:
        return 0 < self.after[0].value < math.inf and self.after[0].value != self.before[0].value


class _Round:
    """From one step of an optimizer to its next."""

    def __init__(self, is_whole: bool = True) -> None:
        self.is_whole = is_whole  # or else only its end was followed
        self.followed: frozenset[int] = frozenset()
        self.passes: list[_Pass] = []
        self.at_step: _Norms = []
        self.largest = Number()  # of all the gradients, at the step
        self.moved = Number()  # the share of the weights that the step changed
        self.has_closure = False
        self.trained, self.reached = 0, set[int]()
        self.weights: object = None  # our own copy of a sample, during the step

    def fate(self) -> str | None:
        """None if it cannot be told."""
        adding = [backward for backward in self.passes if backward.adds]
        if self.largest.value == 0 and (self.reached or adding or self.moved.value == 0):
            return ERASED if adding else ZERO
        if not 0 < self.largest.value < math.inf:
            return None
        if adding and all(backward.before[0].value > 0 for backward in self.passes):
            return KEPT if self.is_whole else None
        if len(adding) > 1 and self._has_dropped(*adding[-2:]):
            return DROPPED
        return USED if self.is_whole else None

    def _has_dropped(self, earlier: _Pass, last: _Pass) -> bool:
        """Not if the earlier pass served another optimizer, an input or a trial step, or a copy of it was added."""
        if last.before[0].value != 0 or earlier.updates != last.updates or earlier.is_for_an_input:
            return False
        is_alike = earlier.site == last.site and _values(earlier.weights) == _values(last.weights)
        return is_alike and self.at_step[0].value > 0 and abs(_direction(last.after) - _direction(self.at_step)) < _SAME


def _values(norms: _Norms) -> list[float]:
    return [norm.value for norm in norms]


def _direction(norms: _Norms) -> float:
    return norms[1].value / norms[0].value


class _History:
    def __init__(self) -> None:
        self.fate, self.repeats, self.reported = USED, 0, USED
        self.has_learned = False
        self.reached: set[int] = set()
        self.most_moved = 0.0


class Gradients(AuditProbe):
    def renew(self) -> None:
        self._rounds: dict[Optimizer, _Round] = {}
        self._judged: set[Optimizer] = set()  # in this audit
        self._histories: weakref.WeakKeyDictionary[Optimizer, _History] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        self.subscribe(self.audits.began, self._began)
        self.subscribe(self.audits.before_backward, self._before_backward)
        self.subscribe(self.audits.after_backward, self._after_backward)
        self.subscribe(self.audits.before_update, self._before_update)
        self.subscribe(self.audits.after_update, self._after_update)

    def _began(self, loop: Loop, losses: object) -> None:
        self._rounds = {known: _Round(False) for known in self.audits.optimizers(loop) if has_long_rounds(loop)}
        self._judged = set()

    def _is_suspect(self, known: Optimizer, fate: str) -> bool:
        history = self._histories.get(known)
        return history is not None and history.fate == fate != history.reported

    def _norms(self, known: Optimizer, round_: _Round) -> _Norms:
        round_.followed, norms = gradients.follow(known.get(), round_.followed)
        return self.audits.read(norms)

    def _before_backward(self, loop: Loop) -> None:
        for known, round_ in self._rounds.items():
            round_.passes.append(_Pass(self._norms(known, round_), self.loops.updates))

    def _after_backward(self, loop: Loop, losses: object) -> None:
        for known, round_ in self._rounds.items():
            if not round_.passes:
                continue
            backward = round_.passes[-1]
            backward.after, backward.site = self._norms(known, round_), stacks.call_site()
            if self._is_suspect(known, DROPPED):  # too costly to ask of every accumulation
                backward.is_for_an_input = parameters.behind(losses)[1]
                backward.weights = self.audits.read(gradients.weight_norms(known.get()))
            if round_.at_step:  # in a closure, as under Lightning. L-BFGS calls one many times
                del round_.passes[: -1 if round_.has_closure else 0]
                round_.has_closure = True
                self._look_at_step(known, round_)

    def _before_update(self, loop: Loop, known: Optimizer) -> None:
        if round_ := self._rounds.get(known):
            self._look_at_step(known, round_)

    def _look_at_step(self, known: Optimizer, round_: _Round) -> None:
        largest, round_.trained, round_.reached, round_.weights = gradients.at_step(known.get())
        round_.at_step, (round_.largest,) = self._norms(known, round_), self.audits.read([largest])

    def _after_update(self, loop: Loop, known: Optimizer) -> None:
        if (round_ := self._rounds.pop(known, None)) and round_.is_whole:
            self._judged.add(known)
        elif known not in self._judged:
            self._rounds[known] = _Round()
        if round_ is None:
            return
        moved, dtype = gradients.moved(known.get(), round_.weights)
        (round_.moved,), round_.weights, name = self.audits.read([moved]), None, type(known.get()).__name__
        sites = known.site, round_.passes[-1].site if round_.passes else None, stacks.call_site()
        updates = (self.loops.updates - known.made_at) // len(loop.optimizers)
        passes = len(round_.passes) if round_.is_whole else loop.passes_between
        event = events.GradientUse(monotonic(), id(known), name, *sites, updates, passes)
        is_torchs = parameters.is_torchs(known.get())
        self.audits.then(partial(self._judge, known, round_, event._replace(dtype=dtype, is_torchs=is_torchs)))

    def _judge(self, known: Optimizer, round_: _Round, event: events.GradientUse) -> None:
        if (fate := round_.fate()) is None:
            return
        history = self._histories.setdefault(known, _History())
        history.fate, history.repeats = fate, history.repeats + 1 if fate == history.fate else 1
        history.reached |= round_.reached
        history.has_learned |= fate not in (ZERO, ERASED)
        history.most_moved = max(history.most_moved, round_.moved.value)
        if fate == USED or history.repeats >= _REPEATS:
            history.reported = fate
            event = event._replace(fate=fate, has_learned=history.has_learned, most_moved=history.most_moved)
            self.tracer.emit(event._replace(weights=round_.trained, reached=len(history.reached)))
        else:
            self.audits.again()
