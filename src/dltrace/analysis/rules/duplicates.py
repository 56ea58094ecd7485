"""`duplicate-data` and `duplicate-rng`: workers or ranks that do the same work."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator

from dltrace.analysis import words
from dltrace.analysis.findings import LIKELY, PROVEN, WARNING, Finding, at, loader_places
from dltrace.analysis.timeline import Epoch, Process, Run
from dltrace.journal import events, records

_ENOUGH = 8


def _first_epochs(trainer: Process) -> list[Epoch]:
    return [epoch for epoch in trainer.epochs.values() if epoch.start.number == 0 and epoch.loader]


def _workers_of(epoch: Epoch) -> list[Process]:
    return [each for each in epoch.trainer.workers if each.spawn and each.spawn.epoch == epoch.start.id]


def _checksums(process: Process, epoch: Epoch) -> list[int]:
    end = epoch.end.time if epoch.end and process.role != "worker" else float("inf")
    pieces = [each for each in process.journal.events(events.FirstSamples) if each.loader is None]
    return [value for piece in pieces if epoch.start.time <= piece.time <= end for value in piece.values]


def _overlap(first: list[int], second: list[int]) -> int:
    """How many samples both have, if that is far more than the data's own repeats would explain."""
    common = len(set(first) & set(second))
    repeats = len(first) - len(set(first)) + len(second) - len(set(second))
    length = min(len(first), len(second))
    is_same_order = first[:length] == second[:length] and common >= min(_ENOUGH, length) >= 4
    # A counter modulo a few classes gives each shard the same sequence, without any of them being a copy.
    return common if (common >= _ENOUGH and common > 10 * repeats) or (is_same_order and repeats <= length) else 0


def duplicate_data(run: Run) -> Iterator[Finding]:
    for trainer in run.trainers:
        for epoch in _first_epochs(trainer):
            workers = _workers_of(epoch)[:2] if epoch.loader and epoch.loader.iterable else []
            if len(workers) == 2 and (common := _overlap(*(_checksums(each, epoch) for each in workers))):
                yield _unsharded(
                    epoch, workers[1], f"Workers 0 and 1 yielded {common} identical samples among their first"
                )
    for trainers in run.attempts[-1:]:
        replicas = _replicas(trainers)
        for ours, theirs in zip(*map(_first_epochs, replicas), strict=False):
            if found := _across_ranks(ours, theirs):
                yield found


def _unsharded(epoch: Epoch, worker: Process, evidence: str) -> Finding:
    assert epoch.loader
    return Finding(
        "duplicate-data",
        f"{epoch.loader.dataset} is not sharded, so its {epoch.loader.workers} workers all yield the same samples",
        "In __iter__, call torch.utils.data.get_worker_info() and yield only the "
        "share of worker `info.id` of `info.num_workers`.",
        worker,
        worker.started,
        WARNING,
        evidence=[evidence, "Each worker runs the whole __iter__ of an iterable dataset"],
        places=at("dataset", epoch.loader.dataset_site) + loader_places(worker),
        blames_rank=False,
    )


def _replicas(trainers: list[Process]) -> list[Process]:
    """Two ranks that average gradients. Ranks that split one model are meant to see the same data."""
    by_rank = {trainer.rank: trainer for trainer in trainers if trainer.rank is not None}
    for trainer in list(by_rank.values())[:1]:
        for call in trainer.calls.values():
            group = trainer.groups.get(call.group)
            is_fully_sharded = call.operation == "reduce_scatter" and group and not group.ranks
            if group and (call.operation == records.GRADIENT_REDUCTION or is_fully_sharded):
                other = next(
                    (rank for rank in group.ranks or by_rank if rank != trainer.rank and rank in by_rank), None
                )
                return [] if other is None else [trainer, by_rank[other]]
    return []


def _trains(epoch: Epoch) -> bool:
    """Validation on the same data is only wasteful."""
    if epoch.end and not epoch.steps:  # the ring has moved on, but later epochs of the loader tell as well
        later = [
            each for each in epoch.trainer.epochs.values() if each.start.loader == epoch.start.loader and each.steps
        ]
        return bool(later) and _trains(later[-1])
    return len(epoch.steps) > 1 and epoch.steps[-1].backwards > epoch.steps[0].backwards


