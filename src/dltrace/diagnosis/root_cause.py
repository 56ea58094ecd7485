"""Picks the one thing that ended or hung a run. What followed from it becomes its evidence."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dltrace.diagnosis import endings
from dltrace.diagnosis.findings import INFO, POSSIBLE, PROVEN, WARNING, Finding
from dltrace.diagnosis.kinds import Kind
from dltrace.diagnosis.questions import Inquiry, OnDeadlock, OnHang, OnJob, Otherwise
from dltrace.diagnosis.table import RULES
from dltrace.journal import events
from dltrace.timeline import words
from dltrace.timeline.loading import awaited_batches, error_origins
from dltrace.timeline.process import Process
from dltrace.timeline.processes.senders import sender_of
from dltrace.timeline.processes.suites import of_last_test
from dltrace.timeline.ranks.attempts import Attempt, with_spawned_ranks
from dltrace.timeline.ranks.rank_errors import was_aborted_by_watchdog
from dltrace.timeline.run import Run

_MOST_CONSEQUENCES, _LONGEST_CONSEQUENCE = 3, 110  # lines, and characters of each: they must not bury the cause
_ORDINARY = (Kind.EXCEPTION, Kind.SAMPLE_ERROR, Kind.BAD_INPUT, Kind.MODEL_MISMATCH, Kind.AUTOGRAD_MISUSE)


def root_cause(inquiry: Inquiry, run: Run) -> Finding | None:
    if run.outcome in ("ok", "running"):
        return None
    root, trainers = None, run.hung_trainers if run.hang else run.last_attempt
    if run.suites:
        trainers = of_last_test(run.suites, run.trainers)
    with inquiry.guarding(_cause):
        earlier = _followed(trainers)
        latest = [trainer for trainer in trainers if trainer not in earlier]
        if earlier and (root := _own_cause(inquiry, run, latest)):
            trainers = latest
        root = root or _cause(inquiry, Attempt(run, with_spawned_ranks(run, trainers), run.hang))
        if not root and run.outcome == "failed":
            root = _earliest(filter(None, (endings.of_quiet_trainer(inquiry, trainer) for trainer in trainers)))
    if root := root or inquiry.first(Otherwise, run):
        root = inquiry.deepest(run, root)
        root.evidence += _consequences(root, trainers)
    return root


def _followed(trainers: list[Process]) -> set[Process]:
    """Those that had ended before another began: a script may run several programs in turn, or try one again."""
    newest = max((trainer.started for trainer in trainers), default=0.0)
    return {trainer for trainer in trainers if trainer.rank is None and trainer.ended and trainer.ended < newest}


def _own_cause(inquiry: Inquiry, run: Run, latest: list[Process]) -> Finding | None:
    """None where an earlier trainer may be at fault, as when a pool has replaced it and still awaits its result."""
    found = _cause(inquiry, Attempt(run, with_spawned_ranks(run, latest), run.hang))
    if not found or found.is_consequence or (found.kind is Kind.STALL and any(trainer.parent for trainer in latest)):
        return None
    return found


def proven_hang(run: Run) -> Finding | None:
    """A reason why a job that stands still can never go on."""
    trainers = run.last_attempt
    if all(trainer.uncaught or trainer.events(events.Ended) for trainer in trainers):
        return None  # it is on its way out, which can take seconds
    found = _deadlock(Inquiry(RULES), Attempt(run, trainers))
    return found if found and found.proves_hang and not any(trainer.is_damaged for trainer in trainers) else None


def _deadlock(inquiry: Inquiry, attempt: Attempt) -> Finding | None:
    for error in awaited_batches.unheard_errors(attempt.trainers):
        if found := endings.of_error(inquiry, error):
            found.proves_hang = True
            return found
    if found := inquiry.first(OnDeadlock, attempt):
        found.proves_hang |= found.confidence is PROVEN
    return found


def _earliest(findings: Iterable[Finding]) -> Finding | None:
    return min(findings, key=lambda finding: finding.time, default=None)


def _endings(inquiry: Inquiry, processes: list[Process]) -> list[Finding]:
    return [found for process in processes if (found := endings.of_trainer(inquiry, process))]


def _cause(inquiry: Inquiry, attempt: Attempt) -> Finding | None:
    ends, hang = _endings(inquiry, attempt.trainers), attempt.hang
    causes = [finding for finding in (*ends, *inquiry.answers(OnJob, attempt)) if not finding.is_consequence]
    # What ends a job that already hangs, such as a timeout or an impatient person, is not why it failed.
    first = _earliest(cause for cause in causes if not hang or cause.time < hang.time)
    deadlock = _deadlock(inquiry, attempt)
    if deadlock and deadlock.proves_hang and not (first and first.time <= deadlock.time):
        return deadlock
    if first:
        return first

    standstill = attempt.standstill
    holdup = inquiry.first(OnHang, standstill) if standstill else None
    if standstill and holdup and holdup.kind is Kind.STALL and holdup.process:
        holdup = endings.of_awaited_thread(inquiry, holdup.process, standstill.since) or holdup
    if hang and holdup and holdup.confidence is not POSSIBLE:
        return holdup
    after_the_stall = _earliest(cause for cause in causes if cause.kind is not Kind.EXTERNAL_SIGNAL)
    return deadlock or after_the_stall or holdup or _earliest(ends) or _outside_trainers(inquiry, attempt.run)


def _outside_trainers(inquiry: Inquiry, run: Run) -> Finding | None:
    """The ending of a worker whose trainer left no record, of a launcher or of a helper."""
    orphans = [process for process in run.with_role("worker") if process.parent is None]
    found = (
        endings.of_workers(inquiry, error_origins.last_deaths(orphans))
        or _earliest(_endings(inquiry, [process for process in run.with_role("launcher") if process.status]))
        or _earliest(_endings(inquiry, run.with_role("helper")))
    )
    if found:
        found.is_consequence = True
    return found


def _consequences(root: Finding, trainers: list[Process]) -> list[str]:
    by_ending: dict[str, list[Process]] = {}
    for trainer in trainers:
        if trainer is root.process or not trainer.status or trainer.node.was_aborted_by(trainer.last_seen):
            continue
        error = words.error(trainer.uncaught) if trainer.uncaught else ""
        if not (error and any(error in line for line in root.evidence)):
            text = f"raised {error[:_LONGEST_CONSEQUENCE]}" if error else words.ending(trainer.status)
            text += ", as NCCL's watchdog gave up" if not error and was_aborted_by_watchdog(trainer) else ""
            by_ending.setdefault(text, []).append(trainer)
    return [
        f"Then {group[0].name if len(group) == 1 else words.ranks_of(group)} {text}"
        for text, group in list(by_ending.items())[:_MOST_CONSEQUENCES]
    ]


def survived(inquiry: Inquiry, run: Run) -> Iterator[Finding]:
    """Failures that the run outlived: an attempt that was restarted, or what the program caught."""
    if run.suites:
        yield from _in_tests(inquiry, run)
        return
    for trainers in run.attempts[:-1]:
        if any(trainer.status for trainer in trainers) and (found := _cause(inquiry, Attempt(run, trainers))):
            found = inquiry.deepest(run, found)
            found.severity = INFO if found.severity is INFO else WARNING
            found.evidence.append(f"This ended attempt {trainers[0].attempt + 1}, and the job was restarted.")
            yield found
    outlived = set(run.last_attempt) if run.outcome in ("ok", "running") else _followed(run.last_attempt)
    for trainer in run.last_attempt:
        if trainer in outlived and (found := _outlived(inquiry, run, trainer, endings.of_trainer(inquiry, trainer))):
            yield found


def _outlived(inquiry: Inquiry, run: Run, trainer: Process, ending: Finding | None) -> Finding | None:
    if ending and ending.kind is Kind.EXTERNAL_SIGNAL and _was_dismissed(trainer):
        ending = None
    death = ending or endings.of_workers(inquiry, error_origins.last_deaths(trainer.workers))
    if not (symptom := death or endings.of_caught_error(inquiry, trainer)):
        return None
    found = inquiry.deepest(run, symptom)
    found.severity = WARNING if death or found is not symptom else INFO
    return found


def _was_dismissed(trainer: Process) -> bool:
    """A pool ends the processes that it is done with, and Jupyter and Ray kill one that takes a few seconds to exit."""
    sender = sender_of(trainer)
    return bool(trainer.events(events.Ended) or (trainer.rank is None and sender and sender.process is not trainer))


def _in_tests(inquiry: Inquiry, run: Run) -> Iterator[Finding]:
    """The runner shows a test's own errors, and a suite that passes has expected whatever happened in it."""
    for trainer in run.trainers if run.outcome in ("ok", "running") else []:
        has_chosen = any(suite.is_run_by(trainer) and suite.status == trainer.status for suite in run.suites)
        if found := _outlived(inquiry, run, trainer, None if has_chosen else endings.of_trainer(inquiry, trainer)):
            statuses = {suite.status for suite in run.suites if suite.covers(trainer, found.time)}
            if statuses and (found.kind in _ORDINARY or not any(statuses)):
                found.severity = INFO
            yield found
