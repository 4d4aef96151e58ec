"""What is checked of any training job before it is queued. Nothing here imports torch."""

import dataclasses
import itertools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from launcher.api import Config, Data, JobSettings, Preflight, RequestError, setting, suggest
from retorta_ml.data.columns import Columns
from retorta_ml.data.examples import Example
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.data.reading import describe_skipped, open_readers
from retorta_ml.models.locate import SHAPES, ModelFiles, locate

_NEEDS = {
    "causal": "a causal model, which learns from prompts and responses, text or messages",
    "seq2seq": "an encoder-decoder, which learns from prompts and responses",
    "classifier": "an encoder, which learns from texts and labels",
}


@dataclasses.dataclass
class TrainingSettings(JobSettings):
    trust_remote_code: bool = setting(False, "Run the Python code that comes with a model.")


@dataclasses.dataclass(frozen=True)
class DataSample:
    columns: Columns
    examples: list[Example] = dataclasses.field(repr=False)  # for `once`, the fingerprints stand for them
    """The first of the training split."""
    fingerprints: dict[str, str]
    hub_addresses: dict[str, Any]
    """By split, with the commit that was read, so that the job reads the same."""
    notes: list[str]


@dataclasses.dataclass(frozen=True)
class _ComingModel(ModelFiles):
    """The files of a run's base model, with what training will change of them."""

    coming_labels: list[str] | None = None
    coming_layers: int | None = None

    @property
    def labels(self) -> list[str] | None:
        return self.coming_labels

    @property
    def layers(self) -> int | None:
        return self.coming_layers


def check_data(preflight: Preflight) -> DataSample:
    sample = preflight.once(_read_sample, preflight.config.data)
    preflight.inputs |= sample.fingerprints
    preflight.notes += sample.notes
    preflight.config.data = dataclasses.replace(preflight.config.data, **sample.hub_addresses)
    preflight.found["data"] = sample
    return sample


def _read_sample(data: Data) -> DataSample:
    readers, first_rows, fingerprints, notes = open_readers(data), {}, {}, []
    addresses: dict[str, Any] = {}
    for name, reader in readers.items():
        fingerprints[f"data.{name}"] = reader.fingerprint(quick=True)
        first_rows[name] = list(itertools.islice(reader, SAMPLE_ROWS))
        source = getattr(data, name) or "the built-in sample"
        if getattr(data, name) and not Path(source).is_absolute():
            from retorta_ml.data.hub import pinned_address  # its library is slow to import

            addresses[name] = pinned_address(source, reader.files)
        count = f" ({len(reader.files)} files)" if len(reader.files) > 1 else ""
        notes.append(f"Reading {source}{count}: {reader.describe()}{describe_skipped(reader)}")
    if len(first_rows["train"]) < 2 and "valid" not in readers:
        raise RequestError("data.train has one example, too few to train and validate: add rows, or data.valid.")
    if len(first_rows["train"]) < SAMPLE_ROWS:  # so all of its classes were seen
        classes = {example.label for example in first_rows["train"]}
        for name, examples in first_rows.items():
            check_labels(examples, classes, f"data.{name}", "data.train")
        if classes != {None} and len(classes) < 2:
            raise RequestError(f"Every example has the label {classes.pop()!r}: check data.label.")
    return DataSample(readers["train"].columns, first_rows["train"], fingerprints, addresses, notes)


def sample_data(preflight: Preflight) -> DataSample:
    sample: DataSample = preflight.found.get("data") or check_data(preflight)
    return sample


def find_model(preflight: Preflight, key: str) -> ModelFiles:
    """The model that `check_model` pinned; without a check, a folder needs no more than its config."""
    label = f"job.{key}"
    if label not in preflight.found:
        name = _model_name(preflight, key)
        is_folder = Path(name).is_absolute() and Path(name, "config.json").is_file()
        preflight.found[label] = (
            ModelFiles(name, Path(name), None) if is_folder else _locate(preflight, name, label, download=False)
        )
    files: ModelFiles = preflight.found[label]
    return files


