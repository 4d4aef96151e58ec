"""Parquet, a batch at a time and only the columns that are needed."""

import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from launcher.api import RequestError
from retorta_ml.data.formats.table import Rows, Table
from retorta_ml.data.limits import MAX_ROW_SIZE, MB, check_expansion, row_too_large

_BATCH_ROWS = 256


def open_parquet(path: Path) -> Table:
    with _opened(path) as file:
        groups = (file.metadata.row_group(index) for index in range(file.num_row_groups))
        check_expansion(path, path.stat().st_size, sum(group.total_byte_size for group in groups))
        schema = file.schema_arrow
    class_names = _class_names(schema)

    def rows(needed: Collection[str]) -> Rows:
        names = [name for name in schema.names if name in needed]
        number = 1
        with _opened(path) as file:
            for batch in file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                if batch.nbytes > MAX_ROW_SIZE:
                    for index in range(len(batch)):
                        if batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
                            raise row_too_large(f"{path}, row {number + index}")
                columns = [_values(batch.column(name), class_names.get(name)) for name in names]
                for cells in zip(*columns, strict=True):
                    yield number, dict(zip(names, cells, strict=True))
                    number += 1

    return Table(schema.names, rows, f"{path}, row", has_lists=True, fills_gaps=True, media=_media(schema))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # Without a buffer, pyarrow reads a row group whole, and a file may be a single one.
    with path.open("rb") as raw:
        try:
            yield pyarrow.parquet.ParquetFile(raw, buffer_size=MB, pre_buffer=False)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError):
            raise RequestError(f"{path} is a damaged or unfinished Parquet file: copy it again.") from None


def _values(column: Any, class_names: list[str] | None) -> list[Any]:
    if class_names and pyarrow.types.is_integer(column.type):
        by_number = dict(enumerate(class_names))  # the hub writes -1 for a label that is withheld
        return [by_number.get(number) for number in column.to_pylist()]
    if class_names and pyarrow.types.is_list(column.type) and pyarrow.types.is_integer(column.type.value_type):
        by_number = dict(enumerate(class_names))
        return [numbers and [by_number.get(number) for number in numbers] for numbers in column.to_pylist()]
    if pyarrow.types.is_floating(column.type):
        # Arrow spells a float32 as 1.1, where Python would give 1.100000023841858.
        return [None if text == "nan" else text for text in column.cast(pyarrow.string()).to_pylist()]
    return list(column.to_pylist())


def _class_names(schema: Any) -> dict[str, list[str]]:
    """The hub stores classes as numbers, and their names in the file's metadata."""
    return {name: kind["names"] for name, kind in _features(schema).items() if "names" in kind}


def _media(schema: Any) -> dict[str, str]:
    kinds = {name: str(kind.get("_type")).lower() for name, kind in _features(schema).items()}
    packed = {field.name: "attachment" for field in schema if "bytes: binary" in str(field.type)}
    return packed | {name: kind for name, kind in kinds.items() if kind in ("image", "audio", "video")}


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    """What the hub says of each column, or of its items if it has lists."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        kinds = {
            name: kind[0] if isinstance(kind, list) else kind.get("feature", kind) for name, kind in features.items()
        }
        return {name: kind for name, kind in kinds.items() if isinstance(kind, dict)}
    except (AttributeError, LookupError, TypeError, ValueError):
        return {}
