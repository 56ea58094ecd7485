"""Deaths by a signal: `native-crash`, `external-signal`, and the kernel's `out-of-memory` kill."""

from __future__ import annotations

from typing import NamedTuple

from dltrace.analysis import words
from dltrace.analysis.activity import activity
from dltrace.analysis.findings import LIKELY, PROVEN, Finding, at, in_stack, loader_places
from dltrace.analysis.rules import resources
from dltrace.analysis.timeline import Process, Run
from dltrace.frames import is_users
from dltrace.journal import events, records
from dltrace.journal.signals import Signal

_CRASHES = {
    "Segmentation fault": Signal.SIGSEGV,
    "Bus error": Signal.SIGBUS,
    "Aborted": Signal.SIGABRT,
    "Illegal instruction": Signal.SIGILL,
    "Floating": Signal.SIGFPE,
}
_MEANINGS = {
    Signal.SIGSEGV: "Native code touched memory that is not its own.",
    Signal.SIGBUS: "A page of a mapped file could not be read: the file shrank, or its storage failed.",
    Signal.SIGABRT: "Native code gave up; what it printed just before says why.",
    Signal.SIGILL: "A library uses instructions that this processor lacks, or is corrupt.",
    Signal.SIGFPE: "Native code divided an integer by zero.",
    Signal.SIGTRAP: "Native code hit a trap or a breakpoint.",
}
_ENDING_SIGNALS = (Signal.SIGTERM, Signal.SIGINT, Signal.SIGHUP, Signal.SIGQUIT)
_SIGNAL_FIXES: dict[int, str] = {
    Signal.SIGKILL: "Find who sent it: a person, a scheduler or a watchdog such as earlyoom. Their logs will say why.",
    Signal.SIGTERM: "Check the scheduler's log for a time limit or a preemption, and save a checkpoint on SIGTERM.",
    Signal.SIGINT: "Nothing to fix if that was you.",
    Signal.SIGHUP: "Its terminal closed. Start long runs under tmux, nohup or a scheduler.",
    Signal.SIGXCPU: "Raise the CPU time limit (`ulimit -t`).",
}


class Sender(NamedTuple):
    process: Process
    sent: events.SignalSent

    @property
    def is_cleanup(self) -> bool:
        """Sent by torch, multiprocessing or a launcher, which end what is left of a job."""
        return not (self.sent.stack and is_users(self.sent.stack[0].file))


def sender_of(process: Process) -> Sender | None:
    """The traced process that signalled this one, if any."""
    relatives = [process, *filter(None, [process.parent, process.parent and process.parent.parent])]
    targets = {process.pid, *(-each.pid for each in relatives)}
    others = [each for each in process.node.processes if each.role != "worker"] if process.role != "worker" else []
    for sender in dict.fromkeys(relatives + others):
        for sent in sender.journal.events(events.SignalSent):
            is_fatal = process.status in (None, 0, -sent.signal)
            if sent.pid in targets and process.started - 1 <= sent.time <= process.last_seen + 0.1 and is_fatal:
                return Sender(sender, sent)
    return None


def is_job_wide(worker: Process, trainer: Process) -> bool:
    return worker.status == trainer.status and -(worker.status or 0) in _ENDING_SIGNALS


def fatal_signal(process: Process) -> int | None:
    if process.fatal and process.status != 0:
        named = (number for name, number in _CRASHES.items() if process.fatal.reason.startswith(name))
        return next(named, -(process.status or -Signal.SIGABRT))
    return -process.status if process.status and process.status < 0 else None


def explain(process: Process) -> Finding | None:
    number = fatal_signal(process)
    if number is None:
        return None
    if number == Signal.SIGBUS and (full := resources.shm_bus_error(process)):
        return full
    if number in _MEANINGS:
        return _native_crash(process, number)
    sender = sender_of(process)
    if number == Signal.SIGKILL and not sender and (killed := _kernel_kill(process)):
        return killed
    return _external_signal(process, number, sender)


