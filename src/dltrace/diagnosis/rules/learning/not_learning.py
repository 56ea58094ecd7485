"""`not-learning`: an optimizer makes no steps, or steps that change nothing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from dltrace.diagnosis.findings import LIKELY, POSSIBLE, Finding, at
from dltrace.diagnosis.kinds import Kind
from dltrace.diagnosis.silent_faults import FIND_THE_CUT, gradient_places, silent_fault
from dltrace.journal import events
from dltrace.timeline import words
from dltrace.timeline.learning import optimizers
from dltrace.timeline.learning.numerics import are_finite
from dltrace.timeline.process import Process
from dltrace.timeline.run import Run
from dltrace.timeline.steps import TRAINING

_PATIENCE = 1000  # steps or passes. Until then a running job may be accumulating, or in its first stage
_LEAST_UPDATES = 50
_LEAST_EMPTY_EPOCHS = 2  # a loop may read a stream until it finds it empty once
_LEAST_SCALE = 2.0**-24  # 40 halvings from the usual start
_FEW_MOVED = 0.05  # of the weights. Those nearest to zero move under any update
_RECENT_LOSSES = 25
_WARMED_UP = 0.9  # of the base rate


def _has_collapsed(scale: events.LossScale | None) -> bool:
    return scale is not None and scale.scale < _LEAST_SCALE


def skipped_steps(run: Run) -> Iterator[Finding]:
    for trainer in run.last_attempt:
        scale = trainer.last(events.LossScale)
        if scale and _has_collapsed(scale) and are_finite(trainer, _RECENT_LOSSES):
            yield silent_fault(
                Kind.NOT_LEARNING,
                LIKELY,
                "the GradScaler skips every step, because the gradients are not finite at any scale",
                "Find the operation whose gradient is NaN or infinite, with torch.autograd.detect_anomaly() for one "
                "step. A square root, a norm or a logarithm at zero is usual, and a small epsilon cures it.",
                trainer,
                scale.time,
                evidence=[
                    f"Its scale has fallen to {scale.scale:.3g} in {words.count(scale.backwards, 'backward pass')}",
                    "The loss itself is finite",
                ],
                places=at("backward pass", scale.site),
            )


def no_backward(run: Run) -> Iterator[Finding]:
    for trainer in run.last_attempt:
        event, updates = trainer.last(events.NoBackward), trainer.state.updates
        if event and not trainer.state.backwards and updates >= _LEAST_UPDATES:
            yield silent_fault(
                Kind.NOT_LEARNING,
                LIKELY if trainer.has_finished or updates >= _PATIENCE else POSSIBLE,
                f"the {event.name} optimizer steps, but no backward pass ever gives its weights a gradient",
                "Call loss.backward() before optimizer.step().",
                trainer,
                event.time,
                evidence=[f"It has made {words.count(updates, 'step')}, and a step without gradients changes nothing"],
                places=at("optimizer step", event.step_site) + at("model called here", event.call_site),
            )


def empty_epochs(run: Run) -> Iterator[Finding]:
    """Until the run has finished, a stream may only be waiting for more."""
    has_stepped = any(trainer.state.steps or trainer.state.backwards for trainer in run.last_attempt)
    for trainer in (trainer for trainer in run.last_attempt if trainer.has_finished):
        for loader in trainer.loaders.values():
            epochs = [epoch for epoch in trainer.epochs.values() if epoch.loader is loader]
            empty = list(itertools.takewhile(lambda epoch: epoch.end and not epoch.batches, reversed(epochs)))
            is_spent = loader.purpose == TRAINING and loader.iterable
            if len(empty) < _LEAST_EMPTY_EPOCHS or (has_stepped and not is_spent):
                continue
            if any(epoch.end and epoch.end.reason != "exhausted" for epoch in empty):
                continue
            fix = "Check that the dataset has samples. With drop_last=True, it needs enough for a whole batch."
            if is_spent:
                fix = "Begin the stream anew in each call of the dataset's __iter__: an iterator can be read only once."
            yield silent_fault(
                Kind.NOT_LEARNING,
                LIKELY,
                f"{words.loader(loader)} gave no batch in {'its last' if is_spent else 'any of its'} "
                f"{words.count(len(empty), 'epoch')}",
                fix,
                trainer,
                empty[-1].start.time,
                evidence=["A loop over an empty loader ends at once, and raises no error"],
                places=at("dataset", loader.dataset_site) + at("loader made here", loader.site),
            )


def not_learning(run: Run) -> Iterator[Finding]:
    for trainer in run.last_attempt:
        # A scaler, or the program itself, rightly skips the steps whose gradients are not finite.
        skips_steps = _has_collapsed(trainer.last(events.LossScale)) or trainer.events(events.NonFinite)
        for idle in optimizers.latest(trainer, events.IdleOptimizer):
            if idle.passes and not skips_steps:
                yield _never_steps(trainer, idle)
        for use in (use for use in optimizers.latest(trainer, events.GradientUse) if use.updates >= _LEAST_UPDATES):
            if use.fate == events.ZERO and not are_finite(trainer, 1):
                continue  # `non-finite` says why
            if use.fate in (events.ZERO, events.ERASED):
                yield _without_gradients(trainer, use)
            elif use.fate == events.USED and use.dtype.endswith("float16") and use.most_moved < _FEW_MOVED:
                yield from _rounded_away(trainer, use)
            elif use.reached < use.weights:
                yield _partly_reached(trainer, use)


def _is_overdue(trainer: Process, optimizer: int, steps: int) -> bool:
    return trainer.has_finished or (steps >= _PATIENCE and not optimizers.another_learns(trainer, optimizer))


def _never_steps(trainer: Process, idle: events.IdleOptimizer) -> Finding:
    fix = "Call its step() in the loop. To freeze those weights, use requires_grad_(False)."
    if scale := trainer.last(events.LossScale):
        fix = (
            "If the loop calls scaler.step() for it, each step is skipped, since the gradients overflow at a scale of "
            f"{scale.scale:.3g}: let scaler.update() lower it. Otherwise call scaler.step() for it."
        )
    return silent_fault(
        Kind.NOT_LEARNING,
        LIKELY if _is_overdue(trainer, idle.optimizer, idle.passes) else POSSIBLE,
        f"the {idle.name} optimizer never steps, although its weights get gradients",
        fix,
        trainer,
        idle.time,
        evidence=[f"They did not change in {words.count(idle.passes, 'backward pass')}"],
        places=at("optimizer made here", idle.site) + at("backward pass", idle.backward_site),
    )


def _finding(
    trainer: Process, use: events.GradientUse, is_sure: bool, summary: str, fix: str, evidence: str
) -> Finding:
    confidence, places = LIKELY if is_sure else POSSIBLE, gradient_places(use)
    return silent_fault(Kind.NOT_LEARNING, confidence, summary, fix, trainer, use.time, [evidence], places)


def _partly_reached(trainer: Process, use: events.GradientUse) -> Finding:
    unreached = use.weights - use.reached
    summary = f"the {use.name} optimizer has had no gradient for {unreached:,} of its {use.weights:,} parameters"
    fix = f"If they should learn, find those whose .grad is None after backward(). {FIND_THE_CUT}"
    evidence = "That is harmless for a layer that is not used, and a fault for one that a loss should reach"
    return _finding(trainer, use, False, summary, fix, evidence)


def _without_gradients(trainer: Process, use: events.GradientUse) -> Finding:
    is_sure = not use.has_learned and _is_overdue(trainer, use.optimizer, use.updates)
    losses = trainer.recent(events.Loss, _RECENT_LOSSES)
    if use.fate == events.ERASED:
        is_sure, summary = True, f"the gradients of the {use.name} optimizer are cleared before its step can use them"
        fix = "Call zero_grad() before backward() or after step(), and never between the two. "
        fix += "Clipping to a limit of 0 clears them too."
    elif not use.reached:
        summary = f"the weights of the {use.name} optimizer get no gradients, so its steps change nothing"
        fix = FIND_THE_CUT
    elif losses and not any(loss.value for loss in losses):
        summary = "the loss is always zero, and so are its gradients"
        fix = "Check the loss's weight, its mask and its targets. A softmax over a single class gives zero too."
    else:
        summary = f"the gradients of the {use.name} optimizer are always zero"
        fix = (
            "Look before the loss for round(), sign(), a clamp, a softmax over one value, or layers that start at zero."
        )
    evidence = f"That was so at each audit, in about {words.count(use.updates, 'step')}"
    if use.has_learned:
        evidence = "That was not so at first"
        evidence += ", and a loss with a margin may rightly come to this" if use.fate == events.ZERO else ""
    return _finding(trainer, use, is_sure, summary, fix, evidence)


def _rounded_away(trainer: Process, use: events.GradientUse) -> Iterator[Finding]:
    for course in optimizers.latest(trainer, events.RateCourse):
        if course.optimizer == use.optimizer and course.peak > _WARMED_UP * (course.base or 0):
            summary = f"the updates are too small for {use.dtype} weights, which round them away"
            fix = (
                "Keep the weights in float32 and compute under torch.autocast, or use an optimizer with stochastic "
                "rounding or Kahan summation."
            )
            moved = f"No audited step changed more than {use.most_moved:.1%} of them, at rates up to {course.peak:.3g}"
            yield _finding(trainer, use, use.is_torchs, summary, fix, moved)
