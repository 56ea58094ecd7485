"""Keeps the probes out of torch.compile's way."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from dltrace.agent.patching import Function, patch, shielded
from dltrace.agent.probes import phases

_compiler_is_used = False


def install(eval_frame: Any) -> None:
    def wrap_init(original: Function) -> Function:
        def __init__(context: Any, *args: Any, **kwargs: Any) -> None:
            _step_aside(eval_frame)
            original(context, *args, **kwargs)

        return __init__

    patch(eval_frame.OptimizeContext, "__init__", wrap_init)
    if "torch._dynamo.backends.registry" in sys.modules and getattr(eval_frame, "cached_backends", None):
        _step_aside(eval_frame)  # the program compiled before it called `install()`


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _functions(namespace: Any) -> Iterator[FunctionType]:
    for value in list(vars(namespace).values()):
        if isinstance(value, type) and value.__module__ == namespace.__name__:
            yield from _functions(value)
        value = getattr(value, "__func__", value) if isinstance(value, (staticmethod, classmethod)) else value
        while type(value) is FunctionType:
            yield value
            value = getattr(value, "__wrapped__", None)


@shielded
def _step_aside(eval_frame: Any) -> None:
    """After a graph break the compiler takes up each Python frame that runs next, which would include ours."""
    global _compiler_is_used
    if _compiler_is_used:
        return
    _compiler_is_used = True
    phases.stop_watching_modules()
    skip_code = getattr(eval_frame, "skip_code", None) or sys.modules["torch"]._C._dynamo.eval_frame.skip_code
    for name, module in list(sys.modules.items()):
        if name.startswith("dltrace."):
            for function in _functions(module):
                if str(function.__globals__.get("__name__")).startswith("dltrace."):
                    for code in _nested(function.__code__):
                        skip_code(code)
