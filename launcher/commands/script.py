"""`retorta script`: print an sbatch script that carries its config and no path of this machine."""

import argparse
import sys

from launcher.backends import slurm
from launcher.backends.script import render_portable_script
from launcher.config.compose import compose
from launcher.errors import MissingInput, RequestError
from launcher.submission.request import make_request, with_job_defaults
from launcher.submission.resources import resolve_resources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for a submission")


def main(args: argparse.Namespace) -> int:
    config = compose(args.settings).config
    if config.cluster.scheduler != "slurm":
        raise RequestError("A script is written for a cluster: name one, as in +cluster=carbono.")
    if config.debug:
        raise RequestError("debug=true runs in this process, not from a script: drop it.")
    live = slurm.query_partitions()
    is_that_cluster = live and set(live) & set(config.cluster.partitions)
    config = resolve_resources(with_job_defaults(config), live if is_that_cluster else None)
    try:
        make_request(config, may_download=False)
    except MissingInput as error:
        print(f"retorta: left for the job to check, since on this machine: {error}", file=sys.stderr)
    print(render_portable_script(config), end="")
    return 0
