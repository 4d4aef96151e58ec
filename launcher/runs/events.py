"""Reading `events.jsonl` in bounded memory, however long the run. A line that a crash cut short is left out."""

import collections
import contextlib
import hashlib
import json
import math
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

from launcher import files, shared_disk
from launcher.runs.records import UnixTime, is_a

Event = dict[str, Any]

_KEPT_OF_A_KIND = 1000
_KEPT_OF_FREQUENT, _FREQUENT = 50, ("step", "eval")  # also after a prefix, as in `baseline_step`
_MOST_KINDS, _OTHER_KINDS = 200, "*"
_LONGEST_TEXT = 2000
_INDEXED_BYTES = 2**20
_CHECKED_BYTES = 4096
# Of the fields that figures are computed from. An event that has another type there is taken for damaged.
_TYPES: dict[str, dict[str, Any]] = {
    "attempt_ended": {"attempt": int, "cpu_seconds": float | None, "gpu_busy": float | None},
    "environment": {"python": str | None, "packages": dict[str, str]},
    "figure_described": {"name": str, "better": Literal["lower", "higher"], "label": str | None, "is_share": Any},
}
_START = b'{"event": "'
_STEP = b'{"event": "step"'


def stream(file: Path, kind: str | None = None) -> Iterator[Event]:
    """All, or those of one kind, as they were written."""
    with contextlib.suppress(FileNotFoundError), shared_disk.open_to_read(file) as lines:
        yield from filter(None, (_parse(line) for line in lines if kind is None or _kind_of(line) == kind))


def summary(file: Path, index_file: Path) -> list[Event]:
    """The latest of each kind, in order, with long texts cut short. Only what is new since the index is read."""
    try:
        with shared_disk.open_to_read(file) as lines:
            latest = _index(lines, index_file)[1]
            return list(filter(None, (_read_at(lines, start) for start in sorted(_flat(latest.values())))))
    except FileNotFoundError:
        return []


def thinned(file: Path, index_file: Path, most: int, kinds: Collection[str] | None = None) -> Iterator[Event]:
    """In order, with long texts cut short. Of a kind that has over `most`, evenly spaced ones and the last few."""
    with contextlib.suppress(FileNotFoundError), shared_disk.open_to_read(file) as lines:
        counts, seen = _index(lines, index_file)[0], collections.Counter[str]()
        lines.seek(0)
        for line in lines:
            kind = "step" if line.startswith(_STEP) else _kind_of(line)
            if kind is None or (kinds is not None and kind not in kinds):
                continue
            count = counts.get(kind := kind if kind in counts else _OTHER_KINDS, 0)
            is_wanted = count <= most or not seen[kind] % math.ceil(count / most) or seen[kind] >= count - 3
            seen[kind] += 1
            if is_wanted and (event := _parse(line)):
                yield _cut_short(event)


def _index(lines: BinaryIO, index_file: Path) -> tuple[dict[str, int], dict[str, collections.deque[int]]]:
    """By kind, how many events there are and where the latest begin."""
    counts: dict[str, int] = collections.Counter()
    latest: dict[str, collections.deque[int]] = {"step": _room_for("step")}
    stored = files.read_object(index_file)
    known = stored["bytes"] if _fits(stored, lines) else 0
    for kind, (count, starts) in stored["kinds"].items() if known else ():
        counts[kind], latest[kind] = count, _room_for(kind, starts)
    position, steps, note_step = lines.seek(known), 0, latest["step"].append
    line = b"\n"
    for line in lines:
        if line.startswith(_STEP):  # nearly all of a long run's, so they take the short way
            steps += 1
            note_step(position)
        elif (found := _kind_of(line)) is not None:
            kind = found if found in latest or len(latest) < _MOST_KINDS else _OTHER_KINDS
            counts[kind] += 1
            latest.setdefault(kind, _room_for(kind)).append(position)
        position += len(line)
    counts["step"] += steps
    if position - known > _INDEXED_BYTES and line.endswith(b"\n"):
        kinds = {kind: [counts[kind], list(starts)] for kind, starts in latest.items()}
        index = {"bytes": position, "kinds": kinds}
        with contextlib.suppress(OSError):  # the run may be a colleague's
            files.write_text(index_file, json.dumps(index | {"check": _checksum(index, lines)}))
    return counts, latest


def _fits(stored: dict[str, Any], lines: BinaryIO) -> bool:
    """Whether the index is whole, and of this very file."""
    index = {key: stored.get(key) for key in ("bytes", "kinds")}
    return type(index["bytes"]) is int and 0 < index["bytes"] < 2**60 and stored.get("check") == _checksum(index, lines)


def _checksum(index: dict[str, Any], lines: BinaryIO) -> str:
    digest = hashlib.sha256(json.dumps(index).encode())
    for start in (0, max(index["bytes"] - _CHECKED_BYTES, 0)):
        lines.seek(start)
        digest.update(lines.read(_CHECKED_BYTES))
    return digest.hexdigest()


def _room_for(kind: str, starts: Iterable[int] = ()) -> collections.deque[int]:
    return collections.deque(starts, _KEPT_OF_FREQUENT if kind.endswith(_FREQUENT) else _KEPT_OF_A_KIND)


def _flat(groups: Iterable[Iterable[int]]) -> Iterator[int]:
    return (start for group in groups for start in group)


def _kind_of(line: bytes) -> str | None:
    """Without parsing the line, if it begins as ours do."""
    if line.startswith(_START):
        kind = line[len(_START) : line.find(b'"', len(_START))]
        if kind.isascii() and b"\\" not in kind and len(kind) < 100:
            return kind.decode()
    return event["event"] if (event := _parse(line)) else None


def _read_at(lines: BinaryIO, start: int) -> Event | None:
    lines.seek(start)
    if not (event := _parse(lines.readline())):
        return None
    declared = {"time": UnixTime | None} | _TYPES.get(event["event"], {})
    return _cut_short(event) if all(is_a(event.get(field), kind) for field, kind in declared.items()) else None


def _parse(line: bytes) -> Event | None:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return event if isinstance(event, dict) and isinstance(event.get("event"), str) else None


def _cut_short(event: Event) -> Event:
    return {key: _shortened(value) if isinstance(value, str) else value for key, value in event.items()}


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT // 2]} … {text[-_LONGEST_TEXT // 2 + 3 :]}"
