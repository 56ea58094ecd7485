"""The frequent records, each kind in a ring of its own, and the cells that hold a process's present state."""

from typing import Any, NamedTuple


class Step(NamedTuple):
    """A batch reached the training loop."""

    time: float
    loader: int
    epoch: int
    batch: int
    wait: float
    backwards: int  # backward passes so far


class Phases(NamedTuple):
    """Where one step's host time went, in seconds. `total` includes `wait`, and `time` is its end."""

    time: float
    loader: int
    total: float
    wait: float
    forward: float
    backward: float
    optimizer: float
    collective: float


class Collective(NamedTuple):
    time: float
    call: int
    number: int  # counts within the group; for send and recv, within the pair of ranks
    sequence: int  # the backend's own count before the call
    size: int  # bytes that every rank must agree on, or 0; for unnamed collectives, how many
    epoch: int
    batch: int  # the last one delivered; -1 before any


UNNAMED = "unnamed"
GRADIENT_REDUCTION = "DDP all_reduce"
POINT_TO_POINT = ("send", "recv")


class UserSpan(NamedTuple):
    time: float
    label: int
    seconds: float
    failed: bool


class CudaMemory(NamedTuple):
    time: float
    device: int
    at_fork: bool
    steps: int
    allocated: int
    reserved: int
    peak: int
    pinned: int
    allocations: int
    retries: int


class Fetch(NamedTuple):
    """A batch was loaded. `time` is the start; `slowest` is a dataset index, or -1."""

    time: float
    batch: int
    seconds: float
    samples: int
    slowest: int
    slowest_seconds: float


class ProcessSample(NamedTuple):
    time: float
    pid: int
    rss: int
    anonymous: int  # this and the next are 0 for a trainer
    private: int
    descriptors: int
    cpu_seconds: float


class NodeSample(NamedTuple):
    time: float
    memory_limit: int
    memory_used: int
    shm_size: int
    shm_free: int
    cgroup_kills: int  # -1 where the kernel does not count them
    machine_kills: int


class GpuSample(NamedTuple):
    time: float
    gpu: int
    utilization: int
    memory_used: int
    memory_total: int
    throttle_reasons: int


class GpuProcess(NamedTuple):
    time: float
    gpu: int
    pid: int
    memory: int


FIELDS: dict[type[Any], str] = {
    Step: "dHIIfI",
    Phases: "dHffffff",
    Collective: "dHIIqIi",
    UserSpan: "dHd?",
    CudaMemory: "dB?IqqqqqI",
    Fetch: "dqfIqf",
    ProcessSample: "dIqqqIf",
    NodeSample: "dqqqqii",
    GpuSample: "dBBqqQ",
    GpuProcess: "dBIq",
}

# Cells are doubles, overwritten in place. A cell named *_SINCE holds a time, or 0 when not in that state.
(
    HEARTBEAT_SINCE,
    PROGRESS_SINCE,
    WAIT_SINCE,
    BACKWARD_SINCE,
    COLLECTIVE_SINCE,
    FETCH_SINCE,
    GC_SINCE,
    WAIT_EPOCH,  # the epoch whose next batch is awaited
    STEPS,
    WAITED,
    BACKWARDS,
    COLLECTIVE_DIGEST,  # equal on ranks that made the same calls at the same batches
    AWAITS_LAST,  # 1 if the collective being waited for is the last one issued
    STAGE,
    BATCH,
    SAMPLE,  # the dataset index in flight, or -1
    INDEX_COUNT,
    RESUMES,  # how often a persistent worker began a new epoch
    FETCHES,
    BUSY,
    GC_GENERATION,
    GC_COUNT,
    GC_SECONDS,
    GC_FINISHED,  # one more than the oldest generation that was collected
    FREEING,  # in a rehearsal, one more than the suspect being freed
) = range(25)
TIME_CELLS = range(HEARTBEAT_SINCE, GC_SINCE + 1)
OPEN_SPAN_CELLS = range(32, 64, 2)  # pairs: a start time, then a label
CELL_COUNT = 64
INDEX_CELLS = 256  # the first dataset indices of the batch in flight

STAGES = ("starting", "initialising", "idle", "loading", "collating", "ended")
STARTING, INITIALISING, IDLE, LOADING, COLLATING, ENDED = range(len(STAGES))
