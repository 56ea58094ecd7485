"""The one walk through a sample or a batch, and facts about it that give away none of its content."""

from __future__ import annotations

import collections
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from zlib import crc32

from dltrace.agent.peek import tensors
from dltrace.agent.peek.objects import SCALARS, field, is_a, torch
from dltrace.agent.peek.tensors import Array, Tensor, hidden, is_overridden, memory_of

_MOST_PARTS, _DEEPEST = 512, 4  # in all, however they are nested
_FEW_PARTS = 8  # for what runs at every step
_LARGEST_CHECKED, _LONGEST_LIST = 8 << 20, 200_000  # bytes and items: a few milliseconds' work
_LARGEST_KEPT = 2 << 20  # bytes
_STRIDED, _HAS_STORAGES, _are_tensors = torch.strided, hasattr(Tensor, "nbytes"), {Tensor}.issuperset
_AVERAGED = 1024  # numbers of an array
_ROW_NUMBERS = 128  # of each tensor, that tell one sample from another


def entries(value: Any, most: int) -> tuple[int, list[tuple[object, object]]] | None:
    """A container's length, and its first keys and items. None for a mapping that may compute its values."""
    if type(value) is not list and type(value) is not tuple:
        value = field(value, "data") if is_a(value, collections.UserDict) else value  # such as a tokenizer's
        if is_a(value, dict):
            return dict.__len__(value), list(itertools.islice(dict.items(value), most))
    for kind in (list, tuple):
        if is_a(value, kind):
            return kind.__len__(value), list(enumerate(itertools.islice(kind.__iter__(value), most)))
    return None


def items(value: object, most: int) -> list[tuple[Any, Any]]:
    """Its first keys and items, or none if it is no container."""
    return found[1] if (found := entries(value, most)) else []


def leaves(value: object, most: int = _MOST_PARTS) -> Iterator[Any]:
    """In order. A long list that begins with a number or a text is one leaf, and `...` stands for what was left out."""
    stack = [(value, 0)]
    while stack and (most := most - 1) >= 0:
        value, depth = stack.pop()
        found = None if type(value) is Tensor or type(value) in SCALARS else entries(value, most)
        if found is None or (type(value) is list and len(value) > _FEW_PARTS and type(value[0]) in SCALARS):
            yield value
        elif depth == _DEEPEST:
            yield ...
        else:
            stack += [(..., 0)] * (found[0] > most) + [(item, depth + 1) for _, item in reversed(found[1])]
    if stack:
        yield ...


@hidden
def arrays(batch: object, most: int = _MOST_PARTS) -> list[Array]:
    return list(filter(None, map(tensors.describe, leaves(batch, most))))


def size_in_bytes(batch: object) -> int:
    return sum(array.size for array in arrays(batch))


def requires_grad(batch: object) -> bool:
    return any(array.requires_grad for array in arrays(batch))


def largest_shape(batch: object) -> list[int]:
    return max((array.shape for array in arrays(batch, 4 * _FEW_PARTS) if array.shape), key=math.prod, default=[])


def rows(batch: object) -> int:
    return next(iter(largest_shape(batch)), 0)


def structure(value: object, depth: int = 0) -> str:
    """What a collate function sees of a sample: containers, types and shapes."""
    if array := tensors.describe(value):
        return str(array)
    if depth == 3 or (found := entries(value, 32 >> depth)) is None:
        return type(value).__name__
    length, first = found
    if not is_a(value, list, tuple):
        return "{" + ", ".join(sorted(f"{_key(key)}: {structure(item, depth + 1)}" for key, item in first[:12])) + "}"
    parts = [structure(item, depth + 1) for _, item in first]
    return f"{length} x {' or '.join(list(dict.fromkeys(parts))[:3])}" if length > 6 else f"({', '.join(parts)})"


def _key(key: object) -> str:
    return key[:30] if type(key) is str and key.isidentifier() else type(key).__name__


def key_name(key: object) -> str:
    """As the program would write it, unless it may be data."""
    return repr(key) if type(key) is int or (type(key) is str and key == _key(key)) else "..."


def odd_one_out(samples: Sequence[object], known: str) -> tuple[int | None, dict[str, str]]:
    """The position of the first sample that is built unlike the rest, or unlike a `known` good one."""
    structures = [structure(sample)[:300] for sample in samples]
    votes = collections.Counter([*structures, known] if known else structures).most_common()
    if len(set(structures)) < 2:
        return None, {"usual": structures[0]} if structures else {}
    (usual, count), (other, other_count) = votes[:2]
    if count == other_count or count < len(structures) / 2:
        return None, {"usual": usual, "varied": other}
    position = next(position for position, built in enumerate(structures) if built != usual)
    return position, {"usual": usual, "odd": structures[position]}


def content(leaf: Any, most: int) -> bytes | None:
    """Of a number, a text, an array or a flat list. Past `most` items, a part of it."""
    if type(leaf) is str:
        return leaf[:most].encode(errors="replace")
    if type(leaf) is bytes:
        return leaf[:most]
    is_flat = type(leaf) is list and len(leaf) <= min(most, _LONGEST_LIST) and SCALARS.issuperset(map(type, leaf))
    return ascii(leaf).encode() if is_flat or type(leaf) in SCALARS else tensors.content(leaf, most)


@hidden
def checksum(sample: object) -> int | None:
    """Of all that it holds. None where a part cannot be read, since two samples might then look the same."""
    total, left = 0, _LARGEST_CHECKED
    for leaf in leaves(sample):
        array = tensors.describe(leaf)
        read = None if array and array.size >= left else content(leaf, left)
        if read is None or (left := left - len(read)) <= 0:
            return None
        total = crc32(read, total)
    return total


