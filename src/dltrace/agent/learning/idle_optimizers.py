"""Steps that never happen: an optimizer is not asked to make them, has no backward pass, or a scaler skips them all."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from threading import get_ident
from time import monotonic

from dltrace.agent.learning.audits import AuditProbe, Number
from dltrace.agent.learning.losses import Losses
from dltrace.agent.learning.modes import Modes
from dltrace.agent.peek import gradients, objects, parameters, stacks
from dltrace.agent.peek.objects import torch
from dltrace.agent.steps.loop import Loop, Optimizer
from dltrace.agent.steps.optimizers import Optimizers
from dltrace.journal import events
from dltrace.journal.frames import Frame

_LEAST_PASSES = 32  # fewer are an ordinary accumulation
_MOST_OPTIMIZERS = 8
_EMPTY_STEPS = 4  # detail steps. A first one may only set up the optimizer's state


class IdleOptimizers(AuditProbe):
    def renew(self) -> None:
        # The backward passes and the norm of its weights, when each was first seen to get gradients.
        self._first: weakref.WeakKeyDictionary[Optimizer, tuple[int, Number]] = weakref.WeakKeyDictionary()
        self._excused: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._reported: set[Optimizer] = set()
        self._call_site: Frame | None = None  # of a model, in this step
        self._empty_steps = 0

    def install(self) -> None:
        self.subscribe(self.audits.began, self._audit)
        self.subscribe(self.on.ended, self._take_back_stepped)
        self._await_backward(True)

    def _await_backward(self, is_wanted: bool) -> None:
        """Audits follow backward passes, so they never see a loop that has none."""
        self.subscribe(self.detail.model_called, self._model_called, is_wanted)
        self.subscribe(self.detail.after_update, self._after_update, is_wanted)

    def _model_called(self, loop: Loop, module: object, arguments: object) -> None:
        if torch.is_grad_enabled() and self.loops.newest:
            self._call_site = stacks.call_site()

    def _after_update(self, loop: Loop, optimizer: object) -> None:
        """A program may set the gradients itself, have an optimizer that needs none, or only replay a schedule."""
        site, self._call_site = self._call_site, None
        is_torchs = parameters.is_torchs(optimizer)
        if self.loops.backwards or not is_torchs or parameters.with_gradient(parameters.held_by([optimizer])):
            self._await_backward(False)
        elif site:
            self._empty_steps += 1
            if self._empty_steps >= _EMPTY_STEPS:
                self._await_backward(False)
                self.tracer.emit(events.NoBackward(monotonic(), type(optimizer).__name__, site, stacks.call_site()))

    def _audit(self, loop: Loop, losses: object) -> None:
        self._await_backward(False)
        self._take_back_stepped()
        self._read_scale(self.tracer.part(Losses).scaler)
        living = self.tracer.part(Optimizers).living()
        idle = [known for known in living if known.loop is None and known.thread == get_ident()]
        for known in idle[:_MOST_OPTIMIZERS]:
            if known not in self._excused and (weights := parameters.with_gradient(parameters.held_by([known.get()]))):
                (norm,) = self.audits.read(gradients.weight_norms(known.get())[:1])
                since, first = self._first.setdefault(known, (loop.passes, norm))
                if loop.passes - since >= _LEAST_PASSES and self._is_meant_to_learn(weights, losses):
                    described = type(known.get()).__name__, known.site, stacks.call_site(), loop.passes - since
                    event = events.IdleOptimizer(monotonic(), id(known), *described)
                    self.audits.then(partial(self._judge, known, first, norm, event))

    def _is_meant_to_learn(self, weights: list[object], losses: object) -> bool:
        """An attack and a saliency map take gradients too."""
        return not (self.tracer.part(Modes).are_in_eval(weights) or parameters.behind(losses)[1])

    def _judge(self, known: Optimizer, first: Number, norm: Number, event: events.IdleOptimizer) -> None:
        if first.value == norm.value:
            self._reported.add(known)
            self.tracer.emit(event)
        else:  # its steps are compiled, or another optimizer wraps it
            self._excused.add(known)
        self._take_back_stepped()

    def _take_back_stepped(self) -> None:
        for known in [known for known in self._reported if known.loop is not None or known in self._excused]:
            self._reported.remove(known)
            self.tracer.emit(events.IdleOptimizer(monotonic(), id(known)))

    def _read_scale(self, scaler: Callable[[], object]) -> None:
        if (tensor := objects.field(scaler(), "_scale")) is not None:
            (scale,), known = self.audits.read([tensor]), (self.loops.backwards, stacks.call_site())
            self.audits.then(lambda: self.tracer.emit(events.LossScale(monotonic(), scale.value, *known)))
