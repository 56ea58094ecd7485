"""What the last operations of a loss's graph say about it."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from dltrace.agent.peek import parameters, saved
from dltrace.agent.peek.objects import is_a, torch
from dltrace.agent.peek.tensors import hidden

_NEAREST = 48  # nodes, which reach past the sum of several losses
_LONGEST_CHAIN = 8
_MEAN = 1  # of torch's reductions
_DDP_OUTPUTS = "_DDPSink"  # with `find_unused_parameters`
# These move, choose or average numbers, so probabilities stay probabilities.
_RANGE_KEEPING = frozenset((
    "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Permute", "Transpose", "T", "Slice", "Select",
    "Index", "Clone", "ToCopy", "Alias", "Cat", "Stack", "Split", "SplitWithSizes", "Unbind", "Gather", "IndexSelect",
    "MaskedSelect", "Clamp", "Mean", "Max", "Amax", "AvgPool2D", "AdaptiveAvgPool2D", "MaxPool2DWithIndices",
    "UpsampleNearest2D", "UpsampleBilinear2D", "UpsampleNearest3D", "UpsampleTrilinear3D", _DDP_OUTPUTS,
))  # fmt: skip
_JOINING = ("Cat", "Stack", _DDP_OUTPUTS)
_NORMALISING = {"LogSoftmax": "softmax", "Logsumexp": "softmax", "BinaryCrossEntropyWithLogits": "sigmoid"}
_LIKELIHOODS = ("NllLoss", "NllLoss2D")
_SCORING = ("Addmm", "Mm", "Convolution", "Relu")
_DISTANCES = ("MseLoss", "SmoothL1Loss", "HuberLoss", "Pow")
_ELEMENTWISE = (*_DISTANCES, "Expand", "Sub", "Add", "Mul", "Div", "Abs", "Clamp", "Where", "Maximum")


class Flaw(NamedTuple):
    given: str  # softmax, sigmoid, scores, or the shape that was broadcast
    taken: str  # what the loss applies, or expects, or the shape that came of it
    number: int  # the loss's, among this thread's nodes
    function: str = ""  # of torch's, if the same operations would be healthy when written by hand


def _kind(node: Any) -> str:
    """Empty for a `Function` of the program's, whose name says nothing: a spiking neuron's may be `Sigmoid`."""
    name = type(node).__name__.partition("Backward")[0]
    return "" if is_a(node, torch.autograd.function.BackwardCFunction) and name != _DDP_OUTPUTS else name


def _shape(node: Any) -> list[int] | None:
    """Of its result. Older torch does not say."""
    results: Any = getattr(node, "_input_metadata", ())
    return list(results[0].shape) if len(results) == 1 and not results[0].is_nested_tensor else None


def _inputs(node: Any) -> list[Any]:
    return [earlier for earlier, _ in node.next_functions if earlier is not None]


def _source(node: Any) -> str:
    """The kind that made its input's values. Empty if they were joined from parts of several kinds."""
    given = next(iter(_inputs(node)), None)
    first, last = _origin(given, 0), _origin(given, -1)
    return first if first == last else ""


def _origin(node: Any, part: int) -> str:
    """The kind of the nearest node that may change the range. Where tensors were joined, it follows that part."""
    for _ in range(_LONGEST_CHAIN):
        if (kind := _kind(node)) not in _RANGE_KEEPING or not (inputs := _inputs(node)):
            break
        node = inputs[part if kind in _JOINING else 0]
    return _kind(node)


def _wrong_input(node: Any) -> tuple[str, str] | None:
    if (kind := _kind(node)) not in (*_NORMALISING, *_LIKELIHOODS, "Sigmoid"):
        return None
    given = _source(node)
    if kind in _NORMALISING and given in ("Softmax", "Sigmoid"):
        return given.lower(), _NORMALISING[kind]
    if kind == given == "Sigmoid":  # a router may take a softmax twice
        return "sigmoid", "sigmoid"
    if kind in _LIKELIHOODS and given in ("Softmax", "Sigmoid", *_SCORING) and _shape(node) == []:  # else it gathers
        return "scores" if given in _SCORING else given.lower(), "logarithms"
    return None


def _wrong_divergence(node: Any) -> Flaw | None:
    """`kl_div` takes its targets times its input away from a constant."""
    if _kind(node) != "Sub" or _kind(product := node.next_functions[1][0]) != "Mul":
        return None
    given = _origin(product.next_functions[1][0], 0)
    return Flaw("softmax", "logarithms", saved.number_of(node), "kl_div") if given == "Softmax" else None


def _wrong_dimension(node: Any) -> tuple[str, str] | None:
    """Classes lie along the second. In a square of similarities, as for a contrastive loss, they may lie either way."""
    if _kind(node) not in _LIKELIHOODS or _kind(source := _inputs(node)[0]) != "LogSoftmax":
        return None
    shape = _shape(source) or []
    is_across = len(shape) > 1 and source._saved_dim == 0 and shape[0] != shape[1]
    return ("softmax", "across the batch") if is_across and _shape(node) == [] else None


def _broadcast(node: Any) -> tuple[str, str] | None:
    """A column against a row, on the way to a mean distance. A pairwise loss has gradients on both of its sides."""
    if _kind(node) not in ("Mean", "Sum", *_DISTANCES) or _shape(node) != []:
        return None
    nodes, narrow, wide = [node], None, _shape(next(iter(_inputs(node)), None))
    if not (wide and len(wide) > 1 and wide[0] == wide[1] > 1):
        return None
    for later in itertools.islice(nodes, _NEAREST):
        for earlier in (inputs := _inputs(later)):
            if (shape := _shape(earlier)) == wide and _kind(earlier) in _ELEMENTWISE:
                nodes.append(earlier)
                continue
            is_stretched = _kind(later) in ("Sub", "Expand") and len(inputs) == 1 and _kind(earlier) != "AccumulateGrad"
            if not (is_stretched and shape in (wide[1:], [wide[0], 1, *wide[2:]])):
                return None
            narrow = shape
    kinds = set(map(_kind, nodes))
    if len(wide) > 2 and "Mul" in kinds:  # weighted pairs within each sample, which may have as many as the batch
        return None
    return (f"{narrow}", f"{wide}") if narrow and (kinds & set(_DISTANCES) or kinds >= {"Expand", "Abs"}) else None


@hidden
def examine(losses: object) -> tuple[Flaw | None, int]:
    """Its first flaw, and the number of classes if it is a mean cross-entropy."""
    classes, suspicion = 0, None
    for node in parameters.nodes(losses, _NEAREST):
        if found := _wrong_input(node) or _wrong_dimension(node) or _broadcast(node):
            return Flaw(*found, saved.number_of(node)), 0
        suspicion = suspicion or _wrong_divergence(node)
        if _kind(node) in _LIKELIHOODS and node._saved_reduction == _MEAN and not classes:
            scores = _shape(_inputs(node)[0]) or []
            classes = scores[1] if len(scores) > 1 else 0
    return suspicion, classes


@hidden
def size(losses: object) -> int:
    return sum(_kind(node) != "AccumulateGrad" for node in parameters.nodes(losses))