@hidden
def row_checksums(batch: object, most: int) -> list[int]:
    """One for each of a batch's first samples, from a part of its tensors. Empty where they cannot be read."""
    found = [leaf for leaf in leaves(batch, 2 * _FEW_PARTS) if type(leaf) is Tensor]
    found = [tensor for tensor in map(tensors.ordinary, found) if tensor is not None and tensor.ndim and tensor.numel()]
    if not any(tensor.ndim > 1 for tensor in found):  # labels or indices alone
        return []
    count, columns = len(max(found, key=Tensor.numel)), []
    for tensor in (tensor for tensor in found if len(tensor) == count):
        if not (tensor.is_cpu and tensor.is_contiguous()):
            return []
        rows = tensor.view(count, -1)[:most]
        rows = rows[:, :: rows.shape[1] // _ROW_NUMBERS | 1]
        if (read := tensors.content(rows, rows.numel() + 1)) is None:
            return []
        width = len(read) // len(rows)
        columns.append([read[start : start + width] for start in range(0, len(read), width)])
    return [crc32(b"".join(row)) for row in zip(*columns, strict=True)]


@hidden
def levels(sample: object, most: int) -> list[tuple[bool, float]]:
    """For each of its first parts, whether that is an array, and one number for it."""
    found: list[tuple[bool, float]] = []
    parts = (part for leaf in leaves(sample) for part in (leaf if type(leaf) is list else [leaf]))
    for part in itertools.islice(parts, most):
        if type(part) is str:
            found.append((False, crc32(part[:_AVERAGED].encode(errors="replace"))))
        elif type(part) is bool or type(part) is int or type(part) is float:
            found.append((False, part))
        else:
            count, level = tensors.mean(part, _AVERAGED)
            found.append((count > 1, level))
    return found


# The tensors of a batch while they live, and the versions with which they came, for those that can be checked later.
Glimpse = list[tuple[Callable[[], object], int | None]]


def _top(batch: Any) -> Any:
    """The parts among which its tensors are. Most batches need no walk."""
    kind = type(batch)
    parts = batch if kind is list or kind is tuple else batch.values() if kind is dict else None
    return parts if parts is not None and len(parts) <= _FEW_PARTS else leaves(batch, 2 * _FEW_PARTS)


def glimpse(batch: object) -> Glimpse:
    """It runs at every step, so it looks at nothing that a mode would notice, and needs no hiding."""
    found: Glimpse = []
    for part in _top(batch):
        if type(part) is Tensor and not is_overridden(part):
            found.append((weakref.ref(part), None if part.is_inference() else part._version))
    return found


def are_same(earlier: Glimpse, now: Glimpse) -> bool:
    """The very tensors, unchanged."""
    one, other = ([(id(get()), version) for get, version in seen] for seen in (earlier, now))
    return bool(one) and one == other


def keep(batch: object) -> tuple[Glimpse, list[Sequence[int]]]:
    """With its shapes. A GPU reports a NaN after the program has let go, so torch's own small tensors are held."""
    found: Glimpse = []
    shapes, parts = [], [*_top(batch)]
    for part in parts if _are_tensors(map(type, parts)) else leaves(batch, 2 * _FEW_PARTS):
        if type(part) is Tensor and not is_overridden(part) and part.layout is _STRIDED and not part.is_nested:
            shapes.append(part.shape)
            if not part.is_floating_point() or part.is_inference():
                found.append((weakref.ref(part), None))
            elif _is_spare(part) and not tensors.are_operators_watched():
                found.append((itertools.repeat(part.detach()).__next__, part._version))
            else:
                found.append((weakref.ref(part), part._version))
    return found, shapes


@hidden
def named_arrays(batch: object, seen: Glimpse) -> list[tuple[str, Array | None]]:
    """The key or the position of each tensor that was seen of it, with its description."""
    names, parts = {}, [("", batch)]
    for name, part in itertools.islice(parts, _MOST_PARTS):
        names[memory_of(part), tuple(array.shape) if (array := tensors.describe(part)) else ()] = name
        parts += [(f"{name}[{key_name(key)}]", item) for key, item in items(part, 2 * _FEW_PARTS)]
    arrays = ((memory_of(get()), tensors.describe(get())) for get, _ in seen)
    return [(names.get((memory, tuple(array.shape) if array else ()), ""), array) for memory, array in arrays]


def _is_spare(tensor: Any) -> bool:
    """Nobody can miss its memory: it is no view of something larger, and no buffer of the program's."""
    if not (tensor.is_cpu and _HAS_STORAGES and (size := tensor.nbytes) <= _LARGEST_KEPT):
        return False
    storage = tensor.untyped_storage()
    return bool(storage.nbytes() == size and (storage.resizable() or storage.is_shared()))


class RowCheck(NamedTuple):
    tensor: Array
    first_bad: object  # a tensor of one number: the row, or -1


@hidden
def check_rows(seen: Glimpse) -> tuple[list[RowCheck], bool]:
    """Of the tensors that are still as they came, and whether that is all of them."""
    found, is_whole = [], True
    for get, version in seen:
        tensor: Any = get()
        if version is None:
            continue
        if tensor is None or tensor._version != version:
            is_whole = False
        elif (values := tensors.floats(tensor)) is not None and values.ndim and (array := tensors.describe(values)):
            if values.is_cpu and tensors.sampled(values, values.numel()) is None:
                is_whole = False
                continue
            rows = values.reshape(len(values), -1)
            low = rows.isneginf().any(1)  # minus infinity in several rows is a mask
            bad = (rows.isnan() | rows.isposinf()).any(1) | (low & (low.sum() == 1))
            found.append(RowCheck(array, (bad.float().argmax() + 1).float() * bad.any() - 1))
    return found, is_whole
