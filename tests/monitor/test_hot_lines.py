"""When the monitor takes a burst of stack samples, and of which process."""

import pytest
from timelines import Job

from dltrace.journal import records
from dltrace.journal.writer import Writer
from dltrace.monitor.roster import Member, Roster
from dltrace.monitor.stacks.hot_lines import HotLines
from dltrace.timeline.recording import Recording


@pytest.fixture
def first_look(monkeypatch):
    def look(job, trainer):
        monkeypatch.setattr("dltrace.monitor.stacks.hot_lines.monotonic", lambda: job.now)
        roster = Roster(job.folder, Writer())
        roster.living = [Member(Recording(process.path), job.now) for process in (trainer, *trainer.workers)]
        return [(reason, member.pid) for reason, member in HotLines(Writer()).wanted(roster)]

    return look


def test_a_starved_loop_is_sampled_at_once_in_the_worker_that_loaded_last(tmp_path, first_look):
    job = Job(tmp_path)
    trainer = job.trainer().iterates(workers=3).takes(8, wait=0.03, work=0.001)
    for worker in trainer.workers[:2]:
        worker.emit(records.Fetch, 7, 0.03, 4, -1, 0.0)
    assert first_look(job, trainer) == [("loading", trainer.workers[1].pid)]
    trainer.workers[0].loads(sample=32, batch=8)
    assert first_look(job, trainer) == [("loading", trainer.workers[0].pid)]


def test_a_loop_that_loads_for_itself_is_sampled_between_batches_too(tmp_path, first_look):
    job = Job(tmp_path)
    trainer = job.trainer().iterates().takes(8, wait=0.03, work=0.001)
    assert first_look(job, trainer) == [("loading", trainer.pid)]


@pytest.mark.parametrize("later_steps", [0, 20])
def test_the_wait_for_workers_to_start_is_not_sampled(tmp_path, first_look, later_steps):
    job = Job(tmp_path)
    trainer = job.trainer().iterates(workers=2).takes(1, wait=3.0).takes(later_steps, wait=0.0001)
    trainer.workers[0].loads(sample=4, batch=1)
    assert first_look(job, trainer) == []
