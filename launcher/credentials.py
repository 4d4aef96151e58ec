"""The usual forms of keys and passwords: found, to keep them out of files, and hidden where they are quoted."""

import os
import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "[hidden]"

_ISSUED = re.compile(
    r"""(?<![\w-])(?P<secret>
        hf_[A-Za-z0-9]{30,} | sk-(?=[\w-]*[A-Za-z0-9]{20})[\w-]+ | [sr]k_live_\w{20,}
        | gh[pousr]_[A-Za-z0-9]{30,} | github_pat_\w{30,} | glpat-[\w-]{20,} | wandb_v1_[\w-]{20,}
        | (?:AKIA|ASIA)[A-Z0-9]{16}\b | AIza[\w-]{35} | xox[abprs]-[\w-]{20,} | gsk_\w{40,} | KGAT_\w{20,}
        | eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]+
        | -----BEGIN[A-Z ]*PRIVATE\ KEY-----[^-]*
    )""",
    re.VERBOSE,
)
_IN_CONTEXT = re.compile(
    r"""(?: ://[^\s/:@]*:(?=[^\s/@]+@) | \bcurl\b.{0,200}?\s(?:-u|--user)[ =]["']?[^\s:]+: | \bsshpass\ -p\ ?
        | \bAuthorization["']?:\ ?["']?(?:Bearer|Basic|Token)\  | \bBearer\ (?=[\w.-]{20})
        | \bwandb\ login\ (?:--\w+\ )*(?=[\w-]{20})
    )(?P<secret>[^\s"'@$`{][^\s"'@]*)""",
    re.VERBOSE | re.IGNORECASE,
)
# A name that ends so holds a secret whatever its value. After a mere `token` or `key`, only a random value is one.
_SURE = (
    r"pass(?:word|wd|phrase)|senha|secret|credentials?|(?:api|access|secret|private|license)[_-]?key"
    r"|(?:hf|hub|access|auth|api|bot|github|gh|session|wandb)[_-]?token"
)
_NAMED = re.compile(
    rf"""(?P<name>(?P<sure>{_SURE})|token|key|auth|pass|pwd)
        (?P<joint> = | ["']?\]?\ ?[=:]\ ?(?=["']) | :\  | \  )
        (?P<quote>["']?)(?P<secret>[^\s"',;&)]+)""",
    re.VERBOSE | re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(rf"(?:{_SURE}|_token|_key)$", re.IGNORECASE)
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-")
_STANDS_FOR_ONE = re.compile(r"(true|false|none|null|auto|yes|no)$|[$`{<~/\[-]|\.\.?/|.*\.(json|txt|pem)$", re.I)
_CODE = re.compile(r"[\w.]+[(\[]|(args|self|cfg|config|os|settings)\.")
_SHORTEST_VARIABLE = 8


def holds_secret(text: str) -> bool:
    return any(_find(text))


def hide_secrets(value: Any) -> Any:
    """In a text, or in all the texts of what JSON can hold. Also those of this process's variables."""
    if isinstance(value, dict):
        return {key: _hide_after(f"{key}=", item) for key, item in value.items()}
    if isinstance(value, list | tuple):  # perhaps a command, where a flag and its value are two words
        return [_hide_after(f"{before} ", item) for before, item in zip(["", *value], value, strict=False)]
    return _hide_after("", value)


def exported_secrets() -> list[str]:
    values = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    return [value for value in values if len(value) >= _SHORTEST_VARIABLE and not _STANDS_FOR_ONE.match(value)]


def _hide_after(context: str, value: Any) -> Any:
    if not isinstance(value, str):
        return hide_secrets(value) if isinstance(value, dict | list | tuple) else value
    context, parts, shown = context[-100:], [], 0
    for start, end in sorted(_find(context + value)):
        if (start := start - len(context)) >= shown:
            parts += [value[shown:start], HIDDEN]
        shown = max(shown, end - len(context)) if parts else shown
    text = "".join(parts) + value[shown:]
    for secret in exported_secrets():
        text = text.replace(secret, HIDDEN)
    return text


def _find(text: str) -> Iterator[tuple[int, int]]:
    yield from (match.span("secret") for pattern in (_ISSUED, _IN_CONTEXT) for match in pattern.finditer(text))
    position = 0
    while match := _NAMED.search(text, position):
        position = match.start("secret")
        if _is_secret(match, text[max(match.start() - 80, 0) : match.start()]):
            yield match.span("secret")


def _is_secret(match: re.Match[str], before: str) -> bool:
    value, joint = match["secret"], match["joint"]
    if _STANDS_FOR_ONE.match(value):
        return False
    is_flag = re.search(r"(?<![\w-])--?[\w.-]*$", before) is not None
    if joint == " " and not is_flag:
        return False
    if not match["sure"] or joint == ": ":  # which may be a sentence's
        return bool(_RANDOM.search(value))
    is_argument = joint == "=" and re.search(r"[(,] ?\w*$", before) is not None and value.isidentifier()
    return bool(match["quote"]) or not (is_argument or _CODE.match(value))
