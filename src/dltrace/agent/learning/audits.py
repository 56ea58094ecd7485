"""When the training is audited. A fault such as a gradient that is never cleared shows only across several steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from dltrace.agent.core.rations import Ration
from dltrace.agent.core.topics import Topic
from dltrace.agent.core.tracer import Tracer
from dltrace.agent.peek.readings import Readings
from dltrace.agent.steps.loop import Loop, Optimizer
from dltrace.agent.steps.loops import LoopProbe
from dltrace.agent.steps.optimizers import Optimizers

_LEAST_STRIDE, _STRIDE_SHARE, _MOST_STRIDE = 4, 5, 1000
_AT_ONCE, _INTERVAL = 48, 1.0  # audits, and seconds for each further one
_MOST_PASSES, _MOST_UPDATES = 130, 24  # of one audit: two rounds of a long accumulation, or of a GAN's critic
_LONG_ROUND, _LAST_PASSES = 8, 3  # passes between two updates, of which an audit follows only the last few at first
_MOST_OPTIMIZERS = 8  # a program may have one for each parameter
_BLIND_PASSES = 4096  # that are counted one by one while no optimizer steps, since no step ends then


def next_audit(backwards: int) -> int:
    """A count of backward passes, alike on all ranks: every fourth at first, and every thousandth in the end."""
    return backwards + min(max(_LEAST_STRIDE, backwards // _STRIDE_SHARE), _MOST_STRIDE)


def has_long_rounds(loop: Loop) -> bool:
    """Then an audit begins just before an update, or it might end without having seen one."""
    return loop.passes_between >= _LONG_ROUND


class Number:
    """NaN until it has arrived, and for good if it cannot be read. So no comparison with it holds."""

    value = math.nan

    def set(self, value: float) -> None:
        self.value = value


class Audits(LoopProbe):
    """An audit follows the leading loop until each of its optimizers has stepped twice. They become ever rarer."""

    def __init__(self, tracer: Tracer) -> None:
        self.began: Topic[[Loop, object]] = Topic()  # after a backward pass, with its losses
        self.before_backward: Topic[[Loop]] = Topic()
        self.after_backward: Topic[[Loop, object]] = Topic()
        self.before_update: Topic[[Loop, Optimizer]] = Topic()
        self.after_update: Topic[[Loop, Optimizer]] = Topic()
        super().__init__(tracer)

    def renew(self) -> None:
        self._readings, self._ration = Readings(), Ration(_AT_ONCE, _INTERVAL)
        self._waiting: list[Callable[[], object]] = []
        self._trial, self._start, self._due = (-1, -1), 0, 0
        self._updates: dict[Optimizer, int] | None = None  # in the audit that is open
        self._passes = 0

    def install(self) -> None:
        self.subscribe(self.detail.tick, self._tick)
        self.subscribe(self.tracer.part(Optimizers).made, self._optimizer_made)
        self.subscribe(self.on.ended, self._collect)

    def again(self) -> None:
        """Asks for an audit as soon as may be."""
        self._due = 0
        self._listen()

    def optimizers(self, loop: Loop) -> list[Optimizer]:
        return loop.optimizers[:_MOST_OPTIMIZERS]

    def read(self, tensors: Iterable[object]) -> list[Number]:
        self._readings.collect()
        numbers = []
        for tensor in tensors:
            numbers.append(number := Number())
            self._readings.read_any(tensor, Number.set, number)
        return numbers

    def then(self, judge: Callable[[], object]) -> None:
        """Calls it once all that was read has arrived. From a GPU, that is some steps later."""
        self._waiting.append(judge)
        self._collect()
        if self._waiting:
            self._listen()

    def _collect(self) -> None:
        self._readings.collect()
        while self._waiting and not self._readings.pending:
            self._waiting.pop(0)()

    def _optimizer_made(self, known: Optimizer) -> None:
        self._listen()

    def _listen(self, is_wanted: bool = True) -> None:
        self.subscribe(self.light.after_backward, self._after_backward, is_wanted)

    def _tick(self, loop: Loop) -> None:
        if self._trial != (id(loop), loop.trials) or _age(loop) >= self._due:
            self._listen()
        else:
            self._await(loop)

    def _await(self, loop: Loop) -> None:
        loop.budget.want(loop.count + 1 + (self._due - _age(loop)) * loop.count // (_age(loop) + 1))

    def _after_backward(self, loop: Loop, losses: object) -> None:
        if loop is not self.loops.lead:
            return
        self._collect()
        if self._trial != (id(loop), loop.trials):
            self._trial, self._start, self._due, self._updates = (id(loop), loop.trials), _age(loop), 0, None
        if self._updates is None and _age(loop) >= self._due:
            if has_long_rounds(loop) and loop.passes - loop.updated_at < loop.passes_between - _LAST_PASSES:
                return
            lasted = _age(loop) - self._start
            self._due = _age(loop) + min(max(_LEAST_STRIDE, lasted // 2), _MOST_STRIDE * max(self._passes, 1))
            if self._ration.take():
                self._follow({})
                self._passes = 0
                self.began.tell(loop, losses)
        if self._updates is not None:
            self._passes += 1
            self.after_backward.tell(loop, losses)
            if self._passes >= _MOST_PASSES or not (loop.optimizers or self._passes < 2):
                self._follow(None)
        if self._updates is None and not self._waiting:
            self._listen(self.loops.newest is not None and not loop.optimizers and loop.passes < _BLIND_PASSES)
            self._await(loop)

    def _follow(self, updates: dict[Optimizer, int] | None) -> None:
        self._updates, light, is_open = updates, self.light, updates is not None
        self.subscribe(light.before_backward, self._before_backward, is_open)
        self.subscribe(light.before_update, self._before_update, is_open)
        self.subscribe(light.after_update, self._after_update, is_open)

    def _before_backward(self, loop: Loop, losses: object) -> None:
        if loop is self.loops.lead:
            self.before_backward.tell(loop)

    def _known(self, loop: Loop, optimizer: object) -> Optimizer | None:
        """None for one that steps within a backward pass, and so never has a gradient to leave behind."""
        if loop is not self.loops.lead or loop.is_in_backward:
            return None
        return next((known for known in self.optimizers(loop) if known.get() is optimizer), None)

    def _before_update(self, loop: Loop, optimizer: object) -> None:
        if known := self._known(loop, optimizer):
            self.before_update.tell(loop, known)

    def _after_update(self, loop: Loop, optimizer: object) -> None:
        if (updates := self._updates) is not None and (known := self._known(loop, optimizer)):
            self.after_update.tell(loop, known)
            updates[known] = updates.get(known, 0) + 1
            least = min(updates.get(other, 0) for other in self.optimizers(loop))
            if least >= 2 or sum(updates.values()) >= _MOST_UPDATES:
                self._follow(None)


def _age(loop: Loop) -> int:
    return max(loop.count, loop.passes)


class AuditProbe(LoopProbe):
    def __init__(self, tracer: Tracer) -> None:
        self.audits = tracer.part(Audits)
        super().__init__(tracer)
