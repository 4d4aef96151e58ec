"""Comparing two models' vocabularies from their files, without torch."""

import functools
import json
from pathlib import Path

from retorta_ml.models.locate import TOKENIZER_FILES


def knows_every_token(model: Path, other: Path) -> bool:
    """Whether each of the other's ids means the same to the model."""
    its, others = _file(model), _file(other)
    return its.read_bytes() == others.read_bytes() or _read(others).items() <= _read(its).items()


@functools.cache
def differ_in_tokens(model: Path, other: Path) -> bool:
    """Whether neither vocabulary extends the other. A folder with only a config is taken to have the other's."""
    are_known = all(any((folder / name).is_file() for name in TOKENIZER_FILES) for folder in (model, other))
    return are_known and not (knows_every_token(model, other) or knows_every_token(other, model))


def _file(folder: Path) -> Path:
    return next(folder / name for name in TOKENIZER_FILES if (folder / name).is_file())


def _read(file: Path) -> dict[str, int]:
    if file.suffix == ".model":  # SentencePiece's own format: equal only as a whole
        return {file.read_bytes().hex(): 0}
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".txt":
        return {token: index for index, token in enumerate(text.removesuffix("\n").split("\n"))}
    spec = json.loads(text)
    if file.name == "vocab.json":
        return dict(spec)
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {piece: index for index, (piece, _score) in enumerate(vocabulary)}
    return {**vocabulary, **{token["content"]: token["id"] for token in spec.get("added_tokens", [])}}
