"""The settings in which runs differ."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.config.fields import rules_of, settings_in
from launcher.config.overrides import format_setting
from launcher.config.schema import Config
from launcher.results.history import History

_BOOKKEEPING = re.compile(r"(name|runs_dir|planned|after|throttle|tensorboard|cache_limit|cluster\.(?!name$).*)$")
_OF_TRAINING = re.compile(r"(train|refit)\.|data\.(train|valid)|eval\.examples")
_NO_EFFECT = {key for key, _, field in settings_in(Config()) if not rules_of(field).affects_result}


def differing_settings(histories: Sequence[History]) -> list[dict[str, Any]]:
    """For each run. Where one path or name stood for different contents, their hash or revision is added."""
    values = [{k: v for k, v in history.settings.items() if not _BOOKKEEPING.match(k)} for history in histories]
    for key in {key for history in histories for key in history.inputs}:
        # Only runs that have begun: until then a parent's result has no hash.
        pins = {(format_setting(h.settings.get(key)), h.inputs[key]) for h in histories if key in h.inputs and h.events}
        if len(pins) > len({name for name, _ in pins}):
            for own, history in zip(values, histories, strict=True):
                if key in history.inputs:
                    pin = re.split("[@ ]", history.inputs[key])[-1][:8]
                    own[key] = f"{format_setting(own[key])} ({pin})" if own.get(key) else f"({pin})"
    return only_differing(values)


def telling_settings(histories: Sequence[History], differing: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of the differing settings of each run, those that can explain its figures."""
    return only_differing(
        [
            {key: value for key, value in own.items() if _affects_result(key, history)}
            for history, own in zip(histories, differing, strict=True)
        ]
    )


def only_differing(values: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    keys = dict.fromkeys(key for own in values for key in own)
    differing = [key for key in keys if len({format_setting(own[key]) for own in values if key in own}) > 1]
    return [{key: own[key] for key in differing if key in own} for own in values]


def brief_setting(value: Any) -> str:
    """A path is shortened to what leads there from the working folder."""
    return "auto" if value is None else format_setting(value).removeprefix(f"{Path.cwd()}/")


def _affects_result(key: str, history: History) -> bool:
    return not (key in _NO_EFFECT or key.startswith("env.") or (history.only_answers and _OF_TRAINING.match(key)))
