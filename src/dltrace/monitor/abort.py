"""`--on-hang abort`: ends the processes of the job, and no others."""

from __future__ import annotations

import contextlib
import time

import psutil

from dltrace.journal import events
from dltrace.monitor.roster import Roster

_GRACE = 3.0


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def abort_job(roster: Roster) -> None:
    commands = [
        each.pid for member in roster.with_role("supervisor") for each in member.journal.events(events.Launched)
    ]
    job: set[psutil.Process] = set()
    for pid in commands + [member.pid for member in roster.with_role("trainer", "worker")]:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            job.update([root, *root.children(recursive=True)])
    for process in job:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + _GRACE
    while time.monotonic() < deadline and any(map(_is_running, job)):
        time.sleep(0.05)
    for process in job:
        with contextlib.suppress(psutil.Error):
            process.kill()
