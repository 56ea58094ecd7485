"""Ranks that diverge: `collective-mismatch`, `uneven-inputs` and `skipped-backward`."""

from __future__ import annotations

from collections.abc import Iterator

from dltrace.analysis import collectives, words
from dltrace.analysis.collectives import Entry, Side, Split
from dltrace.analysis.findings import WARNING, Finding, at, in_stack
from dltrace.analysis.rules import deadlocks, gradients
from dltrace.analysis.timeline import Epoch, Process, Run
from dltrace.journal import events, records

_HEALTHY_BUDGET = 10_000  # records read for a run that ended well, whose exit waits for this


def divergence(trainers: list[Process]) -> Finding | None:
    if found := gradients.unused_parameters(trainers):
        return found
    if any(trainer.journal.events(events.JoinUsed) for trainer in trainers[:1]):
        return None
    sides = collectives.sides(trainers)
    splits = list(collectives.splits(sides))
    # A call that one side has not made yet proves nothing, unless that side can no longer make it.
    final = [split for split in splits if all(split.clash) or (any(split.clash) and _is_final(split, sides))]
    if final:
        return _explain(min(final, key=lambda split: (not all(split.clash), split.time)))
    return deadlocks.circular_wait(sides) or deadlocks.unnamed_counts(sides)


def silent_mismatch(run: Run) -> Iterator[Finding]:
    """A backend may let tensors of different sizes through, and fill only part of the larger."""
    trainers = run.attempts[-1] if run.attempts and run.outcome == "ok" else []
    if not any(trainer.journal.events(events.JoinUsed) for trainer in trainers[:1]):
        for split in collectives.splits(collectives.sides(trainers, _HEALTHY_BUDGET)):
            ours, theirs = split.clash
            if ours and theirs and ours.call.site == theirs.call.site and ours.call.operation == theirs.call.operation:
                found = _mismatch(split._replace(origin=split.clash))
                found.severity = WARNING
                yield found


def _is_final(split: Split, sides: list[Side]) -> bool:
    behind, ahead = split.sides if split.clash[0] is None else split.sides[::-1]
    ended = behind.first.journal.last(events.Ended)
    has_left = behind.first.status == 0 or (
        ended is not None and not behind.first.uncaught and not behind.first.journal.events(events.ExitCall)
    )
    return has_left or (ahead in deadlocks.awaited_by(behind, sides) and behind in deadlocks.awaited_by(ahead, sides))


def _pairs(split: Split) -> Iterator[tuple[Side, Entry, Side]]:
    """Each side with its call at the origin, and the other side. The earlier call comes first."""
    present = [(split.sides[n], entry, split.sides[1 - n]) for n, entry in enumerate(split.origin) if entry]
    yield from sorted(present, key=lambda each: each[1].position)


def _same_epoch(entry: Entry, caller: Side, other: Side) -> tuple[Epoch, Epoch] | None:
    ours = caller.first.epochs.get(entry.record.epoch)
    if ours is None:
        return None
    alike = (
        each
        for each in other.first.epochs.values()
        if (each.sites, each.start.number) == (ours.sites, ours.start.number)
    )
    theirs = next(alike, None)
    return (ours, theirs) if theirs else None


def _ran_backward(epoch: Epoch, batch: int) -> bool | None:
    """Whether a backward pass came between that batch and the next; None if the batch is not in the record."""
    steps = {step.batch: step for step in epoch.steps}
    if batch not in steps:
        return None
    end = epoch.end.backwards if epoch.end else epoch.trainer.journal.count(records.BACKWARDS)
    return (steps[batch + 1].backwards if batch + 1 in steps else end) > steps[batch].backwards


def _clash(split: Split) -> list[str]:
    said = [
        f"{side.name} called {words.call(entry.call)}{entry.where}" if entry else f"{side.name} never made that call"
        for side, entry in sorted(zip(split.sides, split.clash, strict=True), key=lambda each: each[1] is None)
    ]
    number = next((entry.record.number for entry in split.clash if entry), 0)
    later = number - next((entry.record.number for entry in split.origin if entry), number)
    drift = (
        f"The ranks' calls then paired up wrongly, unnoticed, for {words.count(later, 'collective')}" if later else ""
    )
    return [drift, f"As collective {number} of their group, {said[0]}, but {said[1]}"]


def _explain(split: Split) -> Finding:
    handled = [(side, each) for side in split.sides for each in side.first.failures[-1:] if each.where == "handled"]
    for side, failure in handled:
        if any(entry and abs(entry.record.time - failure.time) < 0.1 for entry in split.clash):
            return Finding(
                "exception",
                f"{side.first.name} raised {words.error(failure)}",
                "Fix that error. Keep collectives out of `finally` and `except` blocks, where they hide it.",
                side.first,
                failure.time,
                evidence=[
                    "It entered a collective while handling the error, which the other ranks did not expect",
                    *_clash(split),
                ],
                places=in_stack("raised here", failure.stack),
            )
    for caller, entry, other in _pairs(split):
        batch, epochs = entry.position[1], _same_epoch(entry, caller, other)
        if epochs is None or (epochs[0].end and epochs[0].end.time <= entry.record.time):
            continue
        ours, theirs = epochs
        skipped = _ran_backward(ours, batch) and _ran_backward(theirs, batch) is False
        if skipped and (theirs.batches > batch + 1 or theirs.end):
            return _skipped_backward(split, entry, other, theirs)
        if theirs.end and theirs.batches <= batch:
            return _uneven_inputs(split, caller, ours, other, theirs)
    return _mismatch(split)


