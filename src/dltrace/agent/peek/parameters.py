"""Finds a program's parameters, and boils them down to a number or two. Whoever gets one lets go of it at once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dltrace.agent.peek import batches, objects, tensors
from dltrace.agent.peek.objects import attributes, is_a, torch
from dltrace.agent.peek.tensors import Parameter, Tensor, hidden

_MOST_NODES = 50_000  # of an autograd graph; a 100-layer transformer has about a third as many
_MOST_PARAMETERS = 20_000
_DIGEST_TENSORS, _DIGEST_ELEMENTS = 64, 64
_DEEPEST_LOSS = 16  # operations between a loss and the tensor that it was reduced from
_Base = Tensor.__base__
_requires_grad, _gradient, _version = (_Base.__dict__[name].__get__ for name in ("requires_grad", "grad", "_version"))


def _items(container: object, most: int = _MOST_PARAMETERS) -> list[Any]:
    return [item for _, item in batches.items(container, most)]


def groups(optimizer: object) -> list[dict[str, object]]:
    return [group for group in _items(objects.field(optimizer, "param_groups")) if type(group) is dict]


def is_torchs(optimizer: object) -> bool:
    return objects.module_of(optimizer).startswith("torch.optim")


def held_by(optimizers: Iterable[object]) -> list[object]:
    held = (_items(group.get("params")) for optimizer in optimizers for group in groups(optimizer))
    return list(itertools.islice(itertools.chain.from_iterable(held), _MOST_PARAMETERS))


@hidden
def trained(weights: Iterable[object]) -> list[object]:
    return [
        weight for weight in weights if (type(weight) is Parameter or is_a(weight, Tensor)) and _requires_grad(weight)
    ]


@hidden
def with_gradient(weights: Iterable[object]) -> list[object]:
    """Never ask this of another thread's weights: torch crashes if that thread sets a gradient meanwhile."""
    return [weight for weight in trained(weights) if _Base.is_leaf.__get__(weight) and _gradient(weight) is not None]


@hidden
def gradients(weights: Iterable[object]) -> list[object]:
    return list(map(_gradient, with_gradient(weights)))


@hidden
def versions(optimizer: object) -> dict[int, int]:
    """How often each of its weights has been changed, by id. Empty if it trains an input and not a model."""
    weights = trained(held_by([optimizer]))
    is_model = any(type(weight) is not Tensor for weight in weights)
    return {id(weight): _version(weight) for weight in weights} if is_model else {}


@hidden
def first_version(optimizer: object) -> int | None:
    firsts = (weight for group in groups(optimizer)[:4] for weight in trained(_items(group.get("params"), 16)))
    return next(map(_version, firsts), None)


@hidden
def arrays(weights: Iterable[object]) -> list[tensors.Array]:
    return list(filter(None, map(tensors.describe, weights)))


@hidden
def elements(weights: Iterable[object]) -> int:
    return sum(tensor.numel() for tensor in map(tensors.ordinary, weights) if tensor is not None)


def optimizer_classes_in_use(kind: type | None = None) -> Iterator[type]:
    for subclass in type.__subclasses__(kind or torch.optim.Optimizer):
        if attributes(objects.member(subclass, "step")).get("hooked"):
            yield subclass
        yield from optimizer_classes_in_use(subclass)


def nodes(losses: object, most: int = _MOST_NODES, roots: int = 16) -> Iterator[Any]:
    """Of their graph, nearest first. Call it hidden."""
    firsts = (_Base.grad_fn.__get__(loss) for loss in _items(losses, roots) if is_a(loss, Tensor))
    found = list({id(node): node for node in firsts if node is not None}.values())
    seen = set(map(id, found))
    for node in itertools.islice(found, most):
        yield node
        for following, _ in node.next_functions:
            if following is not None and id(following) not in seen:
                seen.add(id(following))
                found.append(following)


@hidden
def behind(losses: object, most: int = _MOST_NODES) -> tuple[list[object], bool]:
    """The Parameters that the graph of these tensors leads to, and whether it leads to other tensors too."""
    found = [node.variable for node in nodes(losses, most) if type(node).__name__ == "AccumulateGrad"]
    parameters = [tensor for tensor in found if type(tensor) is Parameter]
    return parameters, len(parameters) < len(found)


def _results(losses: object, most: int) -> Iterator[Any]:
    """The dtype and shape of each operation's result. Older torch has none here."""
    for node in nodes(losses, most):
        yield from getattr(node, "_input_metadata", ())[:1]


