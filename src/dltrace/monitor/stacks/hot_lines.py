"""Takes short bursts of stack samples where a trainer loses time: in its loading code, or in its own."""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Iterator
from time import monotonic

from dltrace.journal import events, records
from dltrace.journal.frames import users_frame
from dltrace.journal.writer import Writer
from dltrace.monitor.roster import Member, Roster
from dltrace.monitor.stacks.spy import Burst, Samples, is_background, py_spy
from dltrace.timeline.processes.sightings import waiting_frame
from dltrace.timeline.recording import State

_LOADING, _STARTING, _NOT_TRAINING, _OWN_CODE = "loading", "starting", "not training", "own code"
_WAIT_SHARE = 0.3  # of a trainer's time; with less there is little to gain
_LONG_WAIT = 0.003  # seconds a batch; a shorter wait is the loader's own overhead
_FIRST_STEPS = 256  # more than come in a tick, if each has a long wait
_LONG_START = 10.0  # seconds; imports take less
_SECONDS = 1  # a hundred samples rank the few lines that matter
_MAX_LINES = 12  # more than a report shows, and few enough for those of a whole node to fit in the journal
_FIRST_PAUSE, _PAUSE_GROWTH = 1.0, 2  # for each reason, so a run that stays slow is not sampled all the time
_TIME_TO_WRITE = 0.5  # seconds; the job's exit may be waiting


def hot_lines(pid: int, samples: Samples) -> events.HotLines:
    """Of the main thread."""
    counts = Samples()
    main = {stack: count for stack, count in samples.items() if not is_background(stack)}
    for stack, count in main.items():
        if line := users_frame(stack):
            counts[line, waiting_frame(stack) or stack[0]] += count
    lines = [(line, innermost, count) for (line, innermost), count in counts.most_common(_MAX_LINES)]
    return events.HotLines(monotonic(), pid, sum(main.values()), lines)


def _in_fetcher(samples: Samples) -> Samples:
    found = Samples()
    for stack, count in samples.items():
        fetcher = next((depth for depth, frame in enumerate(stack) if frame.file.endswith("_utils/fetch.py")), 0)
        if users_frame(stack[:fetcher]):
            found[stack[:fetcher]] += count
    return found


def _is_starved(waited: float, steps: int, seconds: float) -> bool:
    return waited > max(_WAIT_SHARE * seconds, _LONG_WAIT * steps)


def _began_starved(trainer: Member, now: float) -> bool:
    """A brief loop may be over before a second look. Its first wait does not count, as workers start in it."""
    steps = trainer.journal.recent(records.Step, _FIRST_STEPS)
    waits = [step.wait for step in steps[1:]]
    return bool(waits) and _is_starved(sum(waits), len(waits), now - steps[0].time)


def _last_loading(member: Member) -> float:
    """Even the busiest worker is often between two batches."""
    if member.journal.state.fetch_since:
        return math.inf
    fetch = member.journal.last(records.Fetch)
    return fetch.time + fetch.seconds if fetch else 0.0


def _is_mostly_own_code(timed: records.Phases) -> bool:
    named = timed.wait + timed.forward + timed.backward + timed.optimizer + timed.collective
    return timed.total - named > max(named, _LONG_WAIT * timed.steps)


class HotLines:
    def __init__(self, journal: Writer) -> None:
        self._journal, self._has_py_spy = journal, bool(py_spy())
        self._last_move: weakref.WeakKeyDictionary[Member, tuple[float, State]] = weakref.WeakKeyDictionary()
        self._burst: Burst | None = None
        self._reason = ""
        self._bursts: collections.Counter[str] = collections.Counter()
        self._not_before: dict[str, float] = collections.defaultdict(float)

    def check(self, roster: Roster) -> None:
        now, wanted = monotonic(), list(self.wanted(roster))
        # Samples count only for the part of the time that they lie in, so a burst ends with its reason.
        if self._burst and (self._burst.is_over or self._reason not in (_LOADING, *(reason for reason, _ in wanted))):
            self.finish()
        for reason, member in wanted:
            if self._has_py_spy and not self._burst and now >= self._not_before[reason]:
                self._burst, self._reason = Burst(member.pid, events.HOT_LINES_RATE, _SECONDS), reason
                self._not_before[reason] = now + _FIRST_PAUSE * _PAUSE_GROWTH ** self._bursts[reason]
                self._bursts[reason] += 1

    def wanted(self, roster: Roster) -> Iterator[tuple[str, Member]]:
        now, trainers = monotonic(), roster.with_role("trainer")
        stepping = [trainer for trainer in trainers if trainer.journal.state.steps]
        if not stepping:  # the youngest is no launcher
            yield from ((_STARTING, trainer) for trainer in trainers[-1:] if now - trainer.seen > _LONG_START)
        for trainer in stepping:
            state = trainer.journal.state
            then, before = self._last_move.get(trainer, (now, state))
            if state.steps != before.steps or then == now:
                self._last_move[trainer] = now, state
            if then == now:
                is_starved = _began_starved(trainer, now)
            else:
                is_starved = _is_starved(state.waited - before.waited, state.steps - before.steps, now - then)
            if is_starved:
                served = [worker for worker in roster.with_role("worker") if worker.trainer == trainer.pid]
                yield _LOADING, max((*served, trainer), key=_last_loading)
            elif (
                then < now
                and not state.wait_since
                and (state.backwards, state.updates) == (before.backwards, before.updates)
            ):
                yield _NOT_TRAINING, trainer
            elif (timed := trainer.journal.last(records.Phases)) and _is_mostly_own_code(timed):
                yield _OWN_CODE, trainer

    def finish(self) -> None:
        burst, self._burst = self._burst, None
        if burst:
            burst.stop(_TIME_TO_WRITE)
            samples, is_loading = burst.collect(), self._reason == _LOADING
            found = hot_lines(burst.pid, _in_fetcher(samples) if is_loading else samples)
            if found.lines:
                end = min(found.time, burst.started + _SECONDS)
                self._journal.emit(found._replace(time=end, seconds=0.0 if is_loading else end - burst.started))
