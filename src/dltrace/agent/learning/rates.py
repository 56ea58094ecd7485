"""Each optimizer's learning rate, and how far its schedulers have come."""

from __future__ import annotations

import weakref
from time import monotonic
from types import ModuleType

from dltrace.agent.core.rations import Ration
from dltrace.agent.learning.audits import AuditProbe
from dltrace.agent.peek import objects, schedules, stacks
from dltrace.agent.steps.epochs import Epoch
from dltrace.agent.steps.loop import Loop, Optimizer
from dltrace.journal import events
from dltrace.journal.frames import Frame

_NEAR_ZERO = 1e-3  # of the highest rate so far
_MOST_SCHEDULERS = 4


class Rates(AuditProbe):
    def renew(self) -> None:
        self._schedulers: objects.ByIdentity[Frame | None] = objects.ByIdentity()
        # With the process's count of updates by then.
        self._last: weakref.WeakKeyDictionary[Optimizer, tuple[events.RateCourse, int]] = weakref.WeakKeyDictionary()
        self._ration = Ration(64, 1.0)

    def install(self) -> None:
        self.when_imported("torch.optim.lr_scheduler", self._watch_schedulers)
        self.subscribe(self.audits.after_update, self._look)
        self.subscribe(self.loops.epoch_ended, self._epoch_ended)
        self.subscribe(self.on.ended, self._look_between)

    def _watch_schedulers(self, module: ModuleType) -> None:
        for kind, seam in ((module.LambdaLR, "_initial_step"), (module.ReduceLROnPlateau, "_init_is_better")):
            self.watch(objects.defining_class(kind, seam), seam, self._made)

    def _made(self, scheduler: object, *args: object, **kwargs: object) -> None:
        if self._schedulers.get(scheduler) is None:
            self._schedulers.set(scheduler, stacks.call_site())

    def schedules(self, optimizer: object) -> list[events.Schedule]:
        """The newest last."""
        found = []
        for scheduler, site in self._schedulers.items():
            if schedules.drives(scheduler, optimizer):
                numbers = schedules.position(scheduler), schedules.length(scheduler), schedules.last_rate(scheduler)
                found.append(events.Schedule(type(scheduler).__name__, site, *numbers))
        return found[-_MOST_SCHEDULERS:]

    def _epoch_ended(self, epoch: Epoch) -> None:
        if epoch.loader.trains and self._ration.take():
            self._look_between()

    def _look_between(self) -> None:
        loop = self.loops.local.loop
        # Of several, one may be left over from an earlier stage, and rightly stand where its schedule ended.
        if loop is self.loops.lead and len(loop.optimizers) == 1:
            self._look(loop, loop.optimizers[0])

    def _look(self, loop: Loop, known: Optimizer) -> None:
        if (rate := schedules.rate(optimizer := known.get())) is None:
            return
        now = monotonic()
        first = events.RateCourse(now, id(known), type(optimizer).__name__, known.site, updates=1)
        last, updates_then = self._last.get(known, (first, self.loops.updates))
        if (base := schedules.rate(optimizer, "initial_lr")) != last.base:  # as after a search that went far higher
            last = last._replace(peak=0.0, low_since=None)
        updates, peak = last.updates + (self.loops.updates - updates_then) / len(loop.optimizers), max(last.peak, rate)
        course = last._replace(
            time=now,
            seconds=last.seconds + now - last.time,
            updates=updates,
            rate=rate,
            peak=peak,
            base=base,
            low_since=None if rate > peak * _NEAR_ZERO else last.low_since or updates,
            schedules=self.schedules(optimizer),
        )
        self._last[known] = course, self.loops.updates
        self.tracer.emit(course)
