"""Everything that happens to a request before anything is written: checks, its folder, and its plan."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from launcher.config.overrides import format_setting
from launcher.config.schema import Config
from launcher.environments.inspection import check_environment
from launcher.errors import RequestError
from launcher.requests.identity import Finder, changed_defaults, free_names
from launcher.requests.job_code import JobCode
from launcher.requests.planner import plan_request
from launcher.requests.request import Request, make_request
from launcher.requests.resources import resolve_resources
from launcher.runs.folder import RunFolder
from launcher.slurm.partitions import Live, query_partitions
from launcher.slurm.tools import is_configured, on_compute_node


@dataclasses.dataclass
class Checker:
    """Checks and plans the requests of one command, and asks each slow question once for all of them."""

    may_download: bool
    _answers: dict[str, Any] = dataclasses.field(default_factory=dict)

    def check(self, asked: Config, frozen: JobCode | None = None) -> Request:
        live = self._partitions if asked.cluster.scheduler == "slurm" else None
        config = resolve_resources(asked, live)
        request = make_request(config, may_download=self.may_download, shared=self._answers, frozen=frozen)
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
        return dataclasses.replace(again, identity=request.identity | again.identity)

    def plan(self, request: Request, run: RunFolder) -> Request:
        request = plan_request(request, run)
        config, packages = request.config, request.preflight.packages
        needs = repr((config.env, config.wants_gpu, config.tensorboard, packages))
        if self.may_download and not config.runs_here and needs not in self._answers:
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
        raise RequestError(f"This would run on a Slurm login node: {way}, or insist with cluster=local.")
    if config.cluster.scheduler == "local" and not config.env.is_current:
        raise RequestError("A local run uses the interpreter that starts it: activate that environment, and drop env=.")


def locate(request: Request, finder: Finder | None = None) -> RunFolder:
    """The request's folder. If it exists, it holds this same run."""
    finder = finder or Finder(Path(request.config.runs_dir))
    name = request.config.name or request.default_name
    if request.is_fresh:
        return finder.unused(free_names(name))
    if request.config.name:
        return finder.named(name, request.identity, request.given)
    return finder.earlier(request.identity, request.given) or finder.unused(free_names(name))
