"""Finds a run's folders and links its journals into a timeline."""

from __future__ import annotations

import collections
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

from dltrace.analysis.timeline import Node, Process, Run
from dltrace.journal import events, records
from dltrace.journal.format import FILE_NAME
from dltrace.journal.reader import Journal, journal_paths
from dltrace.runs import NODE_FILE, NodeInfo, read_node_info
from dltrace.settings import UsageError

_CLOCKS_AGREE = 2.0  # seconds


def _is_node(folder: Path) -> bool:
    return (folder / NODE_FILE).is_file() or bool(journal_paths(folder))


def _subfolders(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if each.is_dir() and os.access(each, os.R_OK | os.X_OK))


def _start_of(folder: Path) -> float:
    info = read_node_info(folder)
    return info.started if info else folder.stat().st_mtime


def node_folders(path: str | Path) -> list[Path]:
    """`path` is a node's folder, a run's, or a folder of runs, which stands for its latest."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise UsageError(f"{path} is not a folder" if folder.exists() else f"{path} does not exist")
    if _is_node(folder):
        return [folder]
    if nodes := list(filter(_is_node, _subfolders(folder))):
        return nodes
    runs = [nodes for run in _subfolders(folder) if (nodes := list(filter(_is_node, _subfolders(run))))]
    if not runs:
        raise UsageError(f"{path} holds no run")
    return max(runs, key=lambda nodes: _start_of(nodes[0]))


def load_run(paths: Sequence[str | Path]) -> Run:
    """One run from one folder, or from the folders that were copied from each of its nodes."""
    folders = dict.fromkeys(folder.resolve() for path in paths for folder in node_folders(path))
    infos = {folder: read_node_info(folder) or NodeInfo(run_id=folder.parent.name) for folder in folders}
    # Nodes that do not share a folder may count the launches of one job differently.
    if len(jobs := {info.run_id.partition("+")[0] for info in infos.values()}) > 1 and len(paths) > 1:
        raise UsageError(f"these folders are from different runs ({', '.join(sorted(jobs))}): report on each alone")
    distinct = {(folder.name, info.started): folder for folder, info in infos.items()}  # a node may be given twice
    nodes = [_load_node(folder, infos[folder], 0.0) for folder in distinct.values()]
    nodes.sort(key=lambda node: min((each.rank or 0 for each in node.processes if each.role == "trainer"), default=1e9))
    for position, node in enumerate(nodes[1:], 1):
        if abs(shift := _clock_difference(nodes[0], node)) > _CLOCKS_AGREE:
            nodes[position] = _load_node(node.folder, node.info, shift)
    return Run(nodes)


def _meetings(node: Node) -> dict[tuple[int, int], float]:
    """When its first rank finished `init_process_group`, which every rank does at about the same moment."""
    found: dict[tuple[int, int], float] = {}
    for trainer in (each for each in node.processes if each.role == "trainer"):
        for number, event in enumerate(trainer.journal.events(events.Distributed)):
            found.setdefault((trainer.attempt, number), event.time)
    return found


def _clock_difference(reference: Node, node: Node) -> float:
    theirs, ours = _meetings(reference), _meetings(node)
    return statistics.median([theirs[key] - ours[key] for key in theirs.keys() & ours.keys()] or [0.0])


def _load_node(folder: Path, info: NodeInfo, shift: float) -> Node:
    node = Node(folder.name, folder, info, shift)
    # While a job runs on a network file system, its own node has newer copies.
    is_spooled = info.journals != info.folder and node.is_local and Path(info.journals, NODE_FILE).is_file()
    paths: dict[str, list[tuple[int, Path]]] = collections.defaultdict(list)
    for path in journal_paths(Path(info.journals) if is_spooled else folder):
        if named := FILE_NAME.fullmatch(path.name):
            paths[named[1]].append((int(named[2]), path))
    node.monitors, node.supervisors, rehearsals = (
        sorted((Journal(path, shift) for _, path in paths[role]), key=lambda journal: journal.created)
        for role in ("monitor", "supervisor", "rehearsal")
    )
    tops = [Process(node, path, pid, "helper") for pid, path in paths["trainer"]]
    tops = sorted((each for each in tops if not each.journal.is_blank), key=lambda each: each.started)
    for journal in (*node.supervisors, *(each.journal for each in tops), *node.monitors):
        for seen in journal.events(events.ChildExit):
            node.exits.setdefault(seen.pid, []).append(seen)

    workers = [Process(node, path, pid, "worker") for pid, path in paths["worker"]]
    workers = _link_workers(tops, workers)
    tops = [each for each in tops if each.role != "worker"]
    _assign_roles(tops)
    for worker in workers:
        if trainer := worker.parent:
            worker.rank, worker.attempt = trainer.rank, trainer.attempt
            trainer.workers.append(worker)
    node.processes = tops + workers
    by_pid = {worker.pid: worker for worker in workers}
    for journal in rehearsals:
        if (started := journal.last(events.Started)) and started.parent in by_pid:
            by_pid[started.parent].rehearsals.append(journal)
    return node


def _link_workers(tops: list[Process], workers: list[Process]) -> list[Process]:
    by_pid: dict[int, list[Process]] = collections.defaultdict(list)
    for process in (*workers, *tops):  # one that failed while it imported has a trainer's journal
        by_pid[process.pid].append(process)
    linked = []
    for trainer in tops:
        for spawn in trainer.journal.events(events.WorkerSpawn):
            candidates = by_pid.get(spawn.pid, [])
            if len(candidates) > 1:
                candidates = [each for each in candidates if each.journal.created > spawn.time - 5]
                candidates.sort(key=lambda each: each.journal.created)
            absent = trainer.path.with_name(f"worker-{spawn.pid}-0.dlj")
            worker = candidates[0] if candidates else Process(trainer.node, absent, spawn.pid, "worker")
            worker.role, worker.parent, worker.spawn = "worker", trainer, spawn
            if candidates or worker.status != 0 or not trainer.node.events(events.Folded):
                linked.append(worker)

    trainers = {each.pid: each for each in tops}
    for process in (*workers, *tops):
        if process.spawn is None and (process.role == "worker" or _failed_while_spawning(process)):
            ready, started = process.journal.last(events.WorkerReady), process.journal.last(events.Started)
            parent = trainers.get(ready.trainer if ready else started.parent if started else 0)
            if process.role == "worker" or (parent and parent.epochs):
                process.role, process.parent = "worker", parent
                linked.append(process)
    return sorted(dict.fromkeys(linked), key=lambda worker: worker.started)


def _failed_while_spawning(process: Process) -> bool:
    """In a spawned process or the fork server, before its target ran."""
    functions = {frame.function for failure in process.failures for frame in failure.stack}
    return bool(functions & {"spawn_main", "import_main_path"}) and "_bootstrap" not in functions


def _integer(environment: dict[str, str], *names: str) -> int | None:
    values = (environment.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def _assign_roles(tops: list[Process]) -> None:
    latest: dict[int, Process] = {}
    environments = {}
    for process in tops:
        started = process.journal.last(events.Started)
        process.parent = latest.get(started.parent) if started else None
        latest[process.pid], environments[process] = process, started.environment if started else {}
    for process in tops:
        journal = process.journal
        trains = bool(process.loaders or journal.events(events.Distributed) or journal.count(records.BACKWARDS))
        is_new_rank = process.parent and environments[process].get("RANK") != environments[process.parent].get("RANK")
        if trains or is_new_rank or process.parent is None:
            process.role = "trainer"
            parent = process.parent
            if parent and not (parent.loaders or parent.journal.events(events.Distributed)):
                parent.role = "launcher"

    launches: collections.Counter[int] = collections.Counter()
    for trainer in (each for each in tops if each.role == "trainer"):
        environment, joined = environments[trainer], trainer.journal.last(events.Distributed)
        rank = joined.rank if joined else _integer(environment, "RANK", "SLURM_PROCID")
        size = joined.world_size if joined else _integer(environment, "WORLD_SIZE", "SLURM_NTASKS") or 1
        if rank is not None and size > 1:
            trainer.rank, trainer.world_size = rank, size
            trainer.attempt = max(launches[rank], _integer(environment, "TORCHELASTIC_RESTART_COUNT") or 0)
            launches[rank] = trainer.attempt + 1
        else:
            trainer.attempt = _integer(environment, "TORCHELASTIC_RESTART_COUNT") or 0
