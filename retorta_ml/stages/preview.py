"""What `retorta data` prints: the data as a job will see it."""

import dataclasses
import itertools
import json
import math
import sys
from collections import Counter
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from launcher.api import Config, RequestError
from retorta_ml.context import harmless
from retorta_ml.data.examples import SHAPES, Example
from retorta_ml.data.limits import SAMPLE_ROWS, describe_share
from retorta_ml.data.preferences import sides_of
from retorta_ml.data.reading import Reader, describe_lists, describe_skipped, open_reader, open_readers
from retorta_ml.data.splits import survey
from retorta_ml.data.token_cache import Counts, batches
from retorta_ml.data.tokenizing import IGNORED, Encoded, Encoder
from retorta_ml.models.languages import check_languages
from retorta_ml.models.locate import ModelFiles, locate
from retorta_ml.stages.checks import check_shape
from retorta_ml.stages.inputs import DataSample, as_configured
from retorta_ml.stages.label_kinds import choose_label_kind

_ENCODED_EXAMPLES = 10_000  # enough for a histogram, and light enough for a login node
_BINS, _BAR_WIDTH, _SHOWN_CLASSES, _SHOWN_PIECES = 10, 40, 20, 3
_TRAINED = "bold green"


def show_data(
    config: Config,
    settings: Any,
    key: str = "model",
    *,
    as_json: bool = False,
    tokens: bool = False,
    pairs: bool = False,
) -> None:
    """Tokens are those of the model that `job.KEY` names. With `pairs`, a rejected answer has its own."""
    config = _with_label_kind(config, settings, key) if tokens or not as_json else config
    data = config.data
    is_training = bool(data.train or not (data.unlabeled or (data.test and not data.valid)))
    readers = open_readers(data) if is_training else {}
    asked = {
        name: open_reader(source, data, f"data.{name}")
        for name, source in {"unlabeled": data.unlabeled, "valid": data.valid, "test": data.test}.items()
        if source and name not in readers
    }
    if tokens:
        if not is_training:
            raise RequestError("--tokens shows what is trained: name the file as FILE, or with data.train.")
        return _print_tokens(config, readers["train"], settings, key, pairs=pairs)
    if as_json:
        name, reader = next(iter((readers | asked).items()))
        for example in reader:
            fields = {field: value for field, value in dataclasses.asdict(example).items() if value is not None}
            print(json.dumps(fields, ensure_ascii=False))
        print(f"data.{name}: {reader.describe()}", file=sys.stderr)
        return None
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for name, reader in (readers | asked).items():
        console.print(f"data.{name}: {', '.join(path.name for path in reader.files[:5])}: {reader.describe()}")
    for name, reader in asked.items():
        console.print(_describe_questions(name, reader))
    if is_training:
        _show_training(console, config, readers["train"], settings, key)
    return None


def _with_label_kind(config: Config, settings: Any, key: str) -> Config:
    data = config.data
    if not data.train or data.label_kind != "auto" or open_reader(data.train, data, "data.train").shapes != {"label"}:
        return config
    kind = choose_label_kind(data, _locate(config, settings, key), "data.train")
    return dataclasses.replace(config, data=dataclasses.replace(data, label_kind=kind))


def _locate(config: Config, settings: Any, key: str) -> ModelFiles:
    return as_configured(locate(getattr(settings, key), f"job.{key}", download=False), config.data)


def _encoder(config: Config, files: ModelFiles, settings: Any, key: str, splits_labels: list[str] | None) -> Encoder:
    """A classifier that knows all the classes keeps their order."""
    check_languages(files, config.data, f"job.{key}")
    labels = files.labels if set(splits_labels or ()) <= set(files.labels or ()) else splits_labels
    tokenizer = files.load_tokenizer(trust_remote_code=settings.trust_remote_code)
    return Encoder(tokenizer, files.family, config.data.max_length, labels, long=config.data.long)


def _print_tokens(config: Config, reader: Reader, settings: Any, key: str, *, pairs: bool) -> None:
    """A line for each example that training makes of the file, held-out rows too."""
    files = _locate(config, settings, key)
    check_shape(files, DataSample(reader.columns, reader.first_examples(SAMPLE_ROWS), {}, {}, []), f"job.{key}")
    classes = (
        sorted({label for example in reader for label in example.classes()}) if files.family == "classifier" else None
    )
    encoder, counts = _encoder(config, files, settings, key, classes), Counts()
    for batch in batches(reader):
        if pairs:
            for chosen, rejected in (encoder.encode(sides) for sides in map(sides_of, batch) if sides):
                if chosen.target_count and rejected.target_count and chosen.answer() != rejected.answer():
                    print(
                        json.dumps(
                            _as_json(encoder, batch[0], chosen) | {"rejected": _as_json(encoder, batch[0], rejected)},
                            ensure_ascii=False,
                        )
                    )
            continue
        counts.add(rows := encoder.encode_rows(batch), files.family)
        for example, pieces in zip(batch, rows, strict=True):
            for piece in (piece for piece in pieces if piece.target_count):
                print(json.dumps(_as_json(encoder, example, piece), ensure_ascii=False))
    lines = [f"data.train: {reader.describe()}{describe_skipped(reader)}", *reader.columns.remarks() * (not pairs)]
    lines += [] if pairs else [counts.describe(encoder.max_length), counts.warning("train", encoder.max_length) or ""]
    lines += ["A refit may add tokens before training; refit.mode=never keeps these."] * (
        config.refit.mode != "never" and not pairs
    )
    print(*filter(None, lines), sep="\n", file=sys.stderr)


