"""Reading examples from a source: what `data.train`, `data.valid` or `data.test` names."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jobs.data.examples import Example, Shape
from launcher.api import Data, MissingInput, RequestError

SAMPLE = str(Path(__file__).with_name("sample.jsonl"))
_USUAL = (("prompt", "response"), ("question", "answer"), ("prompt", "answer"), ("pergunta", "resposta"))


@dataclasses.dataclass(frozen=True)
class Columns:
    shape: Shape
    names: dict[str, str]

    def describe(self) -> str:
        return ", ".join(f"{role}={name}" for role, name in self.names.items())


@dataclasses.dataclass
class Reader:
    """Iterate it for the examples, any number of times. `skipped` counts the latest pass's rows by reason."""

    source: str
    columns: Columns
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)

    def __iter__(self) -> Iterator[Example]:
        self.skipped.clear()
        for row in _rows(self.source):
            values = {role: row.get(name) for role, name in self.columns.names.items()}
            if missing := [role for role, value in values.items() if value in (None, "")]:
                self.skipped[f"no {missing[0]}"] += 1
            else:
                yield Example(**{k: v if k == "messages" else str(v) for k, v in values.items()})


def open_reader(source: str, data: Data, key: str) -> Reader:
    if not Path(source).is_file():
        raise MissingInput(f"{key}={source} does not exist: check the path.")
    header = list(next(_rows(source), {}))
    names = {r: n for r in ("prompt", "response", "text", "label", "messages") if (n := getattr(data, r))}
    for role, name in names.items():
        if name not in header:
            raise RequestError(
                f"{source} has no column {name}: set data.{role} to one of {', '.join(header)}."
            )
    for pair in _USUAL:
        if not names and set(pair) <= set(header):
            names = dict(zip(("prompt", "response"), pair, strict=True))
    names = names or {role: role for role in ("text", "label", "messages") if role in header}
    shapes: tuple[Shape, ...] = ("messages", "label", "prompt", "text")
    if not (shape := next((shape for shape in shapes if shape in names), None)):
        raise RequestError(f"Name the columns of {source} with data.prompt and data.response, or data.text.")
    return Reader(source, Columns(shape, names))


def fingerprint(source: str, *, quick: bool) -> str:
    with Path(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _rows(source: str) -> Iterator[dict[str, Any]]:
    with Path(source).open(encoding="utf-8-sig", newline="\n") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield json.loads(line)
            except ValueError as error:
                raise RequestError(f"{source}, line {number}: not JSON ({error}); mend that line.") from None
