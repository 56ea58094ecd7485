"""`straggler`: one rank for which the others wait in every step."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from dltrace.analysis import words
from dltrace.analysis.findings import LIKELY, WARNING, Finding, at
from dltrace.analysis.profile import recent_window
from dltrace.analysis.rules.input_bound import hot_lines, input_bound
from dltrace.analysis.run import Run
from dltrace.analysis.timeline import Process
from dltrace.journal import events, records


def straggler_or_input_bound(run: Run) -> Iterator[Finding]:
    """A rank whose data alone is slow has both faults, and the first says more."""
    found = _straggler(run.last_attempt)
    yield from [found] if found else input_bound(run.last_attempt)


def _straggler(trainers: list[Process]) -> Finding | None:
    """In each step, the rank that comes last waits least for the others."""
    ranked = [each for each in trainers if each.rank is not None and each.journal.written(records.Collective) >= 10]
    if len(ranked) < 2:
        return None
    window = recent_window(len(ranked))
    timed = {trainer: trainer.journal.tail(records.Phases, window) for trainer in ranked}
    # On a GPU the host waits for other ranks wherever it next synchronises, so only data waits are surely its own.
    on_gpu = any(trainer.journal.events(events.CudaDevice) for trainer in ranked[:1])
    own, waits, totals = {}, {}, []
    for trainer, phases in timed.items():
        phases = [each for each in phases if each.backward or each.collective]
        if len(phases) < 8:
            return None
        waits[trainer] = _typical([each.wait for each in phases])
        own[trainer] = (
            waits[trainer] if on_gpu else _typical([each.total - each.backward - each.collective for each in phases])
        )
        totals.append(_typical([each.total for each in phases]))
    slow = max(own, key=lambda trainer: own[trainer])
    others = [trainer for trainer in ranked if trainer is not slow]
    usual, step = statistics.median(own[each] for each in others), statistics.median(totals)
    late, steps = own[slow] - usual, slow.journal.count(records.STEPS)
    if late < max(0.3 * step, 0.008) or own[slow] < 2 * usual or late * steps < 1:
        return None
    in_data = waits[slow] - statistics.median(waits[each] for each in others) > late / 2
    loader = slow.loaders.get(statistics.mode(each.loader for each in timed[slow]))
    evidence, places = hot_lines(slow, loader) if in_data and loader else ([], [])
    return Finding(
        "straggler",
        f"{slow.name} holds the other ranks up by {words.duration(late)} in each step of {words.duration(step)}",
        "Balance the samples between ranks by their cost, and check that rank's storage and workers."
        if in_data
        else "Look for work that only this rank does, such as logging, and check its host for a busy CPU.",
        slow,
        slow.last_seen,
        WARNING,
        LIKELY,
        evidence=[
            f"It spends {words.duration(own[slow])} of a step "
            f"{'waiting for data' if on_gpu else 'on its own'}, and the others {words.duration(usual)}",
            f"The difference is {'in loading data' if in_data else 'in its own code, not in loading data'}, "
            f"on {slow.node.name}",
            *evidence,
        ],
        places=places + at("iterated here", slow.epoch.start.site if slow.epoch else None),
    )


def _typical(values: list[float]) -> float:
    """A mean without the longest tenth, such as checkpoints. Not a median: with workers, waits come in bursts."""
    ordered = sorted(values)
    return statistics.fmean(ordered[: len(ordered) - max(2, len(ordered) // 10)])