def _as_json(encoder: Encoder, example: Example, encoded: Encoded) -> dict[str, Any]:
    inputs, targets = encoded.inputs.tolist(), encoded.targets.tolist()
    if encoder.family == "classifier":
        labels = targets if example.score is None else [example.score]
        return {"input_ids": inputs, "labels": labels, "trained": example.classes() or [example.label]}
    if encoder.family == "seq2seq":
        return {"input_ids": inputs, "labels": targets, "trained": [encoder.tokenizer.decode(targets)]}
    ids, labels = _aligned(encoded)
    runs = itertools.groupby(labels, key=lambda label: label != IGNORED)
    trained = [encoder.tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]
    return {"input_ids": ids, "labels": labels, "trained": trained}


def _aligned(encoded: Encoded) -> tuple[list[int], list[int]]:
    """A causal model's tokens, and its labels as transformers takes them: unshifted."""
    targets = encoded.targets.tolist()
    ids = encoded.inputs.tolist() + [target for target in targets[-1:] if target != IGNORED]
    return ids, [IGNORED, *targets][: len(ids)]


def _describe_questions(name: str, reader: Reader) -> str:
    references = Counter(min(len(example.references()), 2) for example in reader)
    counts = f"{name}: {references.total():,} examples{describe_skipped(reader)}, "
    counts += f"{references[1] + references[2]:,} with a reference, {references[2]:,} with several"
    first = next(iter(reader))
    lines = [counts, f"  The first asks: {first.question()}", *(f"  Right: {text}" for text in first.references())]
    return harmless("\n".join(lines))


def _show_training(console: Console, config: Config, train: Reader, settings: Any, key: str) -> None:
    splits = survey(config, sample_size=_ENCODED_EXAMPLES)
    if train.learns_lists():
        console.print(describe_lists(train))
    console.print(*splits.notes, *(f"warning: {warning}" for warning in splits.warnings), sep="\n")
    if splits.labels:
        classes = Counter(label for example in splits.sample for label in example.classes()).most_common(_SHOWN_CLASSES)
        console.print(f"{len(splits.labels)} classes: " + ", ".join(f"{label} ({n:,})" for label, n in classes))

    files = _locate(config, settings, key)
    if train.columns.shape not in SHAPES[files.family]:
        console.print(f"\n{files.name} cannot learn from these columns: name a model that can with job.{key}=.")
        return
    check_shape(files, DataSample(train.columns, splits.sample, {}, {}, []), f"job.{key}")
    encoder, counts, lengths = _encoder(config, files, settings, key, splits.labels), Counts(), []
    shown: tuple[Example, list[Encoded]] | None = None
    step = math.ceil(splits.train_count / _ENCODED_EXAMPLES)
    for batch in batches(itertools.islice(splits.train, 0, None, step)):
        counts.add(rows := encoder.encode_rows(batch), files.family)
        lengths += [max(piece.full_length for piece in pieces) for pieces in rows]
        kept = ((e, [piece for piece in pieces if piece.target_count]) for e, pieces in zip(batch, rows, strict=True))
        shown = shown or next((pair for pair in kept if pair[1]), None)
    scope = "a sample of " * (step > 1)
    console.print(f"\nTokens of {scope}{counts.rows:,} training examples, for {files.name}, before any refit:")
    console.print(*_histogram(lengths), sep="\n")
    loss = f", which loses {describe_share(counts.lost_share)} of the tokens" * bool(counts.lost_tokens)
    several = f"; they give {counts.examples:,} examples" * (counts.examples + counts.dropped > counts.rows)
    console.print(
        f"At data.max_length={encoder.max_length}: {counts.truncated:,} truncated, {counts.dropped:,} dropped"
        f"{' with nothing left to learn' * (encoder.long != 'drop')}{loss}{several}."
    )
    if warning := counts.warning("train", encoder.max_length):
        console.print(f"warning: {warning}")
    if shown:
        example, pieces = shown
        pieces = pieces[: _SHOWN_PIECES if example.messages else 1]
        console.print("\nAn example, with the trained part between ⟦ and ⟧:")
        console.print(*(_highlight(encoder, example, piece) for piece in pieces), sep="\n\n")


def _histogram(lengths: list[int]) -> list[str]:
    edges = np.unique(np.linspace(min(lengths), max(lengths) + 1, _BINS + 1).round().astype(int))
    counts = np.histogram(lengths, edges)[0]
    return [
        f"{low:>7,}-{high - 1:<7,} {count:>6,} {'█' * int(np.ceil(_BAR_WIDTH * count / counts.max()))}".rstrip()
        for low, high, count in zip(edges, edges[1:], counts, strict=False)
    ]


def _highlight(encoder: Encoder, example: Example, encoded: Encoded) -> Text:
    def decode(ids: list[int]) -> str:
        return harmless(encoder.tokenizer.decode(ids))

    inputs, targets = encoded.inputs.tolist(), encoded.targets.tolist()
    if encoder.family != "causal":
        answer = decode(targets) if example.label is None else example.label
        return Text.assemble(decode(inputs), "\n", (f"⟦{answer}⟧", _TRAINED))
    marked = ((token, label != IGNORED) for token, label in zip(*_aligned(encoded), strict=True))
    text = Text()
    for is_trained, run in itertools.groupby(marked, key=lambda pair: pair[1]):
        written = decode([token for token, _ in run])
        text.append(f"⟦{written}⟧" if is_trained else written, _TRAINED if is_trained else None)
    return text
