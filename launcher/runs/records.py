"""Reading a stored object as its dataclass, if its values have the declared types."""

import dataclasses
import functools
import types
import typing
from typing import Annotated, Any, Literal, TypeVar

T = TypeVar("T")
UnixTime = Annotated[float, "seconds"]
_LARGEST_NUMBER, _LATEST_TIME = 1e30, 1e11


def as_record(kind: type[T], values: Any) -> T | None:
    """None if it is damaged. Fields that a later release has added are left out."""
    if not isinstance(values, dict):
        return None
    declared = _declared_types(kind)  # type: ignore[arg-type]
    known = {name: value for name, value in values.items() if name in declared}
    if not all(is_a(value, declared[name]) for name, value in known.items()):
        return None
    try:
        return kind(**known)
    except TypeError:  # one is missing
        return None


@functools.cache
def _declared_types(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(kind)}


def is_a(value: Any, declared: Any) -> bool:
    origin, parts = typing.get_origin(declared), typing.get_args(declared)
    if origin in (typing.Union, types.UnionType):
        return any(is_a(value, part) for part in parts)
    if declared == UnixTime:
        return type(value) in (int, float) and 0 <= value < _LATEST_TIME
    if origin is Literal:
        return value in parts
    if origin is list:
        return isinstance(value, list) and all(is_a(item, parts[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(is_a(item, parts[1]) for item in value.values())
    if declared is float:
        return type(value) is float or (type(value) is int and abs(value) < _LARGEST_NUMBER)
    if declared is int:
        return type(value) is int and abs(value) < _LARGEST_NUMBER
    return declared is Any or type(value) is declared
