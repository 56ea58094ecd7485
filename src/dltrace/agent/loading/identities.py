"""Describes a DataLoader once, however often the program rebuilds it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from dltrace.agent.core.tracer import Part, Tracer
from dltrace.agent.peek import fingerprints, loaders, objects, stacks
from dltrace.agent.steps.epochs import Loader
from dltrace.agent.steps.loop import Loop
from dltrace.agent.steps.loops import Loops
from dltrace.journal import events
from dltrace.journal.frames import Frame, is_users

_MAX_LOADERS = 200  # past this, loaders that differ only in detail share a description
_MAX_TWINS = 4  # loaders that differ only in their dataset's content, as a meta-learner has thousands of
_ROUTE_DEPTH = 8  # calls; enough to reach past a helper function to the code that wanted the loader
# Where Lightning, accelerate and Ray copy a loader. The line to show is the one with the original's settings.
_REBUILDERS = frozenset(("_reinstantiate_wrapped_cls", "prepare_data_loader", "skip_first_batches"))


class _Origin(NamedTuple):
    site: Frame | None
    route: object  # the calls that led to its making, which tell apart the loaders of one helper function


class _Twin:
    def __init__(self, number: int) -> None:
        self.loader = Loader(number)
        self.samples: Callable[[], object] = type(None)
        self.reader: tuple[Loop, int] | None = None  # with its count of trials
        self.lacks_length = False

    def is_free_for(self, loop: Loop) -> bool:
        """Each trial, and each thread that trains, has loaders of its own. A prefetch thread may come and go."""
        if self.reader is None:
            return True
        reader, trials = self.reader
        return trials == loop.trials if reader is loop else not (reader.passes or self.loader.open_epochs)


class Identities(Part):
    def __init__(self, tracer: Tracer) -> None:
        # Not an attribute: Lightning and accelerate rebuild loaders from theirs. A forked child inherits the loaders.
        self._origins: objects.ByIdentity[_Origin] = objects.ByIdentity()
        super().__init__(tracer)

    def renew(self) -> None:
        self._twins: dict[tuple[object, ...], list[_Twin]] = {}
        self._by_id: dict[int, _Twin] = {}

    def note_making(self, loader: object) -> None:
        if self._origins.get(loader) is not None:
            return
        frames = (frame for frame in stacks.outside_frames() if "/torch/utils/data/" not in frame.f_code.co_filename)
        route = [(frame.f_code, frame.f_lineno) for frame in itertools.islice(frames, _ROUTE_DEPTH)]
        names, origins = [code.co_name for code, _ in route], set()
        if not _REBUILDERS.isdisjoint(names):
            dataset = objects.field(loader, "dataset")
            origins = {origin for other, origin in self._origins.items() if objects.field(other, "dataset") is dataset}
        # A framework's own methods say what its loader is for, from whichever line they are called.
        is_direct = not route or is_users(route[0][0].co_filename) or names[0] in ("__init__", "wrapper")
        lines = [(code.co_name, line) for code, line in route]
        made = _Origin(site := stacks.call_site(), (site, *lines) if is_direct else tuple(names[:2]))
        self._origins.set(loader, origins.pop() if len(origins) == 1 else made)

    def identify(self, loader: object) -> Loader:
        """A rebuilt loader takes the place of one with the same samples, or of one that is gone."""
        loop, dataset = self.tracer.part(Loops).local.loop, objects.field(loader, "dataset")
        site, route = self._origins.get(loader) or (None, None)
        is_iterable, settings = loaders.is_iterable(loader), loaders.settings(loader)
        length = None if is_iterable else loaders.known_length(dataset)
        name, batch_size = type(loaders.base_dataset(dataset)).__name__, loaders.batch_size(loader)
        workers = objects.integer(loader, "num_workers") or 0
        # The more loaders there are, the less it takes to count as the same.
        basics = name, batch_size, workers
        keys = (*basics, route, length, *settings.values()), (*basics, site), (name,)
        crowding = min(len(self._by_id) // _MAX_LOADERS, len(keys) - 1)
        twins = self._twins.setdefault(keys[crowding], [])
        free = twins if crowding else [twin for twin in twins if twin.is_free_for(loop)]
        owner = loaders.holder_of_samples(loader)
        fitting = [twin for wanted in (owner, None) for twin in free if twin.samples() is wanted]
        if not fitting and len(free) < (1 if crowding else _MAX_TWINS):
            twins.append(twin := _Twin(len(self._by_id) + 1))
            self._by_id[twin.loader.id], twin.lacks_length = twin, length is None and not is_iterable
            described = name, is_iterable, length, batch_size, workers, settings, site
            self._announce(events.Loader(monotonic(), twin.loader.id, *described, loaders.loading_code(loader)), loader)
        else:
            twin = fitting[0] if fitting else free[-1]
        twin.samples, twin.reader = objects.weakly(owner), (loop, loop.trials)
        return twin.loader

    def _announce(self, event: events.Loader, loader: object) -> None:
        collate_site = loaders.users_site(objects.field(loader, "collate_fn"))
        event = event._replace(collate_site=collate_site, loop=self.tracer.part(Loops).here().id)
        if self.tracer.world_size:
            event = event._replace(fingerprint=fingerprints.fingerprint(objects.field(loader, "dataset")))
        self.tracer.emit(event)

    def note_length(self, loader: Loader, iterator: object) -> None:
        """Once its sampler has given an index."""
        if (twin := self._by_id[loader.id]).lacks_length:
            twin.lacks_length = False
            if (length := loaders.sampled_length(iterator)) is not None:
                self.tracer.emit(events.DatasetLength(monotonic(), loader.id, length))