def _across_ranks(ours: Epoch, theirs: Epoch) -> Finding | None:
    loader, other = ours.loader, theirs.loader
    if not (loader and other and loader.site == other.site):
        return None
    fix = "Pass sampler=DistributedSampler(dataset), and call sampler.set_epoch(epoch) in each epoch."
    confidence, evidence = PROVEN, ""
    if loader.iterable:
        first, second = (
            [v for each in _workers_of(e) or [e.trainer] for v in _checksums(each, e)] for e in (ours, theirs)
        )
        if common := _overlap(first, second):
            evidence = f"They yielded {common} identical samples among their first"
        fix = (
            "In __iter__, yield only the share of this rank, "
            "as given by torch.distributed.get_rank() and get_world_size()."
        )
    elif loader.fingerprint and loader.fingerprint == other.fingerprint and loader.length == other.length:
        first, second = (
            [
                value
                for each in e.trainer.journal.events(events.FirstSamples)
                if each.loader == e.start.loader
                for value in each.values
            ]
            for e in (ours, theirs)
        )
        is_whole = all(
            loader.length and e.end and e.batches >= loader.length // (loader.batch_size or 1) > 1
            for e in (ours, theirs)
        )
        if first and first == second:
            evidence = f"Both began with indices {words.listed(first, 4)} of equal datasets"
        elif is_whole and loader.batch_size and loader.settings.get("sampler") == "RandomSampler":
            confidence, evidence = (
                LIKELY,
                f"Each went through all {loader.length:,} samples of equal datasets in one epoch",
            )
    if not (evidence and _trains(ours) and _trains(theirs)):
        return None
    return Finding(
        "duplicate-data",
        f"{words.ranks([ours.trainer.rank, theirs.trainer.rank])} train on the same samples of {loader.dataset}",
        fix,
        theirs.trainer,
        theirs.start.time,
        WARNING,
        confidence,
        evidence=[evidence, "They average their gradients, so the second rank adds cost and no data"],
        places=at("loader made here", loader.site)
        + at("iterated here", ours.start.site)
        + at("dataset", loader.dataset_site),
        blames_rank=False,
    )


def duplicate_rng(run: Run) -> Iterator[Finding]:
    for trainer in run.trainers:
        uses: dict[tuple[int, str], list[tuple[Process, events.GeneratorUse]]] = collections.defaultdict(list)
        for worker in trainer.workers:
            for use in worker.journal.events(events.GeneratorUse):
                uses[worker.spawn.epoch if worker.spawn else 0, use.holder].append((worker, use))
        for found in uses.values():
            for (_, first), (worker, second) in itertools.pairwise(found):
                share_a_start = first.states[0] == second.states[0] and first.continued and second.continued
                # An iterable that draws the same numbers everywhere and then takes its share is sharding itself.
                if (share_a_start or first.states[1:] == second.states[1:]) and not _is_sharding(worker, first, second):
                    yield _duplicate_rng(worker, second)


def _is_sharding(worker: Process, first: events.GeneratorUse, second: events.GeneratorUse) -> bool:
    is_iterable = bool(worker.loader and worker.loader.iterable)
    return is_iterable and first.states[1:] != second.states[1:]


def _duplicate_rng(worker: Process, use: events.GeneratorUse) -> Finding:
    loader, is_global = worker.loader, use.holder in ("random", "numpy.random", "torch.default_generator")
    return Finding(
        "duplicate-rng",
        f"workers draw the same random numbers from {use.holder}",
        "Seed it differently in each worker, from torch.utils.data.get_worker_info().seed, "
        "for instance in worker_init_fn.",
        worker,
        use.time,
        WARNING,
        evidence=[
            f"The {use.type} had the same state in two workers, and each of their first batches drew from it",
            "Something seeds it with one value in every worker"
            if is_global
            else "torch reseeds only the global generators in a worker, and not this copy",
        ],
        places=at("dataset", loader and loader.dataset_site) + loader_places(worker),
        blames_rank=False,
    )
