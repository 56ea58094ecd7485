"""Dropout and BatchNorm in the wrong mode: off while their model trains, or on while it is evaluated."""

from __future__ import annotations

from time import monotonic

from dltrace.agent.core.rations import Ration
from dltrace.agent.core.shield import shielded
from dltrace.agent.learning.audits import AuditProbe
from dltrace.agent.peek import batches, modes, modules, objects, parameters, stacks
from dltrace.agent.peek.objects import torch
from dltrace.agent.steps.loop import Loop, Optimizer
from dltrace.agent.steps.models import Models
from dltrace.agent.steps.optimizers import Optimizers
from dltrace.journal import events
from dltrace.journal.frames import Frame, is_users

_REPEATS = 6  # audited updates in a row
_MOST_MODELS = 32
_MOST_NAMED = 3
_MOST_LATER_CALLS = 6  # on one batch, such as a decoder's after its encoder's


class _Model:
    def __init__(self) -> None:
        self.site: Frame | None = None  # of the call that put it in eval mode
        self.library = ""  # the function that made that call, if the user did not
        self.time = 0.0
        self.left_training_at = 0  # the process's updates, if the first such call found it in training mode
        self.has_trained = self.is_reported = self.is_routine = False
        self.repeats = 0


class Modes(AuditProbe):
    _hook = modules.Hook(key=-0xD18)

    def renew(self) -> None:
        self._hook.remove()
        self._models: objects.ByIdentity[_Model] = objects.ByIdentity()
        self._ration = Ration(32, 1.0)
        self._evaluated: set[int] = set()  # loaders
        self._evaluation: events.EvaluatedInTraining | None = None
        self._loader = self._calls_left = 0  # of the batch whose calls are being followed

    def install(self) -> None:
        self._hook.set_up(shielded(self._called_later), shielded(self._returned))
        self.undo_with(self._hook.remove)
        self.subscribe(self.tracer.part(Models).evaluates, self._evaluates)
        self.subscribe(self.detail.model_called, self._called_in_step)
        self.subscribe(self.audits.after_update, self._after_update)
        self.subscribe(self.on.compiler_used, self._give_up_counting)  # or it would trace the hook

    def _note(self, module: object) -> _Model | None:
        """None for a single layer. Whoever puts one in eval mode means it."""
        if self._models.get(module) is None and len(self._models.entries) < _MOST_MODELS and modes.has_layers(module):
            self._models.set(module, _Model())
        return self._models.get(module)

    def _evaluates(self, module: object) -> None:
        module = modes.uncompiled(module)
        if modes.has_layers(module) and self._ration.take() and (model := self._note(module)):
            caller = next(stacks.outside_frames()).f_code
            if modes.is_training(module) and not model.time:
                model.left_training_at = self.loops.updates
            if model.is_reported and not model.is_routine and model.site == stacks.call_site():
                model.is_routine, model.is_reported, model.repeats = True, False, 0
            if modes.is_training(module) or (is_users(caller.co_filename) and (model.library or not model.site)):
                model.site, model.time = stacks.call_site(), monotonic()
                model.library = "" if is_users(caller.co_filename) else caller.co_name
            self.audits.again()

    def are_in_eval(self, weights: list[object]) -> bool:
        evaluated = (module for module, _ in self._models.items() if not modes.is_training(module))
        return {id(named.weight) for module in evaluated for named in parameters.named(module)} >= set(map(id, weights))

    def _after_update(self, loop: Loop, known: Optimizer) -> None:
        trained: set[int] | None = None
        for module, model in self._models.items():
            if modes.is_training(module):
                model.has_trained, model.repeats = True, 0
            elif not model.is_reported:
                trained = trained or set(map(id, parameters.with_gradient(parameters.held_by([known.get()]))))
                if layers := modes.affected(module, trained, is_training=False):
                    model.repeats += 1
                    self._suspect(module, model, known, layers)

    def _suspect(self, module: object, model: _Model, known: Optimizer, layers: list[str]) -> None:
        if model.repeats < _REPEATS:
            self.audits.again()
            return
        model.is_reported, has_trained = True, model.has_trained or model.left_training_at > known.made_at
        described = type(module).__name__, layers[:_MOST_NAMED], len(layers), has_trained, model.library
        seconds = model.time and monotonic() - model.time
        sites = model.site, stacks.call_site()
        self.tracer.emit(events.TrainedInEval(monotonic(), *described, seconds, *sites, model.is_routine))

    def _called_in_step(self, loop: Loop, module: object, arguments: object) -> None:
        epoch = loop.epoch
        # A loader is known to train from its second batch on.
        if not epoch or epoch.loader.trains or (torch.is_grad_enabled() and not loop.batch):
            self._note(module)  # `train(False)` is not seen
        elif epoch.loader_id not in self._evaluated:
            self._loader, self._calls_left = epoch.loader_id, _MOST_LATER_CALLS if loop.batch <= 1 else 0
            if modes.is_training(module):
                self._evaluated.add(epoch.loader_id)
            self._examine(module, arguments)

    def _called_later(self, module: object, arguments: object) -> None:
        if self.loops.is_leading() and not torch.is_grad_enabled():
            self._calls_left -= 1
            self._examine(module, arguments)

    def _examine(self, module: object, arguments: object) -> None:
        """Counts its calls on this batch, if it is in training mode. Monte Carlo dropout makes many."""
        if modes.is_training(module) and (evaluation := self.in_training(self._loader, module, arguments)):
            self._evaluated.add(self._loader)
            self._evaluation, self._module = evaluation, objects.weakly(module)
        if self._evaluation or self._calls_left:
            self._hook.await_return(module)
            self.subscribe(self.light.step_began, self._stop_counting)
            self.subscribe(self.loops.epoch_ended, self._stop_counting)

    def in_training(self, loader: int, module: object, arguments: object) -> events.EvaluatedInTraining | None:
        """None if the mode matters to none of the layers that are trained."""
        living = (known.get() for known in self.tracer.part(Optimizers).living())
        layers = modes.affected(module, set(map(id, parameters.trained(parameters.held_by(living)))), is_training=True)
        described = type(module).__name__, layers[:_MOST_NAMED], len(layers), stacks.call_site()
        return events.EvaluatedInTraining(monotonic(), loader, *described, batches.rows(arguments)) if layers else None

    def _returned(self, module: int) -> None:
        if self._evaluation:
            self._evaluation = self._evaluation._replace(calls=self._evaluation.calls + 1)
            self._hook.await_return(self._module())
        else:
            self._hook.await_call()

    def _give_up_counting(self) -> None:
        self._evaluation = None
        self._stop_counting()

    def _stop_counting(self, *told: object) -> None:
        self.subscribe(self.light.step_began, self._stop_counting, False)
        self.subscribe(self.loops.epoch_ended, self._stop_counting, False)
        self._hook.remove()
        if self._evaluation:
            self.tracer.emit(self._evaluation)
        self._evaluation = None
