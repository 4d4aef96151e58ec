"""A resolved config as YAML. Nothing in it is interpolated or guessed when it is read back."""

from typing import Any

import yaml

from launcher.config.fields import build
from launcher.config.schema import Config


def dump_yaml(values: Any) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=2**16)


def load_config(text: str) -> Config:
    return build(Config, yaml.safe_load(text))
