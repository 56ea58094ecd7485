"""Sends the run out while it goes: the structured log, and OpenTelemetry."""

from __future__ import annotations

from collections.abc import Callable

from dltrace.analysis.diagnosis import Diagnosis
from dltrace.analysis.timeline import Run
from dltrace.runs import NodeInfo


class Publisher:
    def __init__(self, node: NodeInfo, load: Callable[[], Run]) -> None:
        pass

    def tick(self) -> None:
        pass

    def finish(self, diagnosis: Diagnosis) -> None:
        pass
