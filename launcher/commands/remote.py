"""One command with `--remote`: send what it needs, run it there, and bring its result back."""

import argparse
import contextlib
import hashlib
import io
import json
import re
import sys
import tempfile
import uuid
from pathlib import Path, PurePosixPath
from typing import IO, Any

from launcher import files
from launcher.commands.export import place_of, wants_gguf
from launcher.commands.init import new_cluster_file
from launcher.commands.output import print_json
from launcher.commands.parser import make_parser
from launcher.config.compose import compose_site
from launcher.config.overrides import is_override
from launcher.config.site import Cluster
from launcher.config.stored import dump_yaml
from launcher.doctor import report as doctor_report
from launcher.errors import RequestError
from launcher.remote.connection import Connection, ConnectionLost, Refused, connect
from launcher.remote.transfer import Uploads, download, send
from launcher.requests.request import refuse_secrets
from launcher.results.plot_folder import check_plot_folder, deliver_plots, describe_plots
from launcher.results.report import check_replaceable

_DESCRIBE_A_RUN = (None, "plan", "script", "data", "fetch")
_KNOW_CLUSTERS = (*_DESCRIBE_A_RUN, "env", "doctor", "export")
_CHANGE_NOTHING = ("status", "logs", "show", "compare", "report", "plan", "data", "script", "completion")
_NAMES_CLUSTER = re.compile(r"\+*cluster(\.[\w.-]+)?=")
_SAYS_HOW_TO_CONNECT = re.compile(r"\+*cluster\.(login|gate|user|remote_dir|keep_login)=")
_WRITE_A_FILE = ("report", "export", "init")
_WAY_THERE = ("login", "gate", "user", "remote_dir")
_DOCTORS_REPORT = ".doctor-report"
_HINTS = ("# login:", "# gate:")


def main(verb: str | None, words: list[str], command: list[str]) -> int:
    if verb == "chat":
        raise RequestError("chat needs a terminal on the cluster, so drop --remote: log in with ssh, and chat there.")
    not_for_there = _SAYS_HOW_TO_CONNECT if verb in (*_KNOW_CLUSTERS, "resume") else _NAMES_CLUSTER
    kept = [word for word in words if not not_for_there.match(word)]
    args = make_parser(verb).parse_intermixed_args(kept)
    refuse_secrets({"The command": words + command})
    cluster = _find_cluster(words)

    uploads = Uploads()
    if verb in (*_KNOW_CLUSTERS, "resume"):
        uploads.add_own_folders()
    if verb in _DESCRIBE_A_RUN:
        kept, command = _add_uploads(uploads, verb, kept, command, args)
    elif verb in _KNOW_CLUSTERS and cluster.template:
        kept.append(f"cluster.template={uploads.add_named(cluster.template)}")
    if verb == "doctor" and args.report:
        doctor_report.check_replaceable(Path(args.report).expanduser())
        kept += ["--report", _DOCTORS_REPORT]  # the last one counts
    if verb in _WRITE_A_FILE:
        kept = _words_for_result(verb, args) + [word for word in kept if word.startswith("cluster.template=")]
    there = [*filter(None, [verb]), *kept, *(["--", *command] if command else [])]

    try:
        connection = connect(cluster, cluster.remote_dir or f"~/retorta-work/{Path.cwd().name}")
        return _run_remotely(connection, cluster, verb, args, there, uploads)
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
        f"conf/cluster/{cluster.name}.yaml names no login node: add the line `login: HOST`, with the address that you "
        "give to ssh. If you must pass through another machine first, also add `gate: HOST`."
    )


def _add_uploads(
    uploads: Uploads, verb: str | None, words: list[str], command: list[str], args: argparse.Namespace
) -> tuple[list[str], list[str]]:
    settings = [word for word in args.settings if is_override(word)]
    others = [word for word in words if word not in settings]
    if verb == "data":
        others = [uploads.add_named(word) if word in args.settings else word for word in others]
    settings, command = uploads.add_settings(settings, command, is_sweep=getattr(args, "multirun", False))
    return settings + others, command


