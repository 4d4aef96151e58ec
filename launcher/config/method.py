"""The settings that change the result, and that the plan may choose when they are left at `auto`."""

import dataclasses
from typing import Any

from launcher.config.schema import METHOD_KEYS, Config


def method_of(config: Config) -> dict[str, Any]:
    return {key: getattr(config.train, key.removeprefix("train.")) for key in METHOD_KEYS}


def keys_at_auto(config: Config) -> list[str]:
    return [key for key, value in method_of(config).items() if value in (None, "auto")]


def with_method(config: Config, values: dict[str, Any], keys: list[str]) -> Config:
    """The config with these of the `values`, each recorded as the plan's choice."""
    chosen = {key.removeprefix("train."): values[key] for key in keys if key in values}
    planned = [key for key in METHOD_KEYS if key in keys or key in config.planned]
    return dataclasses.replace(config, train=dataclasses.replace(config.train, **chosen), planned=planned)
