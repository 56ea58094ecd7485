"""`input-bound`: a trainer that loses much time waiting for data, or for its workers to start."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator

from dltrace.diagnosis.findings import INFO, LIKELY, WARNING, Finding, Place, at
from dltrace.diagnosis.kinds import Blame, Kind
from dltrace.journal import events
from dltrace.timeline import words
from dltrace.timeline.process import Loader
from dltrace.timeline.run import Run
from dltrace.timeline.speed.cores import core_use, overlapping
from dltrace.timeline.speed.hot_lines import descriptions, hot_lines
from dltrace.timeline.speed.intervals import worker_stops
from dltrace.timeline.speed.pace import slowed
from dltrace.timeline.speed.profile import Profile, profiles, recent_window

_MOST_TRAINERS = 4  # those that waited longest; the others would only repeat the finding
_HICCUPS = 2  # of the longest waits are left out, as they do not make a slow pipeline
_WORTH_SAYING = 1.5  # seconds lost in all
_FEWEST_STEPS, _MUCH_LOST = 20, 10.0  # fewer steps than this say little, unless they lost that many seconds
_STEP_SHARE, _RUN_SHARE = 0.4, 0.25  # lost of each step, and of the whole loop: less is not worth a change
_LONG_WAIT = 0.01  # seconds; a toy loop also waits most of its time, but for far less than this
_MANY_STEPS, _NEARLY_ALL = 40, 0.8  # a short run that loses this share of so many steps will do so when long
_LONG_RUN, _LONG_WAIT_IN_LONG_RUN = 15.0, 0.0025  # once that many seconds are lost, shorter waits count too
_UNDENIABLE_WAIT = 0.1  # seconds; a busy machine does not cause that in every step
_HANDOVER = 2  # a batch's wait may be this many times its loading, since it must also be sent
_FEWEST_STARTS, _SLOW_START = 3, 0.3  # epochs, and seconds each: forking a small process takes far less
_MANY_STARTS, _STARTS_SHARE, _STARTS_LOST = 5, 0.5, 4.0  # a short run that is mostly restarts will be so when long
_RESTARTS_WARNING = 30.0  # seconds lost to restarts that deserve a warning in any run
_RESTARTS_MENTIONED = 0.05  # the share of the loop from which persistent workers are worth advising
_MOST_GROWTH = 4  # times the present workers: an estimate from one setting reaches no further
_WORTHY_GAIN = 1.2
_FEWEST_ROUNDS = 4  # of batches from each worker; they come together, so only one of them is waited for
_SLOWER = 1.5  # times as long as before, from which the earlier steps would spoil the promised gain
_HAS_RECOVERED = _STEP_SHARE / 2  # far enough below it that noise does not end a warning
_SHORTEST_WORK = 1e-6  # seconds, to divide by


def input_bound(run: Run) -> Iterator[Finding]:
    waiting = [process for process in run.last_attempt if process.state.waited >= _MANY_STEPS * _LONG_WAIT]
    for trainer in sorted(waiting, key=lambda trainer: -trainer.state.waited)[:_MOST_TRAINERS]:
        if not (steps := trainer.steps(recent_window(1))):
            continue
        # Each loader's losses and the time that they are a share of must come from the same stretch of the run.
        span = steps[-1].time - steps[0].time + steps[0].wait
        for profile in profiles(trainer, since=steps[0].time):
            if profile.loader and (found := _finding(profile, profile.loader, span)):
                yield found


def _felt_share(profile: Profile) -> float:
    """Of the host's waits. They are harmless for as long as the GPU still has queued work."""
    wait = profile.phases["wait"].mean if profile.gpu else 0.0
    # A queue hides no wait that is far longer than the usual ones.
    rare = sum(profile.waits) - wait * len(profile.usual)
    return (profile.gpu.idle["wait"] * len(profile.usual) + rare) / sum(profile.waits) if profile.gpu and wait else 1.0


def _is_starved(profile: Profile, loader: Loader, span: float) -> bool:
    felt = _felt_share(profile)
    lost = sum(sorted(profile.waits)[:-_HICCUPS]) * felt
    wait, load = lost / max(len(profile.waits), 1), (profile.load_seconds or 0) / max(loader.workers, 1)
    # The loading itself must explain the wait, or a busy machine would make any toy loop look starved.
    explained = min(wait, _HANDOVER * load)
    is_long = wait >= _UNDENIABLE_WAIT or explained >= (_LONG_WAIT if lost < _LONG_RUN else _LONG_WAIT_IN_LONG_RUN)
    is_enough = lost >= (_WORTH_SAYING if len(profile.waits) >= _FEWEST_STEPS else _MUCH_LOST)
    is_enough |= len(profile.waits) >= _MANY_STEPS and _lost_share(profile) >= _NEARLY_ALL
    return is_long and is_enough and _lost_share(profile) >= _STEP_SHARE and lost >= span * _RUN_SHARE


def _lost_share(profile: Profile) -> float:
    return profile.wait_share * _felt_share(profile)


def _since(profile: Profile, time: float) -> Profile:
    """The same loop from then on, if enough of it was seen."""
    later = next(other for other in profiles(profile.trainer, since=time) if other.loader is profile.loader)
    enough = max(_FEWEST_STEPS, _FEWEST_ROUNDS * profile.loader.workers if profile.loader else 0)
    return later if len(later.steps) >= enough and bool(later.gpu) == bool(profile.gpu) else profile


