"""Everything that happens to a request before anything is written: checks, its folder, and its plan."""

import dataclasses
from pathlib import Path
from typing import Any

from launcher.config.compose import Composed
from launcher.config.schema import Config
from launcher.config.site import Partition
from launcher.environments.requirements import check_environment
from launcher.errors import RequestError
from launcher.requests.identity import Finder, free_names
from launcher.requests.planner import plan_request
from launcher.requests.request import Request, make_request
from launcher.requests.resources import resolve_resources
from launcher.runs.folder import RunFolder
from launcher.runs.status import Status, read_statuses
from launcher.slurm.partitions import query_partitions
from launcher.slurm.tools import is_configured, on_compute_node


@dataclasses.dataclass
class Checker:
    """Checks the requests of one command, and asks each slow question once for all of them."""

    may_download: bool
    _answers: dict[str, Any] = dataclasses.field(default_factory=dict)

    def request(self, asked: Config, **options: Any) -> Request:
        config = self.resolve(asked)
        return make_request(config, may_download=self.may_download, shared=self._answers, **options)

    def resolve(self, asked: Config) -> Config:
        return resolve_resources(asked, self._partitions(asked))

    def plan(self, request: Request, asked: Config, run: RunFolder) -> Request:
        request = plan_request(request, asked, self._partitions(asked), run)
        config, packages = request.config, request.preflight.packages
        needs = repr((config.env, config.wants_gpu, config.tensorboard, packages))
        if self.may_download and not config.runs_here and needs not in self._answers:
            check_environment(config, packages)
            self._answers[needs] = True
        return request

    def _partitions(self, config: Config) -> dict[str, Partition] | None:
        if config.cluster.scheduler != "slurm":
            return None
        if "partitions" not in self._answers:
            self._answers["partitions"] = query_partitions()
        live: dict[str, Partition] | None = self._answers["partitions"]
        return live


def check_place(composed: Composed) -> None:
    config = composed.config
    if not config.runs_here and not is_configured():
        raise RequestError(
            f"This machine has no Slurm to submit to {config.cluster.name}: run the command on its login node, "
            "or print a script to take there with `retorta script ...`."
        )
    meant_here = composed.cluster_was_named and config.cluster.scheduler == "local"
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
        return finder.named(name, request.identity)
    return finder.earlier(request.identity) or finder.unused(free_names(name))


def read_existing(runs: list[RunFolder]) -> dict[RunFolder, Status]:
    existing = [run for run in dict.fromkeys(runs) if run.exists()]
    return dict(zip(existing, read_statuses(existing), strict=True)) if existing else {}


def needs_start(status: Status | None) -> bool:
    return status is None or not (status.is_live or status.state == "completed")
