"""The `key=value` words of a command line, and with `-m` the points of their sweep.

A value is the text that was typed. Hydra's grammar, which rejects accents, `=` and `#`, is consulted only for what is
written in its syntax: a quoted string, a `[list]`, a `{mapping}`, or a function such as `range(1,5)` and `glob(*)`.
"""

import itertools
import json
import math
import re
from typing import Any

from launcher.config.sources import options_of
from launcher.errors import RequestError, first_line

_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
_CLOSERS = {"'": "'", '"': '"', "[": "]", "{": "}"}
MAX_POINTS = 1000
_FUNCTION = re.compile(r"(range|choice|glob|interval|sort|shuffle|tag|int|float|str|bool)\(.*\)", re.DOTALL)
_DECIMAL_COMMA = re.compile(r"[1-9],\d+[eE]-\d+|\d+,0\d+")
_COMMON_TO_ALL = ("name", "runs_dir", "cluster", "throttle")
_PIECE = re.compile(r"""\\.|(?<![^,\[{:( ])(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|.""", re.DOTALL)


def parse_overrides(words: list[str]) -> dict[str, Any]:
    """Values by dotted key. A leading plus is dropped: the schema, not the sign, says if a key exists."""
    return {key: _parse_value(key, text) for key, text in map(split_override, words)}


def split_override(word: str) -> tuple[str, str]:
    if not (match := _OVERRIDE.fullmatch(word)):
        raise RequestError(f"Cannot read {word!r}: write settings as key=value, with no space around =.")
    return match[1], match[2]


def is_override(word: str) -> bool:
    return bool(_OVERRIDE.fullmatch(word))


def _parse_value(key: str, text: str) -> Any:
    if not text:
        raise RequestError(f"{key}= has no value: give one, or write {key}=null to unset it.")
    if re.search("[\ud800-\udfff]", text):
        raise RequestError(f"The value of {key} is not valid UTF-8: rename the file, or set a UTF-8 locale.")
    if text == "null":
        return None
    if len(text) < 2 or _CLOSERS.get(text[0]) != text[-1]:
        return text
    if text[0] == "[" and not re.search(r"""['"\[{]""", text[1:]):
        return [item.strip() for item in text[1:-1].split(",") if item.strip()]

    from hydra.core.override_parser.overrides_parser import OverridesParser  # slow to import
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return text
    return text if override.is_sweep_override() else override.value()


def expand(words: list[str]) -> tuple[list[str], list[dict[str, str]]]:
    """The words that all points share, and each point's own values by key. The last key changes fastest."""
    values = {key: values_of(key, text) for key, text in map(split_override, words)}
    swept = {key: texts for key, texts in values.items() if len(texts) > 1}
    for key in _COMMON_TO_ALL:
        if key in swept:
            raise RequestError(f"A sweep has one {key}: give one, in quotes if it has a comma, as in \"{key}='a,b'\".")
    if (count := math.prod(map(len, swept.values()))) > MAX_POINTS:
        raise RequestError(f"The sweep has {count:,} points, over the limit of {MAX_POINTS:,}: sweep fewer values.")
    shared = [f"{key}={texts[0]}" for key, texts in values.items() if key not in swept]
    return shared, [dict(zip(swept, point, strict=True)) for point in itertools.product(*swept.values())]


def values_of(key: str, text: str) -> list[str]:
    if _FUNCTION.fullmatch(text):
        return _evaluate(key, text)
    if _DECIMAL_COMMA.fullmatch(text):
        raise RequestError(
            f"{key}={text} looks like one number with a decimal comma: write {text.replace(',', '.')}, "
            f"or choice({text}) to sweep over two."
        )
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{", "(")) - (piece in ("]", "}", ")") and depth > 0)
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += "," if piece == "\\," and not depth else piece
    if len(values) == 1:
        return values
    if not all(value.strip() for value in values):
        raise RequestError(f"{key}={text} has an empty value: put no space after a comma, and none at the end.")
    return [value.strip() for value in values]


def _evaluate(key: str, text: str) -> list[str]:
    from hydra.core.override_parser.overrides_parser import OverridesParser  # slow to import
    from hydra.core.override_parser.types import Glob, Transformer
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        if override.is_interval_sweep():
            raise RequestError(f"{key}={text} has no end of values: list them, or use range(START,STOP,STEP).")
        if isinstance(pattern := override.value(), Glob):
            values = pattern.filter(sorted(options_of(key)))
        elif override.is_sweep_override():
            elements = itertools.islice(override.sweep_iterator(), MAX_POINTS + 1)
            values = [element if isinstance(element, str) else Transformer.str(element) for element in elements]
        else:
            values = [override.get_value_element_as_str()]
    except (HydraException, ValueError) as error:
        said = first_line(error)
        raise RequestError(f"Cannot read {key}={text} ({said}): write it as in a,b,c or range(1,5).") from None
    if not values:
        raise RequestError(f"{key}={text} gives no values: check its bounds or its pattern.")
    if len(values) > MAX_POINTS:
        raise RequestError(f"{key}={text} is over the limit of {MAX_POINTS:,} points: sweep fewer values.")
    return values


def format_setting(value: Any) -> str:
    """As it would be typed after `key=`."""
    if isinstance(value, list):
        return f"[{','.join(map(format_setting, value))}]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
