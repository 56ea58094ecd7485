"""A DataLoader's settings, and the indices that its sampler gives, from what torch has stored or worked out already."""

from __future__ import annotations

import multiprocessing
from collections.abc import Sequence
from types import GeneratorType
from typing import Any
from zlib import crc32

from dltrace.agent.peek import batches, objects, stacks, tensors
from dltrace.agent.peek.objects import SCALARS, field, integer, is_a, torch
from dltrace.journal.cells import INDEX_CELLS
from dltrace.journal.frames import Frame, users_frame

_DATA = torch.utils.data
_SETTINGS = ("drop_last", "persistent_workers", "prefetch_factor", "pin_memory", "timeout", "in_order")
_ITERABLE = 1  # torch's `_DatasetKind`
_MOST_NESTED, _MOST_PARTS = 8, 16  # datasets within each other; parts of a key, which may be a batch of its own


def is_iterable(loader: object) -> bool:
    return integer(loader, "_dataset_kind") == _ITERABLE


def base_dataset(dataset: object) -> object:
    for _ in range(_MOST_NESTED):
        dataset = field(dataset, "dataset") if is_a(dataset, _DATA.Subset) else dataset
    return dataset


def sampler_of(loader: object) -> object:
    found = field(loader, "batch_sampler", "sampler")
    return field(loader, "sampler") if found is None else found


def holder_of_samples(loader: object) -> object:
    """What decides which samples it gives, and can be referred to weakly. Two samplers may split one dataset."""
    holder = sampler if is_a(sampler := sampler_of(loader), _DATA.SubsetRandomSampler) else field(loader, "dataset")
    return holder if type(holder).__weakrefoffset__ else loader


def batch_size(loader: object) -> int | None:
    return integer(loader, "batch_size") or integer(loader, "batch_sampler", "batch_size")


def settings(loader: object) -> dict[str, object]:
    stored = objects.attributes(loader)
    found: dict[str, object] = {name: stored[name] for name in _SETTINGS if type(stored.get(name, ...)) in SCALARS}
    parts = {name: stored.get(name) for name in ("batch_sampler", "collate_fn", "worker_init_fn")}
    parts = {"sampler": None if is_iterable(loader) else sampler_of(loader), **parts}
    found |= {name: None if part is None else objects.name_of(part) for name, part in parts.items()}
    found["start_method"] = _start_method(stored) if integer(loader, "num_workers") else None
    if (replicas := integer(loader, "sampler", "num_replicas")) is not None:
        found["num_replicas"] = replicas
    return found


def _start_method(stored: dict[str, object]) -> str:
    chosen = field(stored.get("_DataLoader__multiprocessing_context"), "_name")
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return chosen if type(chosen) is str else default


def users_site(function: object) -> Frame | None:
    return users_frame(filter(None, [objects.definition_site(function)]))


def loading_code(loader: object) -> Frame | None:
    """Where the user's dataset is defined. One of torch's that joins several stands for its first."""
    dataset = base_dataset(field(loader, "dataset"))
    while objects.module_of(dataset) == _DATA.Subset.__module__ and type(parts := field(dataset, "datasets")) is list:
        dataset = base_dataset(parts[0] if parts else None)
    return users_site(objects.member(type(dataset), "__iter__" if is_iterable(loader) else "__getitem__"))


def known_length(dataset: Any) -> int | None:
    """Of the datasets whose length is stored. Asking any other may shuffle it, or draw a number."""
    method = objects.defining_class(type(dataset), "__len__")
    if method is _DATA.Subset:
        return known_length(field(dataset, "indices"))
    if method is _DATA.TensorDataset or method is _DATA.ConcatDataset:
        is_joined = method is _DATA.ConcatDataset
        parts = field(dataset, "cumulative_sizes" if is_joined else "tensors")
        parts = parts if type(parts) is list or type(parts) is tuple else ()
        return None if not parts else integer(parts[-1]) if is_joined else known_length(parts[0])
    if type(dataset) in (list, tuple, range):
        return len(dataset)
    return array.shape[0] if (array := tensors.describe(dataset)) and array.shape else None


def sampled_length(iterator: object) -> int | None:
    """What one of torch's samplers was told, once it has given its first index."""
    walk: Any = field(iterator, "_sampler_iter")
    while type(walk) is GeneratorType and walk.gi_frame and walk.gi_code.co_filename == _DATA.sampler.__file__:
        known = stacks.variables(walk.gi_frame)
        if walk.gi_code is _DATA.RandomSampler.__iter__.__code__:
            return integer(known.get("n"))
        walk = known.get("sampler_iter")
    sampler = field(iterator, "_index_sampler")
    is_sequential = _DATA.SequentialSampler in (type(sampler), type(field(sampler, "sampler")))
    return int(walk.__reduce__()[1][0].stop) if is_sequential and type(walk).__name__ == "range_iterator" else None


