import pytest
from timelines import DATASET_LINE, MIB, check, user

from dltrace.journal import events, records


def shares_a_file(job, locked=False):
    trainer = job.trainer().iterates(2)
    for worker in trainer.workers:
        worker.emit(events.FileUse, 5, "/data/records.bin", "Rows.file", user(9), locked)
    return trainer


def test_a_shared_file_position(job):
    shares_a_file(job)
    check(job, "shared-file-offset", "proven", "records.bin", 9, severity="warning")


def test_a_shared_file_position_supersedes_the_corrupt_sample(job):
    shares_a_file(job).dies_of(ValueError("corrupt record"))
    assert len(job.findings()) == 1
    check(job, "shared-file-offset", "likely", "corrupt record", severity="error")


def test_a_shared_file_under_a_lock(job):
    shares_a_file(job, locked=True)
    assert job.findings() == []


def streams(job, *checksums):
    for worker, values in zip(job.trainer().iterates(2, iterable=True).workers, checksums, strict=True):
        worker.emit(events.FirstSamples, None, list(values))
    return job


def test_an_unsharded_stream(job):
    check(streams(job, range(32), range(32)), "duplicate-data", "likely", "get_worker_info")


@pytest.mark.parametrize("checksums", [(range(32), range(32, 64)), ([0, 1] * 16, [0, 1] * 16)])
def test_shards_that_differ_or_have_few_distinct_samples(job, checksums):
    assert streams(job, *checksums).findings() == []


def draws(job, *states):
    for worker, own in zip(job.trainer().iterates(2).workers, states, strict=True):
        worker.emit(events.GeneratorUse, "Rows.rng", "Generator", own, True)
    return job


def test_workers_with_copies_of_one_generator(job):
    check(draws(job, [1, 2, 3], [1, 2, 3]), "duplicate-rng", "proven", "Rows.rng")


def test_workers_with_seeds_of_their_own(job):
    assert draws(job, [1, 2, 3], [4, 5, 6]).findings() == []


def holds(job, mebibytes):
    for worker in job.trainer().iterates(2).workers:
        for batch in range(4):
            worker.emit(records.Fetch, batch, 0.01, 4, -1, 0.0)
        for size in mebibytes:
            job.wait(1)
            job.monitor.emit(records.ProcessSample, worker.pid, *[size * MIB] * 3, 20, 0.0)
    return job


def test_workers_that_leak(job):
    check(holds(job, range(100, 300, 20)), "worker-memory-growth", "likely", "a leak")


@pytest.mark.parametrize(("is_collecting", "kinds"), [(True, []), (False, ["worker-memory-growth"])])
def test_a_slow_collection_copies_the_libraries_pages_once(job, is_collecting, kinds):
    for worker in job.trainer().iterates(2).workers:
        for batch in range(4):
            worker.emit(records.Fetch, batch, 0.01, 4, -1, 0.0)
        for size in (30, 31, 70, 110, 140, 140, 140, 140):
            job.wait(1)
            job.monitor.emit(records.ProcessSample, worker.pid, 500 * MIB, 460 * MIB, size * MIB, 20, 0.0)
            if size == 31 and is_collecting:
                worker.emit(events.FullCollection, 2.5)
    assert [finding.kind for finding in job.findings()] == kinds


def test_workers_that_build_a_cache_once(job):
    assert holds(job, [100] * 3 + [300] * 7).findings() == []


def test_a_slow_loader(job):
    job.trainer().iterates().takes(30, wait=0.2)
    check(job, "input-bound", "likely", "num_workers=4", DATASET_LINE, severity="warning")


@pytest.mark.parametrize(
    ("later_wait", "severity", "says"),
    [(0.0, "info", "early in the run"), (0.062, "warning", "num_workers=1 would make steps about 2.0")],
    ids=["a cache has filled", "it is still slow"],
)
def test_a_loader_whose_first_epoch_is_the_slowest(job, later_wait, severity, says):
    trainer = job.trainer().iterates().takes(30, wait=0.5, work=0.0625)
    trainer.ends_epoch().iterates_again().takes(30, wait=later_wait, work=0.0625)
    (found,) = job.findings()
    assert found.severity == severity
    assert says in found.summary + found.fix


@pytest.mark.parametrize(
    ("waits", "severity"), [([0.5, 0, 0], "info"), ([0.5, 0, 0.5], "warning"), ([0, 0, 0.5], "warning")]
)
def test_a_stream_that_is_slow_for_a_while(job, waits, severity):
    trainer = job.trainer().iterates(iterable=True)
    for wait in waits:
        trainer.takes(30, wait=wait, work=0.05)
    check(job, "input-bound", "likely", "Rows", DATASET_LINE, severity=severity)


def test_the_first_round_of_an_epoch_is_no_recovery(job):
    trainer = job.trainer().iterates(24)
    for _ in range(8):
        trainer.takes(wait=8.0).takes(23)
    trainer.ends_epoch().iterates_again().takes(wait=8.0).takes(23)
    check(job, "input-bound", "likely", "of each step", severity="warning")


def test_the_gain_from_workers_after_loading_has_slowed(job):
    trainer = job.trainer().iterates()
    for steps, wait in [(10, 0.0)] * 10 + [(5, 0.29)] * 20:
        trainer.takes(steps, wait=wait, work=0.1)
        trainer.emit(events.Pace, trainer.batch + 1, 1, steps, steps, steps * (wait + 0.1), steps * wait)
    (found,) = (finding for finding in job.findings() if finding.kind == "input-bound")
    assert "num_workers=3 would make steps about 3.8 times" in found.fix


def short_run(job, waits, load, work=0.001):
    trainer = job.trainer().iterates(1)
    for batch, wait in enumerate(waits):
        trainer.workers[0].emit(records.Fetch, batch, load, 4, -1, 0.0)
        trainer.takes(wait=wait, work=work)
    return job


@pytest.mark.parametrize("wait", [0.02, 0.03, 0.09])
def test_a_short_run_that_does_little_but_wait_on_any_machine(job, wait):
    short_run(job, [wait] * 50, wait, wait / 30)
    check(job, "input-bound", "likely", "Rows", DATASET_LINE, severity="warning")


@pytest.mark.parametrize(
    ("waits", "load", "work"),
    [
        ([0.03] * 30, 0.03, 0.001),
        ([0.025] * 50, 0.05, 0.025),
        ([0.025] * 50, 0.001, 0.001),
        ([0.002] * 24 + [0.5, 0.5] + [0.002] * 24, 0.022, 0.001),
    ],
    ids=["a smoke test", "half of it is work", "a busy machine", "two hiccups"],
)
def test_a_short_run_that_says_too_little(job, waits, load, work):
    assert short_run(job, waits, load, work).findings() == []


def test_a_toy_loop_that_waits_most_of_its_time(job):
    job.trainer().iterates().takes(1000, wait=0.002, work=0)
    assert job.findings() == []