@hidden
def reduced_from(losses: object) -> int:
    """How many numbers the loss was reduced from; 0 if that is not known."""
    sizes = (math.prod(result.shape) for result in _results(losses, _DEEPEST_LOSS) if not result.is_nested_tensor)
    return next((int(size) for size in sizes if size > 1), 0)


@hidden
def is_mixed(losses: object) -> bool | None:
    """Whether any operation near the loss gave 16-bit numbers. None where a compiled graph hides them."""
    dtypes = {getattr(result, "dtype", None) for result in _results(losses, 200)}
    is_hidden = any("Compiled" in type(node).__name__ for node in nodes(losses, 200))
    return True if dtypes & {torch.float16, torch.bfloat16} else None if is_hidden or not any(dtypes) else False


def _readable(weights: Iterable[object]) -> list[Any]:
    """Those on one device, since bringing numbers together from several would make them wait for each other."""
    found = [tensor for tensor in map(tensors.floats, weights) if tensor is not None]
    device = next((tensor.device for tensor in found if tensor.is_cuda), found[0].device if found else None)
    return [tensor for tensor in found if tensor.device == device]


@hidden
def largest(weights: Iterable[object]) -> tuple[object, int]:
    """The largest magnitude, or NaN, as a tensor, and how many elements were read. Unlike a sum, it cannot overflow."""
    if not (readable := _readable(weights)):
        return None, 0
    if readable[0].is_cuda:
        extremes = torch._foreach_norm(readable, math.inf)
    else:  # where that norm is not vectorised
        extremes = [extreme for tensor in readable for extreme in (tensor.amin(), tensor.amax())]
    return torch.stack(extremes).abs().max(), sum(tensor.numel() for tensor in readable)


@hidden
def has_history(value: object) -> bool:
    return type(value) is Tensor and _Base.grad_fn.__get__(value) is not None


@hidden
def sample(weights: list[object]) -> Any:
    """A copy of some values of each, or of some of many. None if none can be read."""
    parts = []
    for tensor in _readable(weights[:: -math.ceil(len(weights) / _DIGEST_TENSORS) or -1]):
        if all(tensor.stride()):
            count = min(tensor.numel(), _DIGEST_ELEMENTS)
            # An odd distance, or the sample of a matrix would come from one column.
            parts.append(tensor.as_strided((count,), (tensor.numel() // count - 1 | 1,)))
    return torch.cat(parts) if parts else None


@hidden
def digest(weights: list[object]) -> tuple[object, object] | None:
    """A fixed projection of a sample of the values, and the sample's norm. Equal values give equal results."""
    if (values := sample(weights)) is None:
        return None
    values = values.double()
    directions = torch.arange(len(values), dtype=values.dtype, device=values.device).square().cos()
    return (values * directions).sum(), values.square().sum().sqrt()


class Named(NamedTuple):
    name: str
    weight: object
    is_training: bool  # its module's mode


def layers(model: object) -> Iterator[tuple[str, object]]:
    """It and the modules within it, each with the prefix of its parameters' names."""
    stack, seen = [("", model)], {id(None)}
    while stack and len(seen) < _MOST_PARAMETERS:
        prefix, module = stack.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield prefix, module
            children = batches.items(attributes(module).get("_modules"), _MOST_PARAMETERS)
            stack += [(f"{prefix}{name}.", child) for name, child in reversed(children)]


def named(model: object) -> list[Named]:
    """In the order of `named_parameters`, which a class may override."""
    found: dict[int, Named] = {}
    for prefix, module in layers(model):
        held = attributes(module)
        for name, weight in batches.items(held.get("_parameters"), _MOST_PARAMETERS):
            found.setdefault(id(weight), Named(f"{prefix}{name}", weight, held.get("training") is not False))
    found.pop(id(None), None)
    return list(found.values())


class Owner(NamedTuple):
    model: int  # the id of the outermost module
    kind: str  # and its class
    name: str
    is_training: bool


def owners() -> dict[int, Owner]:
    """By each parameter's id. This looks through the whole heap, so it is for when something seems wrong."""
    modules = objects.instances(torch.nn.Module)
    inner = {id(child) for module in modules for child in _items(attributes(module).get("_modules"))}
    found: dict[int, Owner] = {}
    for root in (module for module in modules if id(module) not in inner):
        for name, weight, is_training in named(root):
            found.setdefault(id(weight), Owner(id(root), type(root).__name__, name, is_training))
    return found
