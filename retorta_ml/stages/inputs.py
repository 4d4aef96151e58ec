"""A job's data and models: pinned before the queue, and found again on the node. Nothing here imports torch."""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.api import Data, Job, JobError, JobSettings, Preflight, RequestError, setting, suggest
from retorta_ml.data.columns import Columns
from retorta_ml.data.examples import Example
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.data.reading import describe_lists, describe_skipped, open_readers
from retorta_ml.models.locate import ModelFiles, locate

if TYPE_CHECKING:
    from retorta_ml.data.splits import Splits

PACKAGES = ["torch", "transformers", "peft", "pyarrow", "openpyxl", "chardet", "ijson"]


@dataclasses.dataclass
class TrainingSettings(JobSettings):
    """What the `Settings` of a job that loads a model extend."""

    trust_remote_code: bool = setting(False, "Run the Python code that comes with a model.")


@dataclasses.dataclass(frozen=True)
class Teaching:
    """What the checks, the plan and the loading must know of a distillation."""

    key: str = "teacher"
    """The setting `job.KEY` names the teacher."""
    quantize: str = "none"
    loss: str = "kl"
    student_layers: int | None = None
    """If the student is cut from the teacher, the layers that it keeps."""

    def student_key(self, key: str) -> str:
        return self.key if self.student_layers else key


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
    if preflight.config.data.unlabeled:
        raise RequestError(
            "data.unlabeled has no answers to learn from: have a model write them with job=generate, "
            "and train on those with data.train=run:NAME."
        )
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
    if readers["train"].learns_lists():
        notes.append(describe_lists(readers["train"]))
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
    """The model that `pin_model` pinned; without a check, a folder needs no more than its config."""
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
    if base.family == "classifier" and parent.job["name"] not in ("refit", "export"):
        examples = []
        with contextlib.suppress(RequestError):  # a job of the user's may read its data in its own way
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
    if not hasattr(preflight.settings, "trust_remote_code"):
        raise RequestError("A job that loads a model needs a dataclass `Settings` that extends TrainingSettings.")
    label = f"job.{key}"
    files = _locate(preflight, _model_name(preflight, key), label, download=preflight.may_download)
    preflight.found[label], preflight.inputs[label] = files, preflight.once(getattr, files, "pin")
    if files.needs_own_code and not preflight.settings.trust_remote_code:
        raise RequestError(f"{label} comes with code of its own: if you trust it, add job.trust_remote_code=true.")
    return files


def pinned_model(job: Job, key: str) -> ModelFiles:
    """The model that `job.KEY` named at submission."""
    label = f"job.{key}"
    files = locate(getattr(job.settings, key), label, pin=pin_of(job, label))
    if files.pin != (job.recall(key) or files.pin):
        raise JobError(f"The files of {label} changed after this run began: repeat the command to start anew.")
    job.remember(key, files.pin)
    return files


def read_data(job: Job) -> "Splits":
    """The examples that `data.` names, read through once and split."""
    from retorta_ml.data.splits import survey  # with NumPy, which submission does without

    splits = survey(job.config, sample_size=job.config.refit.corpus_cap)
    before = job.recall("data") or splits.hashes
    if changed := [key for key, digest in splits.hashes.items() if before[key] != digest]:
        raise JobError(
            f"The content of {changed[0]} changed after this run began: put the old file back to continue, "
            "or repeat the command to start a new run on the new one."
        )
    if not job.recall("data"):
        for name, reader in open_readers(job.config.data).items():
            if (now := reader.fingerprint(quick=True)) != pin_of(job, f"data.{name}"):
                job.repin(f"data.{name}", now)
                splits.warnings.append(f"data.{name} changed while the job was queued; its new content is used.")
    job.remember("data", splits.hashes)
    job.event("data", "; ".join(splits.notes), hashes=splits.hashes)
    for warning in splits.warnings:
        job.warn(warning)
    return splits


def pin_of(job: Job, key: str) -> str:
    if key not in job.inputs:
        raise JobError(
            f"{key} was not checked at submission: add a `def check(preflight)` that calls `check_training`."
        )
    return job.inputs[key]


def fetch(name: str) -> str:
    """Download a model or a data set by its name alone. Return the name, at the revision that is now in the cache."""
    if not name.startswith("hf://datasets/"):
        return locate(name, "model").pin
    from retorta_ml.data.hub import fetch_files, pinned_address  # its library is slow to import

    pinned = pinned_address(name, fetch_files(name, "data.train"))
    for key in ("data.valid", "data.test"):
        try:
            fetch_files(name, key)
        except RequestError as error:
            if "no file of that split" not in str(error):
                raise
    return pinned
