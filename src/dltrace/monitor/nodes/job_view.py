"""What one node's monitor sees of the whole job. The run's folder can never hold it up for long."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from dltrace.store import documents, shared
from dltrace.store.claims import Claims
from dltrace.store.discovery import is_node, subfolders
from dltrace.store.layout import NodeInfo
from dltrace.system import mounts
from dltrace.timeline.linking import find_node, link
from dltrace.timeline.node import Node
from dltrace.timeline.run import Run

_ALL_NODES_UP_TO = 16  # in a wider job, only rank 0's monitor keeps reading the others' records
_LONGEST_READ = 30.0  # seconds for the other nodes' records; those that are left count as missing
_REUSED_FOR = 10.0  # seconds; a healthy node's copies come no faster


@shared.guarded
def _mount_of(folder: Path) -> mounts.Mount:
    return mounts.mount_of(os.path.realpath(folder))


def without_old_copies(run: Run, moment: float) -> Run:
    """Where ranks were before a standstill began may contradict where the others stand."""
    nodes = [node for node in run.nodes if not node.is_older_than(moment)]
    return run if len(nodes) == len(run.nodes) else Run(nodes)


class JobView:
    def __init__(self, node: NodeInfo) -> None:
        self.is_wide = self.has_first_rank = False
        self.mount = mounts.mount_of(node.folder)
        self.follow(node)
        if node.journals != node.folder:
            shared.guard(str(self.run_folder.parent))
            with contextlib.suppress(OSError):
                self.mount = _mount_of(self.run_folder)

    def follow(self, node: NodeInfo) -> None:
        """To the run that the node has moved to."""
        self.node, self.run_folder = node, Path(node.folder).parent
        self.claims = Claims(self.run_folder)
        self._infos: dict[Path, NodeInfo] = {}
        self._others: list[Node] = []
        self._read_at = 0.0

    @property
    def is_cut_off(self) -> bool:
        """The run's folder does not answer."""
        return shared.is_silent(self.run_folder)

    def sees_all(self, run: Run) -> bool:
        return not self.is_cut_off and (len(run.nodes) > 1 or not self.is_wide)

    def load(self, afresh: bool = False) -> Run:
        """With the other nodes, if this one is to read them."""
        if self.is_wide and not self.has_first_rank:
            run = link([self._own()])
            self.has_first_rank = any(trainer.rank == 0 for trainer in run.last_attempt)
            if not self.has_first_rank:
                return run
        is_recent = shared.is_guarded(self.run_folder) and time.monotonic() < self._read_at + _REUSED_FOR
        if afresh or not (is_recent and all(node.journals.lag for node in self._others)):
            was_wide, folders = self.is_wide, self._other_folders()
            if self.is_wide and not was_wide:
                return self.load()
            if self.is_wide:  # too much to keep
                return link([self._own(), *self._found(folders)])
            self._others, self._read_at = self._found(folders), time.monotonic()
        return link([self._own(), *self._others])

    def load_all(self) -> Run:
        return link([self._own(), *self._found(self._other_folders())])

    def load_since(self, moment: float) -> Run:
        return without_old_copies(self.load(afresh=True), moment)

    def _own(self) -> Node:
        return find_node(Path(self.node.folder), self.node)

    def _other_folders(self) -> list[Path]:
        with contextlib.suppress(OSError):
            folders = [folder for folder in subfolders(self.run_folder) if folder != Path(self.node.folder)]
            self.is_wide |= len(folders) >= _ALL_NODES_UP_TO
            return folders
        return []

    def _found(self, folders: list[Path]) -> list[Node]:
        nodes, deadline = [], time.monotonic() + _LONGEST_READ
        for folder in folders:
            if time.monotonic() < deadline:
                with contextlib.suppress(OSError):
                    if folder not in self._infos and is_node(folder):
                        self._infos[folder] = documents.node_info(folder) or NodeInfo(self.node.run_id)
                    if folder in self._infos:
                        nodes.append(find_node(folder, self._infos[folder]))
        return nodes
