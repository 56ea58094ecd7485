"""An evaluation that no loader feeds: the training pauses, and the model is called without gradients for a loss."""

from __future__ import annotations

import collections
from collections.abc import Callable

from dltrace.agent.learning.modes import Modes
from dltrace.agent.learning.objectives import LOSS_SEAM
from dltrace.agent.peek import batches, modes, objects, stacks
from dltrace.agent.peek.objects import torch
from dltrace.agent.steps.loop import Loop
from dltrace.agent.steps.loops import LoopProbe
from dltrace.agent.steps.models import Models
from dltrace.journal import events
from dltrace.journal.frames import Frame
from dltrace.journal.records import NO_LOADER

_APART = 8  # updates. A teacher, a policy or a search for hard samples is called at nearly every one
_MOST_PAUSES, _MOST_AT_A_LINE = 12, 3
_MOST_CALLS = 4  # of a pause


class _Pause:
    def __init__(self, event: events.EvaluatedInTraining, module: Callable[[], object]) -> None:
        self.event, self.module = event, module
        self.calls, self.is_repeated = 0, False
        self.inputs: batches.Glimpse = []  # of the last call
        self.rows = 0
        self.scored: set[int] = set()  # the calls after which a loss was reduced to one number


class Scoring(LoopProbe):
    def renew(self) -> None:
        self._pause: _Pause | None = None
        self._watched: collections.Counter[Frame | None] = collections.Counter()
        self._called_at = self._training_rows = 0

    def install(self) -> None:
        self.subscribe(self.tracer.part(Models).infers, self._infers)
        self.subscribe(self.detail.model_called, self._trains)
        self.subscribe(self.on.compiler_used, self._close)
        self.subscribe(self.on.ended, self._close)

    def _trains(self, loop: Loop, module: object, arguments: object) -> None:
        if loop.passes and torch.is_grad_enabled():
            self._training_rows = batches.rows(arguments)
            self.subscribe(self.detail.model_called, self._trains, False)

    def _infers(self, module: object, arguments: object) -> None:
        loop, since, self._called_at = self.loops.lead, self.loops.updates - self._called_at, self.loops.updates
        if since >= _APART and modes.is_training(module) and _is_between_steps(loop):
            self._open(module, arguments)
        if (pause := self._pause) and pause.module() is module:
            if pause.calls < _MOST_CALLS:
                earlier, pause.inputs, pause.calls = pause.inputs, batches.glimpse(arguments), pause.calls + 1
                pause.is_repeated |= batches.are_same(earlier, pause.inputs)
                pause.rows = batches.rows(arguments)
            else:
                self._close()

    def _open(self, module: object, arguments: object) -> None:
        if self._watched.total() >= _MOST_PAUSES or self._watched[site := stacks.call_site()] >= _MOST_AT_A_LINE:
            return
        self._watched[site] += 1
        if event := self.tracer.part(Modes).in_training(NO_LOADER, module, arguments):
            self._pause = _Pause(event, objects.weakly(module))
            self.watch(torch.nn._reduction, LOSS_SEAM, self._takes_loss)
            self.subscribe(self.light.before_backward, self._resumes)

    def _takes_loss(self, reduction: object = None) -> None:
        """A policy's log-probabilities are not reduced, and Monte Carlo dropout first averages copies of the rows."""
        pause, is_reduced = self._pause, type(reduction) is str and reduction != "none"
        if not (pause and is_reduced and self.loops.local.loop is self.loops.lead) or torch.is_grad_enabled():
            return
        if batches.rows(stacks.variables(next(stacks.outside_frames())).get("input")) >= pause.rows:
            pause.scored.add(pause.calls)

    def _resumes(self, loop: Loop, losses: object) -> None:
        if loop is self.loops.lead:
            self._close()

    def _close(self) -> None:
        pause, self._pause = self._pause, None
        if pause is None:
            return
        self.unpatch(torch.nn._reduction, LOSS_SEAM)
        self.subscribe(self.light.before_backward, self._resumes, False)
        # Monte Carlo dropout gives the model one input many times. One batch of the usual size may be the last step's.
        is_other_data = not pause.is_repeated if pause.calls > 1 else pause.event.rows != self._training_rows
        if len(pause.scored) == pause.calls and is_other_data:
            self.tracer.emit(pause.event)


def _is_between_steps(loop: Loop) -> bool:
    """Among a loader's quick steps few calls are seen, so one that comes in each would seem to be rare."""
    is_seen = loop.epoch is None or loop.epoch.has_ended or not loop.budget.is_quick
    return is_seen and 0 < loop.passes == loop.updated_at
