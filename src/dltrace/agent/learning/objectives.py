"""What the loss is made of: a softmax that is applied twice, a column against a row, or the terms of a contest."""

from __future__ import annotations

import collections
from time import monotonic
from typing import NamedTuple

from dltrace.agent.learning.audits import AuditProbe
from dltrace.agent.peek import objectives, saved, stacks
from dltrace.agent.peek.objects import torch
from dltrace.agent.steps.loop import Loop
from dltrace.journal import events
from dltrace.journal.frames import Frame

_EXAMINED_PASSES = 8  # of an audit
_NODES_A_LOSS = 6  # at most, that one of torch's loss functions makes
LOSS_SEAM = "get_enum"  # all of those call it


class _Call(NamedTuple):
    number: int  # of the next node
    function: str
    site: Frame | None


class Objectives(AuditProbe):
    def renew(self) -> None:
        self._sites: list[Frame | None] = []  # of this audit's passes
        self._last: events.Objective | None = None
        self._calls: collections.deque[_Call] | None = None  # while a flaw's line is looked for
        self._is_settled = False
        self._updates = self._passes_left = 0

    def install(self) -> None:
        self.subscribe(self.audits.began, lambda loop, losses: self._sites.clear())
        self.subscribe(self.audits.after_backward, self._after_backward)

    def _after_backward(self, loop: Loop, losses: object) -> None:
        if len(self._sites) >= _EXAMINED_PASSES:
            return
        self._sites.append(site := stacks.call_site())
        updates, self._updates = self.loops.updates - self._updates, self.loops.updates
        take_turns = len(self._sites) > 1 and 0 < updates < len(loop.optimizers)
        if site in self._sites[:-1] and not take_turns:
            return
        flaw, classes = objectives.examine(losses)
        objective = events.Objective(0.0, loop.id, site, classes, take_turns or len(set(self._sites)) > 1)
        if self._last != objective and not (self._last and self._last.loop == loop.id and self._last.has_rivals):
            self._last = objective
            self.tracer.emit(objective._replace(time=monotonic()))
        if flaw and self._calls is None and not self._is_settled:
            # A graph has no lines. So for the next few passes, note who calls torch's loss functions.
            self._calls, self._passes_left = collections.deque(maxlen=256), _EXAMINED_PASSES
            self.watch(torch.nn._reduction, LOSS_SEAM, self._takes_loss)
            self.subscribe(self.light.after_backward, self._look_again)

    def _takes_loss(self, *args: object) -> None:
        if self._calls is not None:
            function = next(stacks.outside_frames()).f_code.co_name
            self._calls.append(_Call(saved.next_number(), function, stacks.call_site()))

    def _look_again(self, loop: Loop, losses: object) -> None:
        flaw, calls = objectives.examine(losses)[0], self._calls or ()
        self._passes_left -= 1
        if flaw:
            self._is_settled = True
            near = (call for call in calls if abs(flaw.number - call.number) <= _NODES_A_LOSS)
            near = (call for call in near if flaw.function in ("", call.function))
            call = min(near, key=lambda call: abs(flaw.number - call.number), default=None)
            if call or not flaw.function:
                sites = call and call.site, stacks.call_site()
                self.tracer.emit(events.LossFlaw(monotonic(), flaw.given, flaw.taken, *sites, flaw.function))
        if flaw or not self._passes_left:
            self._calls = None
            self.unpatch(torch.nn._reduction, LOSS_SEAM)
            self.subscribe(self.light.after_backward, self._look_again, False)
