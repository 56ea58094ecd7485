"""Runs of a test suite, whose status is the runner's choice and whose processes may fail on purpose."""

from __future__ import annotations

import math
from typing import NamedTuple

from dltrace.journal import events
from dltrace.timeline.node import Node
from dltrace.timeline.process import Process

_WENT_ON_AFTER = 1.0  # seconds; the peers of a process that has died may still take a step


class Suite(NamedTuple):
    node: Node
    pid: int
    runner: str
    began: float
    ended: float  # infinite if the runner never finished
    status: int | None

    def is_run_by(self, process: Process) -> bool:
        return (process.node, process.pid) == (self.node, self.pid)

    def covers(self, process: Process, time: float) -> bool:
        """A child goes by its start, since its death may be noticed only after the suite has ended."""
        return self.began <= (time if self.is_run_by(process) else process.started) <= self.ended


def suites_of(node: Node) -> list[Suite]:
    found = []
    for recording in node.runners:
        if written := recording.events(events.Tests):
            first, last = written[0], written[-1]
            ended = math.inf if last.status is None else last.time
            found.append(Suite(node, recording.pid, first.runner, first.time, ended, last.status))
    return found


def failed_last(suites: list[Suite], processes: list[Process]) -> Suite | None:
    """The suite whose failing tests were the last thing that the command did."""
    last = max(suites, key=lambda suite: (suite.ended < math.inf, suite.ended), default=None)
    if last is None or not last.status:
        return None
    has_gone_on = any(
        process.started > last.ended or (last.is_run_by(process) and process.uncaught) for process in processes
    )
    return None if has_gone_on else last


def of_last_test(suites: list[Suite], trainers: list[Process]) -> list[Process]:
    """Without those that an earlier test started, and whose end the suite outlived."""
    signs = [max(trainer.started, trainer.state.progress_since or 0.0) for trainer in trainers]
    signs += [
        trainer.last_seen for trainer in trainers if trainer.fatal and any(suite.is_run_by(trainer) for suite in suites)
    ]
    kept = [trainer for trainer in trainers if trainer.ended is None or trainer.ended > max(signs) - _WENT_ON_AFTER]
    launches = {process.attempt for process in kept if process.rank is not None}
    return [
        trainer for trainer in trainers if trainer in kept or (trainer.rank is not None and trainer.attempt in launches)
    ]
