"""The calls of the outermost module: where a forward pass begins, and evaluation or generation without a loader.

A global hook slows every module down. So ours is put in place only where such a call may come, and removes itself.
"""

from __future__ import annotations

import collections
import math
from time import monotonic
from types import ModuleType

from dltrace.agent.core.patching import Watch
from dltrace.agent.core.rations import Ration
from dltrace.agent.core.shield import shielded
from dltrace.agent.core.topics import Topic
from dltrace.agent.core.tracer import Tracer
from dltrace.agent.peek import modes, modules
from dltrace.agent.peek.objects import torch
from dltrace.agent.steps.loop import Loop
from dltrace.agent.steps.loops import LoopProbe
from dltrace.journal.records import Inference

_MANY_CALLS = 8  # of one module; a teacher or a target network makes fewer in a step
_FIRST_CALLS = 16  # after which a program without optimizer or loader is taken to be one for inference
_LONGEST_RECORD = 1.0  # seconds
_WATCHED_CALLS, _CALL_INTERVAL = 20_000, 0.0005  # at once, and seconds for each further one: watching it takes 10 µs
_GENERATORS = {
    "transformers.generation.utils": ("GenerationMixin", "_sample", "_beam_search", "_assisted_decoding"),
    "vllm.entrypoints.llm": ("LLM", "_run_engine"),
}


class _Stretch:
    """Calls without gradients, with no training between."""

    def __init__(self, began: float) -> None:
        self.began, self.inside, self.calls = began, 0.0, 0
        self.ended: float | None = None  # None if its calls are not watched
        self.is_in_eval_mode = False
        self.by_module: collections.Counter[int] = collections.Counter()


