"""`retorta init`: describe the cluster that this machine belongs to, in a commented file."""

import argparse
import os
import re
import shutil
import socket
import sys
from pathlib import Path

from launcher import files
from launcher.doctor.cluster_file import Site, describe_site
from launcher.environments.inspection import available_modules
from launcher.errors import RequestError, refusing_os_errors
from launcher.slurm.partitions import query_partitions
from launcher.slurm.tools import call

EXAMPLES = """\
  retorta init mine          writes conf/cluster/mine.yaml, for +cluster=mine
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="what +cluster= will call it")
    parser.add_argument("--force", action="store_true", help="replace a file of that name")


def main(args: argparse.Namespace) -> int:
    name = args.name
    if not re.fullmatch(r"\w[\w-]*", name, re.ASCII) or name in ("local", "null"):
        raise RequestError(f"{name!r} cannot name a cluster: use letters, digits, - and _, and neither local nor null.")
    path = new_cluster_file(args)
    text = describe_site(name, _read_site())
    with refusing_os_errors(f"write {path}", "run this in a folder of yours"):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(path, text)
    print(f"Read it, then run `retorta doctor +cluster={name}`.\nWrote {path.absolute()}")
    return 0


def new_cluster_file(args: argparse.Namespace) -> Path:
    path = Path("conf/cluster", f"{args.name}.yaml")
    if not args.force and (taken := [file for file in (path, path.with_suffix(".yml")) if file.exists()]):
        raise RequestError(f"{taken[0]} exists: choose another name, or replace it with --force.")
    return path


def _read_site() -> Site:
    if not (partitions := query_partitions()):
        raise RequestError("No Slurm with partitions answers here: run `init` on the cluster's login node.")
    prefix = Path(sys.prefix)
    is_built = (prefix / "conda-meta/retorta-built.yml").exists()
    return Site(
        version=call("sinfo", "--version").stdout.strip(),
        host=socket.gethostname(),
        partitions=partitions,
        groups=call("id", "-Gn").stdout.split(),
        loaded_modules=os.environ.get("LOADEDMODULES", "").split(":"),
        available_modules=available_modules(),
        has_conda=any(map(shutil.which, ("conda", "mamba", "micromamba"))),
        environment=prefix.name.removeprefix("retorta-") if is_built else "current",
    )
