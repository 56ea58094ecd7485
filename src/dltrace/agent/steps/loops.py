"""A process's loops, one for each thread, and what they share: the totals, the epochs and the topics."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from time import monotonic

from dltrace.agent.core.probe import Probe
from dltrace.agent.core.topics import Topic
from dltrace.agent.core.tracer import Part, Tracer
from dltrace.agent.peek import stacks
from dltrace.agent.steps.depths import Depth, Detail
from dltrace.agent.steps.epochs import Epoch, Loader
from dltrace.agent.steps.loop import Loop, Optimizer
from dltrace.journal import events
from dltrace.journal.cells import FETCH_SINCE

_IDLE_LEAD = 1.0  # seconds without a step, after which another loop may take the lead
_MOST_IDS = 1 << 16


class _PerThread(threading.local):
    def __init__(self, loops: Loops) -> None:
        self.loop = Loop(loops)


class Loops(Part):
    def __init__(self, tracer: Tracer) -> None:
        self.light, self.detail = Depth(), Detail()
        self.epoch_began: Topic[[Epoch, object]] = Topic()  # with its DataLoader
        self.epoch_ended: Topic[[Epoch]] = Topic()
        self.interrupted: Topic[[]] = Topic()  # by work that is no part of a plain step, such as a checkpoint
        self.thread_reads: Topic[[]] = Topic()  # a thread that does not train has taken a batch
        self.read_ahead: Topic[[Epoch, object]] = Topic()  # a framework has taken this batch, and will hand it over
        self.sees_models = False  # else all that precedes a backward pass is forward
        self.newest: Optimizer | None = None  # a forked child inherits the optimizers
        super().__init__(tracer)

    def renew(self) -> None:
        self.steps = self.backwards = self.updates = 0
        self.paused = 0  # reasons why passes and updates are not a loop's own: a worker, or a capture
        self.skipped_backwards = self.skipped_updates = 0  # while paused
        self.local = _PerThread(self)
        self.lead, self.lead_thread = self.local.loop, threading.get_ident()  # whose detail steps the probes hear of
        self.fed: Epoch | None = None  # the one that a prefetch thread read last
        self._starved = 0.0
        self._lead_seen = 0, 0.0
        self.open_epochs: dict[Epoch | None, Loop] = {}  # with the loop that reads each; none that a child inherited
        self._epoch_ids, self._loop_ids = itertools.count(1), itertools.count()

    def here(self) -> Loop:
        """This thread's loop, or for a thread that has none, such as autograd's, the leading one."""
        loop = self.local.loop
        return loop if loop.passes else self.lead

    def is_leading(self) -> bool:
        """Whether what this thread does now is the leading loop's own work, and not a dataset's."""
        return self.local.loop is self.lead and not (self.paused or self.tracer.cells[FETCH_SINCE])

    def pause(self) -> None:
        self.local.loop.give_up_detail()
        self.paused += 1

    def resume(self) -> None:
        self.paused -= 1

    # Loops and trials

    def begin_loop(self, first_step: int, follows: int | None, resumed: int | None = None) -> int:
        """For this thread. Returns its id."""
        if not self.lead.passes:
            self.take_lead()
        if self.fed is self.local.loop.epoch:
            self.fed = None
        number = next(self._loop_ids) % _MOST_IDS if resumed is None else resumed
        site = self.newest.site if self.newest and self.newest.loop is None else stacks.call_site()
        thread = threading.current_thread().name
        self.tracer.ensure("trainer").emit(events.LoopStart(monotonic(), number, thread, site, first_step, follows))
        return number

    def take_lead(self) -> None:
        if self.lead is not self.local.loop:
            self.lead.timer.is_heard = False
            self.detail.step_ended.tell(None)
            self.lead, self.lead_thread = self.local.loop, threading.get_ident()

    def may_lead(self, loop: Loop) -> bool:
        """As one of its detail steps begins."""
        if loop is not self.lead:
            (count, since), now = self._lead_seen, monotonic()
            if count != self.lead.count or not since:
                self._lead_seen = self.lead.count, now
            elif now - since > max(_IDLE_LEAD, 4 * self.lead.budget.usual):
                self.take_lead()
        return loop is self.lead

    # Epochs

    def begin_epoch(
        self, known: Loader, loader: object, previous: Epoch | None, to_dataset: Callable[[Sequence[object]], list[int]]
    ) -> Epoch:
        """`previous` had the same workers."""
        loop, epoch = self.local.loop, Epoch(next(self._epoch_ids), known, to_dataset)
        loop.interrupt(monotonic())
        epoch.pids, self.open_epochs[epoch] = previous.pids if previous else [], loop
        described = epoch.id, known.id, epoch.number, stacks.call_site(), not previous, known.batches, self.here().id
        self.tracer.emit(events.EpochStart(monotonic(), *described))
        if loop.relay:
            loop.relay.epoch = epoch
        self.epoch_began.tell(epoch, loader)
        return epoch

    def end_epoch(self, epoch: Epoch) -> None:
        if (loop := self.open_epochs.pop(epoch, None)) is None:
            return
        now, reason = monotonic(), "exhausted" if epoch.is_exhausted else "dropped"
        epoch.has_ended = True
        epoch.loader.batches += epoch.batches
        epoch.loader.open_epochs -= 1
        self.tracer.emit(events.EpochEnd(now, epoch.id, reason, epoch.batches, epoch.waited, self.backwards))
        if loop is self.local.loop:  # the collector may have freed its iterator on any thread
            loop.end_epoch(epoch, now)
        self.epoch_ended.tell(epoch)

    def feed(self, epoch: Epoch) -> float:
        """A thread that does not train has taken a batch. Returns how long the loop has waited for that thread."""
        self.fed, starved, self._starved = epoch, self._starved, 0.0
        self.thread_reads.tell()
        return starved

    def starve(self, seconds: float) -> None:
        self._starved += seconds


class LoopProbe(Probe):
    """One that follows the training."""

    def __init__(self, tracer: Tracer) -> None:
        self.loops = loops = tracer.part(Loops)
        self.light, self.detail = loops.light, loops.detail
        super().__init__(tracer)
