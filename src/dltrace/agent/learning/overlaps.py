"""Whether two loaders give the same samples, by checksums of their first rows. Of a row, nothing is recorded."""

from __future__ import annotations

from time import monotonic
from zlib import crc32

from dltrace.agent.core.rations import Ration
from dltrace.agent.peek import batches
from dltrace.agent.steps.epochs import Epoch
from dltrace.agent.steps.loop import Loop
from dltrace.agent.steps.loops import LoopProbe
from dltrace.agent.steps.models import Models
from dltrace.journal import events

_MOST_ROWS, _MOST_BATCHES = 2048, 64  # two such samples of 250,000 rows share about 16
_MOST_LOADERS, _MOST_STEPS = 8, 256


class _Rows:
    def __init__(self, most_batches: int) -> None:
        self.most_batches = most_batches
        self.checksums: set[int] = set()
        self.count = self.batches = self.steps = 0
        self.is_read_ahead = self.is_done = False


class Overlaps(LoopProbe):
    def renew(self) -> None:
        self._rows: dict[int, _Rows] = {}  # by loader
        self._open: dict[Epoch, _Rows] = {}
        self._ration = Ration(16, 1.0)

    def install(self) -> None:
        self.subscribe(self.loops.epoch_began, self._epoch_began)
        self.subscribe(self.loops.epoch_ended, self._close)
        self.subscribe(self.tracer.part(Models).infers, self._infers)

    def _epoch_began(self, epoch: Epoch, loader: object) -> None:
        if epoch.loader_id not in self._rows and len(self._rows) < _MOST_LOADERS:
            self._rows[epoch.loader_id] = self._open[epoch] = _Rows(_MOST_BATCHES)
        elif epoch.loader.trains and self._ration.take():
            self._open[epoch] = _Rows(1)  # for `compare`
        self._listen()

    def _listen(self) -> None:
        self.subscribe(self.light.step_began, self._step_began, bool(self._open))
        self.subscribe(self.loops.read_ahead, self._read_ahead, bool(self._open))

    def _read_ahead(self, epoch: Epoch, batch: object) -> None:
        """Before a framework moves it to the GPU."""
        if rows := self._open.get(epoch):
            rows.is_read_ahead = True
            self._add(epoch, rows, batch)

    def _step_began(self, loop: Loop, batch: object) -> None:
        if loop.epoch and (rows := self._open.get(loop.epoch)) and not rows.is_read_ahead:
            self._add(loop.epoch, rows, batch)
        for epoch, rows in list(self._open.items()):
            rows.steps += 1
            if rows.steps > _MOST_STEPS:  # its iterator lives on, and is hardly used
                self._close(epoch)

    def _add(self, epoch: Epoch, rows: _Rows, batch: object) -> None:
        checksums = batches.row_checksums(batch, _MOST_ROWS - rows.count)
        if checksums:
            backwards = self.loops.backwards + (epoch.ahead if rows.is_read_ahead else 0)
            place = epoch.loader_id, epoch.number, rows.batches, backwards
            self.tracer.record(events.BatchDigest(monotonic(), *place, crc32(f"{checksums}".encode())))
        rows.checksums.update(checksums)
        rows.count, rows.batches = rows.count + len(checksums), rows.batches + 1
        if not checksums or rows.count >= _MOST_ROWS or rows.batches >= rows.most_batches:
            self._close(epoch)

    def _close(self, epoch: Epoch) -> None:
        if (rows := self._open.pop(epoch, None)) is None:
            return
        self._listen()
        if rows is not self._rows.get(epoch.loader_id):
            return
        if rows.checksums and rows.batches <= 2 and not (epoch.is_exhausted or epoch.number):
            del self._rows[epoch.loader_id]  # a sanity check; its next epoch says more
            return
        others = ((loader, other) for loader, other in self._rows.items() if other.is_done)
        shared = [(loader, len(rows.checksums & other.checksums)) for loader, other in others]
        rows.is_done = True
        self.tracer.emit(events.RowOverlap(monotonic(), epoch.loader_id, rows.count, len(rows.checksums), shared))

    def _infers(self, *told: object) -> None:
        if self.loops.backwards:
            self.subscribe(self.tracer.part(Models).infers, self._infers, False)
            self.tracer.emit(events.UnfedCall(monotonic()))
