"""The verbs whose result is a file, which is made on the cluster and brought here."""

import argparse
import json
from pathlib import Path, PurePosixPath

from launcher import files
from launcher.commands.output import print_json
from launcher.config.site import Cluster
from launcher.config.stored import dump_yaml
from launcher.errors import RequestError
from launcher.remote.connection import Connection
from launcher.remote.transfer import bring

VERBS = ("report", "export", "init")
_WAY_THERE = ("login", "gate", "user", "remote_dir")
_HINTS = ("# login:", "# gate:")


def words_for(verb: str, args: argparse.Namespace) -> list[str]:
    """`--to` is a place on this machine, and is checked before anything connects."""
    if verb == "init":
        _check_free(verb, args, _cluster_file(args))
        return [args.name, *["--force"] * args.force]
    if args.to and not (verb == "report" and Path(args.to).expanduser().is_dir()):
        _check_free(verb, args, Path(args.to).expanduser())
    return [*args.runs, *(["--by", args.by] if args.by else []), "--json", *["--wait"] * (verb == "export")]


def collect(connection: Connection, cluster: Cluster, verb: str, args: argparse.Namespace, output: str) -> None:
    if verb == "init":
        _collect_cluster_file(connection, cluster, _cluster_file(args))
        return
    result = json.loads(output.splitlines()[-1])
    holder, key = (result, "path") if verb == "report" else (result["metrics"], "exported")
    name = PurePosixPath(holder[key]).name
    target = Path(args.to or (name if verb == "report" else Path("exports", name))).expanduser().absolute()
    if verb == "report" and target.is_dir():
        target /= name
    _check_free(verb, args, target)
    bring(connection, holder[key], target)
    # Unless the user chose its place there, it would only stand in the way of the next one.
    if verb == "export" and not any(word.lstrip("+").startswith("job.to=") for word in args.runs):
        with connection.call("discard", holder[key]) as call:
            call.finish()
    holder[key] = str(target)
    print_json(result) if args.json else print(f"Wrote {target}")


def _collect_cluster_file(connection: Connection, cluster: Cluster, path: Path) -> None:
    bring(connection, str(path), path)
    with connection.call("discard", str(path)) as call:  # from now on, this machine's is the one that counts
        call.finish()
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith(_HINTS)]
    lines += [dump_yaml({key: value}).strip() for key in _WAY_THERE if (value := getattr(cluster, key))]
    files.write_text(path, "\n".join(lines) + "\n")
    print(f"Wrote {path.absolute()}")


def _cluster_file(args: argparse.Namespace) -> Path:
    return Path("conf/cluster", f"{args.name}.yaml")


def _check_free(verb: str, args: argparse.Namespace, target: Path) -> None:
    if not target.exists():
        return
    if verb == "init" and not args.force:
        raise RequestError(f"{target} exists: choose another name, or replace it with --force.")
    if verb == "export" and (not target.is_dir() or any(target.iterdir())):
        raise RequestError(f"{target} exists and is not an empty folder: choose another with --to.")
    if verb == "report":
        from launcher.results.report import SIGNATURE

        with target.open("rb") as file:
            if (start := file.read(256)) and SIGNATURE.encode() not in start:
                raise RequestError(f"{target} exists and is not a report: choose another file with --to.")
