"""What a job's `check` and `plan` are given, and what `plan` answers."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from launcher.config.schema import Config

T = TypeVar("T")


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
    unfinished: dict[str, Config] = dataclasses.field(default_factory=dict)
    """The folders that `run:NAME` stands for and that do not exist yet, each with the config of its run."""
    is_frozen: bool = False
    """True when a run that exists is checked again: by `resume`, or in the job once its parents have ended."""
    copies: dict[str, Path] = dataclasses.field(default_factory=dict)
    """Fill it with more code to freeze, by its path under the run's `work/`. It counts in the run's identity."""
    links: dict[str, Path] = dataclasses.field(default_factory=dict)
    """Likewise for data, which is linked to and not copied."""
    packages: list[str] = dataclasses.field(default_factory=list)
    """Fill it with what the job's environment must have, by the names that pip knows. One that
    `envs/basetorch.yml` lists must be at least as new as there."""
    result: str = "model"
    """The name of the file or folder, in this run's folder, that `run:NAME` stands for in a later one."""
    watched: list[str] = dataclasses.field(default_factory=list)
    """Fill it with the keys that name a file or a folder which the job reads. Their content is pinned, and the job
    stops if that has changed when it starts. A `data.` key that `check` does not pin is watched without asking."""
    former_inputs: dict[str, Callable[[], str]] = dataclasses.field(default_factory=dict, repr=False)
    """For a pinned path, how to get the pin that an earlier release made of it, so that its runs are still found."""
    starts_own_ranks: bool = False
    """Set it for a job that calls srun itself. `run` is then called once, where the batch script runs."""
    label: str | None = None
    """What the run's default name begins with, in place of the job's name."""
    _shared: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def once(self, compute: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """Call a slow function, unless another point of the sweep did with arguments of the same repr."""
        key = repr((compute, arguments, keywords))
        if key not in self._shared:
            self._shared[key] = compute(*arguments, **keywords)
        return cast(T, self._shared[key])


@dataclasses.dataclass(frozen=True)
class Chat:
    """What `retorta chat` tells the job that talks, beside the config."""

    cpus: int
    free_bytes: int
    """Of the host's memory, within any limit that this process has."""
    on_login_node: bool
    is_confirmed: bool
    """With --yes."""
    system: str | None


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a run may land: a partition, or this machine."""

    name: str
    device: str
    """`cuda` or `cpu`."""
    memory_bytes: int | None
    """Of one GPU, or for the CPU of the host; None where it is not known."""
    gpu: str | None = None


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One way to run at one place. A `plan` lists them from the least lossy to the most."""

    place: str
    method: str
    """Its name for people, the same at every place."""
    settings: dict[str, Any]
    """By config key. If one differs from a value that is not `auto`, this way is only ever suggested."""
    parts: dict[str, int]
    """Bytes on one GPU, or for the CPU on one node, by what takes them."""
    peak_bytes: int
    host_bytes: int
    """What `mem=auto` should ask for on each node, margin included."""
    disk_bytes: int
    is_guess: bool = False
    """Nothing is refused on a guess."""
    remark: str = ""
    is_sharded: bool = False
    """Whether the ranks divide the weights among them."""
    advice_on_gpus: str = ""
    """If several GPUs would not be faster than one: the run's own, or else two."""
    packages: tuple[str, ...] = ()
    """What this way needs in the environment, beyond `Preflight.packages`."""
