"""Checkpoints as they are loaded: what they hold, and which of their keys fit the model."""

from __future__ import annotations

from functools import partial
from time import monotonic
from types import ModuleType

from dltrace.agent.core.patching import Watch
from dltrace.agent.core.rations import Ration
from dltrace.agent.core.topics import Topic
from dltrace.agent.core.tracer import Tracer
from dltrace.agent.learning import marks
from dltrace.agent.learning.audits import AuditProbe
from dltrace.agent.peek import checkpoints, errors, objects, parameters, stacks
from dltrace.agent.peek.objects import torch
from dltrace.agent.steps.loop import Loop, Optimizer
from dltrace.agent.steps.models import Models
from dltrace.journal import events

_MOST_IN_MEMORY = 64  # loads with no file between; a target network may be loaded at every step
_MOST_STATES, _MOST_NAMED = 6, 3
_COPIED = 0.99  # the cosine between saved numbers and their copy, which may be rounded or scaled


class Loaded:
    """Since the last backward pass."""

    def __init__(self) -> None:
        self.site = stacks.call_site()
        self.optimizers: list[checkpoints.OptimizerState] = []
        self.stateless: list[checkpoints.OptimizerState] = []  # such as plain SGD's
        self.states: list[marks.State] = []
        self.receivers: set[int] = set()  # the weights into which a state was loaded
        self.restored: dict[Optimizer, float | None] = {}  # with its rate
        self.is_partly_unseen = self.was_evaluated = False


class Loads(AuditProbe):
    def __init__(self, tracer: Tracer) -> None:
        self.read_optimizer: Topic[[str]] = Topic()  # with the path of the file that holds its state
        self.settled: Topic[[Loaded]] = Topic()  # before the next backward pass
        super().__init__(tracer)

    def renew(self) -> None:
        self.loaded: Loaded | None = None
        self._in_memory = 0
        self.has_weights = False  # some were loaded, in whatever way
        self._ration = Ration(32, 10.0)

    def install(self) -> None:
        self.watch(torch.serialization, "_load", self._reads)
        self._watch_states()
        self.when_imported("transformers.modeling_utils", self._watch_transformers)
        self.when_imported("torch.distributed.checkpoint.state_dict_loader", self._watch_sharded)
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
        if self.is_trainers():
            self._begin().is_partly_unseen = True

    def is_trainers(self) -> bool:
        """Whether the load is on the leading thread, and not in a dataset, which may load a file for each sample."""
        return self.loops.is_leading() and self.tracer.journal.role != "worker"

    def _begin(self) -> Loaded:
        if self.loaded is None or self.loaded.was_evaluated:
            self.loaded = Loaded()
        self.subscribe(self.light.before_backward, self._before_backward)
        return self.loaded

    def _evaluates(self, *told: object) -> None:
        if self.loaded and self.loops.backwards:
            self.loaded.was_evaluated = True

    def _reads(self, *args: object, **kwargs: object) -> Watch:
        if not self.is_trainers():
            return
        checkpoint = (yield).result
        if not self._ration.take():
            self._begin().is_partly_unseen = True
            return
        self._watch_states()
        self.has_weights |= checkpoints.holds_model(checkpoint)
        for part in checkpoints.parts(checkpoint):
            if (saved := checkpoints.saved_optimizer(part)) and saved.has_state:
                self._begin().optimizers.append(saved)
                self.read_optimizer.tell(errors.path_of(stacks.variables(next(stacks.outside_frames())).get("f")) or "")
            elif saved:
                self._begin().stateless.append(saved)
            else:
                self._mark(part)

    def _mark(self, state: object) -> None:
        matrices, numbers = checkpoints.marks(checkpoints.values(state))
        self.has_weights |= matrices > 0
        if matrices and len((loaded := self._begin()).states) >= _MOST_STATES:
            loaded.is_partly_unseen = True
        elif matrices:
            loaded.states.append(marks.State(matrices, marks.read(self.audits, numbers), checkpoints.names(state)))

    def _has_matched(self, kind: type, missing_keys: object = None, unexpected_keys: object = None) -> None:
        """It is also made for each layer's hooks. The last is the result."""
        if (caller := next(stacks.outside_frames())).f_code.co_name != "load_state_dict" or not self.is_trainers():
            return
        if (count := self._in_memory) >= _MOST_IN_MEMORY:
            self.unpatch(kind, "__new__")
        known, self._in_memory = stacks.variables(caller), count + 1
        model, state, unexpected = known.get("self"), known.get("state_dict"), checkpoints.keys(unexpected_keys)
        matched = len(checkpoints.values(state)) - len(unexpected)
        self._note_keys(model, matched, checkpoints.keys(missing_keys), unexpected)
        if (loaded := self.loaded) and loaded.states and not loaded.receivers and checkpoints.is_own(model, state):
            self._compare_own(model, loaded.states)
        if matched > 0 and (self.loaded or not self.loops.backwards):
            self._begin().receivers.update(id(named.weight) for named in parameters.named(model))
            self._mark(state)

    def _compare_own(self, model: object, states: list[marks.State]) -> None:
        """The program updated the model's own state with the saved keys that fit, and a prefix let none fit."""
        own = {named.name: named.weight for named in parameters.named(model)}
        if any(key in own for state in states for key in state.keys):
            return
        event = max((_keys_matched(model, 0, list(own), state.keys) for state in states), key=lambda one: one.renamed)
        if event.renamed > len(own) / 2:
            now = marks.read(self.audits, checkpoints.marks(own.values(), marks.shapes(states)).numbers)
            self.audits.then(partial(self._record_unless_copied, event, marks.pairs(states, now)))

    def _record_unless_copied(self, event: events.KeysMatched, pairs: marks.Pairs) -> None:
        """Or it copied the saved values into that state, in place."""
        if max((cosine for _, cosine in marks.likenesses(pairs)), default=1.0) < _COPIED:
            self.tracer.emit(event)

    def _has_loaded_pretrained(self, model: object = None, loading_info: object = None, **others: object) -> None:
        missing, unexpected = (objects.field(loading_info, f"{side}_keys") for side in ("missing", "unexpected"))
        if self.is_trainers():
            matched = len(parameters.named(model)) - len(checkpoints.keys(missing))
            self._note_keys(model, matched, checkpoints.keys(missing), checkpoints.keys(unexpected))
            self._begin().is_partly_unseen = True

    def _note_keys(self, model: object, matched: int, missing: list[str], unexpected: list[str]) -> None:
        self.tracer.ensure("trainer").emit(_keys_matched(model, matched, missing, unexpected))
        self.has_weights = True

    def _before_backward(self, loop: Loop, losses: object) -> None:
        if loop is self.loops.lead and (loaded := self.loaded):
            self.subscribe(self.light.before_backward, self._before_backward, False)
            self.loaded = None
            self.settled.tell(loaded)


def _keys_matched(model: object, matched: int, missing: list[str], unexpected: list[str]) -> events.KeysMatched:
    counts = max(matched, 0), len(missing), len(unexpected), missing[:_MOST_NAMED], unexpected[:_MOST_NAMED]
    renaming = checkpoints.renaming(missing, unexpected) if len(unexpected) > matched else ("", "", 0)
    return events.KeysMatched(monotonic(), type(model).__name__, stacks.call_site(), *counts, *renaming)
