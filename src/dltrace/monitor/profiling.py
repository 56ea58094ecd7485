"""`--profile`: py-spy samples every trainer and worker throughout."""

from __future__ import annotations

from pathlib import Path

from dltrace.journal.writer import Writer
from dltrace.monitor.roster import Member


class Profiler:
    def __init__(self, folder: Path, journal: Writer) -> None:
        pass

    def follow(self, members: list[Member]) -> None:
        pass

    def finish(self) -> None:
        pass
