"""Runs real jobs under dltrace, and reads their reports."""

import contextlib
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from dltrace.diagnosis.verdict import diagnose
from dltrace.exporters import json_report
from dltrace.system import procfs
from dltrace.timeline.linking import load_run

TESTS = Path(__file__).parent
EXAMPLES = Path(__file__).parent.parent / "examples"
DLTRACE = [sys.executable, "-m", "dltrace"]
LIMIT = 240  # seconds; only so that a broken test ends


def slow(*values):
    """One case of a test, which runs only with --slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def free_port():
    """Below those that the kernel hands out, or another job's connection may take it before this job has started."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := random.SystemRandom().randrange(20_000, 32_768)))
            return port


def torchrun(ranks=2):
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={ranks}",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]


def wait_for(condition, limit=LIMIT):
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def line_of(script, marker):
    """The number of the line that ends in `# marker`."""
    lines = Path(script).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {marker}"))


def problems(report):
    return [finding for finding in report["findings"] if finding["severity"] != "info"]


class Workspace:
    """A folder in which jobs run. Their runs go to `self.runs`, and `close` ends whatever they left."""

    def __init__(self, folder):
        self.folder, self.runs = folder, folder / "dltrace-runs"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("DLTRACE_", "_DLTRACE_", "OTEL_"))}
        self.env = {**inherited, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "JOB_FOLDER": str(folder)}
        self._started = []

    def script(self, source, name="train.py"):
        path = self.folder / name
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return path

    def start(self, command, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.folder, "text": True, "start_new_session": True, **pipes, **options}
        self._started.append(subprocess.Popen(list(map(str, command)), env={**self.env, **(env or {})}, **options))
        return self._started[-1]

    def run(self, command, env=None, input=None, **options):
        job = self.start(command, env, **({"stdin": subprocess.PIPE} if input else {}), **options)
        stdout, stderr = job.communicate(input, timeout=LIMIT)
        return subprocess.CompletedProcess(command, job.returncode, stdout, stderr)

    def dltrace(self, *words, **options):
        return self.run([*DLTRACE, *words], **options)

    def report(self, *runs):
        """What `dltrace report --json` prints, without the time that another process takes."""
        run = load_run([self.folder / name for name in runs] or [self.runs])
        return json.loads(json.dumps(json_report.report(diagnose(run))))

    def timeline(self):
        return load_run([self.runs])

    def processes(self):
        """Every living process that a job of this workspace started, the detached monitor included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("JOB_FOLDER") == str(self.folder):
                    found.append(process)
        return found

    def kill_all(self):
        processes = self.processes()
        started = [(process.pid, procfs.start_ticks(process.pid)) for process in processes]
        for action in (psutil.Process.suspend, psutil.Process.kill):  # stopped first, so that none sees another die
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    action(process)
        # A dying process loses its environment first, while a report would still find it running.
        wait_for(lambda: not self.processes() and not any(procfs.is_alive(*process) for process in started))

    def close(self):
        self.kill_all()
        for job in self._started:
            job.wait()
            for pipe in filter(None, (job.stdin, job.stdout, job.stderr)):
                pipe.close()


def lines(finding):
    return [place["line"] for place in finding["places"]]


def text(finding):
    return " ".join([finding["summary"], *finding["evidence"], finding["fix"]])


def check_cause(report, script, kind, marker=None, mentions=(), **fields):
    """Assert that the report's first problem is as described, and return it."""
    assert problems(report), report
    cause = problems(report)[0]
    assert {name: cause[name] for name in ("kind", *fields)} == {"kind": kind, **fields}, cause
    assert marker is None or line_of(script, marker) in lines(cause), cause
    assert all(word in text(cause) for word in mentions), cause
    assert cause["fix"]
    return cause


def on_a_disk(workspace, options):
    (workspace.folder / "disk").mkdir()
    start = ["unshare", "-m", "sh", "-c", f'mount -t tmpfs -o {options} tmpfs disk && exec "$@"', "--"]
    if not shutil.which("unshare") or workspace.run([*start, "true"]).returncode:
        pytest.skip("needs the right to mount a private file system")
    return start
