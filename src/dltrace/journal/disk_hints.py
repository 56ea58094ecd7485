"""Tells the kernel what a reader will need. In a wide job, fetching cold journals costs as much as decoding them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path


def read_no_further(descriptor: int) -> None:
    """What follows a lane's records is unused room, which the kernel would read ahead into."""
    if sys.platform == "linux":
        try:  # noqa: SIM105  (`suppress` would cost more than the call)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        except OSError:
            pass


def prefetch(path: Path, parts: Iterable[tuple[int, int]]) -> None:
    """Begins to read each part, given by its start and size. Many requests at once cost less than each in turn."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # if it matters, the read will fail too
            descriptor = os.open(path, os.O_RDONLY)
            try:
                for start, size in parts:
                    os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)
