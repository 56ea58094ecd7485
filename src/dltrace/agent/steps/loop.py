"""One thread's loop: where each step begins and ends, and its number. It knows no probe, and nothing of torch.

A loader's batch begins a step, and the rounds of training that follow belong to that batch, as many as it can explain.
Rounds beyond those are the steps of a loop with no loader.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from dltrace.agent.steps.budget import Budget
from dltrace.agent.steps.epochs import Epoch
from dltrace.agent.steps.rounds import Rounds
from dltrace.agent.steps.sources import Source
from dltrace.agent.steps.timer import Timer
from dltrace.journal.cells import BACKWARD_SINCE, BACKWARDS, LOOP_STEPS, PROGRESS_SINCE, STEPS, UPDATES, WAITED
from dltrace.journal.events import Turn
from dltrace.journal.frames import Frame
from dltrace.journal.records import NO_LOADER, Step

if TYPE_CHECKING:
    from dltrace.agent.steps.loops import Loops
    from dltrace.agent.steps.relays import Relay

_FIRST_BATCHES = 3  # of a loader are detail steps, or a brief validation might never have one
_GAP = 1e-6  # seconds between two steps, or rounding would make them overlap
_MOST_TAKEN_TOGETHER = 256  # batches that a loop may take before it works on any


class Position(NamedTuple):
    epoch: int  # an `Epoch.id`, or 0 in a loop with no loader
    batch: int  # within the epoch, or else the step
    indices: list[int]


class Optimizer:
    """Stands for one of the program's. `get` returns it while it lives, and `version` one of its weights' versions."""

    def __init__(self, get: Callable[[], object], version: Callable[[], int | None], site: Frame | None) -> None:
        self.get, self.version, self.site = get, version, site
        self.made_at, self.thread = 0, get_ident()  # the process's count of updates, and the thread that made it
        self.loop: int | None = None  # the id of the loop in which it first stepped


class Loop:
    """Probes read its public attributes, and only its methods change them."""

    def __init__(self, loops: Loops) -> None:
        self._loops, self._tracer, self._on = loops, loops.tracer, loops.light
        self.id = self.trials = 0  # each trial has a new id
        self.epoch: Epoch | None = None  # whose batch is in hand
        self.batch = -1
        self.count = self.passes = 0  # this thread's steps and backward passes
        self.updated_at = self.passes_between = 0  # its passes at the last update, and since the update before
        self.optimizers: list[Optimizer] = []  # that have stepped in this trial
        self.is_in_backward = self._is_updating = self._infers = self._has_returned = False
        self.relay: Relay | None = None  # while a framework reads ahead
        self.timer, self.budget, self.rounds = Timer(loops.detail), Budget(), Rounds()
        self._source = Source()
        self._steady: Epoch | None = None  # the epoch in hand, once its batches need no closer look
        self._usual: Optimizer | None = None  # the optimizer, while each round has just that one
        self._expected: Optimizer | None = None
        self._rounds_on_batch = self._count_at_pass = 0
        self._last_update: tuple[Epoch | None, int, int, int] = None, -1, 0, 0
        self._own_steps, self._own_began = 0, (0.0, 0, 0)  # with no loader; the time and counts as this one began

    def position(self) -> Position | None:
        epoch = self.epoch
        indices = epoch.indices_of(self.batch) if epoch and not self._source.is_fed else []
        return Position(epoch.id if epoch else 0, self.batch, indices) if self.batch >= 0 else None

    def turn(self) -> Turn:
        return Turn(self.epoch.id if self.epoch else 0, self.batch, self._loops.steps, self._loops.updates)

    def last_update(self) -> Turn:
        """With the counts before it."""
        epoch, *rest = self._last_update
        return Turn(epoch.id if epoch else 0, *rest)

    @property
    def is_fed(self) -> bool:
        return self._source.is_fed

    # Batches

    def ask_for_batch(self, epoch: Epoch, now: float) -> None:
        """Needed only in a detail step, which this ends."""
        if self.epoch is None:  # the loop has turned to a loader, and its own step is not over
            self.give_up_detail()
        elif not (epoch is self.epoch and self._is_gathering(self.count)):
            self._end_detail(now)

    def take_batch(self, epoch: Epoch, now: float, wait: float, batch: object) -> None:
        loops, tracer, number = self._loops, self._tracer, epoch.batches
        epoch.batches = number + 1
        only_reads = False
        if epoch is not self._steady:
            self._turn_to(epoch)
            if only_reads := not self.passes and self is not loops.lead:
                wait, self.id = loops.feed(epoch), loops.lead.id  # a prefetch thread's own wait holds nobody up
        self.batch, self._rounds_on_batch = number, 0
        epoch.waited += wait
        cells = tracer.cells
        cells[WAITED] += wait
        cells[PROGRESS_SINCE] = now
        cells[STEPS] = loops.steps = loops.steps + 1
        tracer.lanes[Step](now, epoch.loader_id, epoch.id, number, wait, loops.backwards, loops.updates, 0.0, self.id)
        if not only_reads:
            self._begin_step(now, wait, batch)

    def _turn_to(self, epoch: Epoch, is_fed: bool = False) -> None:
        loader = epoch.loader
        self._source.take(loader, self._rounds_on_batch, is_fed)
        if loader.batches + epoch.batches <= _FIRST_BATCHES:
            self.budget.hurry()
        if self.epoch is None:
            self.give_up_detail()
        is_steady = loader.trains and self.passes and not (is_fed or self.rounds.is_blind)
        self.epoch, self._steady = epoch, epoch if is_steady else None

    def interrupt(self, now: float) -> None:
        """What follows is no part of the step in hand."""
        if self.epoch is None:
            self.give_up_detail()
        else:
            self._end_detail(now)

    def end_epoch(self, epoch: Epoch, now: float) -> None:
        if epoch is not self.epoch or self._source.is_fed:
            return
        if epoch.is_exhausted:
            self._end_detail(now)
        if epoch.is_exhausted or self._count_at_pass == self.count:
            self._rounds_on_batch = 0
        self._source.end(epoch.is_exhausted)
        if self._source.is_own:
            self._leave_loader(now)

    def _leave_loader(self, now: float) -> None:
        """The rounds from here on are the loop's own."""
        loops, epoch = self._loops, self.epoch
        self._tracer.ensure("trainer")
        self.interrupt(now)
        if not self._source.is_own:  # and so were those that were put down to the last batch
            missed = max(0, self._rounds_on_batch - bool(epoch and epoch.loader.trains and not epoch.has_ended))
            self._count_own(missed)
        self._source.leave()
        self.epoch, self._steady, self.batch = None, None, self._own_steps
        self._own_began = now, loops.backwards, loops.updates
        self._on.step_began.tell(self, None)

    # Training

    def begin_pass(self, losses: object) -> float:
        loops, timer, cells = self._loops, self.timer, self._tracer.cells
        if self._rounds_on_batch or self._steady is None:
            self._place_pass()
        self._on.before_backward.tell(self, losses)
        if timer.is_open:
            timer.tell(loops.detail.before_backward, self, losses)
            timer.begin_backward()
        self.passes, self._count_at_pass, self.is_in_backward = self.passes + 1, self.count, True
        cells[BACKWARDS] = loops.backwards = loops.backwards + 1
        cells[BACKWARD_SINCE] = now = monotonic()
        return now

    def resume_pass(self) -> float:
        """For the second half of one, which computes the weights' gradients. `end_pass` ends it too."""
        if self.timer.is_open:
            self.timer.begin_backward()
        self.is_in_backward = True
        self._tracer.cells[BACKWARD_SINCE] = now = monotonic()
        return now

    def end_pass(self, losses: object, start: float | None) -> None:
        """`start` is None if it failed."""
        timer, cells = self.timer, self._tracer.cells
        self.is_in_backward, cells[BACKWARD_SINCE] = False, 0.0
        if start is None:
            return
        cells[PROGRESS_SINCE] = now = monotonic()
        if timer.is_open:
            timer.end_backward(now - start)
            timer.tell(self._loops.detail.after_backward, self, losses)
        if self._on.after_backward.callbacks:
            self._on.after_backward.tell(self, losses)
        if self._steady is None:
            if self.rounds.is_blind and self.rounds.ends_with_pass():
                self._end_round()
            elif now >= self.budget.due_time and self.epoch is None:  # a long accumulation
                self._tick()
                self.budget.settle(self.count, now, timer.take_spent())

    def _place_pass(self) -> None:
        """Before a backward pass that may not belong to the batch in hand."""
        loops, source, rounds = self._loops, self._source, self.rounds
        if not self.passes:
            self._begin_training()
        if (fed := loops.fed) and source.is_news(fed) and (source.is_fed or not self.epoch or self.epoch.has_ended):
            self._turn_to(fed, is_fed=True)
            self.batch, self._rounds_on_batch = fed.batches - 1, 0
        if rounds.is_blind and (newest := loops.newest):
            if newest is not self._expected:
                self._expected = newest
                rounds.expect_optimizer()
            if not self._is_updating and rounds.missed_an_update(newest.version()):
                self._end_round()
        source.explains_pass = self._rounds_on_batch < source.room
        if not source.explains_pass and (self.epoch or self.batch < 0):
            self._leave_loader(monotonic())

    def _begin_training(self) -> None:
        if self._infers:
            self.give_up_detail()
            self._own_steps, self._source, self.budget = 0, Source(), Budget()
            if self.epoch:
                self._turn_to(self.epoch)
            else:
                self.batch = -1
        self.id = self._loops.begin_loop(self._own_steps, self.id if self._infers else None)

    @property
    def may_begin_trial(self) -> bool:
        """Not once it has returned from one: its new optimizers then serve an inner loop, as in meta-learning."""
        return bool(self.optimizers) and not self._has_returned

    def begin_trial(self) -> None:
        """The thread goes on with other weights."""
        self.give_up_detail()
        self.id = self._loops.begin_loop(self._own_steps, self.id)
        self.optimizers, self.budget, self.rounds, self.trials = [], Budget(), Rounds(), self.trials + 1
        self._steady = self._usual = None
        self._own_began = monotonic(), self._loops.backwards, self._loops.updates

    def begin_update(self, optimizer: object) -> None:
        """A light step can do without it, once an optimizer has been seen and if nobody listens."""
        self._is_updating = self.rounds.is_blind
        self._on.before_update.tell(self, optimizer)
        if self.timer.is_open:
            self.timer.tell(self._loops.detail.before_update, self, optimizer)
            self.timer.begin_update()

    def end_update(self, known: Optimizer, optimizer: object) -> None:
        loops = self._loops
        self._last_update = self.epoch, self.batch, loops.steps, loops.updates
        self._tracer.cells[UPDATES] = loops.updates = loops.updates + 1
        if self.passes != self.updated_at:
            self.passes_between, self.updated_at = self.passes - self.updated_at, self.passes
        is_new = known is not self._usual and self._take_up(known)
        if self.timer.is_open:
            self.timer.end_update()
            self.timer.tell(loops.detail.after_update, self, optimizer)
        if self._on.after_update.callbacks:
            self._on.after_update.tell(self, optimizer)
        if known is self._usual and self._steady and not self._rounds_on_batch:
            self._rounds_on_batch = 1
        else:
            self.end_turn(known, is_new)

    def _take_up(self, known: Optimizer) -> bool:
        """True if it was made to replace the others."""
        self._is_updating = False
        if known in self.optimizers:
            return False
        if known.loop is None:
            known.loop = self.id
        elif known.loop != self.id:
            self.id, self._has_returned = self._loops.begin_loop(self._own_steps, self.id, known.loop), True
        is_new = bool(self.optimizers) and known.made_at == self._loops.updates - 1
        self.optimizers = [*(other for other in self.optimizers if other.get() is not None), known]
        return is_new

    def end_turn(self, known: Optimizer, is_new: bool = False) -> None:
        """The optimizer has had its turn, even if it skipped its step."""
        self._tracer.progress()
        for _ in range(1 if known is self._usual else self.rounds.ended_by_update(known, is_new)):
            self._end_round()
        self._usual = known if self.rounds.has_one_optimizer else None

    def replay(self, backwards: int, updates: int) -> None:
        """The GPU repeats passes and updates that were captured in a graph."""
        loops, cells = self._loops, self._tracer.cells
        self._place_pass()
        self._tracer.progress()
        self.passes, self._count_at_pass = self.passes + max(backwards, 1), self.count
        cells[BACKWARDS] = loops.backwards = loops.backwards + backwards
        if updates:
            self._last_update = self.epoch, self.batch, loops.steps, loops.updates
            cells[UPDATES] = loops.updates = loops.updates + updates
            self._end_round()

    def _end_round(self) -> None:
        now, source = monotonic(), self._source
        if self._rounds_on_batch >= source.room and not (self.epoch and source.explains_pass):
            if self.epoch or self.batch < 0:
                self._leave_loader(now)
            self._end_own_step(now)
            self._begin_step(now, 0.0, None)
        elif source.is_fed:  # its batches come at other times than the loop takes them
            self._end_detail(now)
            self._begin_step(now, 0.0, None)
        self._rounds_on_batch += 1

    # Steps with no loader

    def end_inference(self, began: float, ends: list[float]) -> None:
        """A program that neither trains nor has a loader has called its model. Those calls are its steps."""
        if not self._infers:
            self._infers = True
            self._leave_loader(began)
            self.id = self._loops.begin_loop(0, None)
        for now in ends:
            self._end_own_step(now)
        self._begin_step(ends[-1], 0.0, None)

    def _end_own_step(self, now: float) -> None:
        loops, (began, backwards, updates) = self._loops, self._own_began
        self._tracer.lanes[Step](began, NO_LOADER, 0, self._own_steps, 0.0, backwards, updates, now - began, self.id)
        self._end_detail(now)
        self._count_own(1)
        self.batch = self._own_steps
        self._own_began = now + _GAP, loops.backwards, loops.updates

    def _count_own(self, steps: int) -> None:
        loops, cells = self._loops, self._tracer.cells
        cells[LOOP_STEPS] = self._own_steps = self._own_steps + steps
        cells[STEPS] = loops.steps = loops.steps + steps

    # Depths

    def _begin_step(self, now: float, wait: float, batch: object) -> None:
        self.count = count = self.count + 1
        timer, budget = self.timer, self.budget
        self._on.step_began.tell(self, batch)
        if timer.is_open:
            timer.add_step(wait)
        elif (count >= budget.due_step or now >= budget.due_time) and not self._is_gathering(count - 1):
            self._tick()
            if not budget.grants(count, now):
                return
            timer.open(self.epoch.loader_id if self.epoch else NO_LOADER, wait)
            timer.tell(self._loops.detail.step_began, self, batch)
            if not (timer.is_heard and self._loops.sees_models):
                timer.begin_forward()

    def _is_gathering(self, count: int) -> bool:
        """Whether the loop takes batches together, and has not worked on step `count` yet."""
        epoch, unused = self.epoch, count - self._count_at_pass
        is_within = epoch is not None and epoch.loader.trains and unused <= epoch.batches - (count < self.count)
        return is_within and 0 < unused < _MOST_TAKEN_TOGETHER and not self._source.is_fed

    def _tick(self) -> None:
        self.timer.is_heard = self._loops.may_lead(self)
        self.timer.tell(self._loops.detail.tick, self)

    def _end_detail(self, now: float) -> None:
        if self.timer.is_open:
            phases = self.timer.close(now, self.id)
            if not self.timer.is_skewed:
                self._tracer.record(phases)
            self.budget.settle(self.count, now, self.timer.take_spent(), phases.total / phases.steps)

    def give_up_detail(self) -> None:
        if self.timer.is_open:
            self.timer.give_up()
            self.budget.settle(self.count, monotonic(), self.timer.take_spent())