def _locate(preflight: Preflight, name: str, label: str, *, download: bool) -> ModelFiles:
    """A result that is yet to come is known by the model that its run starts from."""
    if not (parent := preflight.unfinished.get(name)):
        return preflight.once(locate, name, label, download=download)
    layers = parent.job.get("student_layers")
    if not (start := parent.job.get("teacher" if layers else "student") or parent.job.get("model")):
        raise RequestError(
            f"{label} is to come from {parent.name}, which names no job.model to check it by: submit when it has ended."
        )
    base = _locate(preflight, start, f"{label}'s base", download=download)
    labels = base.labels
    if base.family == "classifier" and parent.job["name"] in ("finetune", "distill"):
        examples = preflight.once(_read_sample, parent.data).examples
        if len(examples) >= SAMPLE_ROWS:  # it may have more classes than were seen; the job will tell
            examples = examples + sample_data(preflight).examples
        labels = sorted({example.label for example in examples if example.label is not None} | set(labels or ()))
    is_adapter = bool(parent.train.lora_rank) and parent.job["name"] != "refit"
    return _ComingModel(
        base.name, base.folder, base.revision, base if is_adapter else base.base, labels, layers or base.layers
    )


def _model_name(preflight: Preflight, key: str) -> str:
    if not (name := getattr(preflight.settings, key)):
        raise RequestError(f"job.{key} is not set: name a model on the hub, or a folder.")
    return str(name)


def check_labels(examples: list[Example], classes: Collection[str | None], key: str, owner: str) -> None:
    if unknown := next((example.label for example in examples if example.label not in classes), None):
        raise RequestError(
            f"{key} has the label {unknown!r}, which {owner} does not: {suggest(unknown, map(str, classes))}"
        )


def pin_model(preflight: Preflight, key: str) -> ModelFiles:
    """Find the model that the setting `job.KEY` names, so that the job loads this very one."""
    label = f"job.{key}"
    files = _locate(preflight, _model_name(preflight, key), label, download=preflight.may_download)
    preflight.found[label], preflight.inputs[label] = files, preflight.once(getattr, files, "pin")
    if files.needs_own_code and not preflight.settings.trust_remote_code:
        raise RequestError(f"{label} comes with code of its own: if you trust it, add job.trust_remote_code=true.")
    return files


def check_model(preflight: Preflight, key: str, data: DataSample) -> ModelFiles:
    """Pin a model, and see that it suits the data."""
    config, shape, columns = preflight.config, data.columns.shape, data.columns.describe()
    files, label = pin_model(preflight, key), f"job.{key}"
    if shape not in SHAPES[files.family]:
        raise RequestError(f"{label} is {_NEEDS[files.family]}, but the data has {columns}: change one of them.")
    if shape == "messages" and not files.has_chat_template and key != "teacher":
        raise RequestError(f"{label} has no chat template to write messages with: choose an instruct model.")
    if files.max_positions and config.data.max_length > files.max_positions:
        raise RequestError(
            f"{label} reads {files.max_positions} tokens at most: set data.max_length={files.max_positions}."
        )
    if config.train.precision == "fp16" and files.overflows_fp16:
        raise RequestError(f"{label} is a T5, which overflows fp16: use train.precision=bf16 or fp32.")
    if files.family == "causal" and _prompts_fill(data.examples, files, config.data.max_length):
        raise RequestError(
            f"The prompts alone fill data.max_length={config.data.max_length} tokens, which leaves no answer "
            "to learn: raise it, or shorten them."
        )
    return files


def _prompts_fill(examples: list[Example], files: ModelFiles, max_length: int) -> bool:
    prompts = [example.prompt or (example.texts()[0] if example.messages else "") for example in examples]
    tokenizer_file = files.tokenizer_folder / "tokenizer.json"
    # A token has at least a byte, so the tokenizer seldom has to be loaded.
    if any(len(prompt.encode()) < max_length for prompt in prompts) or not tokenizer_file.is_file():
        return False
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.no_padding()
    return all(len(tokenizer.encode(prompt[: 20 * max_length])) >= max_length for prompt in prompts)


def check_trainable(config: Config, files: ModelFiles, *, is_cut: bool = False) -> None:
    if files.is_quantized and (files.base or is_cut or not config.train.lora_rank):
        way = "start from its unquantized model" if files.base or is_cut else "adapt it with train.lora_rank=16"
        raise RequestError(f"{files.name} is stored quantized, so its weights cannot be trained: {way}.")
    if config.train.quantize != "none" and (files.base or is_cut):
        raise RequestError(
            "A LoRA result or a cut model is saved with its adapter merged, which quantized weights cannot hold: "
            "drop train.quantize."
        )
