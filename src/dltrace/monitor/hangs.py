"""Notices that a job stands still, tells a hang from long work, speaks up, and aborts if asked to."""

from __future__ import annotations

import contextlib
import signal
import sys
import time
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

import psutil

from dltrace.analysis import words
from dltrace.analysis.diagnosis import diagnose
from dltrace.analysis.root_cause import proven_hang
from dltrace.analysis.timeline import Run
from dltrace.exporters.terminal import print_verdict
from dltrace.frames import users_frame
from dltrace.journal import events, records
from dltrace.journal.writer import Writer
from dltrace.monitor.roster import Member, Roster
from dltrace.monitor.stacks import take_stacks
from dltrace.settings import Settings

_FIRST_PROOF = 4.0  # seconds of stillness before the journals are searched for a proven hang
_PATIENCE = 8  # times --hang-after, for work that uses CPU or writes but never leaves its line
_MAX_ANNOUNCED = 5
_GRACE = 3.0
_PROGRESS_CELLS = (records.PROGRESS_SINCE, records.STEPS, records.FETCHES, records.SAMPLE, records.BATCH)
_DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd")
_BULK_BYTES_A_SECOND = 100_000


class _Usage(NamedTuple):
    time: float
    cpu: float
    bytes: int


def _usage(pid: int, traced: set[int]) -> _Usage:
    """Of a process and of the helpers that it started, such as compilers."""
    cpu, moved = 0.0, 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *(child for child in root.children(recursive=True) if child.pid not in traced)):
            with contextlib.suppress(psutil.Error, AttributeError, ValueError):
                cpu += sum(process.cpu_times()[:4])
                moved += sum(process.io_counters()[4:6])
    return _Usage(monotonic(), cpu, moved)


