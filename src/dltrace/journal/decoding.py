"""Turns a stored event back into its class."""

from __future__ import annotations

import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any

from dltrace.journal.events import LOG_OF

_BY_NAME: dict[str, Any] = {event.__name__: event for event in LOG_OF}
_Convert = Callable[[Any], Any]


def decode_event(payload: bytes) -> Any | None:
    """None for an event that a later release added. Raises ValueError for one that does not fit its class."""
    try:
        name, *fields = json.loads(payload)
        return _converter(_BY_NAME[name])(fields) if name in _BY_NAME else None
    except (TypeError, AttributeError, RecursionError) as error:
        raise ValueError("malformed event") from error


def _each(converters: list[_Convert], values: list[Any]) -> list[Any]:
    """Values past the known fields come from a later release."""
    return [convert(value) for convert, value in zip(converters, values, strict=False)]


@functools.cache
def _converter(hint: Any) -> _Convert:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hasattr(hint, "_fields"):
        fields = [_converter(field) for field in typing.get_type_hints(hint).values()]
        return lambda values: hint(*_each(fields, values))
    if origin is tuple:
        fields = [_converter(field) for field in arguments]
        return lambda values: tuple(_each(fields, values))
    if origin is list:
        item = _converter(arguments[0])
        return lambda values: list(map(item, values))
    if origin is dict:
        item = _converter(arguments[1])
        return lambda values: {key: item(value) for key, value in values.items()}
    if origin in (types.UnionType, typing.Union):
        present = _converter(arguments[0])
        return lambda value: None if value is None else present(value)
    return (lambda value: value) if hint is Any else hint
