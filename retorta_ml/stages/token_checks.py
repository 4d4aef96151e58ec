"""What a chat template and `data.max_length` would lose of the data, told before the queue. No torch."""

import importlib.util
from collections.abc import Sequence

from launcher.api import Data, Preflight, RequestError
from retorta_ml.data.examples import Example, Message
from retorta_ml.data.limits import LARGE_LOSS, MB, SAMPLE_ROWS, describe_share
from retorta_ml.data.reading import open_reader
from retorta_ml.data.templates import ChatTemplate, turns_of
from retorta_ml.memory.lengths import estimate_tokens
from retorta_ml.models.locate import ModelFiles
from retorta_ml.stages.inputs import DataSample

_SCANNED_ROWS, _SCANNED_SIZE = 20_000, 8 * MB
_MOST_OUTLINES = 200  # each is rendered once for each of its answers


def check_tokens(preflight: Preflight, files: ModelFiles, sample: DataSample, label: str) -> None:
    data = preflight.config.data
    if data.chat_template and files.family != "causal":
        raise RequestError(f"data.chat_template is for causal models, and {label} is none: drop it.")
    if data.long == "split" and not _can_split(files, sample) and not sample.is_coming:
        raise RequestError(
            "data.long=split is for plain text, as an answer or a label needs all of its prompt: "
            "raise data.max_length, or set data.long to truncate or drop."
        )
    if not files.has_chat_template or sample.columns.shape == "text":
        return
    held_out = [name for name in ("valid", "test") if getattr(data, name) not in (None, *preflight.unfinished)]
    others = [e for name in held_out for e in preflight.once(_scan, data, name, SAMPLE_ROWS, sample.fingerprints)]
    check_template(files, [*_training_examples(preflight, sample), *others], label)


def note_lost_tokens(preflight: Preflight, files: ModelFiles, sample: DataSample) -> None:
    data = preflight.config.data
    if not sample.is_coming:
        splits = _can_split(files, sample) and data.long in ("auto", "split")
        examples = (
            sample.examples if splits and sample.columns.shape == "text" else _training_examples(preflight, sample)
        )
        preflight.notes += _describe_loss(data, files, examples, splits=splits)


def _can_split(files: ModelFiles, sample: DataSample) -> bool:
    return files.family != "classifier" and any(example.text is not None for example in sample.examples)


def _training_examples(preflight: Preflight, sample: DataSample) -> list[Example]:
    data = preflight.config.data
    if (count := len(sample.examples) - sample.stand_ins) < SAMPLE_ROWS or sample.is_coming or not data.train:
        return sample.examples[:count]
    return preflight.once(_scan, data, "train", _SCANNED_ROWS, sample.fingerprints)


def check_template(files: ModelFiles, examples: Sequence[Example], label: str, *, answers: bool = False) -> None:
    """With `answers`, the model is to write the last one. A plain question is tried only with a user's template."""
    source = files.chat_template if files.family == "causal" else None
    examples = [example for example in examples if example.messages or (files.template_file and example.prompt)]
    if not (source and examples and importlib.util.find_spec("transformers")):
        return
    named = {key: value for key, value in files.tokenizer_config.items() if key.endswith("_token") and value}
    variables = {key: value["content"] if isinstance(value, dict) else value for key, value in named.items()}
    template = ChatTemplate(source, {"bos_token": "", "eos_token": ""} | variables)
    for example in examples:
        turns = turns_of(example)
        if answers:
            turns = [*(example.conversation()[0] or turns[:1]), Message(role="assistant", content="?")]
        try:
            for last in [turns[-1], *filter(None, [example.rejected])]:
                template.check([*turns[:-1], last], example.tools)
        except RequestError as error:
            raise RequestError(f"{label} cannot be given the row {_beginning(example)!r}. {error}") from None
        if template.outlines_checked >= _MOST_OUTLINES:
            return


def _beginning(example: Example) -> str:
    return next((turn["content"] for turn in turns_of(example) if turn["role"] == "user"), "")[:40]


def _scan(data: Data, name: str, most: int, _content: object) -> list[Example]:
    """As much of a source as a submission has time for. The job sees to the rest."""
    examples, size = [], 0
    for example in open_reader(getattr(data, name), data, f"data.{name}"):
        examples.append(example)
        if len(examples) == most or (size := size + sum(map(len, example.texts()))) > _SCANNED_SIZE:
            break
    return examples


def _describe_loss(data: Data, files: ModelFiles, examples: Sequence[Example], *, splits: bool) -> list[str]:
    most, total, lost, long, split = data.max_length, 0, 0.0, 0, 0
    if all(sum(len(text.encode()) + 8 for text in example.texts()) < most // 2 for example in examples):
        return []  # a token has at least a byte, so the tokenizer need not be loaded
    for example, (whole, answer) in zip(examples, estimate_tokens(examples, files), strict=True):
        total += whole
        sides = [whole - answer, answer] if files.family == "seq2seq" else [whole]
        if not (excess := sum(max(side - most, 0) for side in sides)):
            continue
        if splits and example.text is not None:
            split += 1
            continue
        is_dropped = data.long == "drop" or (files.family == "causal" and whole - answer >= most)
        long, lost = long + 1, lost + (whole if is_dropped else excess)
    which = f"of {len(examples):,} examples read so far are longer than data.max_length={most} tokens"
    notes = [f"{split:,} {which}, and are split into windows: no token is lost."] * bool(split)
    if long:
        fix = "set data.long=split" if examples[0].text is not None and files.family != "classifier" else "shorten them"
        loss = f"about {long:,} {which}, so {describe_share(lost / total)} of the tokens are cut or dropped"
        notes.append(f"WARNING: {loss}. Raise it, or {fix}." if lost >= LARGE_LOSS * total else f"A{loss[1:]}.")
    return notes
