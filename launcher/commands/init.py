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
from launcher.errors import RequestError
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
    path = Path("conf/cluster", f"{name}.yaml")
    if not args.force and (taken := [file for file in (path, path.with_suffix(".yml")) if file.exists()]):
        raise RequestError(f"{taken[0]} exists: choose another name, or replace it with --force.")
    text = describe_site(name, _read_site())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(path, text)
    except OSError as error:
        raise RequestError(f"Cannot write {path} ({error.strerror}): run this in a folder of yours.") from None
    print(f"Read it, then run `retorta doctor +cluster={name}`.\nWrote {path.absolute()}")
    return 0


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
