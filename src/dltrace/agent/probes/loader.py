"""Loaders, their iterators and epochs, and each batch's wait, as the trainer sees them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import os
import threading
import weakref
from time import monotonic
from typing import Any

from dltrace.agent import failures, recorder, stacks
from dltrace.agent.audits import duplicates, pickling
from dltrace.agent.garbage import schedule
from dltrace.agent.loaders import Known, identify
from dltrace.agent.patching import Function, absorb, hide_frame, patch, shielded
from dltrace.agent.probes import phases
from dltrace.frames import Frame
from dltrace.journal import events, records
from dltrace.journal.dumps import STACK_SIGNAL
from dltrace.journal.records import BACKWARDS, PROGRESS_SINCE, STEPS, WAIT_EPOCH, WAIT_SINCE, WAITED

_REMEMBERED_BATCHES = 256


class Epoch:
    """One pass of an iterator. It lives on the iterator and never refers back, so it keeps no worker alive."""

    def __init__(self, loader: Known, previous: Epoch | None = None) -> None:
        self.journal, self.loader = recorder.journal, loader
        self.id, self.number = next(_epoch_ids), loader.epochs
        self.pids: list[int] = previous.pids if previous else []
        self.batches, self.waited, self.has_ended = 0, 0.0, False
        self.requested: collections.deque[Any] = collections.deque(maxlen=_REMEMBERED_BATCHES)
        self.requests = 0
        self.rehearse = False
        self.write_step = self.journal.rings[records.Step]
        loader.epochs += 1
        start = events.EpochStart(
            monotonic(), self.id, loader.id, self.number, stacks.call_site(), previous is None, loader.batches
        )
        self.journal.emit(start)

    @shielded
    def add_worker(self, pid: int) -> None:
        self.journal.emit(events.WorkerSpawn(monotonic(), pid, self.loader.id, self.id, len(self.pids)))
        self.pids.append(pid)

    def indices_of(self, batch: int) -> list[int]:
        position = batch - self.requests
        if not -len(self.requested) <= position < 0:
            return []
        indices = self.requested[position]
        try:
            return [operator.index(each) for each in (indices[:256] if isinstance(indices, list) else [indices])]
        except TypeError:  # keys of another kind may be data
            return []

    @shielded
    def end(self, reason: str) -> None:
        if not self.has_ended and self.journal is recorder.journal:
            self.has_ended = True
            self.loader.batches += self.batches
            backwards = int(self.journal.cells[BACKWARDS])
            self.journal.emit(events.EpochEnd(monotonic(), self.id, reason, self.batches, self.waited, backwards))

    def __del__(self) -> None:
        if position.epoch == self.id:  # an exception drops a loop's iterator before anything can record it
            position.last_indices = self.indices_of(position.batch)
        self.end("dropped")


class _Starting(threading.local):
    epoch: Epoch | None = None


class _Position:
    """The batch that the training loop holds."""

    epoch = 0
    batch = -1
    source: weakref.ref[Epoch] | None = None
    last_indices: list[int] = []


starting, position = _Starting(), _Position()
_epoch_ids = itertools.count(1)
_creation_sites: weakref.WeakKeyDictionary[Any, Frame | None] = weakref.WeakKeyDictionary()


def install(module: Any) -> None:
    patch(module.DataLoader, "__init__", _wrap_loader_init)
    patch(module._BaseDataLoaderIter, "__next__", _wrap_next)
    patch(module._BaseDataLoaderIter, "_next_index", _wrap_next_index)
    _patch_iterators(module._SingleProcessDataLoaderIter, module._MultiProcessingDataLoaderIter)
    recorder.on_fork.append(_forget_parent)


def install_stateful(module: Any) -> None:
    _patch_iterators(module._StatefulSingleProcessDataLoaderIter, module._StatefulMultiProcessingDataLoaderIter)


def _patch_iterators(without_workers: type, with_workers: type) -> None:
    patch(without_workers, "__init__", _wrap_iterator_init)
    patch(with_workers, "__init__", _wrap_iterator_init)
    patch(with_workers, "_reset", _wrap_reset)


def _forget_parent() -> None:
    starting.epoch = None
    vars(position).clear()


def ask_for_stack(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, STACK_SIGNAL)


def batch_in_hand() -> dict[str, Any]:
    """Fields of a `Failure` that say which batch the loop was working on."""
    if position.batch < 0:
        return {}
    epoch = position.source and position.source()
    indices = epoch.indices_of(position.batch) if epoch else position.last_indices
    return {"epoch": position.epoch, "batch": position.batch, "indices": indices}


def _wrap_loader_init(original: Function) -> Function:
    def __init__(loader: Any, *args: Any, **kwargs: Any) -> None:
        _note_creation(loader)
        try:
            original(loader, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    return __init__


@shielded
def _note_creation(loader: Any) -> None:
    # Not an attribute: Lightning and accelerate rebuild loaders from theirs.
    if type(loader).__hash__ is not None:
        _creation_sites[loader] = stacks.call_site()


@shielded
def _begin_epoch(iterator: Any, loader: Any) -> Epoch | None:
    if recorder.ensure("trainer").role != "trainer":
        return None
    previous = getattr(iterator, "_dltrace", None)
    if previous is not None:
        previous.end("dropped")
        known = previous.loader
    else:
        known = identify(loader, _creation_sites.get(loader) if type(loader).__hash__ is not None else None)
    iterator._dltrace = epoch = Epoch(known, previous)
    epoch.rehearse = previous is None and loader.num_workers > 0 and schedule.rehearsal_is_due()
    return epoch


def _starts_epoch(original: Function, iterator: Any, loader: Any, args: Any, kwargs: Any) -> None:
    outer, cells = starting.epoch, recorder.ensure("trainer").cells
    starting.epoch = epoch = _begin_epoch(iterator, loader)
    if epoch is not None:
        phases.close_step(monotonic())
        cells[WAIT_EPOCH], cells[WAIT_SINCE] = epoch.id, monotonic()
    try:
        original(iterator, loader, *args, **kwargs)
    except BaseException as error:
        if epoch is not None:
            _record_error("start", error, epoch, iterator)
        hide_frame(error)
        raise
    finally:
        starting.epoch = outer
        cells[WAIT_SINCE], cells[PROGRESS_SINCE] = 0, monotonic()


def _wrap_iterator_init(original: Function) -> Function:
    def __init__(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        try:
            _starts_epoch(original, iterator, loader, args, kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    return __init__


def _wrap_reset(original: Function) -> Function:
    def _reset(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        try:
            if starting.epoch is not None and starting.epoch is getattr(iterator, "_dltrace", None):
                original(iterator, loader, *args, **kwargs)  # part of `__init__`
            else:
                _starts_epoch(original, iterator, loader, args, kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    return _reset


def _wrap_next_index(original: Function) -> Function:
    def _next_index(iterator: Any) -> Any:
        try:
            indices = original(iterator)
        except BaseException as error:
            hide_frame(error)
            raise
        if (epoch := getattr(iterator, "_dltrace", None)) is not None:
            epoch.requested.append(indices)
            epoch.requests += 1
        return indices

    return _next_index


@shielded
def _record_error(where: str, error: BaseException, epoch: Epoch, iterator: Any) -> None:
    if isinstance(error, StopIteration):
        epoch.journal.cells[PROGRESS_SINCE] = monotonic()
        epoch.end("exhausted")
        return
    known = pickling.unpicklable_part(iterator, error) if where == "start" else {}
    waited, trace = monotonic() - epoch.journal.cells[WAIT_SINCE], stacks.traceback_frames(error.__traceback__)
    if 0 < getattr(iterator, "_timeout", 0) <= waited and trace[0][0].f_code.co_name == "_get_data":
        known = {"details": {"timed_out": "yes"}}
        for pid in epoch.pids:
            ask_for_stack(pid)
    failures.record(where, error, epoch=epoch.id, batch=epoch.batches, **known)


def _wrap_next(original: Function) -> Function:
    """The hottest path of the agent: each line here runs once a step."""
    timer = phases.timer

    def __next__(iterator: Any) -> Any:
        epoch = getattr(iterator, "_dltrace", None)
        if epoch is None or epoch.journal is not recorder.journal:
            return original(iterator)
        cells = epoch.journal.cells
        cells[WAIT_EPOCH] = epoch.id
        cells[WAIT_SINCE] = start = monotonic()
        if timer.is_timing:
            phases.close_step(start)
        try:
            batch = original(iterator)
        except BaseException as error:
            _record_error("loader", error, epoch, iterator)
            cells[WAIT_SINCE] = 0
            hide_frame(error)
            raise
        try:
            cells[PROGRESS_SINCE] = now = monotonic()
            cells[WAIT_SINCE] = 0
            position.batch = number = epoch.batches
            epoch.batches = number + 1
            epoch.waited += (wait := now - start)
            cells[STEPS] += 1
            cells[WAITED] += wait
            epoch.write_step(now, epoch.loader.id, epoch.id, number, wait, int(cells[BACKWARDS]))
            if position.epoch != epoch.id:
                position.epoch, position.source = epoch.id, weakref.ref(epoch)
            if number == duplicates.BATCHES - 1 and not epoch.number:
                duplicates.record_indices(epoch.loader.id, [epoch.indices_of(each) for each in range(number + 1)])
            if now >= timer.next_due:
                phases.open_step(now, wait, epoch.loader.id)
        except Exception as error:
            absorb(error)
        return batch

    return __next__
