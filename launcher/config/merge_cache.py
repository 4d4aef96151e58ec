"""Keeping Hydra's last merge of each choice of files: importing and starting it is half the time of a command."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from launcher import __version__, files
from launcher.config.access_tokens import holds_token
from launcher.config.sources import find_file, fingerprint, read_yaml
from launcher.requests.identity import digest


def merged_files(choices: dict[str, str]) -> tuple[dict[str, Any], dict[str, str | None]]:
    """The values of the YAML files, and the option that each group ended with."""
    with contextlib.suppress(OSError, RuntimeError, ValueError, LookupError, TypeError):  # none, or a damaged one
        kept = files.read_json(_file(choices))
        if all(fingerprint(config_path) == was for config_path, was in kept["fingerprints"]):
            return kept["values"], kept["chosen"]

    from launcher.config.merging import merge

    merged = merge(choices)
    with contextlib.suppress(OSError, RuntimeError, TypeError, ValueError):  # no home to write in, or an odd value
        if _can_be_kept(merged):
            _file(choices).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            files.write_json(_file(choices), merged)
    return merged["values"], merged["chosen"]


def _file(choices: dict[str, str]) -> Path:
    key = digest([__version__, choices])[:16]
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "retorta", "merged", f"{key}.json")


def _can_be_kept(merged: dict[str, Any]) -> bool:
    """Not with a `${...}`, which in a defaults list may have read the environment."""
    paths = (find_file(config_path) for config_path, _ in merged["fingerprints"])
    if any(path and "${" in read_yaml(path)[0] for path in paths):
        return False
    return not holds_token(merged) and json.loads(json.dumps(merged)) == merged
