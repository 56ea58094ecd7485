"""Failing tests are no failed training run, while a crash or a hang inside a test is still explained."""

import sys

import pytest
from jobs import check_cause, problems, slow

PYTEST = ["-m", "pytest", "-p", "no:cacheprovider"]
SUITE = """
import ctypes, os, subprocess, sys, threading, time, unittest

def load(fault):
    import torch
    class Rows(list):
        def __getitem__(self, index):
            return fault() if index == 2 else index
    return list(torch.utils.data.DataLoader(Rows(range(4)), num_workers=1, multiprocessing_context="fork"))

def crash():
    ctypes.string_at(8)  # crash

def hang():
    threading.Event().wait()  # hang

def program(code):
    return subprocess.run([sys.executable, "-c", f"from test_it import *; load(int); {code}"]).returncode

class Cases(unittest.TestCase):
    def test_a_program_refuses(self):
        assert program("raise ValueError('as it should')") == 1
        time.sleep(1.5)
    def test_expected_crash(self):
        self.assertRaises((RuntimeError, OSError, EOFError), load, crash)  # it may die while handing a batch over
    def test_fails(self):
        assert 1 == 2
    def test_own_crash(self):
        load(int), crash()
    def test_programs(self):
        assert [program("") for _ in range(3)] == [0] * 3
    def test_worker_crash(self):
        load(crash)
    def test_worker_hang(self):
        load(hang)
"""


@pytest.fixture
def suite(workspace):
    return workspace.script(SUITE, "test_it.py")


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ([*PYTEST, "-k", "fails"], 1),
        ([*PYTEST, "-k", "no_such_test"], 5),
        (["-m", "unittest", "-k", "fails"], 1),
        (["run", "--", "sh", "-c", f"{sys.executable} -m unittest -k fails || exit 2"], 2),  # as make does
        slow([*PYTEST, "-n", "2", "-k", "fails or refuses"], 1),
        slow([*PYTEST, "-k", "expected_crash or refuses"], 0),
    ],
)
def test_the_status_that_a_runner_chose_is_no_failure(workspace, suite, words, status):
    job, report = workspace.dltrace(*words), workspace.report()
    assert (job.returncode, report["outcome"], problems(report)) == (status, "ok", []), job.stderr
    assert ("ended with status" in job.stderr) == bool(status)


@pytest.mark.slow
def test_many_programs_leave_a_small_record(workspace, suite):
    assert workspace.dltrace(*PYTEST, "-k", "fails or programs").returncode == 1
    report = workspace.report()
    assert (report["outcome"], problems(report), report["gaps"]) == ("ok", [], [])
    assert [trainer["batches"] for trainer in report["trainers"]] == [4] * 3
    assert sum(path.stat().st_size for path in workspace.runs.rglob("trainer-*")) < 200_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "outcome", "kind", "marker"),
    [
        (["-k", "own_crash or refuses"], "failed", "native-crash", "crash"),
        (["-n", "1", "-k", "own_crash"], "ok", "native-crash", "crash"),
        (["-k", "worker_crash or refuses"], "ok", "native-crash", "crash"),
        (["-k", "worker_hang or refuses"], "hung", "worker-stuck", "hang"),
    ],
)
def test_a_fault_inside_a_test_is_explained(workspace, suite, words, outcome, kind, marker):
    workspace.dltrace("--on-hang", "abort", "--hang-after", "3", *PYTEST, *words)
    report = workspace.report()
    assert (report["outcome"], problems(report)) == (outcome, [check_cause(report, suite, kind, marker)])


@pytest.mark.slow
def test_training_that_fails_after_the_tests_has_failed(workspace, suite):
    train = workspace.script("import test_it\ntest_it.load(int), 1 / 0  # raises")
    workspace.dltrace("run", "--", "sh", "-c", f"{sys.executable} -m unittest -k fails; {sys.executable} {train}")
    assert workspace.report()["outcome"] == "failed"
    check_cause(workspace.report(), train, "exception", "raises")