def _skipped_backward(split: Split, entry: Entry, skipper: Side, epoch: Epoch) -> Finding:
    return Finding(
        "skipped-backward",
        f"{skipper.name} skipped the backward pass of batch {entry.position[1]}, which the other ranks ran",
        "Decide together whether to skip a step (all_reduce a flag), "
        "or run backward on every rank with the loss multiplied by zero.",
        skipper.first,
        split.time,
        evidence=[
            f"It received that batch in epoch {epoch.start.number}, and went on without calling backward()",
            *_clash(split),
        ],
        places=at("not reached", entry.call.site) + at("iterated here", epoch.start.site),
        batch=entry.position[1],
    )


def _uneven_inputs(split: Split, longer: Side, ours: Epoch, shorter: Side, theirs: Epoch) -> Finding:
    ran_out = theirs.end is not None and theirs.end.reason == "exhausted"
    return Finding(
        "uneven-inputs",
        f"{shorter.name} {'ran out of data' if ran_out else 'left its loop'} after "
        f"{words.count(theirs.batches, 'batch')}, while {longer.name} had more",
        "Give every rank the same number of batches (drop or repeat the remainder), "
        "or wrap the loop in `with model.join():`."
        if ran_out
        else "Decide together when to leave the loop: all_reduce the flag that stops it.",
        shorter.first,
        split.time,
        evidence=[
            f"In epoch {ours.start.number}, {longer.name} got {'' if ours.end else 'at least '}{ours.batches}",
            *_clash(split),
        ],
        places=at("iterated here", theirs.start.site) + at("loader made here", theirs.loader and theirs.loader.site),
        batch=theirs.batches,
    )


def _uses(side: Side, entry: Entry) -> int:
    """How often a side made this call before the ranks parted."""
    earlier = (each for each in side.entries if each.record.number < entry.record.number)
    return sum((each.call.site, each.signature) == (entry.call.site, entry.signature) for each in earlier)


def _mismatch(split: Split) -> Finding:
    (caller, entry, other), *rest = _pairs(split)
    counterpart = rest[0][1] if rest else None
    if counterpart and counterpart.position == entry.position and _is_more_telling(counterpart, other, entry, caller):
        caller, entry, other, counterpart = other, counterpart, caller, entry
    is_same_call = bool(
        counterpart and counterpart.position == entry.position and counterpart.call.operation == entry.call.operation
    )
    sizes = len(caller.members), len(other.members)
    # On a tie: a call that the other side never makes is one too many, and one that it usually makes was left out.
    culprit = (
        (caller if sizes[0] < sizes[1] else other) if sizes[0] != sizes[1] else other if _uses(other, entry) else caller
    )
    fix = "Call it on every rank or on none: a condition around a collective must be the same everywhere."
    if counterpart and is_same_call:
        summary = (
            f"{caller.name} called {words.call(entry.call)}, but {other.name} called {words.call(counterpart.call)}"
        )
        fix = (
            "Give the tensors one shape and type on every rank: exchange their sizes and pad them, "
            "or use all_gather_object."
        )
        if counterpart.call.peer != entry.call.peer:
            fix = "Pass the same root rank everywhere."
    elif culprit is caller:
        summary = f"{caller.name} called {words.call(entry.call)}{entry.where}, and {other.name} did not"
    else:
        summary = f"{other.name} skipped the {words.call(entry.call)} that {caller.name} called{entry.where}"
    if entry.call.metric:
        fix = (
            f"{entry.call.metric}.compute() syncs all ranks. Call it on every rank and print on one, "
            "or pass sync_on_compute=False."
        )
    places = at(f"{caller.name} called here", entry.call.site)
    places += [
        place
        for side, each in zip(split.sides, split.clash, strict=True)
        if each
        for place in at(f"{side.name} called here", each.call.site)
    ]
    is_tie = is_same_call and sizes[0] == sizes[1] and not _uses(caller, counterpart or entry)
    return Finding(
        "collective-mismatch",
        summary,
        fix,
        culprit.first,
        split.time,
        evidence=_clash(split),
        places=places,
        batch=entry.position[1] if entry.position[1] >= 0 else None,
        blames_rank=not is_tie,
    )


def _is_more_telling(entry: Entry, side: Side, rival: Entry, rival_side: Side) -> bool:
    """Of two calls after the same batch, the one that is out of place: a new one, a metric's, or the earlier line."""

    def rank(each: Entry, owner: Side) -> tuple[bool, bool, int]:
        return bool(_uses(owner, each)), not each.call.metric, each.call.site.line if each.call.site else 0

    return rank(entry, side) < rank(rival, rival_side)
