"""Writing files and folders whole, so that a reader or a crash never meets half of one."""

import errno
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

DRAFT_PREFIX = ".draft-"


def draft_beside(path: Path) -> Path:
    return path.with_name(f"{DRAFT_PREFIX}{uuid.uuid4().hex[:12]}")


def write_text(path: Path, text: str, *, exclusive: bool = False) -> None:
    """With `exclusive`, raise FileExistsError rather than replace: a link is atomic on NFS and Lustre too."""
    draft = draft_beside(path)
    try:
        draft.write_text(text, encoding="utf-8")
        if exclusive:
            _link_once(draft, path)
        else:
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _link_once(source: Path, path: Path) -> None:
    try:
        os.link(source, path)
    except FileExistsError:
        if source.stat().st_nlink != 2:  # NFS may repeat a call whose answer was lost, and meet its own link
            raise


def write_json(path: Path, value: Any, *, exclusive: bool = False) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n", exclusive=exclusive)


def finite_or_null(value: Any) -> Any:
    """JSON has no NaN and no infinity, which a run that diverges has plenty of."""
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite_or_null, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json(path: Path, tries: int = 5) -> Any:
    """The file's value, or None if there is no such file."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno != errno.ESTALE or tries == 1:  # on NFS, another node has just replaced it
            raise
        return read_json(path, tries - 1)


def read_tail(path: Path, max_bytes: int, start: int = 0) -> str:
    """The end of a text file, from no earlier than byte `start`; empty if there is no such file."""
    try:
        with path.open("rb") as file:
            file.seek(max(start, path.stat().st_size - max_bytes))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


@contextmanager
def whole_folder(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """Yield an empty folder, which becomes `path` when the block ends without an error.

    Without `replace`, a folder that another process put there meanwhile is kept, as suits a shared cache.
    """
    draft, replaced = draft_beside(path), draft_beside(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("rb") as written:
                os.fsync(written.fileno())  # or a node's crash could leave the name without the content
        if replace and path.exists():
            path.rename(replaced)
        try:
            draft.rename(path)
        except OSError:
            if replace or not path.is_dir():
                raise
    finally:
        for leftover in (draft, replaced):
            shutil.rmtree(leftover, ignore_errors=True)


def remove_drafts(folder: Path) -> None:
    """Free the folders that a killed writer left in `folder`."""
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        shutil.rmtree(draft, ignore_errors=True)
