"""From the words of a command with `-m` to its points, by Hydra's syntax for sweeps.

A list with commas is split here, so that each value stays the text that was typed. Hydra's grammar is asked
about its functions, such as `range(1,5)` and `glob(*)`.
"""

import itertools
import math
import re

from launcher.config.overrides import split_override
from launcher.config.sources import options_of
from launcher.errors import RequestError, first_line

MAX_POINTS = 1000

_FUNCTION = re.compile(r"(range|choice|glob|interval|sort|shuffle|tag|int|float|str|bool)\(.*\)", re.DOTALL)
_DECIMAL_COMMA = re.compile(r"[1-9],\d+[eE]-\d+|\d+,0\d+")
_COMMON_TO_ALL = ("name", "runs_dir", "cluster", "throttle")
_PIECE = re.compile(r"""\\.|(?<![^,\[{:( ])(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|.""", re.DOTALL)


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
