"""One command with `--remote`: send what it needs, run it there, and bring its result back."""

import argparse
import contextlib
import hashlib
import io
import json
import re
import sys
from pathlib import Path
from typing import IO

from launcher.commands import remote_results
from launcher.commands.parser import make_parser
from launcher.config.access_tokens import refuse_tokens_in
from launcher.config.compose import compose_site
from launcher.config.overrides import is_override
from launcher.config.site import Cluster
from launcher.errors import RequestError
from launcher.remote.connection import Connection, ConnectionLost, Refused, connect
from launcher.remote.transfer import send
from launcher.remote.uploads import Uploads

_DESCRIBE_A_RUN = (None, "plan", "script", "data", "fetch")
_KNOW_CLUSTERS = (*_DESCRIBE_A_RUN, "env", "doctor", "export")
_CHANGE_NOTHING = ("status", "logs", "show", "compare", "report", "plan", "data", "script", "completion")
_NAMES_CLUSTER = re.compile(r"\+*cluster(\.[\w.-]+)?=")
_SAYS_HOW_TO_CONNECT = re.compile(r"\+*cluster\.(login|gate|user|remote_dir)=")


def main(verb: str | None, words: list[str], command: list[str]) -> int:
    not_for_there = _SAYS_HOW_TO_CONNECT if verb in _KNOW_CLUSTERS else _NAMES_CLUSTER
    kept = [word for word in words if not not_for_there.match(word)]
    args = make_parser(verb).parse_intermixed_args(kept)
    refuse_tokens_in(words + command)
    cluster = _find_cluster(words)

    uploads = Uploads()
    if verb in (*_KNOW_CLUSTERS, "resume"):
        uploads.add_own_folders()
    if verb in _DESCRIBE_A_RUN:
        kept, command = _pack_run(uploads, verb, kept, command, args)
    elif verb in _KNOW_CLUSTERS and cluster.template:
        kept.append(f"cluster.template={uploads.add_named(cluster.template)}")
    if verb in remote_results.VERBS:
        kept = remote_results.words_for(verb, args) + [word for word in kept if word.startswith("cluster.template=")]
    there = [*filter(None, [verb]), *kept, *(["--", *command] if command else [])]

    try:
        with connect(cluster, cluster.remote_dir or f"~/retorta-work/{Path.cwd().name}") as connection:
            return _carry_out(connection, cluster, verb, args, there, uploads)
    except Refused:
        return 2
    except ConnectionLost:
        goes_on = "" if verb in _CHANGE_NOTHING else " What had begun there goes on, and nothing will be done twice."
        print(f"retorta: The connection to {cluster.login} was lost: repeat the command.{goes_on}", file=sys.stderr)
        return 1


def _find_cluster(words: list[str]) -> Cluster:
    choosing = [word for word in words if _NAMES_CLUSTER.match(word) or re.fullmatch(r"\+*experiment=[^,(]+", word)]
    cluster = compose_site(choosing).cluster
    if cluster.login:
        return cluster
    if cluster.scheduler == "local":
        raise RequestError("--remote needs to know where: name a cluster, as in +cluster=carbono.")
    raise RequestError(
        f"conf/cluster/{cluster.name}.yaml names no login node: add `login: HOST`, and `gate:` if need be."
    )


def _pack_run(
    uploads: Uploads, verb: str | None, words: list[str], command: list[str], args: argparse.Namespace
) -> tuple[list[str], list[str]]:
    settings = [word for word in args.settings if is_override(word)]
    others = [word for word in words if word not in settings]
    if verb == "data":
        others = [uploads.add_named(word) if word in args.settings else word for word in others]
    settings, command = uploads.add_settings(settings, command, is_sweep=getattr(args, "multirun", False))
    return settings + others, command


def _carry_out(
    connection: Connection,
    cluster: Cluster,
    verb: str | None,
    args: argparse.Namespace,
    words: list[str],
    uploads: Uploads,
) -> int:
    contents = ""
    if verb in (*_KNOW_CLUSTERS, "resume"):
        contents = send(connection, uploads, refresh=getattr(args, "refreeze", False))
    captured = io.BytesIO()
    out = captured if verb in remote_results.VERBS else sys.stdout.buffer
    if verb in _CHANGE_NOTHING:
        status = _relay(connection, "look", words, out)
    else:
        command_id = hashlib.sha256(json.dumps([words, contents]).encode()).hexdigest()[:20]
        status = _act(connection, "act" if verb else "act_once", command_id, words, out)
    if verb in remote_results.VERBS and status == 0:
        remote_results.collect(connection, cluster, verb, args, captured.getvalue().decode(errors="replace"))
    elif verb == "export" and status == 1 and captured.getvalue():
        print(f"retorta: The export failed: {json.loads(captured.getvalue())['cause']}", file=sys.stderr)
    elif verb in (None, "resume") and status == 0 and not (args.wait or getattr(args, "dry_run", False)):
        print(
            f"That is in {connection.folder} on the cluster: add --remote and +cluster= to each verb.", file=sys.stderr
        )
    return status


def _act(connection: Connection, function: str, command_id: str, words: list[str], out: IO[bytes]) -> int:
    """The cluster remembers the command until its end has arrived here, so that repeating it starts nothing."""
    try:
        status = _relay(connection, function, [command_id, *words], out)
    except (KeyboardInterrupt, BrokenPipeError):
        _forget(connection, command_id)
        raise
    _forget(connection, command_id)
    return status


def _forget(connection: Connection, command_id: str) -> None:
    with contextlib.suppress(ConnectionLost), connection.call("forget", command_id) as call:
        call.status()


def _relay(connection: Connection, function: str, words: list[str], out: IO[bytes]) -> int:
    with connection.call(function, *words) as call:
        assert isinstance(call.stdout, io.BufferedReader)
        while chunk := call.stdout.read1():
            out.write(chunk)
            out.flush()
        return call.status()
