"""What of a loaded checkpoint is still in place when the training goes on, and whether its file is saved over."""

from __future__ import annotations

import os
import re
from functools import partial
from time import monotonic

from dltrace.agent.learning import marks
from dltrace.agent.learning.audits import AuditProbe
from dltrace.agent.learning.loads import Loaded, Loads
from dltrace.agent.learning.rates import Rates
from dltrace.agent.peek import checkpoints, errors, parameters
from dltrace.agent.speed.saves import Saves
from dltrace.agent.steps.loop import Optimizer
from dltrace.agent.steps.optimizers import Optimizers
from dltrace.journal import events

_MOST_OPTIMIZERS = 6
_NEW = 3  # changes to a weight, that its initialisation may make
_WHOLE = 0.8  # of a state's matrices, that an optimizer must train to be compared with it


class Resumes(AuditProbe):
    def renew(self) -> None:
        self._files: dict[str, list[str]] = {}  # by series: the loaded file, then those that were written

    def install(self) -> None:
        self._loads = self.tracer.part(Loads)
        self.subscribe(self._loads.read_optimizer, self._note_file)
        self.subscribe(self._loads.settled, self._judge)
        self.subscribe(self.tracer.part(Optimizers).restored, self._restores)
        self.subscribe(self.tracer.part(Saves).wrote, self._wrote)

    def _restores(self, known: Optimizer) -> None:
        """Not with its own empty state, which accelerate loads into each new optimizer to move it to its device."""
        if (loaded := self._loads.loaded) and self._loads.is_trainers():
            own = checkpoints.optimizer_state(known.get())
            if own.has_state or (not own.keeps_state and own in loaded.stateless):
                loaded.restored[known] = own.present_rate

    def _note_file(self, path: str) -> None:
        self._files[_series(path)] = [path]

    def _wrote(self, target: object) -> None:
        """One new name of the series may be a second stage. Two of them are a run that counts on."""
        if not (path := errors.path_of(target)) or not (paths := self._files.get(_series(path))) or path in paths[1:]:
            return
        paths.append(path)
        if path == paths[0] or len(paths) > 2:
            del self._files[_series(path)]
            self.tracer.emit(events.SavedOver(monotonic()))

    def _judge(self, loaded: Loaded) -> None:
        if loaded.restored:
            self.audits.again()  # to see where the schedule goes on
        for known in self.tracer.part(Optimizers).living()[-_MOST_OPTIMIZERS:]:
            if known.loop is None or known in loaded.restored:
                self._compare_weights(loaded, known, self._describe(loaded, known))

    def _describe(self, loaded: Loaded, known: Optimizer) -> events.Resume:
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

    def _compare_weights(self, loaded: Loaded, known: Optimizer, event: events.Resume) -> None:
        weights = parameters.trained(parameters.held_by([known.get()]))
        matrices, now = checkpoints.marks(weights, marks.shapes(loaded.states))
        if matrices and loaded.receivers and loaded.receivers.isdisjoint(map(id, weights)) and not loaded.restored:
            return  # the checkpoint was for another model, such as a teacher
        if event.is_restored and matrices and not (self._loads.has_weights or loaded.is_partly_unseen):
            changes = max(parameters.versions(known.get()).values(), default=_NEW + 1)
            event = event._replace(lacks_weights=changes <= _NEW)
        is_compared = not loaded.is_partly_unseen and (event.is_restored or loaded.receivers >= set(map(id, weights)))
        states = [state for state in loaded.states if matrices >= _WHOLE * state.matrices or event.is_restored]
        present = marks.read(self.audits, now) if is_compared else {}
        self.audits.then(partial(self._record, event, marks.pairs(states, present)))

    def _record(self, event: events.Resume, pairs: marks.Pairs) -> None:
        found = list(marks.likenesses(pairs))
        likeness = max([event.likeness, *(cosine for _, cosine in found)])
        self.tracer.emit(event._replace(distance=min((far for far, _ in found), default=None), likeness=likeness))


def _series(path: str) -> str:
    """A file's path without the numbers in its name."""
    folder, name = os.path.split(path)
    return os.path.join(folder, re.sub(r"\d+", "", name))
