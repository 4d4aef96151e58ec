"""What `retorta data` prints: the data as a job will see it."""

import dataclasses
import itertools
import json
import sys
from collections import Counter
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from launcher.api import Config
from retorta_ml.context import harmless
from retorta_ml.data.examples import SHAPES, Example
from retorta_ml.data.reading import Reader, describe_lists, describe_skipped, open_reader, open_readers
from retorta_ml.data.splits import survey
from retorta_ml.data.tokenizing import IGNORED, Encoded, Encoder
from retorta_ml.models.locate import locate

_ENCODED_EXAMPLES = 10_000  # enough for a histogram, and light enough for a login node
_BINS, _BAR_WIDTH, _SHOWN_CLASSES = 10, 40, 20
_TRAINED = "bold green"


def show_data(config: Config, settings: Any, key: str = "model", *, as_json: bool = False) -> None:
    """Tokens are those of the model that `job.KEY` names."""
    data = config.data
    is_training = bool(data.train or not (data.unlabeled or (data.test and not data.valid)))
    readers = open_readers(data) if is_training else {}
    asked = {
        name: open_reader(source, data, f"data.{name}")
        for name, source in {"unlabeled": data.unlabeled, "valid": data.valid, "test": data.test}.items()
        if source and name not in readers
    }
    if as_json:
        name, reader = next(iter((readers | asked).items()))
        for example in reader:
            fields = {field: value for field, value in dataclasses.asdict(example).items() if value is not None}
            print(json.dumps(fields, ensure_ascii=False))
        print(f"data.{name}: {reader.describe()}", file=sys.stderr)
        return
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for name, reader in (readers | asked).items():
        console.print(f"data.{name}: {', '.join(path.name for path in reader.files[:5])}: {reader.describe()}")
    for name, reader in asked.items():
        console.print(_describe_questions(name, reader))
    if is_training:
        _show_training(console, config, readers["train"], settings, key)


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
        counts = Counter(example.label for example in splits.sample).most_common(_SHOWN_CLASSES)
        console.print(f"{len(splits.labels)} classes: " + ", ".join(f"{label} ({n:,})" for label, n in counts))

    files = locate(getattr(settings, key), f"job.{key}", download=False)
    if train.columns.shape not in SHAPES[files.family]:
        console.print(f"\n{files.name} cannot learn from these columns: name a model that can with job.{key}=.")
        return
    tokenizer = files.load_tokenizer(trust_remote_code=settings.trust_remote_code)
    encoder = Encoder(tokenizer, files.family, config.data.max_length, splits.labels)
    encoded = encoder.encode(splits.sample)
    kept = [(example, tokens) for example, tokens in zip(splits.sample, encoded, strict=True) if tokens.target_count]
    scope = "a sample of " if len(encoded) == _ENCODED_EXAMPLES else ""
    console.print(f"\nTokens of {scope}{len(encoded):,} training examples, for {files.name}, before any refit:")
    console.print(*_histogram([tokens.full_length for tokens in encoded]), sep="\n")
    console.print(
        f"At data.max_length={encoder.max_length}: {sum(tokens.truncated for _, tokens in kept):,} truncated, "
        f"{len(encoded) - len(kept):,} dropped with nothing left to learn."
    )
    if kept:
        console.print("\nAn example, with the trained part between ⟦ and ⟧:", _highlight(encoder, *kept[0]), sep="\n")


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
    tokens = inputs + [target for target in targets[-1:] if target != IGNORED]
    marked = zip(tokens, [False, *(target != IGNORED for target in targets)], strict=False)
    text = Text()
    for is_trained, run in itertools.groupby(marked, key=lambda pair: pair[1]):
        written = decode([token for token, _ in run])
        text.append(f"⟦{written}⟧" if is_trained else written, _TRAINED if is_trained else None)
    return text