class HangWatch:
    def __init__(self, settings: Settings, journal: Writer, roster: Roster, load: Callable[[], Run]) -> None:
        self._settings, self._journal, self._roster, self._load = settings, journal, roster, load
        self._progress: object = None
        self._announced = 0
        self.shown = ""  # the kind of finding that was printed for the present hang
        self._reset(monotonic())

    def _reset(self, now: float) -> None:
        self._since = self._moved = now
        self._next_proof, self._next_look = now + _FIRST_PROOF, now + self._settings.hang_after / 2
        self._usage: dict[int, _Usage] = {}
        self._lines: set[object] = set()
        self._is_stalled = self._is_hung = False

    def check(self) -> None:
        now, members = monotonic(), self._roster.with_role("trainer", "worker")
        progress = {member.pid: [member.journal.cell(cell) for cell in _PROGRESS_CELLS] for member in members}
        # A process that ends, as when a timeout kills a rank, is no progress. Nor is an error's way out of a loader.
        before = self._progress if isinstance(self._progress, dict) else {}
        has_moved = any(
            cells != before.get(member.pid) and not self._is_failing(member)
            for member, cells in zip(members, progress.values(), strict=False)
        )
        self._progress = progress
        if has_moved or not self._expects_progress(members):
            if self._is_stalled and members:
                self._journal.emit(events.StallEnd(now))
                if self.shown:
                    print(f"dltrace: the job went on after {words.duration(now - self._since)}", file=sys.stderr)
                self.shown = ""
            self._reset(now)
        elif not self._is_hung:
            self._look(now, members)

    def _is_failing(self, member: Member) -> bool:
        failure = member.journal.last(events.Failure) if self._is_hung else None
        return failure is not None and failure.time - member.journal.clock_offset > (
            member.journal.cell(records.PROGRESS_SINCE) - 0.5
        )

    def _expects_progress(self, members: list[Member]) -> bool:
        """A notebook between cells, or a job stopped with Ctrl-Z, is not stalled."""
        for member in (each for each in members if each.role == "trainer"):
            started = member.journal.last(events.Started) if monotonic() > self._since + 1 else None
            is_waiting = member.journal.since(records.WAIT_SINCE) or member.journal.since(records.COLLECTIVE_SINCE)
            with contextlib.suppress(psutil.Error):
                if started is None or (
                    (is_waiting or not started.interactive)
                    and psutil.Process(member.pid).status() != psutil.STATUS_STOPPED
                ):
                    return True
        return False

    def _look(self, now: float, members: list[Member]) -> None:
        if now >= self._next_proof:
            self._next_proof = now + max(3.0, (now - self._since) / 4)
            if proven_hang(self._load()):
                self._declare(members)
                return
        if now < self._next_look:
            return
        hang_after, run = self._settings.hang_after, self._load()
        self._next_look = now + max(hang_after / 2, 0.5)
        has_baseline, (busy, is_bulk) = bool(self._usage), self._work(run)
        if not has_baseline:
            return
        if not busy and not self._is_stalled and run.missing_ranks:
            busy = "waiting for ranks on other nodes"
        taken = (
            self._take_stacks(members, run)
            if not self._is_stalled or now - self._moved > _PATIENCE * hang_after
            else []
        )
        frames = [frame for each in taken for thread in each.threads[:1] for frame in thread.stack]
        if any(debugger in frame.file for frame in frames for debugger in _DEBUGGERS):
            busy, is_bulk = "in a debugger", True
        lines = {
            (each.pid, users_frame(each.threads[0].stack), each.threads[0].stack[0])
            for each in taken
            if each.threads and each.threads[0].stack
        }
        if is_bulk or (busy and self._is_stalled and taken and self._is_computing(taken, lines)):
            self._moved = now
        self._lines |= lines
        is_waiting_remotely = self._is_stalled and bool(run.missing_ranks)
        if (busy or is_waiting_remotely) and now - self._moved <= _PATIENCE * hang_after:
            if not self._is_stalled:
                self._is_stalled = True
                self._journal.emit(events.Stall(monotonic(), self._since, busy))
        else:
            self._declare(members, has_stacks=bool(taken))

    def _is_computing(self, taken: list[events.Stacks], lines: set[object]) -> bool:
        """Inside torch or a library, and somewhere else than last time: an evaluation or a compilation."""
        return any(
            each.state == "spinning" and "-packages/" in str([frame.file for frame in each.threads[0].stack])
            for each in taken
            if each.threads
        ) and bool(lines - self._lines)

    def _work(self, run: Run) -> tuple[str, bool]:
        """What a process that others may wait for is busy with, and whether it moves much data."""
        local = [each for each in run.processes if each.is_alive and each.node.is_local]
        traced = {each.pid for each in local if each.role == "worker" and each.journal.ticks}
        trainers = [each for each in local if each.role == "trainer"]
        least = min((each.journal.written(records.Collective) for each in trainers), default=0)
        found, before = ("", False), self._usage
        self._usage = {}
        for process in local:
            journal = process.journal
            # A rank that is ahead may spin in a CUDA call, and that is waiting.
            is_free = (
                process in trainers
                and journal.written(records.Collective) == least
                and not journal.since(records.COLLECTIVE_SINCE)
            )
            is_loading = bool(journal.since(records.FETCH_SINCE))
            if not (is_free or is_loading):
                continue
            self._usage[process.pid] = usage = _usage(process.pid, traced)
            seconds, cpu, moved = (new - old for new, old in zip(usage, before.get(process.pid, usage), strict=True))
            if moved > _BULK_BYTES_A_SECOND * seconds:
                return f"while {process.name} read or wrote much data", True
            if not is_loading and (cpu > seconds / 5 or (moved > 0 and not journal.since(records.WAIT_SINCE))):
                found = f"while {process.name} {'computed' if cpu > seconds / 5 else 'wrote or read'}", False
        return found

    def _take_stacks(self, members: list[Member], run: Run | None = None) -> list[events.Stacks]:
        taken = take_stacks([member.journal for member in members])
        for stacks in taken:
            self._journal.emit(stacks)
        return taken

    def _declare(self, members: list[Member], has_stacks: bool = False) -> None:
        if not has_stacks:
            self._take_stacks(members)
        # Taking stacks takes a while, and the job may have gone on meanwhile.
        self._roster.refresh()
        before = self._progress if isinstance(self._progress, dict) else {}
        if any(
            [m.journal.cell(cell) for cell in _PROGRESS_CELLS] != before.get(m.pid)
            for m in self._roster.with_role("trainer", "worker")
        ):
            return
        self._is_stalled = self._is_hung = True
        self._journal.emit(events.Stall(monotonic(), self._since, ""))
        diagnosis, aborts = diagnose(self._load()), self._settings.on_hang == "abort"
        if diagnosis.findings and (
            aborts or self._announced < _MAX_ANNOUNCED or diagnosis.findings[0].confidence == "proven"
        ):
            self._announced += 1
            self.shown = diagnosis.findings[0].kind
            print_verdict(diagnosis, sys.stderr)
        if aborts:
            self._abort()

    def _abort(self) -> None:
        self._journal.emit(events.Aborted(monotonic()))
        print("dltrace: ending the job, as --on-hang abort asks", file=sys.stderr, flush=True)
        supervisors = self._roster.with_role("supervisor")
        pids = [each.pid for member in supervisors for each in member.journal.events(events.Launched)]
        job = set()
        for pid in pids + [member.pid for member in self._roster.with_role("trainer", "worker")]:
            with contextlib.suppress(psutil.Error):
                job |= {process := psutil.Process(pid), *process.children(recursive=True)}
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in job:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
            deadline = monotonic() + _GRACE
            while number == signal.SIGTERM and monotonic() < deadline and any(map(_is_running, job)):
                time.sleep(0.05)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
