"""Ranks that diverge: `collective-mismatch`, `uneven-inputs`, `skipped-backward` and `unused-parameters`."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from dltrace.analysis import collectives, words
from dltrace.analysis.collectives import Entry, Side, Split
from dltrace.analysis.findings import LIKELY, PROVEN, WARNING, Finding, at, in_stack
from dltrace.analysis.timeline import Epoch, Process, Run
from dltrace.journal import events, records

_HEALTHY_BUDGET = 10_000  # records read for a run that ended well, whose exit waits for this


def divergence(trainers: list[Process]) -> Finding | None:
    if found := _unused_parameters(trainers):
        return found
    if any(trainer.journal.events(events.JoinUsed) for trainer in trainers[:1]):
        return None
    sides = collectives.sides(trainers)
    splits = list(collectives.splits(sides))
    # A call that one side has not made yet proves nothing, unless that side can no longer make it.
    final = [split for split in splits if all(split.clash) or (any(split.clash) and _is_final(split, sides))]
    if final:
        return _explain(min(final, key=lambda split: (not all(split.clash), _time(split))))
    return _deadlock(sides) or _unnamed(sides)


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


def _time(split: Split) -> float:
    return max(entry.record.time for entry in split.clash if entry) if any(split.clash) else 0.0


def _who(side: Side) -> str:
    return words.ranks(each.rank for each in side.members)


def _where(entry: Entry) -> str:
    return (f" at {entry.call.site}" if entry.call.site else "") + (
        f" after batch {entry.position[1]}" if entry.position[1] >= 0 else ""
    )


def _is_final(split: Split, sides: list[Side]) -> bool:
    behind, ahead = split.sides if split.clash[0] is None else split.sides[::-1]
    ended = behind.first.journal.last(events.Ended)
    has_left = behind.first.status == 0 or (
        ended is not None and not behind.first.uncaught and not behind.first.journal.events(events.ExitCall)
    )
    return has_left or (ahead in _awaited_by(behind, sides) and behind in _awaited_by(ahead, sides))


def _awaited_by(side: Side, sides: list[Side]) -> list[Side]:
    """Those that have not made the call in which `side` is blocked."""
    entry = side.awaited
    if entry is None:
        return []
    if entry.call.operation not in records.POINT_TO_POINT:
        group = side.group_key(entry.call.group)
        return [
            each for each in sides if each.count(group) < entry.record.number and group and each.belongs_to(group, side)
        ]
    answer = ("recv" if entry.call.operation == "send" else "send", side.first.rank)
    peers = [each for each in sides if any(member.rank == entry.call.peer for member in each.members)]
    return [
        peer
        for peer in peers
        if not any(each.call.operation == "recv" and each.call.peer is None for each in peer.entries)
        if max((e.record.number for e in peer.entries if (e.call.operation, e.call.peer) == answer), default=0)
        < entry.record.number
    ]


def _deadlock(sides: list[Side]) -> Finding | None:
    """Ranks that wait for each other in a circle, as two sends or two receives do."""
    waits = {side: _awaited_by(side, sides) for side in sides[:64]}
    for start in waits:
        path = [start]
        while (
            following := next((each for each in waits.get(path[-1], ()) if waits.get(each)), None)
        ) and following not in path:
            path.append(following)
        if following is start and len(path) > 1:
            entries = [(side, side.awaited) for side in path if side.awaited]
            return Finding(
                "collective-mismatch",
                f"{words.ranks(member.rank for side in path for member in side.members)} "
                "wait for each other in different calls",
                "Order the calls so that each send meets its recv, "
                "and every rank enters shared groups in the same order.",
                path[0].first,
                max(entry.record.time for _, entry in entries),
                evidence=[f"{_who(side)} waits in {words.call(entry.call)}{_where(entry)}" for side, entry in entries],
                places=[place for side, entry in entries for place in at(f"{_who(side)} waits here", entry.call.site)],
                blames_rank=False,
            )
    return None


def _unnamed(sides: list[Side]) -> Finding | None:
    """Compiled and functional collectives are only counted, and a rank that waits in one has not counted it yet."""
    counts: list[collections.Counter[tuple[int, int]]] = [collections.Counter() for _ in sides[:2]]
    for side, counter in zip(sides, counts, strict=False):
        for entry in (each for each in side.entries if each.call.operation == records.UNNAMED):
            counter[entry.position] += entry.record.size
    if len(counts) < 2 or not any(counts) or sum(counts[0].values()) == sum(counts[1].values()):
        return None
    if not all(side.first.status == 0 or side.awaited for side in sides[:2]):
        return None
    totals = [words.count(sum(counter.values()), "collective") for counter in counts]
    return Finding(
        "collective-mismatch",
        "ranks ran different numbers of compiled or functional collectives",
        "Make every rank call the compiled or sharded code equally often.",
        sides[1].first,
        sides[1].first.last_seen,
        confidence=LIKELY,
        evidence=[f"{_who(side)} ran {total}" for side, total in zip(sides, totals, strict=False)],
        blames_rank=len(sides[0].members) > len(sides[1].members),
    )


def _unused_parameters(trainers: list[Process]) -> Finding | None:
    found = []
    for trainer in trainers:
        for event in trainer.journal.events(events.Unreduced)[-1:]:
            # DDP raises in the next forward pass. If more reductions followed, the program recovered.
            later = (each for each in trainer.journal.tail(records.Collective, 100) if each.time > event.time)
            calls = (trainer.calls.get(each.call) for each in later)
            if not any(call and call.operation == records.GRADIENT_REDUCTION for call in calls):
                found.append((not event.is_certain, trainer, event))
    if not found:
        return None
    _, trainer, event = min(found, key=lambda each: (each[0], each[2].epoch, each[2].batch))
    affected = {each.rank for _, each, _ in found}
    is_everywhere = len(affected) == len(trainers) > 1
    return Finding(
        "unused-parameters",
        f"On {'every rank' if is_everywhere else trainer.name}, "
        f"{words.listed(event.parameters, 4)} of {event.model} got no gradient",
        "Use every parameter in every step, freeze those that are never used, "
        "or pass find_unused_parameters=True to DDP.",
        trainer,
        event.time,
        confidence=PROVEN if event.is_certain else LIKELY,
        evidence=[
            f"That was in the backward pass of batch {event.batch}" if event.batch >= 0 else "",
            "DistributedDataParallel reduces gradients only once all have come, so the other ranks wait in vain",
        ],
        places=at("forward", event.forward_site) + at("noticed here", event.site),
        batch=event.batch if event.batch >= 0 else None,
        blames_rank=not is_everywhere,
    )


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
        f"{_who(side)} called {words.call(entry.call)}{_where(entry)}"
        if entry
        else f"{_who(side)} never made that call"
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
        f"{_who(skipper)} skipped the backward pass of batch {entry.position[1]}, which the other ranks ran",
        "Decide together whether to skip a step (all_reduce a flag), "
        "or run backward on every rank with the loss multiplied by zero.",
        skipper.first,
        _time(split),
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
        f"{_who(shorter)} {'ran out of data' if ran_out else 'left its loop'} after "
        f"{words.count(theirs.batches, 'batch')}, while {_who(longer)} had more",
        "Give every rank the same number of batches (drop or repeat the remainder), "
        "or wrap the loop in `with model.join():`."
        if ran_out
        else "Decide together when to leave the loop: all_reduce the flag that stops it.",
        shorter.first,
        _time(split),
        evidence=[
            f"In epoch {ours.start.number}, {_who(longer)} got {'' if ours.end else 'at least '}{ours.batches}",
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
            f"{_who(caller)} called {words.call(entry.call)}, but {_who(other)} called {words.call(counterpart.call)}"
        )
        fix = (
            "Give the tensors one shape and type on every rank: exchange their sizes and pad them, "
            "or use all_gather_object."
        )
        if counterpart.call.peer != entry.call.peer:
            fix = "Pass the same root rank everywhere."
    elif culprit is caller:
        summary = f"{_who(caller)} called {words.call(entry.call)}{_where(entry)}, and {_who(other)} did not"
    else:
        summary = f"{_who(other)} skipped the {words.call(entry.call)} that {_who(caller)} called{_where(entry)}"
    if entry.call.metric:
        fix = (
            f"{entry.call.metric}.compute() syncs all ranks. Call it on every rank and print on one, "
            "or pass sync_on_compute=False."
        )
    places = at(f"{_who(caller)} called here", entry.call.site)
    places += [
        place
        for side, each in zip(split.sides, split.clash, strict=True)
        if each
        for place in at(f"{_who(side)} called here", each.call.site)
    ]
    is_tie = is_same_call and sizes[0] == sizes[1] and not _uses(caller, counterpart or entry)
    return Finding(
        "collective-mismatch",
        summary,
        fix,
        culprit.first,
        _time(split),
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
