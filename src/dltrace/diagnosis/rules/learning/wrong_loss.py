"""`wrong-loss`: a loss is given numbers of the wrong sort, or of shapes that broadcast."""

from __future__ import annotations

from collections.abc import Iterator

from dltrace.diagnosis.findings import LIKELY, PROVEN, Finding, at
from dltrace.diagnosis.kinds import Kind
from dltrace.diagnosis.silent_faults import silent_fault
from dltrace.journal import events
from dltrace.timeline.run import Run


def wrong_loss(run: Run) -> Iterator[Finding]:
    for trainer in run.last_attempt:
        for flaw in trainer.events(events.LossFlaw):
            summary, evidence, fix = _in_words(flaw)
            confidence = PROVEN if flaw.given == flaw.taken else LIKELY
            places = at("loss computed here", flaw.site) + at("backward pass", flaw.backward_site)
            yield silent_fault(Kind.WRONG_LOSS, confidence, summary, fix, trainer, flaw.time, [evidence], places)


def _in_words(flaw: events.LossFlaw) -> tuple[str, str, str]:
    if flaw.given.startswith("["):
        return (
            f"the loss broadcasts predictions of shape {flaw.given} against its targets, to {flaw.taken}",
            "Each prediction is compared with every target of the batch, so the model learns to predict their mean",
            "Give the predictions and the targets the same shape, with squeeze(1) or unsqueeze(1).",
        )
    if flaw.taken == "across the batch":
        return (
            "the softmax before the loss runs across the batch, and not across the classes",
            "It has dim=0, so each sample's probabilities do not add up to one, and depend on the other samples",
            "Pass dim=1 to log_softmax, or pass the raw scores to cross_entropy.",
        )
    if flaw.function == "kl_div":
        return (
            "a KL divergence loss is given a softmax, and not log-probabilities",
            "It takes no logarithm of its input, so the model learns the targets' top class, not their probabilities",
            "Pass the log_softmax of the model's scores as the first argument. The targets stay probabilities.",
        )
    if flaw.taken == "logarithms":
        return (
            f"a negative log-likelihood loss is given {'raw scores' if flaw.given == 'scores' else f'a {flaw.given}'}, "
            "and not log-probabilities",
            "That loss takes no logarithm itself, so its value is no cross-entropy, and may be negative",
            "Pass the model's raw scores to cross_entropy, or their log_softmax to nll_loss.",
        )
    return (
        f"a {flaw.given} is applied before a loss that applies its own {flaw.taken}",
        "The loss takes numbers between 0 and 1 for raw scores, so it cannot get near zero, and its gradients are weak",
        f"Pass the raw scores to the loss, and apply the {flaw.given} only where probabilities are needed.",
    )
