"""Which of the user's files a command needs on the cluster, sending those that changed, and bringing a result back."""

import contextlib
import dataclasses
import fnmatch
import functools
import glob
import hashlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from launcher import files
from launcher.config.compose import compose
from launcher.config.fields import rules_of, settings_in
from launcher.config.overrides import values_of
from launcher.config.schema import Config
from launcher.config.sources import default_job
from launcher.config.units import format_bytes
from launcher.errors import RequestError
from launcher.locations import IMPORT_ROOT
from launcher.remote.connection import Connection, ConnectionLost
from launcher.requests.job_code import build_settings, find_job
from launcher.requests.sweep import expand_points

Record = dict[str, dict[str, Any]]
"""By a file's name there: its `stamp` (size and whole seconds), `exact` time, and the `origin` and `source` here."""
_OWN_FOLDERS = ("conf", "envs", "jobs", "slurm_templates")
_PATHS_ON_THE_CLUSTER = ("runs_dir", "env.venv", "env.image", "job.to")
_MARKS_OF_OTHER_FOLDERS = {"pyvenv.cfg", "conda-meta", "run.json", "sweep.json"}
_CODE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".r", ".jl")
_MOST_UNNAMED_BYTES = 100 * 2**20
_MOST_UNNAMED_FILES = 5000


@dataclasses.dataclass
class Uploads:
    files: dict[str, Path] = dataclasses.field(default_factory=dict)
    """By their names there."""
    _mirrored: list[str] = dataclasses.field(default_factory=list)

    def mirrors(self, source: Path) -> bool:
        """Whether the cluster's copy should go once this file has gone. Other data there may be the last copy."""
        is_code = source.suffix.lower() in _CODE_SUFFIXES and source.is_relative_to(Path.cwd())
        return is_code or any(fnmatch.fnmatchcase(str(source), pattern) for pattern in self._mirrored)

    def add_own_folders(self) -> None:
        found = (file for folder in _OWN_FOLDERS for file in _walk(Path(folder)))
        # Data and results often lie beside the code in jobs/, and go only if the command names them.
        self._add_unnamed(file for file in found if file.parts[0] != "jobs" or file.suffix == ".py")

    def add_named(self, text: str) -> str:
        """What to call a file, folder or pattern there. Text that names nothing here is left for the cluster."""
        pattern = os.path.expanduser(text)  # noqa: PTH111 (it must not fail on `~nobody-at-all`)
        is_literal = os.path.exists(pattern)  # noqa: PTH110 (a word may be too long for a path)
        matches = [pattern] if is_literal else glob.glob(pattern, recursive=True)  # noqa: PTH207
        if "://" in text or not matches:
            return text
        whole = Path(os.path.abspath(pattern))  # noqa: PTH100 (links keep their names)
        self._mirrored.append(f"{glob.escape(str(whole))}/*" if is_literal else str(whole))
        root, prefix = Path.cwd(), Path()
        if not whole.is_relative_to(root):
            root = next(parent for parent in whole.parents if parent.is_dir())
            prefix = Path(".sent", hashlib.sha256(os.fsencode(root)).hexdigest()[:8])
        for match in matches:
            for file in _walk(Path(os.path.abspath(match)), is_named=True):  # noqa: PTH100
                self.files[str(prefix / file.relative_to(root))] = file
        is_same_there = not prefix.parts and not Path(pattern).is_absolute() and ".." not in Path(pattern).parts
        return text if is_same_there else f"./{prefix / whole.relative_to(root)}"

    def add_settings(self, words: list[str], command: list[str], *, is_sweep: bool) -> tuple[list[str], list[str]]:
        """A submission's words and its own command, with each path as it is called there."""
        shared, points = expand_points(words, command, is_swept=is_sweep)
        renamed: dict[str, dict[str, str]] = {}
        for point in points:
            config = compose([*shared, *map("=".join, point.items())], default_job(), command=command).config
            for key, value in _paths_in(config):
                renamed.setdefault(key, {})[value] = self.add_named(value)
        given = {word.lstrip("+").partition("=")[0] for word in words}
        words = [_rename(word, renamed, is_sweep=is_sweep) for word in words]
        for key, names in renamed.items():
            if key not in given and any(here != there for here, there in names.items()):
                if len(names) > 1:
                    raise RequestError(f"The sweep's files set {key} outside this folder: move that data into it.")
                words.append(f"{key}={names.popitem()[1]}")
        if "command" in config.job or command:
            self._add_project(config)
            command = [self._add_argument(word) for word in command or config.job["command"]]
        return words, command

    def _add_argument(self, word: str) -> str:
        """`/usr/bin/python` and `/scratch` mean the cluster's, even if this machine has them too."""
        option, text = re.fullmatch(r"([-+\w.]+=)?(.*)", word, re.DOTALL).groups("")  # type: ignore[union-attr]
        path = Path(os.path.abspath(text))  # noqa: PTH100
        is_inside = path.is_relative_to(Path.cwd()) and path != Path.cwd()
        is_own_file = path.is_relative_to(Path.home()) or not Path(text).is_absolute()
        is_sent = is_inside or (is_own_file and os.path.isfile(path))  # noqa: PTH113
        return option + self.add_named(text) if is_sent else word

    def _add_project(self, config: Config) -> None:
        """A program may open any file of its folder. Of the large ones, it gets those that are named."""
        include, exclude = (_as_list(config.job.get(key)) for key in ("include", "exclude"))
        for pattern in include:
            self.add_named(pattern)
        for entry in sorted(Path().iterdir()):
            if entry.name.startswith(".") or entry in (Path(config.runs_dir), Path("exports")):
                continue
            if any(fnmatch.fnmatchcase(entry.name, pattern.rstrip("/")) for pattern in exclude):
                continue
            found = list(_walk(entry))
            size = sum(file.stat().st_size for file in found)
            if size > _MOST_UNNAMED_BYTES or len(found) > _MOST_UNNAMED_FILES:
                note = (
                    f"{entry} ({len(found):,} files, {format_bytes(size)}) is sent only as far as the command names it."
                )
                print(note, file=sys.stderr)
                found = [file for file in found if file.suffix.lower() in _CODE_SUFFIXES]
            self._add_unnamed(iter(found))

    def _add_unnamed(self, found: Iterator[Path]) -> None:
        shipped = _files_of_clone()
        self.files |= {str(file): file for file in found if str(file) not in shipped}
        if len(self.files) > 4 * _MOST_UNNAMED_FILES:
            raise RequestError(f"{Path.cwd()} has too many files to send: work in your project's own folder.")


