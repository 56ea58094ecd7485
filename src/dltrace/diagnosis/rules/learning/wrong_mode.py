"""`wrong-mode`: a model is trained in eval mode, or evaluated in training mode."""

from __future__ import annotations

from collections.abc import Iterator

from dltrace.diagnosis.findings import LIKELY, POSSIBLE, Finding, at
from dltrace.diagnosis.kinds import Kind
from dltrace.diagnosis.silent_faults import silent_fault
from dltrace.journal import events
from dltrace.journal.records import NO_LOADER
from dltrace.timeline import words
from dltrace.timeline.learning.evaluations import validations
from dltrace.timeline.process import Loader, Process
from dltrace.timeline.run import Run
from dltrace.timeline.steps import EVALUATION


def _layers(event: events.TrainedInEval | events.EvaluatedInTraining) -> str:
    more = event.layer_count - len(event.layers)
    return words.listed([*event.layers, f"{more:,} more"] if more else event.layers)


def trained_in_eval(run: Run) -> Iterator[Finding]:
    for trainer in run.last_attempt:
        for event in {(event.model, event.site): event for event in trainer.events(events.TrainedInEval)}.values():
            reason = _reason_to_doubt(trainer, event)
            yield silent_fault(
                Kind.WRONG_MODE,
                LIKELY if reason else POSSIBLE,
                f"the {event.model} model is being trained in eval mode",
                "Call model.train() before the training begins, and again after each evaluation.",
                trainer,
                event.time,
                evidence=[
                    reason or "The program put it in eval mode before it trained it, which may be meant",
                    f"So dropout is off, and BatchNorm's statistics stand still. That affects {_layers(event)}",
                ],
                places=at("put in eval mode here", event.site) + at("optimizer step", event.step_site),
            )


def _reason_to_doubt(trainer: Process, event: events.TrainedInEval) -> str:
    if event.has_trained:
        return "It was trained in training mode at first, and not put back in it after eval()"
    if event.library:
        return f"{event.library}() left it in eval mode"
    since = (epoch for epoch in trainer.epochs.values() if event.time - event.seconds < epoch.start.time)
    following = next(since, None) if event.seconds else None
    # With no loader to go by: who means to train in eval mode sets it once, and an evaluation does so each time.
    is_evaluated = (following.loader and following.loader.purpose == EVALUATION) if following else event.is_routine
    return "It was put in eval mode for an evaluation, and never back" if is_evaluated else ""


def evaluated_in_training(run: Run) -> Iterator[Finding]:
    for trainer in run.last_attempt:
        for event in trainer.events(events.EvaluatedInTraining):
            loader = trainer.loaders.get(event.loader)
            if not loader or loader.purpose != EVALUATION:
                continue
            if event.calls != 1 or event.rows > (loader.batch_size or event.rows):
                continue  # Monte Carlo dropout calls the model several times on a batch, or once on copies of it
            yield _evaluated(trainer, event, loader, is_regular=bool(validations(loader)))


def scored_in_training(run: Run) -> Iterator[Finding]:
    """With no loader, only a repeat from the same line shows an evaluation."""
    for trainer in run.last_attempt:
        unfed = [event for event in trainer.events(events.EvaluatedInTraining) if event.loader == NO_LOADER]
        sites = [event.site for event in unfed]
        if event := next((event for event in unfed if sites.count(event.site) > 1), None):
            yield _evaluated(trainer, event, None, is_regular=True)


def _evaluated(trainer: Process, event: events.EvaluatedInTraining, loader: Loader | None, is_regular: bool) -> Finding:
    return silent_fault(
        Kind.WRONG_MODE,
        LIKELY if is_regular else POSSIBLE,
        f"the {event.model} model is evaluated in training mode" + (f", on {words.loader(loader)}" if loader else ""),
        "Call model.eval() before the evaluation, and model.train() after it.",
        trainer,
        event.time,
        evidence=[
            "" if loader else "The training pauses now and then, and a loss is computed without gradients",
            f"So dropout is on, and BatchNorm learns from these batches. That affects {_layers(event)}",
            "" if is_regular else "It is no regular validation, so this may be meant",
        ],
        places=at("model called here", event.site) + at("loader made here", loader.site if loader else None),
    )
