"""The `key=value` words of a command line.

A value is the text that was typed. Hydra's grammar, which rejects accents, `=` and `#`, is consulted only
for what is written in its syntax: a quoted string, a `[list]` or a `{mapping}`.
"""

import re
from typing import Any

from launcher.errors import RequestError

_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
_CLOSERS = {"'": "'", '"': '"', "[": "]", "{": "}"}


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
