"""Sending the files that have changed, and bringing a result back."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import socket
import sys
import tarfile
import threading
from pathlib import Path, PurePosixPath
from typing import Any

from launcher import files
from launcher.config.units import format_bytes
from launcher.errors import RequestError
from launcher.remote.connection import Connection, ConnectionLost
from launcher.remote.uploads import Uploads

Record = dict[str, dict[str, Any]]
"""By a file's name there: its `stamp` (size and whole seconds), `exact` time, and the `origin` and `source` here."""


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


def download(connection: Connection, source: str, target: Path) -> None:
    """A file, or a folder of plain files. It appears whole or not at all."""
    draft = files.draft_beside(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with connection.call("pack", source) as call:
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
