"""Everything that happens to a request before anything is written: checks, its folder, and its plan."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from launcher.config.fields import flatten
from launcher.config.overrides import format_setting, split_override
from launcher.config.schema import Config
from launcher.environments.inspection import check_environment
from launcher.errors import Damaged, RequestError
from launcher.requests.identity import Finder, changed_defaults, free_names, variant_of
from launcher.requests.job_code import JobCode
from launcher.requests.planner import plan_request
from launcher.requests.request import Request, make_request
from launcher.requests.resources import resolve_resources
from launcher.runs.folder import RunFolder
from launcher.slurm.partitions import Live, query_partitions
from launcher.slurm.tools import describe_unused_variables, is_configured, on_compute_node

_NAMING_KEYS = ("name", "runs_dir", "after")


@dataclasses.dataclass
class Checker:
    """Checks and plans the requests of one command, and asks each slow question once for all of them."""

    may_download: bool
    _answers: dict[str, Any] = dataclasses.field(default_factory=dict)

    def check(self, asked: Config, frozen: JobCode | None = None) -> Request:
        live = self._partitions if asked.cluster.scheduler == "slurm" else None
        config = resolve_resources(asked, live)
        request = make_request(config, may_download=self.may_download, shared=self._answers, frozen=frozen)
        request.notes.extend(() if config.runs_here else describe_unused_variables())
        return dataclasses.replace(request, asked=asked, live=live)

    def as_begun(self, request: Request, run: RunFolder) -> Request:
        """Where a default has changed since `run` was stored, the request checked again with the run's value."""
        unset = [key for key in changed_defaults(request.preflight.settings) if key.name not in request.asked.job]
        if not unset or not run.exists():
            return request
        stored = run.stored_config()["job"]
        if not (older := [key for key in unset if key.value_in(stored) != key.default]):
            return request
        kept, today = {key.name: key.value_in(stored) for key in older}, {key.name: key.default for key in older}
        again = self.check(dataclasses.replace(request.asked, job=request.asked.job | kept))
        again.notes.append(
            f"The run keeps {_as_typed(kept)}, as it began. For today's defaults ({_as_typed(today)}), "
            "start another with name=NEW."
        )
        return dataclasses.replace(again, identity=request.identity | again.identity, variant=request.variant)

    def plan(self, request: Request, run: RunFolder | None) -> Request:
        request = plan_request(request, run)
        config, packages = request.config, request.preflight.packages
        needs = repr((config.env, config.wants_gpu, config.tensorboard, packages))
        if self.may_download and (config.env.image or not config.runs_here) and needs not in self._answers:
            check_environment(config, packages)
            self._answers[needs] = True
        return request

    @functools.cached_property
    def _partitions(self) -> Live:
        return query_partitions()


def _as_typed(job: dict[str, Any]) -> str:
    return " ".join(f"job.{name}={'auto' if value is None else format_setting(value)}" for name, value in job.items())


def check_machine(config: Config, *, cluster_was_named: bool = True) -> None:
    """Whether this machine may run it, or can submit it."""
    if not config.runs_here and not is_configured():
        raise RequestError(
            f"This machine has no Slurm to submit to {config.cluster.name}: run the command on its login node, "
            "or print a script to take there with `retorta script ...`."
        )
    meant_here = cluster_was_named and config.cluster.scheduler == "local"
    if config.runs_here and not meant_here and is_configured() and not on_compute_node():
        way = "debug inside `srun --pty bash`" if config.debug else "submit it, as in +cluster=carbono"
        raise RequestError(
            f"This would run on a Slurm login node, which everybody shares: {way}. "
            f"If you really mean to run it here, add cluster=local."
        )
    if config.debug and config.env.image:
        raise RequestError("debug=true runs in this very process, outside env.image: drop one of the two.")
    if config.cluster.scheduler == "local" and not config.env.is_current:
        raise RequestError(
            "On this machine, a run uses the Python that is active in your shell: activate the environment that you "
            "want, and drop env= from the command."
        )


def locate(request: Request, finder: Finder | None = None) -> RunFolder:
    """The request's folder. If it exists, it holds this same run."""
    finder = finder or Finder(Path(request.config.runs_dir))
    name = request.config.name or request.default_name
    if request.is_fresh:
        return finder.unused(free_names(name))
    if request.config.name:
        return finder.named(name, request.identity, request.restating)
    return choose_run(request, finder.earlier(request.identity, request.restating)) or finder.unused(free_names(name))


def choose_run(request: Request, alike: list[RunFolder]) -> RunFolder | None:
    """Among the runs of its identity. Only a point with a variant does not make do with the oldest."""
    if len(alike) < 2 and not request.variant:
        return next(iter(alike), None)
    keys = list(request.variant) or [key for run in alike for key in variant_of(run)]
    fitting = (run for run in alike if _has_resources_of(request, run, keys))
    return next(fitting, None if request.variant else alike[0])


def _has_resources_of(request: Request, run: RunFolder, keys: list[str]) -> bool:
    try:
        variant, stored = variant_of(run), dict(flatten(run.stored_config()))
    except Damaged:
        return False
    asked = dict(flatten(dataclasses.asdict(request.config)))

    def agrees(key: str) -> bool:
        if key in variant and key in request.variant:
            return variant[key] == request.variant[key]
        leaves = [leaf for leaf in asked if f"{leaf}.".startswith(f"{key}.")]
        return bool(leaves) and all(stored.get(leaf) == asked[leaf] for leaf in leaves)

    return all(map(agrees, keys))


def describe_unapplied(request: Request, run: RunFolder, words: list[str]) -> list[str]:
    """The typed settings that a run, which is not started again, does not have."""
    asked, stored = dict(flatten(dataclasses.asdict(request.config))), dict(flatten(run.stored_config()))
    keys = [key for key, _ in map(split_override, words) if key not in (*_NAMING_KEYS, *request.inputs)]
    leaves = [leaf for leaf in asked for key in keys if leaf == key or (key == "env" and leaf.startswith("env."))]
    return [
        f"{leaf}={format_setting(asked[leaf])} was not applied: the run has {format_setting(stored[leaf])}."
        for leaf in leaves
        if leaf in stored and asked[leaf] not in (stored[leaf], None, "auto") and leaf not in request.identity
    ]