def _as_it_goes_on(profile: Profile) -> Profile:
    """Advice is for the steps to come. Those are not like a first epoch that fills a cache, or like quicker times."""
    change = slowed(profile.trainer, _SLOWER)
    if change and change.after.paces[0].loader == profile.id:
        return _since(profile, (change.after if change.is_sudden else change.lately).start)
    starts = (epoch.start for epoch in profile.trainer.epochs.values())
    if second := next((start for start in starts if start.loader == profile.id and start.number == 1), None):
        return _since(profile, second.time)
    # An endless stream has no second epoch.
    times = [step.time for step in profile.trainer.steps(recent_window(1)) if step.loader == profile.id]
    later_half = _since(profile, statistics.median_low(times))
    return later_half if _lost_share(later_half) < _HAS_RECOVERED else profile


def _finding(profile: Profile, loader: Loader, span: float) -> Finding | None:
    trainer, starts, restarting = profile.trainer, len(profile.startups), sum(profile.startups[1:])
    stops = (
        [stop.end - stop.start for number, stop in worker_stops(trainer) if number == loader.id] if starts > 1 else []
    )
    restarting += sum(stops[-starts:-1])
    if _is_starved(profile, loader, span):
        now, who = _as_it_goes_on(profile), f"the GPU of {trainer.name}" if profile.gpu else trainer.name
        if (share := _lost_share(now)) >= _HAS_RECOVERED:
            severity, summary = WARNING, f"{who} waits for {words.loader(loader)} during {share:.0%} of each step"
            evidence, fixes, places = _slow_loading(now, loader)
        else:
            lost = words.duration(sum(profile.waits) * _felt_share(profile) - sum(now.steps) * share)
            severity, summary = INFO, f"{who} waited {lost} for {words.loader(loader)} early in the run"
            evidence = [f"It now waits during {share:.0%} of each step, as when a cache has filled"]
            fixes = ["Nothing, unless that time matters. Then keep what is cached from run to run."]
            places = _loading_places(loader)
    elif starts >= _FEWEST_STARTS and restarting >= max(_WORTH_SAYING, span * _RUN_SHARE, _SLOW_START * starts):
        is_mostly_restarts = starts >= _MANY_STARTS and restarting >= max(_STARTS_LOST, span * _STARTS_SHARE)
        severity = WARNING if is_mostly_restarts or restarting >= _RESTARTS_WARNING else INFO
        share = restarting / span
        summary = f"{trainer.name} spends {share:.0%} of its time restarting the workers of {words.loader(loader)}"
        evidence, fixes, places = [], [], []
    else:
        return None
    if restarting > span * _RESTARTS_MENTIONED:
        evidence.append(f"Starting workers takes {words.duration(statistics.median(profile.startups))} in each epoch")
        fixes.append(
            f"persistent_workers=True would save up to {words.duration(restarting)} of these {words.duration(span)}."
        )
    return Finding(
        Kind.INPUT_BOUND,
        severity,
        LIKELY,
        Blame.CODE,
        summary,
        " ".join(fixes),
        trainer,
        trainer.last_seen,
        evidence=evidence,
        places=places + at("loader made here", loader.site),
        blames_rank=False,
    )


def _most_gain(profile: Profile) -> float:
    """Each step takes its share of the cores, so steps can come only as much more often as there are cores to spare."""
    steps = profile.trainer.steps(recent_window(1))
    samples = overlapping(profile.trainer.node.events(events.CpuSample), steps[0].time, steps[-1].time)
    if not (use := core_use(samples)) or use.used <= 0:
        return math.inf
    cores = min(samples[-1].cores - use.foreign - use.stolen, samples[-1].quota or math.inf)
    return max(1.0, cores / use.used)


def _slow_loading(profile: Profile, loader: Loader) -> tuple[list[str], list[str], list[Place]]:
    """Evidence, fixes and places."""
    step, wait = statistics.fmean(profile.steps), statistics.fmean(profile.waits)
    load, work = profile.load_seconds or wait, max(step - wait * _felt_share(profile), _SHORTEST_WORK)
    cost = (
        f"A batch takes {words.duration(load)} to load with num_workers={loader.workers}, "
        f"and {words.duration(work)} to use"
    )
    if loader.workers and wait > _HANDOVER * load:
        why = "Loading explains little of the wait, which leaves handing the batches over. More workers would not help"
        fix = "Have collate_fn return a few large tensors, and not many small ones or long lists of Python objects."
        return [cost, why], [fix], at("collate_fn", loader.collate_site) + at("dataset", loader.dataset_site)
    fixes = ["Make the hot line cheaper, or do its work once."]
    most = _most_gain(profile)
    wanted = math.ceil(min(load / work, min(most, _MOST_GROWTH) * max(loader.workers, 1)))
    gain = min(most, step / max(work, load / wanted))
    if wanted > loader.workers and gain >= _WORTHY_GAIN:
        fixes.append(f"num_workers={wanted} would make steps about {gain:.1f} times as fast.")
        if loader.iterable and loader.workers <= 1 < wanted:
            fixes.append("Each worker must then yield only its own share of the stream: see get_worker_info().")
    elif most < _WORTHY_GAIN:
        fixes.append("More workers would need more cores: this job's are all busy.")
    return [cost, *descriptions(hot_lines(loader))], fixes, _loading_places(loader)


def _loading_places(loader: Loader) -> list[Place]:
    return at("hot line", *(hot.line for hot in hot_lines(loader))) or at("dataset", loader.dataset_site)
