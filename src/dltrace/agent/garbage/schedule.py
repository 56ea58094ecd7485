"""Decides which forks get a rehearsal, so that a thousand short epochs cost little more than ten."""

from __future__ import annotations

import mmap
from time import monotonic
from zlib import crc32

from dltrace.journal import events

_BURST = 4
_INTERVAL = 120.0  # seconds that earn another rehearsal
_MAX_NOVEL = 32


class _Budget:
    left = float(_BURST)
    last = 0.0
    # Shared with the workers, which mark here the kinds of suspect that they have rehearsed.
    rehearsed: mmap.mmap | None = None


def rehearsal_is_due() -> bool:
    """In the trainer, before it starts an epoch's workers."""
    now = monotonic()
    if _Budget.rehearsed is None:
        _Budget.rehearsed, _Budget.last = mmap.mmap(-1, mmap.PAGESIZE), now
    _Budget.left, _Budget.last = min(_BURST, _Budget.left + (now - _Budget.last) / _INTERVAL), now
    if _Budget.left < 1:
        return False
    _Budget.left -= 1
    return True


def has_novel(suspects: list[events.Suspect]) -> bool:
    """In a worker: whether any of these is of a kind, or has a holder, that no rehearsal has met."""
    marks = _Budget.rehearsed
    if marks is None or marks[0] >= _MAX_NOVEL:
        return False
    keys = (f"{suspect.description} {suspect.chain}".encode(errors="replace") for suspect in suspects)
    novel = [place for key in keys if not marks[place := 1 + crc32(key) % (len(marks) - 1)]]
    for place in novel:
        marks[place] = 1
    marks[0] += bool(novel)
    return bool(novel)
