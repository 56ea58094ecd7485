"""`learning-rate`: a schedule is stepped too often or too seldom, or the rate stays near zero."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dltrace.diagnosis.findings import LIKELY, POSSIBLE, Finding, at
from dltrace.diagnosis.kinds import Kind
from dltrace.diagnosis.silent_faults import silent_fault
from dltrace.journal.events import RateCourse, Schedule
from dltrace.timeline import words
from dltrace.timeline.learning import optimizers
from dltrace.timeline.learning.evaluations import training_epochs
from dltrace.timeline.process import Process
from dltrace.timeline.run import Run

_LEAST_UPDATES = 100
# Of a run. A cosine spends its last 2% below a thousandth of its peak, and a decay by epochs may spend half of it.
_LOW_SHARE, _LOW_SHARE_BY_BATCH, _ZERO_SHARE = 0.75, 0.5, 0.3
_USABLE = 1e-5  # a rate above this is not near zero, however high a search for the rate went before
_TINY = 1e-8  # a tenth of the least with which models are tuned
_OVERRUN, _COSINE_OVERRUN = 20, 4  # times a schedule's length. Past its end, a cosine swings up and down
_SELDOM = 10  # updates for each step of a scheduler
_SWING = 1.5  # times its length, by which a cosine is half-way up again
_DECAYED = 0.11  # of the base rate: a cut to a tenth
_LEAST_EPOCHS = 3
_NO_EPOCH_COUNT = 5000  # a schedule that is longer counts steps
_FITTING = 0.8, 1.6  # a schedule's length, in runs. The last audit may come a third before the end
_WARMING = 0.1  # of the base rate
_LATELY = 0.9  # of the updates, after which a rate that still warms up has risen

_PER_EPOCH = "Call scheduler.step() once after each epoch, or give the schedule's length in optimizer steps."
_PER_STEP = "Call scheduler.step() after each optimizer step. Under Lightning, set the scheduler's interval to 'step'."


class _Fault(NamedTuple):
    summary: str
    fix: str
    is_sure: bool = True


def learning_rate(run: Run) -> Iterator[Finding]:
    for trainer in run.last_attempt:
        for course in optimizers.latest(trainer, RateCourse):
            if course.updates >= _LEAST_UPDATES and (finding := _judge(trainer, course)):
                yield finding


def _judge(trainer: Process, course: RateCourse) -> Finding | None:
    schedule = max(course.schedules, key=lambda schedule: schedule.position, default=None)
    epochs = training_epochs(trainer, course.time - course.seconds, course.time)
    fault = schedule and (
        _too_often(course, schedule, epochs) or _too_seldom(course, schedule, epochs, trainer.has_finished)
    )
    if not (fault := fault or _near_zero(course) or _never_warm(trainer, course)):
        return None
    # Beside an optimizer that learns, a rate of zero may freeze some weights, for good or until a schedule raises it.
    may_freeze = not course.peak and optimizers.another_learns(trainer, course.optimizer)
    is_sure = fault.is_sure and (not may_freeze or (schedule and trainer.has_finished))
    steps = f"about {words.count(round(course.updates), 'optimizer step')}"
    steps += f" in {words.count(len(epochs), 'epoch')}" if epochs else ""
    evidence = [f"After {steps} the rate is {course.rate:.3g}. The highest seen was {course.peak:.3g}"]
    if schedule:
        length = f", and its length is {schedule.length:,}" if schedule.length else ""
        evidence.append(f"The {schedule.name} scheduler has made {words.count(int(schedule.position), 'step')}{length}")
    return silent_fault(
        Kind.LEARNING_RATE,
        LIKELY if is_sure else POSSIBLE,
        fault.summary,
        fault.fix,
        trainer,
        course.time,
        evidence=evidence,
        places=at("scheduler made here", schedule and schedule.site) + at("optimizer made here", course.site),
    )


def _is_low(course: RateCourse, least_share: float) -> bool:
    share = 0 if course.low_since is None else 1 - course.low_since / course.updates
    return course.rate <= _USABLE and share >= (least_share if course.rate > 0 else _ZERO_SHARE)


def _too_often(course: RateCourse, schedule: Schedule, epochs: list[int]) -> _Fault | None:
    if schedule.position < course.updates / 2 or schedule.name == "CyclicLR":  # which is made to count batches
        return None
    laps = schedule.position / schedule.length if schedule.length else 0
    if schedule.name == "CosineAnnealingLR" and laps > _SWING:
        summary = "the cosine schedule is stepped at each batch and has run past its end, so the rate swings back up"
        # One that is as long as an epoch was counted in batches, and is meant to swing.
        return _Fault(summary, _PER_EPOCH, laps >= _COSINE_OVERRUN and schedule.length not in epochs[:-1])
    is_alone = len(course.schedules) == 1  # else another may have lowered the rate, after this one's warm-up
    has_decayed = is_alone and course.rate <= _DECAYED * (course.base or course.peak)
    if (laps >= _OVERRUN and has_decayed) or (course.peak and _is_low(course, _LOW_SHARE_BY_BATCH)):
        summary = (
            f"the {schedule.name} schedule is stepped at each batch, and brought the rate down long before the end"
        )
        return _Fault(summary, _PER_EPOCH)
    return None


def _too_seldom(course: RateCourse, schedule: Schedule, epochs: list[int], has_finished: bool) -> _Fault | None:
    """While a run goes on, a schedule of many epochs looks the same."""
    if schedule.position > course.updates / _SELDOM or schedule.name == "ReduceLROnPlateau":
        return None
    fits_the_steps = has_finished and _FITTING[0] <= schedule.length / course.updates <= _FITTING[1]
    if not schedule.position:
        is_constant = course.rate == course.peak == schedule.rate
        is_due = not course.peak or (is_constant and (fits_the_steps or len(epochs) > _LEAST_EPOCHS))
        summary = f"the {schedule.name} scheduler is never stepped, so the rate stays at {course.rate:.3g}"
        fix = "Call scheduler.step(), after each optimizer step or each epoch."
        # A loop may begin its decay, or an average of its weights, only at a late epoch.
        return _Fault(summary, fix, has_finished or not course.peak) if is_due else None
    per_epoch = max(epochs, default=0)
    counts_steps = schedule.length >= _NO_EPOCH_COUNT and per_epoch > _SELDOM and schedule.length % per_epoch == 0
    is_warming = has_finished and course.rate == course.peak <= _WARMING * (course.base or 0) and len(epochs) > 1
    if counts_steps or fits_the_steps or is_warming:
        return _Fault(f"the {schedule.name} schedule counts optimizer steps, but is stepped once an epoch", _PER_STEP)
    return None


def _never_warm(trainer: Process, course: RateCourse) -> _Fault | None:
    """A trial run may rightly end early in a long schedule."""
    if not (trainer.has_finished and course.base and 0 < course.rate == course.peak <= _WARMING * course.base):
        return None
    own = (other for other in trainer.events(RateCourse) if other.optimizer == course.optimizer)
    if max((other.rate for other in own if other.updates <= course.updates * _LATELY), default=1) >= course.rate:
        return None
    summary = f"the run ended while the learning rate was still warming up, at {course.rate:.3g}"
    return _Fault(summary, "Make the warm-up much shorter than the run.", course.peak <= _TINY)


def _near_zero(course: RateCourse) -> _Fault | None:
    if 0 < (highest := max(course.peak, course.base or 0)) <= _TINY:
        summary = f"the learning rate of the {course.name} optimizer has never been above {highest:.3g}"
        # Adam's steps are as large as its rate, while SGD's grow with a loss that is summed.
        return _Fault(summary, "Check the rate's exponent, and what it is multiplied by.", "Adam" in course.name)
    if not _is_low(course, _LOW_SHARE):
        return None
    summary = f"the learning rate of the {course.name} optimizer has been near zero for most of the run"
    fix = "Find what lowered the rate. If a schedule did, make it as long as the run, or end the run where it ends."
    return _Fault(summary, fix if course.peak else "Give it a rate above zero.")
