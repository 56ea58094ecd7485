"""Runs the job as a child, passes each signal on once, and ends as the child did."""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from dltrace import launch, procfs, runs
from dltrace.journal import events
from dltrace.journal.reader import Journal, journal_paths
from dltrace.journal.writer import Writer
from dltrace.privacy import printable
from dltrace.settings import JOURNALS_VARIABLE, Settings

_PASSED_ON = {
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGABRT,
}
_PR_SET_PDEATHSIG = 1
_WITNESS_WAIT = 0.1
_MONITOR_WAIT = 60.0


class _Witness:
    """A second process in the job's group. A signal that reaches it too was sent to all, and needs no passing on."""

    def __init__(self) -> None:
        questions, self._ask = os.pipe()
        self._answers, answer = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._ask)
                while asked := os.read(questions, 1):
                    os.write(answer, b"y" if signal.sigtimedwait([asked[0]], _WITNESS_WAIT) else b"n")
            finally:
                os._exit(0)
        os.close(questions)
        os.close(answer)

    def also_got(self, number: int) -> bool:
        try:
            os.write(self._ask, bytes([number]))
            return os.read(self._answers, 1) == b"y"
        except BrokenPipeError:
            return False

    def dismiss(self) -> None:
        os.close(self._ask)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)


def _become(command: list[str], variables: dict[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a child would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, {**os.environ, **variables})


def _start(command: list[str], variables: dict[str, str], mask: set[int]) -> int:
    if pid := os.fork():
        return pid
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # kill -9 of this pid must still end the job
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _become(command, variables)
    except OSError as error:
        print(printable(f"dltrace: cannot run {command[0]}: {error.strerror}"), file=sys.stderr)
    finally:
        os._exit(127)


def supervise(command: list[str], settings: Settings) -> int:
    if os.environ.get(JOURNALS_VARIABLE):  # inside a traced job already
        _become(command, settings.variables() if settings.guard else {})
    try:
        node = runs.open_node(settings, command)
        journal = Writer.create(node.journals, "supervisor")
    except OSError as error:
        print(
            printable(f"dltrace: tracing is off, and the program runs as usual: {error}"), file=sys.stderr, flush=True
        )
        _become(command, {JOURNALS_VARIABLE: ""})

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    witness = _Witness()
    child = _start(command, launch.job_variables(settings, node), set(mask))
    journal.emit(events.Launched(time.monotonic(), child))
    with contextlib.suppress(OSError):  # the report says that no monitor ran
        launch.start_monitor(node.journals)
    status = _wait(child, witness, journal)
    journal.emit(events.ChildExit(time.monotonic(), child, status))
    journal.emit(events.Ended(time.monotonic(), status))
    witness.dismiss()
    with contextlib.suppress(OSError):  # whatever becomes of the verdict, the job's status stands
        status = _see_verdict_printed(node, status)
    return _end_like(status)


def _wait(child: int, witness: _Witness, journal: Writer) -> int:
    while True:
        # Any child: as a container's first process, this one inherits the orphans.
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == child:
                while pending := signal.sigtimedwait(_PASSED_ON, 0):
                    _note(pending, journal)
                return os.waitstatus_to_exitcode(reaped[1])
        received = signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD})
        if received.si_signo != signal.SIGCHLD:
            _note(received, journal)
            if not witness.also_got(received.si_signo):
                os.kill(child, received.si_signo)


def _note(received: signal.struct_siginfo, journal: Writer) -> None:
    name = procfs.read(f"/proc/{received.si_pid}/comm").strip()
    journal.emit(events.SignalReceived(time.monotonic(), received.si_signo, received.si_pid, name))


def _journals(folder: str, role: str) -> list[Journal]:
    return [Journal(path) for path in journal_paths(Path(folder)) if path.name.startswith(role)]


def _see_verdict_printed(node: runs.NodeInfo, status: int) -> int:
    """Wait for the monitor's verdict, or print it in its place. Returns the status to end with."""
    if not os.path.isfile(os.path.join(node.journals, runs.NODE_FILE)):
        print("dltrace: the run's folder was deleted, so there is no record and no verdict", file=sys.stderr)
        return status
    if any(each.events(events.Aborted) for each in _journals(node.journals, "monitor")):
        status = status or 1
    others = _journals(node.journals, "supervisor")
    if any(procfs.is_alive(each.pid, each.ticks) and not each.events(events.Ended) for each in others):
        return status  # another rank of this node is still running, and its supervisor will wait
    lock, deadline = launch.open_lock(node.journals), time.monotonic() + _MONITOR_WAIT
    monitors = _journals(node.journals, "monitor")
    for monitor in monitors:
        if procfs.is_alive(monitor.pid, monitor.ticks):
            os.kill(monitor.pid, launch.WAKE_SIGNAL)
    while not launch.try_lock(lock):
        living = [(each, procfs.status(each.pid)) for each in monitors if procfs.is_alive(each.pid, each.ticks)]
        is_stopped = any(found and found.state in "Tt" for _, found in living)
        if is_stopped or time.monotonic() > deadline or signal.sigtimedwait({signal.SIGINT}, 0.005):
            for monitor, _ in living:
                os.kill(monitor.pid, signal.SIGKILL)
            break
    monitors = sorted(
        _journals(node.journals, "monitor") or _journals(node.folder, "monitor"), key=lambda each: each.created
    )
    if not monitors or monitors[-1].last(events.Ended) is None:
        _print_verdict(node)
    return status


def _print_verdict(node: runs.NodeInfo) -> None:
    """In another process, so that nothing in the analysis can change how this one ends."""
    import subprocess

    subprocess.run(
        [sys.executable, "-m", "dltrace.monitor", node.journals, "--verdict"],
        env=launch.monitor_environment(),
        cwd=node.journals,
        check=False,
    )


def _end_like(status: int) -> int:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
        return 128 - status  # a container's first process is not killed by its own signal
    return status
