"""Letting a job without a network read what submission fetched.

Offline, `datasets` does not find a cached data set that was asked for by `data_files`. So submission notes the tables
that each call of `load_dataset` gave, and the job opens those where the call fails.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock


@contextlib.contextmanager
def noting_tables() -> Iterator[None]:
    import datasets

    load = datasets.load_dataset

    def load_and_note(*arguments: Any, **keywords: Any) -> Any:
        note, loaded = _note_of(arguments, keywords), load(*arguments, **keywords)
        if isinstance(loaded, datasets.DatasetDict) and not keywords.get("split"):  # or it may be part of a table
            tables = {split: [file["filename"] for file in files] for split, files in loaded.cache_files.items()}
            note.parent.mkdir(parents=True, exist_ok=True)
            (draft := note.with_suffix(f".{os.getpid()}")).write_text(json.dumps(tables))
            draft.replace(note)
        return loaded

    with mock.patch.object(datasets, "load_dataset", load_and_note):
        yield


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Each look at the hub would wait for a timeout."""
    import datasets
    import huggingface_hub.constants

    load = datasets.load_dataset

    def load_or_open(*arguments: Any, **keywords: Any) -> Any:
        note = _note_of(arguments, keywords)
        try:
            return load(*arguments, **keywords)
        except (OSError, ValueError):
            if not note.is_file():
                raise
        splits = {
            split: list(map(datasets.Dataset.from_file, files)) for split, files in json.loads(note.read_text()).items()
        }
        return datasets.DatasetDict({split: datasets.concatenate_datasets(tables) for split, tables in splits.items()})

    with (
        mock.patch.dict(os.environ, HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_EVALUATE_OFFLINE="1"),
        mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
        mock.patch.object(datasets.config, "HF_HUB_OFFLINE", True),
        mock.patch.object(datasets, "load_dataset", load_or_open),
    ):
        yield


def _note_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Path:
    import datasets

    call = hashlib.sha256(repr((arguments, sorted(keywords.items()))).encode()).hexdigest()[:32]
    return Path(datasets.config.HF_DATASETS_CACHE, "retorta", f"{call}.json")
