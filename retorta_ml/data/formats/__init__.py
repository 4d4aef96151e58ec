"""Telling a file's format, by its content where that is certain and otherwise by its name."""

import re
from pathlib import Path, PurePath

from launcher.api import RequestError
from retorta_ml.data.formats.delimited import Layout, find_layout, open_delimited
from retorta_ml.data.formats.json_rows import open_json
from retorta_ml.data.formats.plain_text import open_plain_text
from retorta_ml.data.formats.table import CountKnown, Table
from retorta_ml.data.formats.text_file import GZIP_MAGIC, TextFile, read_bytes

_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITED = (".csv", ".tsv")
SUFFIXES = (*_JSON, *_DELIMITED, ".xlsx", ".parquet", ".txt")

_SAVE = "save it as xlsx, CSV or JSON Lines"
_UNPACK = "unpack it; of compressed files only gzip is read"
_NOT_READ = {
    rb"\xd0\xcf\x11\xe0": f"an old or password-protected Office file: {_SAVE}",
    rb"%PDF-": "a PDF file: save its text as .txt",
    rb"\xff\xff\xff\xff|ARROW1": "an Arrow file: save it with to_parquet",
    rb"SQLite format|\x80[\x02-\x05]": f"a database or a pickle: {_SAVE}",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|Rar!\x1a|7z\xbc\xaf": f"compressed: {_UNPACK}",
    rb"(?s:.{257})ustar[\0 ]": "a tar archive: unpack it",
    rb"version https://git-lfs": "only a Git LFS pointer: fetch the data with `git lfs pull`",
    rb"\s*(?i:<!doctype html|<html)": "a web page: download the raw file, not the page that shows it",
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def suffix_of(path: PurePath) -> str:
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def open_table(path: Path, count_known: CountKnown, encoding: str | None) -> Table:
    magic = next(read_bytes(path), b"")[:512]
    if re.match(rb"PAR1[\x00-\x1f]|PK\x03\x04", magic):
        return _open_binary(path, magic, count_known)
    for pattern, what in _NOT_READ.items():
        if re.match(pattern, magic):
            raise RequestError(f"{path} is {what}.")
    file, suffix = TextFile(path, encoding), suffix_of(path)
    if not (start := file.start()):
        raise RequestError(f"{path} is empty: check that it was saved and copied whole.")
    if suffix in (".xlsx", ".parquet"):
        raise RequestError(f"{path} is text, not a {suffix} file: give it its true extension, such as .csv.")
    if suffix in (*_JSON, *_DELIMITED) and start.startswith("```"):
        raise RequestError(f"{path}, line 1: it is a code fence (```); remove it, and the one at the end.")
    if suffix in _JSON or _JSON_START.match(start):
        return open_json(file, count_known)
    layout = find_layout(file, count_known)
    if suffix in _DELIMITED or _is_table(layout, start, count_known):
        return open_delimited(file, layout)
    return open_plain_text(file)


def _open_binary(path: Path, magic: bytes, count_known: CountKnown) -> Table:
    with path.open("rb") as file:
        if file.read(2) == GZIP_MAGIC:
            raise RequestError(f"{path} is not a text format inside: unpack it with gunzip.")
    # Imported late: submission should not wait for a library that it does not need.
    if magic.startswith(b"PAR1"):
        from retorta_ml.data.formats.parquet import open_parquet

        return open_parquet(path)
    from retorta_ml.data.formats.xlsx import open_xlsx

    return open_xlsx(path, count_known)


def _is_table(layout: Layout, start: str, count_known: CountKnown) -> bool:
    """Excel saves tab-separated tables as .txt. Prose, though, may well have a line "Question, answer"."""
    known = count_known(layout.header)
    if layout.separator != "\t":
        return known > 1 and layout.header_line <= 3
    lines = [line.strip() for line in start.split("\n")[:20] if line.strip()]
    return known > 1 or (len(lines) > 1 and all("\t" in line for line in lines))