def _run_remotely(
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
    out = captured if verb in _WRITE_A_FILE else sys.stdout.buffer
    if verb in _CHANGE_NOTHING:
        status = _relay(connection, "look", words, out)
    else:
        command_id = hashlib.sha256(json.dumps([words, contents]).encode()).hexdigest()[:20]
        status = _act(connection, "act" if verb else "act_once", command_id, words, out)
    if verb in _WRITE_A_FILE and status == 0:
        _collect_result(connection, cluster, verb, args, captured.getvalue().decode(errors="replace"))
    elif verb == "doctor" and args.report and status in (0, 1):
        download(connection, _DOCTORS_REPORT, target := Path(args.report).expanduser().absolute(), keep=False)
        print(f"It is here as {target}", file=sys.stderr)
    elif verb == "export" and status == 1 and captured.getvalue():
        print(f"retorta: The export failed: {json.loads(captured.getvalue())['cause']}", file=sys.stderr)
    elif verb in (None, "resume") and status == 0 and not (args.wait or getattr(args, "dry_run", False)):
        print(
            f"The run is on the cluster, in {connection.folder}. To see it, run "
            f"`retorta status +cluster={cluster.name} --remote`. Other verbs need the same two words.",
            file=sys.stderr,
        )
    return status


def _act(connection: Connection, function: str, command_id: str, words: list[str], out: IO[bytes]) -> int:
    """The cluster remembers the command until its end has arrived here, so that repeating it starts nothing."""

    def forget() -> None:
        with contextlib.suppress(ConnectionLost, Refused):
            connection.run("forget", command_id)

    try:
        status = _relay(connection, function, [command_id, *words], out)
    except (KeyboardInterrupt, BrokenPipeError):
        forget()
        raise
    forget()
    return status


def _relay(connection: Connection, function: str, words: list[str], out: IO[bytes]) -> int:
    with connection.call(function, *words) as call:
        assert isinstance(call.stdout, io.BufferedReader)
        while chunk := call.stdout.read1():
            out.write(chunk)
            out.flush()
        return call.status()


def _words_for_result(verb: str, args: argparse.Namespace) -> list[str]:
    """`--to` is a place on this machine, and is checked before anything connects."""
    if verb == "init":
        new_cluster_file(args)
        return [args.name, *["--force"] * args.force]
    is_gguf = verb == "export" and wants_gguf(args)
    if args.to and verb == "export":
        _check_export_place(place_of(args, "NAME.gguf"), is_gguf)
    elif args.to and not Path(args.to).expanduser().is_dir():
        check_replaceable(Path(args.to).expanduser())
    words = [*args.runs, *(["--by", args.by] if args.by else []), "--json", *["--wait"] * (verb == "export")]
    words += ["--format", "gguf"] * is_gguf
    if verb == "report" and args.plots:
        check_plot_folder(Path(args.plots).expanduser())
        words += ["--plots", f".plots-{uuid.uuid4().hex[:12]}"]
    return words


def _collect_result(connection: Connection, cluster: Cluster, verb: str, args: argparse.Namespace, output: str) -> None:
    if verb == "init":
        _collect_cluster_file(connection, cluster, new_cluster_file(args))
        return
    result = json.loads(output.splitlines()[-1])
    said = _collect_report(connection, args, result) if verb == "report" else _collect_export(connection, args, result)
    print_json(result) if args.json else print(said)


def _collect_report(connection: Connection, args: argparse.Namespace, result: dict[str, Any]) -> str:
    target = Path(args.to or ".").expanduser().absolute()
    if target.is_dir():
        target /= PurePosixPath(result["path"]).name
    check_replaceable(target)
    download(connection, result["path"], target)
    result["path"] = str(target)
    if not args.plots:
        return f"Wrote {target}"
    folder = Path(args.plots).expanduser().absolute()
    plots = _collect_plots(connection, result["plots"], folder)
    result["plots"] = list(map(str, plots))
    return f"Wrote {target}\n{describe_plots(plots, folder)}"


def _collect_export(connection: Connection, args: argparse.Namespace, result: dict[str, Any]) -> str:
    there, is_gguf = PurePosixPath(result["metrics"]["exported"]), wants_gguf(args)
    target = place_of(args, there.name)
    # Unless the user chose its place there, it would only stand in the way of the next one.
    keep = any(word.lstrip("+").startswith("job.to=") for word in args.runs)
    with tempfile.TemporaryDirectory() as scratch:
        card = Path(scratch, "card")
        try:
            if is_gguf:
                download(connection, f"{there}.md", card, keep=keep)
            _check_export_place(target, is_gguf)
        except RequestError:
            if not keep:
                connection.run("discard", str(there))
            raise
        download(connection, str(there), target, keep=keep)
        if is_gguf:  # the card names the file
            files.write_text(Path(f"{target}.md"), card.read_text(encoding="utf-8").replace(there.name, target.name))
    result["metrics"]["exported"] = str(target)
    return f"Wrote {target}"


def _collect_plots(connection: Connection, there: list[str], folder: Path) -> list[Path]:
    if not there:
        return []
    source = str(PurePosixPath(there[0]).parent)
    with tempfile.TemporaryDirectory() as scratch:
        download(connection, source, drawn := Path(scratch, "plots"), keep=False)
        return deliver_plots(drawn, folder)


def _collect_cluster_file(connection: Connection, cluster: Cluster, path: Path) -> None:
    download(connection, str(path), path, keep=False)  # from now on, this machine's is the one that counts
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith(_HINTS)]
    lines += [dump_yaml({key: value}).strip() for key in _WAY_THERE if (value := getattr(cluster, key))]
    files.write_text(path, "\n".join(lines) + "\n")
    print(f"Wrote {path.absolute()}")


def _check_export_place(target: Path, is_gguf: bool) -> None:
    if is_gguf and target.suffix != ".gguf":
        raise RequestError(f"{target} is no name for a GGUF file: give one that ends in .gguf with --to.")
    for path in (target, Path(f"{target}.md"))[: 1 + is_gguf]:
        if path.exists() and (is_gguf or not path.is_dir() or any(path.iterdir())):
            raise RequestError(f"{path} exists and is not an empty folder: choose another place with --to.")
