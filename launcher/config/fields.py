"""Dataclass fields that carry a setting's meaning and limits, and building such dataclasses from text.

Values arrive as the text that the user wrote, and the field's type decides what they become. So `1.10`
stays `1.10` in a name, and is a number in a learning rate.
"""

import copy
import dataclasses
import difflib
import functools
import math
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from launcher.errors import RequestError, suggest

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number, such as 0.5 or 1e-4",
    str: "text",
}
_UNCHANGED: Any = object()
# Uncached, it takes a tenth of the time of a sweep.
_hints: Callable[[Any], dict[str, Any]] = functools.lru_cache(256)(typing.get_type_hints)


@dataclasses.dataclass(frozen=True)
class Rules:
    help: str = ""
    choices: tuple[str, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    parse: Callable[[str, str], object] | None = None
    path: Literal["always", "if_exists"] | None = None
    affects_result: bool = True
    formerly: Any = _UNCHANGED


def setting(
    default: T,
    help: str,
    *,
    choices: tuple[str, ...] = (),
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    parse: Callable[[str, str], object] | None = None,
    path: Literal["always", "if_exists"] | None = None,
    affects_result: bool = True,
    formerly: object = _UNCHANGED,
) -> T:
    """A dataclass field for one config key.

    `parse(value, key)` raises RequestError for bad text. A `path` is made absolute at submission;
    `if_exists` suits a model, which may be a folder or a name on the hub. A run may be continued with
    another value only where `affects_result` is false. `formerly`, for a key of a job's `Settings`, is what it
    was for runs stored before it had this default: they keep their values, and their commands still find them.
    """
    rules = Rules(help, choices, at_least, above, at_most, parse, path, affects_result, formerly)
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata={"rules": rules})


def rules_of(field: dataclasses.Field[Any]) -> Rules:
    return typing.cast(Rules, field.metadata.get("rules", Rules()))


def former_values(schema: Any) -> dict[str, Any]:
    """By field, for those of a dataclass that declare `formerly`."""
    fields = dataclasses.fields(schema) if dataclasses.is_dataclass(schema) else ()
    return {field.name: rules_of(field).formerly for field in fields if rules_of(field).formerly is not _UNCHANGED}


def settings_in(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """Every setting of a dataclass and of those inside it: its dotted key, its owner and its field."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from settings_in(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, section, field


def build(schema: type[T], values: Any, prefix: str = "") -> T:
    """An instance of the dataclass `schema`, or a RequestError about the first key that is wrong."""
    fields = {field.name: field for field in dataclasses.fields(schema)}  # type: ignore[arg-type]
    if not isinstance(values, Mapping):
        example = prefix + next(iter(fields))
        raise RequestError(f"{prefix[:-1]} is a section, not a value: set a key in it, such as {example}.")
    hints, built = _hints(schema), {}
    for name, value in values.items():
        if name not in fields:
            raise RequestError(f"There is no key {prefix}{name}: {_nearest_key(schema, prefix, str(name))}")
        built[name] = _convert(value, hints[name], prefix + name)
        _check(built[name], rules_of(fields[name]), prefix + name)
    for name, field in fields.items():
        if name not in built and field.default is field.default_factory is dataclasses.MISSING:
            raise RequestError(f"{prefix}{name} has no default: give it with {prefix}{name}=VALUE.")
    return schema(**built)


def _nearest_key(schema: type, prefix: str, name: str) -> str:
    hints = _hints(schema)
    for section, hint in hints.items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint) and name in _hints(hint):
            return f"did you mean {prefix}{section}.{name}?"
    # Compared without the prefix, which would make any two short keys look alike.
    if nearest := difflib.get_close_matches(name, hints, n=1, cutoff=0.7):
        return f"did you mean {prefix}{nearest[0]}?"
    return f"choose from {', '.join(prefix + known for known in hints)}."


def _convert(value: Any, hint: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        inner = next(argument for argument in arguments if argument is not type(None))
        is_unset = value is None or (value == "auto" and inner is not str)
        return None if is_unset else _convert(value, inner, key)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return build(hint, {} if value is None else value, key + ".")
    if origin is list:
        items = value if isinstance(value, list) else [] if value is None else [value]
        return [_convert(item, arguments[0], key) for item in items]
    if origin is dict:
        if not isinstance(value, Mapping | None):
            raise RequestError(f"{key} is a section, not a value: set a key in it, as in {key}.NAME=VALUE.")
        return {str(k): _convert(v, arguments[1], f"{key}.{k}") for k, v in (value or {}).items()}
    if hint is Any:
        return value
    if hint not in _EXPECTED:
        raise RequestError(f"{key} has the type {hint}: use bool, int, float, str, a list or a dict of them.")
    try:
        return _convert_scalar(value, hint)
    except (KeyError, ValueError, OverflowError):
        shown = "null" if value is None else value
        raise RequestError(f"{key}={shown} does not fit: give {_EXPECTED[hint]}.") from None


def _convert_scalar(value: Any, kind: type) -> bool | int | float | str:
    if value is None or isinstance(value, list | Mapping):
        raise ValueError(value)
    text = str(value)
    if kind is str:
        return text
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind is int and re.fullmatch(r"\s*[+-]?\d+\s*", text):
        return int(text)
    number = float(text)
    # As a count, 1.000 is a thousand in Portuguese and one in English, while 1e3 is plain to all.
    if not math.isfinite(number) or (kind is int and not (number.is_integer() and "e" in text.lower())):
        raise ValueError(value)
    return int(number) if kind is int else number


def _check(value: Any, rules: Rules, key: str) -> None:
    for item in value if isinstance(value, list) else [] if value is None else [value]:
        if rules.choices and item not in rules.choices:
            raise RequestError(f"{key}={item} is not known: {suggest(item, rules.choices)}")
        if rules.at_least is not None and item < rules.at_least:
            raise RequestError(f"{key}={item} is too small: give at least {rules.at_least}.")
        if rules.above is not None and item <= rules.above:
            raise RequestError(f"{key}={item} is too small: give more than {rules.above}.")
        if rules.at_most is not None and item > rules.at_most:
            raise RequestError(f"{key}={item} is too large: give at most {rules.at_most}.")
        if rules.parse and item != "auto":
            rules.parse(item, key)


def flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of nested mappings, by dotted key."""
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
