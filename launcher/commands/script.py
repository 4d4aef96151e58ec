"""`retorta script`: print an sbatch script that carries its config and no path of this machine."""

import argparse
import dataclasses
import sys

from launcher.config.compose import compose
from launcher.config.schema import Config
from launcher.errors import MissingInput, RequestError
from launcher.requests.chains import named_runs
from launcher.requests.planner import plan_request
from launcher.requests.request import make_request, method_of, with_job_defaults, with_method
from launcher.requests.resources import resolve_resources, settle_partitions
from launcher.slurm import partitions
from launcher.slurm.script import render_portable_script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", help="the settings that you would give to start a run"
    )
    parser.set_defaults(own_command=[])


def main(args: argparse.Namespace) -> int:
    config = compose(args.settings, command=args.own_command).config
    if config.cluster.scheduler != "slurm":
        raise RequestError("A script is written for a cluster: name one, as in +cluster=carbono.")
    if config.debug:
        raise RequestError("debug=true runs in this process, not from a script: drop it.")
    if config.after or named_runs(config):
        raise RequestError(
            "A script cannot wait for a run of yours: drop after= and run:, and name its result by its path."
        )
    asked, live = with_job_defaults(config), partitions.query_partitions_of(config.cluster)
    config = resolve_resources(asked, live)
    try:
        request = plan_request(dataclasses.replace(make_request(config, may_download=False), asked=asked, live=live))
        config = _with_plan(config, request.config)
        for note in request.notes:
            print(note, file=sys.stderr)
    except MissingInput as error:
        config = settle_partitions(config, asked, live)[0]
        print(f"retorta: left for the job to check and plan, since on this machine: {error}", file=sys.stderr)
    print(render_portable_script(config), end="")
    return 0


def _with_plan(config: Config, planned: Config) -> Config:
    """Only what the plan decided: the rest of `planned` has paths of this machine."""
    resources = {key: getattr(planned, key) for key in ("partition", "cpus", "mem", "time")}
    return dataclasses.replace(with_method(config, method_of(planned), planned.planned), **resources)
