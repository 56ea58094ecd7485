"""Checkpoints as they are loaded: which keys fit, and what of them is still in place at the next backward pass."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from functools import partial
from threading import get_ident
from time import monotonic
from types import ModuleType
from typing import NamedTuple

from dltrace.agent.core.patching import Watch
from dltrace.agent.core.rations import Ration
from dltrace.agent.learning.audits import AuditProbe, Number
from dltrace.agent.learning.rates import Rates
from dltrace.agent.peek import checkpoints, errors, objects, parameters, stacks
from dltrace.agent.peek.checkpoints import Shape
from dltrace.agent.peek.objects import torch
from dltrace.agent.speed.saves import Saves
from dltrace.agent.steps.loop import Loop, Optimizer
from dltrace.agent.steps.models import Models
from dltrace.agent.steps.optimizers import Optimizers
from dltrace.journal import events
from dltrace.journal.cells import FETCH_SINCE

_MOST_IN_MEMORY = 64  # loads with no file between; a target network may be loaded at every step
_MOST_STATES, _MOST_NAMED = 6, 3
_NEW = 3  # changes to a weight, that its initialisation may make
_WHOLE = 0.8  # of a state's matrices, that an optimizer must train to be compared with it
_COPIED = 0.99  # the cosine between saved numbers and their copy, which may be rounded or scaled
_Pairs = list[tuple[list[Number], list[Number]]]  # a saved mark and the present one


class _State(NamedTuple):
    matrices: int
    marks: dict[Shape, list[Number]]
    keys: list[str]


class _Loaded:
    """Since the last backward pass."""

    def __init__(self) -> None:
        self.site = stacks.call_site()
        self.optimizers: list[checkpoints.OptimizerState] = []
        self.stateless: list[checkpoints.OptimizerState] = []  # such as plain SGD's
        self.states: list[_State] = []
        self.receivers: set[int] = set()  # the weights into which a state was loaded
        self.restored: dict[Optimizer, float | None] = {}  # with its rate
        self.is_partly_unseen = self.was_evaluated = False


class Loads(AuditProbe):
    def renew(self) -> None:
        self._loaded: _Loaded | None = None
        self._in_memory = 0
        self._files: dict[str, list[str]] = {}  # by series: the loaded file, then those that were written
        self._has_weights = False  # some were loaded, in whatever way
        self._ration = Ration(32, 10.0)

    def install(self) -> None:
        self.watch(torch.serialization, "_load", self._reads)
        self._watch_states()
        self.when_imported("transformers.modeling_utils", self._watch_transformers)
        self.when_imported("torch.distributed.checkpoint.state_dict_loader", self._watch_sharded)
        self.subscribe(self.tracer.part(Optimizers).restored, self._restores)
        self.subscribe(self.tracer.part(Saves).wrote, self._wrote)
        self.subscribe(self.tracer.part(Models).infers, self._evaluates)
        self.subscribe(self.loops.epoch_ended, self._evaluates)

    def _watch_states(self) -> None:
        self._in_memory = 0
        self.watch(torch.nn.modules.module._IncompatibleKeys, "__new__", self._has_matched)

    def _watch_transformers(self, module: ModuleType) -> None:
        if "log_state_dict_report" in module.__dict__:
            self.watch(module, "log_state_dict_report", self._has_loaded_pretrained)

    def _watch_sharded(self, module: ModuleType) -> None:
        if "_load_state_dict" in module.__dict__:
            self.watch(module, "_load_state_dict", self._reads_sharded)

    def _reads_sharded(self, *args: object, **kwargs: object) -> None:
        """It fills the program's tensors in place."""
        if self._is_trainers():
            self._begin().is_partly_unseen = True

    def _is_trainers(self) -> bool:
        """Whether the load is on the leading thread, and not in a dataset, which may load a file for each sample."""
        is_leading = get_ident() == self.loops.lead_thread and self.tracer.journal.role != "worker"
        return is_leading and not (self.loops.paused or self.tracer.cells[FETCH_SINCE])

    def _begin(self) -> _Loaded:
        if self._loaded is None or self._loaded.was_evaluated:
            self._loaded = _Loaded()
        self.subscribe(self.light.before_backward, self._before_backward)
        return self._loaded

    def _evaluates(self, *told: object) -> None:
        if self._loaded and self.loops.backwards:
            self._loaded.was_evaluated = True

    def _reads(self, *args: object, **kwargs: object) -> Watch:
        if not self._is_trainers():
            return
        checkpoint = (yield).result
        if not self._ration.take():
            self._begin().is_partly_unseen = True
            return
        self._watch_states()
        self._has_weights |= checkpoints.holds_model(checkpoint)
        for part in checkpoints.parts(checkpoint):
            if (saved := checkpoints.saved_optimizer(part)) and saved.has_state:
                self._begin().optimizers.append(saved)
                path = errors.path_of(stacks.variables(next(stacks.outside_frames())).get("f")) or ""
                self._files[_series(path)] = [path]
            elif saved:
                self._begin().stateless.append(saved)
            else:
                self._mark(part)

    def _mark(self, state: object) -> None:
        matrices, numbers = checkpoints.marks(checkpoints.values(state))
        self._has_weights |= matrices > 0
        if matrices and len((loaded := self._begin()).states) >= _MOST_STATES:
            loaded.is_partly_unseen = True
        elif matrices:
            loaded.states.append(_State(matrices, self._read(numbers), checkpoints.names(state)))

    def _read(self, marks: dict[Shape, list[object]]) -> dict[Shape, list[Number]]:
        return {shape: self.audits.read(few) for shape, few in marks.items()}

    def _has_matched(self, kind: type, missing_keys: object = None, unexpected_keys: object = None) -> None:
        """It is also made for each layer's hooks. The last is the result."""
        if (caller := next(stacks.outside_frames())).f_code.co_name != "load_state_dict" or not self._is_trainers():
            return
        if (count := self._in_memory) >= _MOST_IN_MEMORY:
            self.unpatch(kind, "__new__")
        known, self._in_memory = stacks.variables(caller), count + 1
        model, state, unexpected = known.get("self"), known.get("state_dict"), checkpoints.keys(unexpected_keys)
        matched = len(checkpoints.values(state)) - len(unexpected)
        self._note_keys(model, matched, checkpoints.keys(missing_keys), unexpected)
        if (loaded := self._loaded) and loaded.states and not loaded.receivers and checkpoints.is_own(model, state):
            self._compare_own(model, loaded.states)
        if matched > 0 and (self._loaded or not self.loops.backwards):
            self._begin().receivers.update(id(named.weight) for named in parameters.named(model))
            self._mark(state)

    def _compare_own(self, model: object, states: list[_State]) -> None:
        """The program updated the model's own state with the saved keys that fit, and a prefix let none fit."""
        own = {named.name: named.weight for named in parameters.named(model)}
        if any(key in own for state in states for key in state.keys):
            return
        event = max((_keys_matched(model, 0, list(own), state.keys) for state in states), key=lambda one: one.renamed)
        if event.renamed > len(own) / 2:
            now = self._read(checkpoints.marks(own.values(), _shapes(states)).numbers)
            self.audits.then(partial(self._record_unless_copied, event, _pairs(states, now)))

    def _record_unless_copied(self, event: events.KeysMatched, pairs: _Pairs) -> None:
        """Or it copied the saved values into that state, in place."""
        if max((cosine for _, cosine in _likenesses(pairs)), default=1.0) < _COPIED:
            self.tracer.emit(event)

    def _has_loaded_pretrained(self, model: object = None, loading_info: object = None, **others: object) -> None:
        missing, unexpected = (objects.field(loading_info, f"{side}_keys") for side in ("missing", "unexpected"))
        if self._is_trainers():
            matched = len(parameters.named(model)) - len(checkpoints.keys(missing))
            self._note_keys(model, matched, checkpoints.keys(missing), checkpoints.keys(unexpected))
            self._begin().is_partly_unseen = True

    def _note_keys(self, model: object, matched: int, missing: list[str], unexpected: list[str]) -> None:
        self.tracer.ensure("trainer").emit(_keys_matched(model, matched, missing, unexpected))
        self._has_weights = True

    def _restores(self, known: Optimizer) -> None:
        """Not with its own empty state, which accelerate loads into each new optimizer to move it to its device."""
        if self._loaded and self._is_trainers():
            own = checkpoints.optimizer_state(known.get())
            if own.has_state or (not own.keeps_state and own in self._loaded.stateless):
                self._loaded.restored[known] = own.present_rate

    def _wrote(self, target: object) -> None:
        """One new name of the series may be a second stage. Two of them are a run that counts on."""
        if not (path := errors.path_of(target)) or not (paths := self._files.get(_series(path))) or path in paths[1:]:
            return
        paths.append(path)
        if path == paths[0] or len(paths) > 2:
            del self._files[_series(path)]
            self.tracer.emit(events.SavedOver(monotonic()))

    def _before_backward(self, loop: Loop, losses: object) -> None:
        if loop is not self.loops.lead or (loaded := self._loaded) is None:
            return
        self.subscribe(self.light.before_backward, self._before_backward, False)
        self._loaded = None
        if loaded.restored:
            self.audits.again()  # to see where the schedule goes on
        for known in self.tracer.part(Optimizers).living()[-_MOST_STATES:]:
            if known.loop is None or known in loaded.restored:
                self._compare_weights(loaded, known, self._describe(loaded, known))

    def _describe(self, loaded: _Loaded, known: Optimizer) -> events.Resume:
        own = checkpoints.optimizer_state(known.get())
        saved = [state for state in loaded.optimizers if state.weights == own.weights]
        # One that has stepped was put back at the end of its stage, as after a search for the rate.
        unused = (other for other in loaded.restored if other.loop is None)
        return events.Resume(
            monotonic(), id(known), type(known.get()).__name__, known.site, loaded.site,
            is_restored=known in loaded.restored,
            restored_rate=loaded.restored.get(known),
            lacks_state=(own.keeps_state or bool(saved)) and not own.has_state,
            was_saved=bool(saved),
            has_saved_rate=any(state.rate == own.rate for state in saved),
            was_replaced=any(other.get() is None for other in unused),
            schedules=self.tracer.part(Rates).schedules(known.get()),
            was_evaluated=loaded.was_evaluated,
        )  # fmt: skip

    def _compare_weights(self, loaded: _Loaded, known: Optimizer, event: events.Resume) -> None:
        weights = parameters.trained(parameters.held_by([known.get()]))
        matrices, now = checkpoints.marks(weights, _shapes(loaded.states))
        if matrices and loaded.receivers and loaded.receivers.isdisjoint(map(id, weights)) and not loaded.restored:
            return  # the checkpoint was for another model, such as a teacher
        if event.is_restored and matrices and not (self._has_weights or loaded.is_partly_unseen):
            changes = max(parameters.versions(known.get()).values(), default=_NEW + 1)
            event = event._replace(lacks_weights=changes <= _NEW)
        is_compared = not loaded.is_partly_unseen and (event.is_restored or loaded.receivers >= set(map(id, weights)))
        states = [state for state in loaded.states if matrices >= _WHOLE * state.matrices or event.is_restored]
        self.audits.then(partial(self._record, event, _pairs(states, self._read(now) if is_compared else {})))

    def _record(self, event: events.Resume, pairs: _Pairs) -> None:
        found = list(_likenesses(pairs))
        likeness = max([event.likeness, *(cosine for _, cosine in found)])
        self.tracer.emit(event._replace(distance=min((far for far, _ in found), default=None), likeness=likeness))


