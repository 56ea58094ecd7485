"""The forks, metric syncs and collectives just before a failure."""

from __future__ import annotations

import collections
import itertools

from dltrace.analysis import words
from dltrace.analysis.findings import Finding, Moment
from dltrace.analysis.timeline import Process
from dltrace.journal import events, records

_EACH = 2


def leading_to(finding: Finding) -> list[Moment]:
    process = finding.process
    trainer = process.parent if process and process.role == "worker" else process
    if trainer is None:
        return []
    kinds = (forks(trainer), syncs(trainer), _collectives(trainer))
    # The forks of one epoch go on after its first worker has died.
    recent = [moment for kind in kinds for moment in [each for each in kind if each.time <= finding.time][-_EACH:]]
    return sorted(recent, key=lambda moment: moment.time)


def forks(trainer: Process) -> list[Moment]:
    found = []
    for (epoch_id, site), group in itertools.groupby(trainer.journal.events(events.Fork), lambda f: (f.epoch, f.site)):
        first, *rest = group
        epoch = trainer.epochs.get(epoch_id or 0)
        text = f"{words.loader(epoch.loader)} forked {words.count(len(rest) + 1, 'worker')}" if epoch else "forked"
        threads = [thread.name for thread in first.threads]
        state = (["CUDA initialised"] if first.cuda else []) + (
            [f"{words.listed(threads, 2)} running"] if threads else []
        )
        found.append(Moment(first.time, "fork", text + (f", with {' and '.join(state)}" if state else ""), site))
    return found


def syncs(trainer: Process) -> list[Moment]:
    calls = {(call.time, call.method): call for call in trainer.journal.events(events.MetricCall)}  # an end replaces
    found, covered_until = [], 0.0
    for call in sorted(calls.values(), key=lambda call: call.time):
        if call.time < covered_until:  # the sync inside a compute
            continue
        covered_until = float("inf") if call.seconds is None else call.time + call.seconds
        counts = collections.Counter(call.collectives)
        how = f" synced with {words.listed(f'{n} {name}' for name, n in counts.items())}" if counts else " ran"
        text = f"{call.metric}.{call.method}()" + (" began" if call.seconds is None else how)
        found.append(Moment(call.time, "sync", text, call.site))
    return found


def _collectives(trainer: Process) -> list[Moment]:
    found = []
    for number, group in itertools.groupby(trainer.journal.tail(records.Collective, 200), lambda each: each.call):
        *earlier, last = group
        if call := trainer.calls.get(number):
            text = (
                words.count(last.size, "unnamed collective") if call.operation == records.UNNAMED else words.call(call)
            )
            repeats = 1 + sum(each[-2:] == last[-2:] for each in earlier)  # within that batch
            text += f", {repeats} times" if repeats > 1 else ""
            found.append(
                Moment(
                    last.time, "collective", text + (f", at batch {last.batch}" if last.batch >= 0 else ""), call.site
                )
            )
    return found