def _as_list(value: object) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list) else [str(value)] if value else []


def _paths_in(config: Config) -> Iterator[tuple[str, str]]:
    settings = list(settings_in(config))
    with contextlib.suppress(RequestError):  # its imports may be only there, and there is where it is judged
        module = find_job(config.job["name"]).load_for_submission()
        settings += settings_in(build_settings(module, config.job), "job.")
    for key, owner, field in settings:
        if rules_of(field).path and key not in _PATHS_ON_THE_CLUSTER and (value := getattr(owner, field.name)):
            yield key, value


def _rename(word: str, renamed: dict[str, dict[str, str]], *, is_sweep: bool) -> str:
    key, _, text = word.lstrip("+").partition("=")
    names = renamed.get(key, {})
    if all(here == there for here, there in names.items()):
        return word
    if not is_sweep:
        return f"{key}={names.popitem()[1]}" if len(names) == 1 else word
    theres = (names.get(value.strip("'\""), value) for value in values_of(key, text))
    return f"{key}=" + ",".join(there.replace(",", "\\,") for there in theres)


def _walk(path: Path, *, is_named: bool = False) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, subfolders, names in os.walk(path, followlinks=is_named):
        if _MARKS_OF_OTHER_FOLDERS & {*subfolders, *names} and not (is_named and Path(folder) == path):
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "__pycache__")
        files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, files)


@functools.cache
def _files_of_clone() -> set[str]:
    """In a clone of Retorta, what came with it: the cluster has its own, perhaps with mended module names."""
    if Path.cwd().resolve() != IMPORT_ROOT:
        return set()
    for commit in ("@{upstream}", "HEAD"):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            names = subprocess.check_output(["git", "ls-tree", "-rz", "--name-only", commit], stderr=subprocess.DEVNULL)
            edited = subprocess.check_output(["git", "diff", "-z", "--name-only", commit, "--", "conf/cluster", "envs"])
            return set(os.fsdecode(names).split("\0")) - set(os.fsdecode(edited).split("\0"))
    return {str(file) for folder in ("conf/job", "jobs", "launcher", "retorta_ml") for file in _walk(Path(folder))}