def _keys_matched(model: object, matched: int, missing: list[str], unexpected: list[str]) -> events.KeysMatched:
    counts = max(matched, 0), len(missing), len(unexpected), missing[:_MOST_NAMED], unexpected[:_MOST_NAMED]
    renaming = checkpoints.renaming(missing, unexpected) if len(unexpected) > matched else ("", "", 0)
    return events.KeysMatched(monotonic(), type(model).__name__, stacks.call_site(), *counts, *renaming)


def _shapes(states: list[_State]) -> list[Shape]:
    return [shape for state in states for shape in state.marks]


def _pairs(states: list[_State], now: dict[Shape, list[Number]]) -> _Pairs:
    return [(state.marks[shape], now[shape]) for state in states for shape in state.marks if shape in now]


def _likenesses(pairs: _Pairs) -> Iterator[tuple[float, float]]:
    """The relative distance and the cosine between each saved mark and the present one."""
    for numbers in pairs:
        saved, now = ([number.value for number in side] for side in numbers)
        if (sizes := math.hypot(*saved) * math.hypot(*now)) > 0:
            product = sum(one * other for one, other in zip(saved, now, strict=True))
            yield math.dist(saved, now) / math.hypot(*saved), product / sizes


def _series(path: str) -> str:
    """A file's path without the numbers in its name."""
    folder, name = os.path.split(path)
    return os.path.join(folder, re.sub(r"\d+", "", name))
