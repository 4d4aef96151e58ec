"""A resolved config as YAML. Nothing in it is interpolated or guessed when it is read back."""

from typing import Any

import yaml

from launcher.config.fields import build
from launcher.config.schema import Config

# libyaml's are several times faster, which tells in a sweep.
_LOADER, _DUMPER = getattr(yaml, "CSafeLoader", yaml.SafeLoader), getattr(yaml, "CSafeDumper", yaml.SafeDumper)


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_DUMPER, sort_keys=False, allow_unicode=True, width=2**16)


def load_yaml(text: str) -> Any:
    return yaml.load(text, _LOADER)


def load_config(text: str) -> Config:
    return build(Config, load_yaml(text))