def request(indices: object) -> list[int]:
    """The first indices of what a sampler gave. Anything else that it yields may be data, and large."""
    if type(indices) is not list:
        return integers([indices])
    return indices[:INDEX_CELLS] if indices and type(indices[0]) is int else integers(indices[:INDEX_CELLS])


def integers(keys: Sequence[Any]) -> list[int]:
    """Empty unless each is one, which fits into 64 bits."""
    found = list(keys) if {int}.issuperset(map(type, keys)) else _converted(keys)
    return found if found and min(found) >= -(2**63) and max(found) < 2**63 else []


@tensors.hidden
def _converted(keys: Sequence[Any]) -> list[int]:
    found = []
    for key in keys:
        is_number = tensors.is_numpy(key) or (type(key) is tensors.Tensor and key.is_cpu)
        if type(key := key.tolist() if is_number and not key.ndim else key) is not int:
            return []
        found.append(key)
    return found


def subsets(dataset: object) -> int:
    """How many of torch's Subsets lie round the user's dataset. They only forward, one index at a time."""
    return 1 + subsets(field(dataset, "dataset")) if type(dataset) is _DATA.Subset else 0


def dataset_keys(dataset: object, keys: Sequence[object]) -> Sequence[object]:
    """What the user's dataset is asked for. Empty where a Subset has indices that would have to be asked."""
    while type(dataset) is _DATA.Subset:
        keys, dataset = _looked_up(field(dataset, "indices"), integers(keys)), field(dataset, "dataset")
    return keys


def index_table(dataset: object) -> Sequence[int] | None:
    """The indices of a single Subset, if they are quick to look up."""
    table = field(dataset, "indices") if subsets(dataset) == 1 else None
    return table if type(table) is range or (type(table) is list and table and type(table[0]) is int) else None


def _looked_up(table: Any, places: list[int]) -> list[object]:
    length = known_length(table)
    if not (places and length and -length <= min(places) <= max(places) < length):
        return []
    return [table[place] for place in places] if type(table) in (list, tuple, range) else _gathered(table, places)


@tensors.hidden
def _gathered(table: Any, places: list[int]) -> list[object]:
    is_readable = tensors.is_numpy(table) or (type(table) is tensors.Tensor and table.is_cpu)
    return list(table[places].tolist()) if is_readable else []


def takes_batches(dataset: object) -> bool | None:
    """Whether it has `__getitems__`. None if only its own code could tell."""
    if (depth := subsets(dataset)) > 1 and hasattr(_DATA.Subset, "__getitems__"):  # it hands the next the whole list
        return True
    for _ in range(depth):
        dataset = field(dataset, "dataset")
    kind = type(dataset)
    if objects.attributes(dataset).get("__getitems__", objects.member(kind, "__getitems__")) is not None:
        return True
    computes = objects.member(kind, "__getattr__") or objects.definition_site(objects.member(kind, "__getattribute__"))
    return (True if depth else None) if computes else False


class Question:
    """Takes a dataset's place in its fetcher until torch asks for `__getitems__`, and notes the answer."""

    def __init__(self, fetcher: object) -> None:
        self.answer: bool | None = None
        self._stored = objects.attributes(fetcher)
        self._dataset, self._stored["dataset"] = self._stored["dataset"], self

    def __getattr__(self, name: str) -> object:
        self._stored["dataset"], self.answer = self._dataset, False
        found = getattr(self._dataset, name)  # the very lookup that torch has just made
        self.answer = found is not None
        return found


def _prints_alike_everywhere(key: Any, depth: int = 0) -> bool:
    kind = type(key)
    is_named_tuple = is_a(key, tuple) and not objects.is_users_function(objects.member(kind, "__repr__"))
    if (kind is dict or kind is list or is_named_tuple) and (found := batches.entries(key, _MOST_PARTS)):
        parts = (part for entry in found[1] for part in entry)
        return (
            found[0] <= _MOST_PARTS and depth < 2 and all(_prints_alike_everywhere(part, depth + 1) for part in parts)
        )
    return kind in SCALARS or objects.is_path(key) or (tensors.is_numpy(key) and kind.__name__ != "ndarray")


def digest(key: object) -> int:
    """Of a key that is no integer, and may be data. The user can compute it too; it is 0 for a key that has none."""
    if not _prints_alike_everywhere(key):
        return 0
    return crc32((repr(key) if type(key) is bytes else str(key)).encode(errors="replace"))  # `-b` warns of str(bytes)