def _native_crash(process: Process, number: int) -> Finding:
    stack, sample, loader = process.fatal.stack if process.fatal else [], process.sample_in_flight, process.loader
    evidence = [_MEANINGS[Signal(number)]]
    if stack and not is_users(stack[0].file):
        evidence.append(f"The innermost Python call was {words.library_call(stack[0])}")
    fix = "Check the arguments of the native call at this line, and the version of its library."
    if sample is not None:
        fix = (
            f"Load dataset[{sample}] alone to reproduce it, then repair or skip that sample, "
            "or check what this line passes on."
        )
    if number == Signal.SIGBUS:
        shrunk, mapped = _mapped_files(process)
        evidence += shrunk or ([f"It had mapped {words.listed(mapped)}"] if mapped else [])
        if shrunk or mapped:
            fix = "Never rewrite a file in place while it is mapped: write a new file, and rename it over the old one."
    is_loading = process.role == "worker" or process.journal.since(records.FETCH_SINCE)
    places = in_stack("crashed here", stack) or at("dataset", loader.dataset_site if loader and is_loading else None)
    return Finding(
        "native-crash",
        f"{process.name} got {words.signal_name(number)} while {activity(process).text}",
        fix,
        process,
        process.last_seen,
        evidence=evidence,
        places=places + loader_places(process),
        batch=process.batch_in_flight,
        sample=sample,
    )


def _mapped_files(process: Process) -> tuple[list[str], list[str]]:
    trainer = process.parent if process.role == "worker" else None
    failures = trainer.failures[-2:] if trainer else []
    shrunk = [text for failure in failures if failure.resources for text in failure.resources.shrunk_files]
    relatives = trainer.workers if trainer else []
    mapped = [path for each in relatives for event in each.journal.events(events.MappedFiles) for path in event.paths]
    return list(dict.fromkeys(shrunk)), list(dict.fromkeys(mapped))


def _kills_around(process: Process) -> tuple[list[records.NodeSample], int, int]:
    """Samples from just before to just after its death, and how many kills the cgroup and the machine counted."""
    samples = process.node.records(records.NodeSample)
    # A death is seen a little after the kernel counts it: freeing a large process takes seconds.
    before = [each for each in samples if each.time < process.last_seen - 5][-1:] or samples[:1]
    window = [each for each in samples if before and before[0].time <= each.time < process.last_seen + 5]
    if not window:
        return [], 0, 0
    return window, window[-1].cgroup_kills - window[0].cgroup_kills, window[-1].machine_kills - window[0].machine_kills


def _kernel_kill(process: Process) -> Finding | None:
    window, in_cgroup, on_machine = _kills_around(process)
    # Where the job's cgroup counts kills, one that it did not count was somebody else's.
    if in_cgroup <= 0 and (on_machine <= 0 or window[-1].cgroup_kills >= 0):
        return None
    peak = max(window, key=lambda each: each.memory_used)
    evidence = [
        f"The {'cgroup' if in_cgroup > 0 else 'machine'}'s oom_kill counter "
        f"rose by {max(in_cgroup, on_machine)} as it died",
        f"The limit is {words.size(peak.memory_limit)}; {words.size(peak.memory_used)} was in use at the last sample",
        f"It last held {words.size(process.samples[-1].rss)}" if process.samples else "",
    ]
    loader = process.loader
    return Finding(
        "out-of-memory",
        f"the kernel killed {process.name} for lack of memory while it was {activity(process).text}",
        "Raise the memory limit, or hold less: fewer workers, a smaller prefetch_factor or batch, no growing caches.",
        process,
        process.last_seen,
        confidence=PROVEN if in_cgroup > 0 else LIKELY,
        evidence=evidence,
        places=at("dataset", loader.dataset_site if loader and process.role == "worker" else None)
        + loader_places(process),
        batch=process.batch_in_flight,
        sample=process.sample_in_flight,
    )


def _fix_for(number: int) -> str:
    return _SIGNAL_FIXES.get(number, f"Find who sends {words.signal_name(number)}, or handle it in the program.")


