"""What a job's `check` and `plan` are given."""

import dataclasses
from typing import Any

from launcher.config.schema import Config


@dataclasses.dataclass
class Preflight:
    """A request that has not been queued. A `check` must be quick, and must not import torch."""

    config: Config
    settings: Any
    """The `job.` section, as the job's own `Settings`."""
    may_download: bool
    """False when nothing will run, as under --dry-run."""
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)
    """Fill it with what stands behind a config key, such as a file's hash. It replaces that key's value in
    the run's identity, and comes back as `Job.inputs`."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """Lines to show the user."""
    open_keys: list[str] = dataclasses.field(default_factory=list)
    """Those that `plan` may choose. Until it has, `config` holds their plainest values."""
    found: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The job's own: what `check` has read, so that `plan` need not read it again."""
