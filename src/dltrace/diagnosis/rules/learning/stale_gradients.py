"""`stale-gradients`: gradients are never cleared, or are cleared before an accumulation has used them."""

from __future__ import annotations

from collections.abc import Iterator

from dltrace.diagnosis.findings import LIKELY, PROVEN, Finding
from dltrace.diagnosis.kinds import Kind
from dltrace.diagnosis.silent_faults import gradient_places, silent_fault
from dltrace.journal import events
from dltrace.timeline.run import Run


def stale_gradients(run: Run) -> Iterator[Finding]:
    for trainer in run.last_attempt:
        for use in trainer.events(events.GradientUse):
            if use.fate == events.KEPT:
                summary = f"the gradients of the {use.name} optimizer are not cleared between its steps"
                evidence = "Each backward pass added to the gradients that the last step had already used, so a step "
                evidence += "follows the sum of all the batches so far"
                fix = "Call zero_grad() on this optimizer once for each of its steps, on every path through the loop."
            elif use.fate == events.DROPPED:
                summary = f"the gradients of the {use.name} optimizer are cleared while they are being accumulated"
                evidence = f"Of the {use.passes:,} backward passes before a step, only the last reached the weights"
                fix = "To accumulate, call zero_grad() only right after optimizer.step(), and not before each backward "
                fix += "pass. Otherwise move optimizer.step() into the loop, after each pass."
            else:
                continue
            confidence = PROVEN if use.fate == events.KEPT else LIKELY
            facts, places = [evidence, "That was so at three audits in a row"], gradient_places(use)
            yield silent_fault(Kind.STALE_GRADIENTS, confidence, summary, fix, trainer, use.time, facts, places)
