"""Users' text: the encoding of a file that a person saved, and what a terminal may be shown of it."""

import re

from launcher.errors import RequestError

# With any encoding to choose from, chardet mistakes many short files. Without ASCII, it calls ASCII Windows-1252.
_CANDIDATES = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "mac-roman")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def detect_encoding(content: bytes) -> str:
    """The likeliest codec for `content`. ASCII, and what does not look like text, are called UTF-8."""
    import chardet  # slow to import, and a user's own job may run without it

    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_CANDIDATES, compat_names=False)
    return found["encoding"] if found["encoding"] and found["encoding"] != "ascii" else "utf-8"


def parse_encoding(name: str, key: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise RequestError(f"{key}={name} is not a text encoding: give one such as utf-8, cp1252 or cp850.") from None


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Without the characters that would command a terminal."""
    lines = text.split("\n") if keep_lines else [text]
    return "\n".join(_CONTROL.sub(lambda match: repr(match[0])[1:-1], line) for line in lines)
