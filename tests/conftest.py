import fcntl
import importlib
import os
import signal
import tempfile
from pathlib import Path

import pytest
from jobs import LIMIT, Workspace, wait_for
from timelines import Job

# A shell starts background jobs with SIGINT ignored, and the jobs of these tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not importlib.import_module("torch").cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def time_limit():
    """A test that waits for a broken job fails, and does not hang the suite."""
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test never ended"))
    signal.alarm(2 * LIMIT)
    yield
    signal.alarm(0)


@pytest.fixture
def gpu_turn():
    """For a job that does not take its turn by itself, as those of gpu_loops.py do."""
    with open(Path(tempfile.gettempdir(), "dltrace-gpu-turn.lock"), "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        yield


@pytest.fixture
def workspace(tmp_path):
    space = Workspace(tmp_path)
    yield space
    space.close()


@pytest.fixture
def job(tmp_path):
    """For a timeline that is built, with no process."""
    return Job(tmp_path)


def _cgroup(controller, limit_v1, limit_v2, value):
    """A child of this process's own cgroup, with that limit."""
    rows = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {name: path for names, path in rows for name in names.split(",")}
    root, limit = (controller + paths[controller], limit_v1) if controller in paths else (paths[""], limit_v2)
    folder = Path(f"/sys/fs/cgroup/{root}/dltrace-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs the right to make a cgroup")
    try:
        if not (folder / limit).exists():
            pytest.skip(f"needs a cgroup with the {controller} controller")
        (folder / limit).write_text(str(value))
        yield folder
    finally:
        wait_for(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@pytest.fixture
def memory_cgroup():
    yield from _cgroup("memory", "memory.limit_in_bytes", "memory.max", 1500 << 20)


@pytest.fixture
def cpu_cgroup():
    """With a twentieth of a core."""
    yield from _cgroup("cpu", "cpu.cfs_quota_us", "cpu.max", 5000)
