"""Deaths inside a test suite, on built timelines."""

import signal
import time

import pytest
from timelines import Journal

from dltrace.journal import events


@pytest.mark.parametrize("runs_tests", [False, True])
@pytest.mark.parametrize("is_noticed_late", [False, True])
@pytest.mark.parametrize(("status", "severity"), [(1, "warning"), (0, "info")])
def test_a_crash_is_judged_by_the_suite_that_started_its_process(job, status, severity, is_noticed_late, runs_tests):
    """pytest-xdist leaves a dead worker unreaped, so the death may be noticed after the suite has ended."""
    runner = Journal(job, "runner")
    runner.writer.emit(events.Tests(time.monotonic(), "pytest", None))  # on the clock that dates the trainer's start
    trainer = job.trainer().iterates().takes(2).dumps()
    if runs_tests:
        Journal(job, "runner", trainer.pid).emit(events.Tests, "pytest", None)
    if not is_noticed_late:
        trainer.exits(-signal.SIGSEGV)
    runner.emit(events.Tests, "pytest", status)
    if is_noticed_late:
        trainer.exits(-signal.SIGSEGV)
    job.supervisor.emit(events.Ended, status)
    job.monitor.emit(events.Ended, 0)
    job.has_ended = True
    assert [(found.kind, found.severity) for found in job.findings()] == [("native-crash", severity)]
