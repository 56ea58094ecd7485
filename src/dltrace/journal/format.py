"""Format 1 of the journal: where each part lies in the file. docs/record.md describes it."""

from __future__ import annotations

import functools
import re
import struct
from typing import Any, NamedTuple

from dltrace.journal import records
from dltrace.journal.events import HISTORY, KEPT, LIFE, NOTES

MAGIC = b"DLTRACE\n"
VERSION = 1
FILE_NAME = re.compile(r"(trainer|worker|rehearsal|supervisor|monitor)-(\d+)-(\d+)(?:-\d+)?\.dlj")

HEADER = struct.Struct("<8sIdd")  # magic, version, monotonic time at creation, Unix time minus monotonic time
CHECK = struct.Struct("<I")  # CRC-32 of what precedes it, after the header and after each record
EVENT_MARK = b"\xf5\xd1"  # never part of the ASCII payload
EVENT_HEAD = struct.Struct("<2sII")  # mark, sequence number, payload length
COUNTERS_AT, CELLS_AT, INDICES_AT, FIRST_LANE_AT = 64, 512, 1024, 4096
COUNTER_SLOTS = 32

Lane = str | type[Any]
_KB = 1024

# Logs in bytes, rings in records.
_LANES: dict[str, dict[Lane, int]] = {
    "trainer": {
        KEPT: 512 * _KB,
        HISTORY: 128 * _KB,
        LIFE: 1024 * _KB,
        NOTES: 256 * _KB,
        records.Step: 32768,
        records.Phases: 4096,
        records.Collective: 16384,
        records.UserSpan: 4096,
        records.CudaMemory: 4096,
        records.Fetch: 2048,
    },
    "worker": {KEPT: 8 * _KB, LIFE: 64 * _KB, NOTES: 32 * _KB, records.Fetch: 1024},
    "rehearsal": {KEPT: 4 * _KB, LIFE: 64 * _KB},
    "supervisor": {KEPT: 32 * _KB, LIFE: 16 * _KB},
    "monitor": {
        KEPT: 16 * _KB,
        HISTORY: 128 * _KB,
        LIFE: 512 * _KB,
        NOTES: 2048 * _KB,
        records.ProcessSample: 16384,
        records.NodeSample: 4096,
        records.GpuSample: 8192,
        records.GpuProcess: 4096,
    },
}


_BODIES = {kind: struct.Struct("<Q" + fields) for kind, fields in records.FIELDS.items()}


class Region(NamedTuple):
    start: int
    size: int
    counter: int  # the slot that counts its records; the next one holds a log's end


class Layout(NamedTuple):
    regions: dict[Lane, Region]
    size: int  # faulthandler appends text after this


def record_body(kind: type[Any]) -> struct.Struct:
    """A ring record is its sequence number, from 1, then its fields, then a check."""
    return _BODIES[kind]


def slot_size(kind: type[Any]) -> int:
    return record_body(kind).size + CHECK.size


@functools.cache
def layout(role: str) -> Layout:
    regions, start = {}, FIRST_LANE_AT
    for position, (lane, capacity) in enumerate(_LANES[role].items()):
        size = capacity if isinstance(lane, str) else capacity * slot_size(lane)
        regions[lane] = Region(start, size, 2 * position)
        start += size
    return Layout(regions, start)
