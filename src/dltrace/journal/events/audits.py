"""What the audits of the training found. `optimizer` is a number that tells one apart from the process's others."""

from typing import NamedTuple

from dltrace.journal.catalog import event, ring
from dltrace.journal.frames import Frame

# A round's gradients: used; added to the last round's; cleared between two passes, or before the step; all zero.
USED, KEPT, DROPPED, ERASED, ZERO = "used", "kept", "dropped", "erased", "zero"


@event(trainer=16)
class GradientUse(NamedTuple):
    """What became of the gradients between two steps of an optimizer. Any fate but USED has repeated itself."""

    time: float
    optimizer: int
    name: str
    site: Frame | None
    backward_site: Frame | None
    step_site: Frame | None
    updates: int  # about how many it has made
    passes: int  # in the round
    fate: str = USED
    weights: int = 0  # that require a gradient
    reached: int = 0  # how many of them have had one at some audit
    has_learned: bool = True  # at some audit they were not zero
    dtype: str = ""  # of its weights, if the next field was measured
    most_moved: float = 0.0  # the largest share of them that any audited step changed
    is_torchs: bool = True  # so it neither rounds at random nor keeps a remainder


@event(trainer=4)
class IdleOptimizer(NamedTuple):
    """It has never stepped, while its weights got gradients and stood still. With no `passes`, that is over."""

    time: float
    optimizer: int
    name: str = ""
    site: Frame | None = None
    backward_site: Frame | None = None
    passes: int = 0


@event(first=True, trainer=1)
class NoBackward(NamedTuple):
    """The model was called and the optimizer stepped, several times, before any backward pass or gradient."""

    time: float
    name: str
    call_site: Frame | None
    step_site: Frame | None


@event(trainer=2)
class LossScale(NamedTuple):
    """A GradScaler's, which it halves at each step that it skips."""

    time: float
    scale: float
    backwards: int
    site: Frame | None


@event(first=True, trainer=4)
class TrainedInEval(NamedTuple):
    """An optimizer kept stepping a model that was in eval mode."""

    time: float
    model: str
    layers: list[str]  # the first of those to which the mode matters
    layer_count: int
    has_trained: bool  # in training mode, before
    library: str  # the function that called `eval()`, if the user's code did not
    seconds: float  # since that call; 0 if it was not seen
    site: Frame | None
    step_site: Frame | None
    is_routine: bool = False  # that line had done the same before, with training in between


@event(first=True, trainer=4)
class EvaluatedInTraining(NamedTuple):
    """A model in training mode was called on a batch of a loader that does not train, or on no loader's for a loss."""

    time: float
    loader: int  # or NO_LOADER
    model: str
    layers: list[str]
    layer_count: int
    site: Frame | None
    rows: int  # of its largest argument
    calls: int = 0  # on that batch of a loader


@event(trainer=8)
class Objective(NamedTuple):
    """What a loop's loss is, whenever that changes."""

    time: float
    loop: int
    site: Frame | None  # of the backward pass
    classes: int  # if it is a mean cross-entropy
    has_rivals: bool  # several lines or optimizers take turns, as in a GAN, so the losses are no single series


@event(first=True, trainer=2)
class LossFlaw(NamedTuple):
    """A loss was `given` a softmax, a sigmoid or scores where it applies or expects `taken`; or the two are shapes."""

    time: float
    given: str
    taken: str
    site: Frame | None  # of the call of torch's loss function; None for a loss that is written by hand
    backward_site: Frame | None
    function: str = ""  # torch's, where the graph alone would not show the flaw


class Schedule(NamedTuple):
    name: str
    site: Frame | None
    position: float  # how often it has been stepped
    length: int  # 0 if it has none, or that is not known
    rate: float | None  # the last that it worked out


@event(trainer=16)
class RateCourse(NamedTuple):
    """An optimizer's largest learning rate, now and at the audits before."""

    time: float
    optimizer: int
    name: str
    site: Frame | None
    seconds: float = 0.0  # since its first audit
    updates: float = 0  # about how many it has made since
    rate: float = 0.0
    peak: float = 0.0  # since `base` last changed
    base: float | None = None  # that a scheduler began with
    low_since: float | None = None  # its updates when the rate fell to a thousandth of the peak
    schedules: list[Schedule] = []


@event(first=True, trainer=24)
class KeysMatched(NamedTuple):
    """A state was loaded into a model."""

    time: float
    model: str
    site: Frame | None
    matched: int
    missing: int
    unexpected: int
    first_missing: list[str]
    first_unexpected: list[str]
    saved_prefix: str = ""  # `renamed` more keys would match if they began with `own_prefix` instead
    own_prefix: str = ""
    renamed: int = 0


@event(trainer=8)
class Resume(NamedTuple):
    """An optimizer, at the first backward pass after a checkpoint was loaded."""

    time: float
    optimizer: int
    name: str
    site: Frame | None
    load_site: Frame | None
    is_restored: bool = False  # by its `load_state_dict`
    restored_rate: float | None = None
    lacks_state: bool = False  # it is of a kind that has some, such as moments
    was_saved: bool = False  # the checkpoint holds the state of an optimizer with as many weights
    has_saved_rate: bool = False  # and that one was set up with the same rate
    was_replaced: bool = False  # an optimizer was restored, and is gone before its first step
    schedules: list[Schedule] = []
    lacks_weights: bool = False  # its weights are new, and no others were loaded
    was_evaluated: bool = False  # the load came after some training, and an evaluation followed it
    distance: float | None = None  # of a few weights from the nearest that were loaded, as a share of their size
    likeness: float = -1.0  # the largest cosine between them


@event(trainer=1)
class SavedOver(NamedTuple):
    """The program saved over the file from which it had loaded an optimizer's state, or went on with its numbers."""

    time: float


@event(first=True, trainer=4)
class RowOverlap(NamedTuple):
    """A loader's first rows."""

    time: float
    loader: int
    rows: int
    distinct: int
    shared: list[tuple[int, int]]  # for each loader before it, how many of those were among its first rows


@ring("dIIIQI", trainer=512)
class BatchDigest(NamedTuple):
    """A checksum of part of one of a loader's first batches, or of the first batch of a later epoch."""

    time: float
    loader: int
    epoch: int  # its number within the loader
    batch: int
    backwards: int  # the process's passes before it
    digest: int


@event(first=True, trainer=1)
class UnfedCall(NamedTuple):
    """After some training, a model was called without gradients and outside an evaluation loader. Written once."""

    time: float


ANOMALIES, PROFILER = "anomaly detection", "torch's profiler"


@event(trainer=4)
class DebugMode(NamedTuple):
    """It was on at each audit for so many seconds and backward passes."""

    time: float
    mode: str  # ANOMALIES, PROFILER, or a variable with its value
    seconds: float
    passes: int
    site: Frame | None = None
    cost: float = 0.0  # the least seconds that it adds to a pass, where that can be measured
