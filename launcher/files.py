"""Writing files and folders whole, so that a reader or a crash never meets half of one."""

import json
import math
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher import shared_disk

DRAFT_PREFIX = ".draft-"


def draft_beside(path: Path) -> Path:
    return path.with_name(f"{DRAFT_PREFIX}{uuid.uuid4().hex[:12]}")


def write_text(path: Path, text: str, *, exclusive: bool = False) -> None:
    """With `exclusive`, raise FileExistsError rather than replace."""
    draft = draft_beside(path)
    try:
        shared_disk.write_durably(draft, text.encode())
        if exclusive:
            shared_disk.link_once(draft, path)
            draft.unlink(missing_ok=True)
        else:
            draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def write_json(path: Path, value: Any, *, exclusive: bool = False) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    write_text(path, text.encode(errors="backslashreplace").decode(), exclusive=exclusive)  # a name need not be UTF-8


def finite_or_null(value: Any) -> Any:
    """JSON has no NaN and no infinity, which a run that diverges has plenty of."""
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite_or_null, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_json(path: Path) -> Any:
    """The file's value, or None if there is no such file."""
    try:
        return json.loads(shared_disk.read_bytes(path).decode())
    except FileNotFoundError:
        return None


def read_object(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged, for a record that can be done without."""
    try:
        found = read_json(path)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def read_tail(path: Path, max_bytes: int, start: int = 0) -> str:
    """The end of a text file, from no earlier than byte `start`; empty if there is no such file."""
    try:
        with shared_disk.open_to_read(path) as file:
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
            if file.suffix == ".safetensors" and not file.is_symlink() and file.stat().st_nlink == 1:
                file.chmod(draft.stat().st_mode & 0o666)  # they are written for their owner alone, whatever the umask
            shared_disk.sync(file)
        if replace and shared_disk.exists(path):
            path.rename(replaced)
        try:
            draft.rename(path)
        except OSError:
            shared_disk.refresh_folder(path.parent)
            if replace or not path.is_dir():
                raise
    finally:
        for leftover in (draft, replaced):
            shutil.rmtree(leftover, ignore_errors=True)


def remove_drafts(folder: Path) -> None:
    """Free the folders that a killed writer left in `folder`."""
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        shutil.rmtree(draft, ignore_errors=True)


def remove(path: Path) -> None:
    """A file, a folder, or a link but never what it leads to."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def size_of(path: Path, *, with_shared: bool = True) -> int:
    """No link is followed. Removing a file with hard links elsewhere frees nothing."""
    return total_size([path], with_shared=with_shared)


def total_size(paths: Iterable[Path], *, with_shared: bool = True) -> int:
    """Of them all together, each file counted once. A live run's files may come and go meanwhile."""
    sizes: dict[int, int] = {}
    other_names: dict[int, int] = {}
    unseen = list(paths)
    while unseen:
        with suppress(OSError):
            status = (path := unseen.pop()).lstat()
            if stat.S_ISDIR(status.st_mode):
                unseen += path.iterdir()
            elif stat.S_ISREG(status.st_mode):
                sizes[status.st_ino] = status.st_size
                other_names[status.st_ino] = other_names.get(status.st_ino, status.st_nlink) - 1
    return sum(size for inode, size in sizes.items() if with_shared or other_names[inode] <= 0)