def send(connection: Connection, uploads: Uploads, *, refresh: bool = False) -> str:
    """Make the files there what they are here. The answer changes whenever one of them does.

    With `refresh`, that goes for all that earlier commands have sent too.
    """
    wanted, origin = uploads.files, f"{socket.gethostname()}:{Path.cwd()}"
    if refresh:
        earlier = {
            name: Path(s["source"]) for name, s in _inventory(connection, [])[0].items() if s["origin"] == origin
        }
        wanted = {name: path for name, path in earlier.items() if path.is_file()} | wanted
    now: Record = {}
    for name, path in wanted.items():
        stat = path.stat()
        stamp = f"{stat.st_size} {int(stat.st_mtime)}"
        now[name] = {"stamp": stamp, "exact": stat.st_mtime_ns, "origin": origin, "source": str(path.absolute())}
    before, stamps = _inventory(connection, list(wanted))
    for name in wanted:
        if name in stamps and stamps[name] not in (now[name]["stamp"], before.get(name, {}).get("stamp")):
            raise RequestError(
                f"{connection.folder}/{name} was written on the cluster, and sending yours would overwrite it: "
                "move it away there, or choose another cluster.remote_dir=."
            )
        if name in stamps and name in before and _is_another_projects(before[name], now[name]):
            raise RequestError(
                f"{connection.folder}/{name} came from {before[name]['source']}, and this folder's would overwrite it: "
                "give this project a cluster.remote_dir= of its own."
            )
    changed = [name for name in wanted if now[name] != before.get(name) or name not in stamps]
    # What is gone here must go there too, or a folder of data or of configs would keep it.
    gone = [name for name, sent in before.items() if sent["origin"] == origin and not Path(sent["source"]).exists()]
    gone = [name for name in gone if name not in wanted and uploads.mirrors(Path(before[name]["source"]))]
    if changed or gone:
        there = _inventory(connection, gone)[1] if gone else {}
        deleted = [name for name in gone if there.get(name) == before[name]["stamp"]]
        record = {name: sent for name, sent in (before | now).items() if name not in gone}
        _upload(connection, {name: wanted[name] for name in changed}, deleted, record)
    return hashlib.sha256(json.dumps(now, sort_keys=True).encode()).hexdigest()


def _is_another_projects(sent: dict[str, Any], own: dict[str, Any]) -> bool:
    """Two folders of one name share a folder there. One that was merely moved has left nothing behind."""
    return sent["source"] != own["source"] and sent["stamp"] != own["stamp"] and Path(sent["source"]).exists()


def _joined(names: list[str]) -> bytes:
    return b"".join(os.fsencode(name) + b"\0" for name in names)


def _inventory(connection: Connection, names: list[str]) -> tuple[Record, dict[str, str]]:
    with connection.call("inventory") as call:
        # From a thread, as the answers begin before the last name has gone.
        writer = threading.Thread(target=_write_and_close, args=(call.stdin, _joined(names)), daemon=True)
        writer.start()
        record, *lines = call.stdout.read().split(b"\0")
        call.finish()
    stats = (os.fsdecode(line).split(" ", 2) for line in lines if line)
    return json.loads(record or "{}"), {name: f"{size} {seconds}" for size, seconds, name in stats}


def _write_and_close(stream: Any, content: bytes) -> None:
    with contextlib.suppress(OSError, ValueError), stream:  # the reader learns of a failure from ssh's exit status
        stream.write(content)


def _upload(connection: Connection, changed: dict[str, Path], deleted: list[str], record: Record) -> None:
    if unreadable := next((path for path in changed.values() if not os.access(path, os.R_OK)), None):
        raise RequestError(f"Cannot read {unreadable} to send it: check its permissions.")
    if changed:
        size = sum(path.stat().st_size for path in changed.values())
        print(f"Sending {len(changed)} file(s){f', {format_bytes(size)}' if size >= 2**20 else ''}", file=sys.stderr)
    lists = {"changed": _joined(list(changed)), "deleted": _joined(deleted), "sent.json": json.dumps(record).encode()}
    with connection.call("receive") as call:
        with tarfile.open(fileobj=call.stdin, mode="w|", dereference=True) as archive:
            for name, path in changed.items():
                member = archive.gettarinfo(path, f"files/{name}")
                member.mtime = int(member.mtime)
                with path.open("rb") as file:
                    archive.addfile(member, file)
            for name, content in (lists | {"end": b""}).items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        call.stdin.close()
        call.finish()


def download(connection: Connection, source: str, target: Path, *, keep: bool = True) -> None:
    """A file, or a folder of plain files. It appears whole or not at all.

    Without `keep` it goes from the cluster, even if the transfer is cut, so that the command can be repeated.
    """
    draft = files.draft_beside(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with connection.call("pack" if keep else "hand_over", source) as call:
            try:
                with tarfile.open(fileobj=call.stdout, mode="r|") as archive:
                    for member in archive:
                        _extract(archive, member, draft)
            except tarfile.ReadError:
                call.finish()
                raise ConnectionLost from None
            call.stdout.read()
            call.finish()
        draft.replace(target)
    except OSError as error:
        raise RequestError(f"Cannot write {target} ({error.strerror}): choose another place with --to.") from None
    finally:
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, draft: Path) -> None:
    name = PurePosixPath(member.name)
    if ".." in name.parts or name.is_absolute():
        return
    path = draft.joinpath(*name.parts[1:])
    if member.isdir():
        path.mkdir(parents=True, exist_ok=True)
    elif member.isfile() and (content := archive.extractfile(member)):
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)
