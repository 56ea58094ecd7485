"""`bad-resume`: after a checkpoint is loaded, the schedule, the optimizer or the weights start afresh."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from dltrace.diagnosis.findings import LIKELY, POSSIBLE, Finding, at
from dltrace.diagnosis.kinds import Kind
from dltrace.diagnosis.silent_faults import silent_fault
from dltrace.journal import events
from dltrace.journal.events import Resume
from dltrace.journal.frames import Frame
from dltrace.timeline.learning.evaluations import training_epochs
from dltrace.timeline.process import Process
from dltrace.timeline.run import Run

_MEMORYLESS = ("ExponentialLR", "MultiplicativeLR", "StepLR", "ReduceLROnPlateau")  # they go on from any rate
_OTHER_RATE = 0.05
_FINISHED = 0.01  # of its first rate. Past a schedule's end, a new one is a new stage
_FAR, _UNLIKE = 0.2, 0.5  # a distance that no rounding explains; a cosine that no pruning or shrinking does


class _Fault(NamedTuple):
    summary: str
    evidence: str
    fix: str
    is_sure: bool = True
    scheduler_site: Frame | None = None


def bad_resume(run: Run) -> Iterator[Finding]:
    for trainer in run.last_attempt:
        for resume in filter(_may_resume, trainer.events(Resume)):
            faults = _weights(trainer, resume), _state(run, trainer, resume), _schedule(trainer, resume)
            yield from (_finding(trainer, resume, fault) for fault in faults if fault)


def _may_resume(resume: Resume) -> bool:
    """A fold or a trial may end by testing its best checkpoint, and the next one then starts from other weights."""
    return resume.is_restored or not resume.was_evaluated or (resume.distance is not None and resume.distance < _FAR)


def _finding(trainer: Process, resume: Resume, fault: _Fault) -> Finding:
    confidence = LIKELY if fault.is_sure else POSSIBLE
    places = at("checkpoint loaded here", resume.load_site) + at("scheduler made here", fault.scheduler_site)
    places += at("optimizer made here", resume.site)
    summary, evidence = fault.summary, [fault.evidence]
    return silent_fault(Kind.BAD_RESUME, confidence, summary, fault.fix, trainer, resume.time, evidence, places)


def _weights(trainer: Process, resume: Resume) -> _Fault | None:
    if resume.lacks_weights and not trainer.rank:  # the other ranks may get theirs from the first
        return _Fault(
            f"the {resume.name} optimizer was restored from a checkpoint, but its model's weights were not",
            "No weights were loaded in this process, so the training starts from new ones",
            "Call model.load_state_dict() with the saved weights too.",
        )
    if resume.distance is None or resume.distance < _FAR or not (resume.is_restored or resume.likeness < _UNLIKE):
        return None
    return _Fault(
        "the training went on from other weights than those of the checkpoint that it had loaded",
        f"At the first backward pass, a sample of them differed from the saved values by {resume.distance:.0%}",
        "Load the weights into the model that is trained, after all code that initialises it.",
    )


def _state(run: Run, trainer: Process, resume: Resume) -> _Fault | None:
    reason = _sign_of_resuming(run, trainer, resume)
    if not resume.lacks_state or not (resume.was_saved or reason):
        return None
    fix = "Save optimizer.state_dict() with the checkpoint, and load it into the optimizer that will make the steps."
    if any(count.framework == "Trainer" for count in trainer.events(events.FrameworkCount)):
        fix += " The Trainer does that with resume_from_checkpoint, unless save_only_model was set."
    return _Fault(
        f"the {resume.name} optimizer starts afresh after a checkpoint was loaded"
        + ", although that holds its state" * resume.was_saved,
        reason or "That is right for fine-tuning, and a fault if the run was meant to go on where it stopped",
        fix,
        bool(reason),
    )


def _sign_of_resuming(run: Run, trainer: Process, resume: Resume) -> str:
    if resume.was_replaced:
        return "The state was loaded into an optimizer that was then thrown away"
    if any(schedule.position > 1 for schedule in resume.schedules):
        return "Its scheduler does go on where it stopped"
    count = next(iter(trainer.since(events.FrameworkCount, resume.time)), None)
    if count and count.step and not count.updates and resume.schedules and not resume.is_restored:
        return f"{count.framework} goes on from step {count.step:,}, while the schedule begins again too"
    if not resume.has_saved_rate:
        return ""
    if trainer.events(events.SavedOver):
        return "It has the same rate as the saved one, and the program goes on saving under the checkpoint's name"
    earlier = (other for other in run.trainers if other.started < trainer.started and other.rank == trainer.rank)
    sites = (start.site for other in earlier for start in other.loops.values())
    return "An earlier process of this run trained with the same optimizer" if resume.site in sites else ""


def _schedule(trainer: Process, resume: Resume) -> _Fault | None:
    if not (resume.schedules and resume.restored_rate is not None) or any(plan.position for plan in resume.schedules):
        return None
    schedule = resume.schedules[0]
    if schedule.name in _MEMORYLESS or math.isclose(schedule.rate or 0, resume.restored_rate, rel_tol=_OTHER_RATE):
        return None
    # A loop may tell its scheduler the epoch, so wait for the scheduler's first step.
    courses = (
        course for course in trainer.since(events.RateCourse, resume.time) if course.optimizer == resume.optimizer
    )
    course = next((course for course in courses if course.schedules and course.schedules[0].position), None)
    if course is None:
        return None
    position, epochs = course.schedules[0].position, training_epochs(trainer, resume.time, course.time)
    if not (position <= len(epochs) or course.updates / 2 <= position <= (course.updates + 2) * trainer.world_size):
        return None
    return _Fault(
        f"the {schedule.name} schedule starts again from its beginning, although its optimizer was restored",
        f"The checkpoint's rate was {resume.restored_rate:.3g}, and the schedule begins at {schedule.rate or 0:.3g}",
        "Save scheduler.state_dict() with the checkpoint, and load it. Under accelerate, pass the scheduler to "
        "accelerator.prepare().",
        resume.restored_rate > _FINISHED * (course.base or 0),
        schedule.site,
    )