class Models(LoopProbe):
    _hook = modules.Hook()

    def __init__(self, tracer: Tracer) -> None:
        self.evaluates: Topic[[object]] = Topic()  # a module, before its `eval()`
        self.infers: Topic[[object, object]] = Topic()  # a call without gradients, that no evaluation loader feeds
        super().__init__(tracer)

    def renew(self) -> None:
        self._hook.remove()
        self._stretch: _Stretch | None = None
        self._called_at = 0.0
        self._brief_at = -2  # the loop's steps at the last stretch that was part of the training
        self._recorded_at = -1  # its passes at the last one that was not
        self._began_with_calls = False  # as a loop must whose data they make
        self._first_calls: list[tuple[float, float]] = []
        self._ration = Ration(_WATCHED_CALLS, _CALL_INTERVAL)

    def install(self) -> None:
        self.loops.sees_models = True
        self._hook.set_up(shielded(self._called), shielded(self._returned))
        self.undo_with(self._stop_looking)
        self.subscribe(self.on.compiler_used, self._stop_looking)  # or it compiles anew as the hook comes and goes
        for topic in (self.detail.step_began, self.detail.after_backward, self.detail.after_update):
            self.subscribe(topic, self._look)
        self.subscribe(self.detail.before_backward, self._look_away)  # activation checkpointing runs modules again
        self.subscribe(self.detail.tick, self._tick)
        self.subscribe(self.loops.epoch_ended, self._look)
        self.subscribe(self.on.forked_in_child, self._look)
        self.subscribe(self.on.ended, self._ended)
        self.watch(torch.nn.Module, "eval", self._evaluates)
        self.when_imported("transformers.modeling_utils", self._watch_pretrained)
        for name in _GENERATORS:
            self.when_imported(name, self._watch_generator)
        self._look()

    def _watch_pretrained(self, module: ModuleType) -> None:
        if "eval" in module.PreTrainedModel.__dict__:  # which does not call torch's
            self.watch(module.PreTrainedModel, "eval", self._evaluates)

    def _stop_looking(self) -> None:
        self.loops.sees_models = False
        self._hook.remove()

    def _look(self, *told: object) -> None:
        if self.loops.sees_models:
            self._hook.await_call()

    def _look_away(self, *told: object) -> None:
        self._hook.remove()

    def _tick(self, loop: Loop) -> None:
        # Where a loader feeds quick steps, only `eval()` and the end of an epoch announce an evaluation.
        self.subscribe(self.light.after_update, self._look, loop.epoch is None or not loop.budget.is_quick)

    def _evaluates(self, module: object) -> None:
        self.evaluates.tell(module)
        if self.loops.sees_models:
            self._hook.await_call()
        elif self.loops.local.loop is self.loops.lead and self.loops.backwards and not self._stretch:
            self._open(monotonic())

    def _called(self, module: object, arguments: object) -> None:
        loops = self.loops
        loop, epoch = loops.lead, loops.lead.epoch
        if loop.is_in_backward or not loops.is_leading():
            return
        has_loader = epoch is not None and not (epoch.has_ended or epoch.loader.trains)
        if is_plain := torch.is_grad_enabled() or has_loader:
            self._close()
        else:
            self.infers.tell(module, arguments)
            self._called_at = monotonic()
            stretch = self._stretch or self._open(self._called_at)
            stretch.ended, stretch.is_in_eval_mode = None, not modes.is_training(module)
            if self._ration.take():
                self._hook.await_return(module)
            elif not loop.passes:
                self.tracer.note_gap("the later steps of inference", "they are too short to count at a fair cost")
        if loop.timer.is_open and (is_plain or not loop.passes):
            loop.timer.tell(self.detail.model_called, loop, module, arguments)
            loop.timer.begin_forward()

    def _returned(self, module: int) -> None:
        loop, stretch, now = self.loops.lead, self._stretch, self.tracer.progress()
        self._look()
        if stretch is None:
            return
        stretch.ended, stretch.inside = now, stretch.inside + now - self._called_at
        stretch.by_module[module] = calls = stretch.by_module[module] + 1
        if calls > stretch.calls:
            stretch.calls = calls
            if self._only_infers(loop):
                self._first_calls.append((self._called_at, now))
                if loop.count or len(self._first_calls) >= _FIRST_CALLS:
                    self._count_calls(loop)
        if now - stretch.began > _LONGEST_RECORD and self._stands_out(stretch, now - stretch.began):
            self._close()

    def _only_infers(self, loop: Loop) -> bool:
        return not (self.loops.backwards or self.loops.newest or loop.epoch)

    def _count_calls(self, loop: Loop) -> None:
        calls, self._first_calls = self._first_calls, []
        if calls:
            loop.end_inference(calls[0][0], [ended for _, ended in calls])

    def _open(self, now: float) -> _Stretch:
        self._stretch = _Stretch(now)
        self._listen(True)
        return self._stretch

    def _listen(self, is_wanted: bool) -> None:
        self.subscribe(self.light.before_backward, self._training, is_wanted)
        self.subscribe(self.loops.epoch_began, self._training, is_wanted)

    def _training(self, *told: object) -> None:
        if self.loops.local.loop is self.loops.lead:
            self._close()

    def _stands_out(self, stretch: _Stretch, seconds: float) -> bool:
        """Or else it is part of the training."""
        loop = self.loops.lead
        if stretch.calls >= _MANY_CALLS or (stretch.ended and loop.passes == self._recorded_at):
            return True
        step = loop.budget.usual or (math.inf if loop.passes else _LONGEST_RECORD)
        return seconds > (1 if stretch.ended else 2) * step and loop.count > self._brief_at + 1

    def _close(self) -> None:
        stretch, self._stretch, loop = self._stretch, None, self.loops.lead
        if stretch is None:
            return
        self._listen(False)
        if not self._stands_out(stretch, seconds := (stretch.ended or monotonic()) - stretch.began):
            self._brief_at = loop.count
            loop.timer.add_forward(stretch.inside)
        elif not self._only_infers(loop):
            self._recorded_at = loop.passes
            if not self.loops.sees_models:
                loop.give_up_detail()  # whose forward pass began with the step
            self._began_with_calls |= not self.loops.backwards
            is_check = stretch.is_in_eval_mode and not self._began_with_calls
            record = Inference(stretch.began, loop.id, seconds, stretch.inside, stretch.calls, False, is_check)
            self.tracer.record(record)
            self.loops.interrupted.tell()

    def _ended(self) -> None:
        if self._only_infers(self.loops.lead):
            self._count_calls(self.loops.lead)
        if self._stretch and self._stretch.ended:
            self._close()

    def _watch_generator(self, module: ModuleType) -> None:
        kind, *methods = _GENERATORS[module.__name__]
        for method in methods:
            if method in module.__dict__[kind].__dict__:
                self.watch(module.__dict__[kind], method, self._generates)

    def _generates(self, *args: object, **kwargs: object) -> Watch:
        began = monotonic()
        yield
        seconds = self.tracer.progress() - began
        self.tracer.record(Inference(began, self.loops.here().id, seconds, seconds, 0, True))
