"""Keeping access tokens out of the config and the script, which others may be able to read."""

import dataclasses
import re
from typing import Any

from launcher.config.schema import Config
from launcher.errors import RequestError

_TOKEN = re.compile(r"""\bhf_[A-Za-z0-9]{30,}\b|\b(HF|HUGGING_FACE_HUB)_TOKEN=["']?\w""")


def refuse_tokens(config: Config) -> None:
    _refuse(_key_with_token(dataclasses.asdict(config), ""))


def refuse_tokens_in(words: list[str]) -> None:
    _refuse(_key_with_token(words, "The command"))


def _refuse(key: str | None) -> None:
    if key:
        raise RequestError(
            f"{key} holds an access token, which would be written to the run's folder: remove it, "
            "and run `hf auth login` or export HF_TOKEN in your shell."
        )


def _key_with_token(value: Any, key: str) -> str | None:
    if isinstance(value, dict):
        found = (_key_with_token(item, f"{key}.{name}".lstrip(".")) for name, item in value.items())
        return next(filter(None, found), None)
    items = value if isinstance(value, list) else [value]
    return key if any(_TOKEN.search(str(item)) for item in items) else None