def _external_signal(process: Process, number: int, sender: Sender | None) -> Finding:
    evidence, fix = [], _fix_for(number)
    if sender:
        evidence.append(f"{'It' if sender.process is process else sender.process.name} sent the signal itself")
        fix = fix if sender.is_cleanup else "The program sends this signal: check the line that does."
    elif number == Signal.SIGKILL:
        window = _kills_around(process)[0]
        is_counted = bool(window) and max(window[-1].cgroup_kills, window[-1].machine_kills) >= 0
        evidence.append(
            "The kernel counted no out-of-memory kill for this job, and SIGKILL does not show its sender"
            if is_counted
            else "No out-of-memory counter could be read, so the kernel cannot be ruled out: see `dmesg`"
        )
    return Finding(
        "external-signal",
        f"{process.name} got {words.signal_name(number)}{'' if sender else ' from outside'} "
        f"while {activity(process).text}",
        fix,
        process,
        sender.sent.time if sender else process.last_seen,
        evidence=evidence,
        places=(in_stack("sent from here", sender.sent.stack) if sender else []) + loader_places(process),
        batch=process.batch_in_flight,
    )


def interrupted(process: Process, failure: events.Failure) -> Finding | None:
    if "KeyboardInterrupt" not in failure.types:
        return None
    summary = f"{process.name} was interrupted by SIGINT (Ctrl-C)"
    places = in_stack("interrupted here", failure.stack)
    return Finding(
        "external-signal", summary, _fix_for(Signal.SIGINT), process, failure.time, places=places, batch=failure.batch
    )


def job_signal(run: Run, launchers: list[Process], since: float) -> list[Finding]:
    """A signal to the whole job, as its supervisor or its launcher received it."""
    received = []
    for node in run.nodes:
        for journal in node.supervisors:
            end = journal.last(events.Ended)
            fatal = (*_ENDING_SIGNALS, -(end.status or 0) if end else 0)
            # The job may have outlived earlier ones.
            recent = [
                each for each in journal.events(events.SignalReceived) if each.signal in fatal and each.time >= since
            ]
            received += [(each, node) for each in recent if not _trained_after(run, each.time + 30)][:1]
    for launcher in launchers:
        if (
            (failure := launcher.uncaught)
            and failure.type == "SignalException"
            and failure.message[-2:].strip().isdecimal()
        ):
            sent = [each.time for each in launcher.journal.events(events.SignalSent) if each.time >= since]
            received.append(
                (events.SignalReceived(min([failure.time, *sent]), int(failure.message[-2:]), 0, ""), launcher.node)
            )
    if not received:
        return []
    first, node = min(received, key=lambda each: each[0].time)
    trainer = next((each for each in reversed(run.trainers) if each.node is node), None)
    source = f"from {first.sender_name or 'a process'} (pid {first.sender})" if first.sender else "from outside"
    failure = trainer.uncaught if trainer else None
    places = in_stack("interrupted here", failure.stack) if failure and failure.type == "KeyboardInterrupt" else []
    finding = Finding(
        "external-signal",
        f"the job got {words.signal_name(first.signal)} "
        + ("(Ctrl-C)" if first[1:3] == (Signal.SIGINT, 0) else source),
        _fix_for(first.signal),
        trainer,
        first.time - 0.5,  # its processes may have got theirs a moment before
        evidence=[f"{trainer.name} was {activity(trainer).text}"] if trainer and not failure else [],
        places=places + (loader_places(trainer) if trainer else []),
        batch=trainer.batch_in_flight if trainer else None,
        blames_rank=False,
    )
    if run.hang and first.time >= run.hang.time:
        finding.time = first.time
    # torchrun stops the other ranks when one fails, and under `torchrun -m dltrace` that reaches their supervisors.
    if len(node.supervisors) > 1:
        finding.time += 1
    return [finding]


def _trained_after(run: Run, moment: float) -> bool:
    return any((trainer.journal.since(records.PROGRESS_SINCE) or 0) > moment for trainer in run.trainers)
