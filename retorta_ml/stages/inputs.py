"""A job's data and models: pinned before the queue, and found again on the node. Nothing here imports torch."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.api import Config, Data, Job, JobError, JobSettings, Preflight, RequestError, setting, suggest
from retorta_ml.data.columns import Columns
from retorta_ml.data.coming import as_predictions, unknown_examples
from retorta_ml.data.examples import Example, LabelKind, label_kind
from retorta_ml.data.formats import SUFFIXES
from retorta_ml.data.limits import SAMPLE_ROWS
from retorta_ml.data.reading import (
    Reader,
    check_alike,
    check_has_training,
    describe_lists,
    describe_skipped,
    open_held_out,
    open_reader,
    open_readers,
)
from retorta_ml.models.languages import languages_for
from retorta_ml.models.locate import ModelFiles, locate, locate_template

if TYPE_CHECKING:
    from retorta_ml.data.splits import Splits

PACKAGES = ["torch", "transformers", "peft", "pyarrow", "openpyxl", "chardet", "ijson"]
_PUT_BACK = "put the old ones back to continue, or repeat the command to start a new run on the new ones."
_FROZEN_TEMPLATE = ".retorta-chat-template"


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
    alpha: float | None = None
    """None is `auto`."""
    on_policy: float = 0.0
    answers: int = 1
    """To each prompt of `data.unlabeled`."""
    tune: str = "auto"
    baseline: bool = False

    def student_key(self, key: str) -> str:
        return self.key if self.student_layers else key


@dataclasses.dataclass(frozen=True)
class DataSample:
    columns: Columns
    examples: list[Example] = dataclasses.field(repr=False)  # for `once`, the fingerprints stand for them
    """The first of the training split, or of the one source."""
    fingerprints: dict[str, str]
    hub_addresses: dict[str, Any]
    """By split, with the commit that was read, so that the job reads the same."""
    notes: list[str]
    is_coming: bool = False
    """A run has yet to write them, so the answers are stand-ins."""
    is_guess: bool = False
    """Not even their prompts or their shape are known."""
    stand_ins: int = 0
    """So many of the last examples stand for a teacher's answers."""
    former_fingerprints: dict[str, Callable[[], str]] = dataclasses.field(default_factory=dict, repr=False)


@dataclasses.dataclass(frozen=True)
class _ComingModel(ModelFiles):
    """The files of a run's base model, with what training will change of them."""

    coming_labels: list[str] | None = None
    coming_layers: int | None = None
    coming_kind: LabelKind = "class"

    @property
    def label_kind(self) -> LabelKind:
        return self.coming_kind

    @property
    def labels(self) -> list[str] | None:
        return self.coming_labels

    @property
    def layers(self) -> int | None:
        return self.coming_layers


def check_data(preflight: Preflight) -> DataSample:
    if preflight.config.data.unlabeled:
        raise RequestError(
            "data.unlabeled has no answers to learn from: have a teacher answer it with job=distill, "
            "or with job=generate and then train on data.train=run:NAME."
        )
    return check_labelled(preflight)


def check_labelled(preflight: Preflight) -> DataSample:
    sample = preflight.found["data"] = _pinned(preflight, _sample_training(preflight, preflight.config.data))
    return sample


def check_source(preflight: Preflight, key: str) -> DataSample:
    """As `check_data`, for a job that reads only data.unlabeled or data.test, which must be set."""
    sample = preflight.found[key] = _pinned(preflight, sample_source(preflight, preflight.config.data, key))
    return sample


def _pinned(preflight: Preflight, sample: DataSample) -> DataSample:
    preflight.inputs |= sample.fingerprints
    preflight.former_inputs |= sample.former_fingerprints
    preflight.notes += sample.notes
    preflight.config.data = dataclasses.replace(preflight.config.data, **sample.hub_addresses)
    return sample


def _sample_training(preflight: Preflight, data: Data) -> DataSample:
    names = [name for name in ("train", "valid", "test") if getattr(data, name)]
    if not any(getattr(data, name) in preflight.unfinished for name in names):
        return preflight.once(_read_training, data)
    check_has_training(data)
    samples = {name: sample_source(preflight, data, f"data.{name}") for name in names}
    for name, sample in samples.items():
        if not (sample.is_guess or samples["train"].is_guess):
            check_alike(name, sample.columns, samples["train"].columns)
    return _joined(list(samples.values()))


def _read_training(data: Data) -> DataSample:
    readers = open_readers(data)
    samples = {name: _sample_of(reader, data, name) for name, reader in readers.items()}
    first_rows = samples["train"].examples
    samples["train"].notes.extend(readers["train"].columns.remarks())
    if readers["train"].learns_lists():
        samples["train"].notes.append(describe_lists(readers["train"]))
    if len(first_rows) < 2 and "valid" not in readers:
        raise RequestError("data.train has one example, too few to train and validate: add rows, or data.valid.")
    if len(first_rows) < SAMPLE_ROWS:  # so all of its classes were seen
        classes = {label for example in first_rows for label in example.classes()}
        for name, sample in samples.items():
            check_labels(sample.examples, classes, f"data.{name}", "data.train")
        if len(classes) == 1:
            raise RequestError(f"Every example has the label {classes.pop()!r}: check data.label.")
    return _joined(list(samples.values()))


def _joined(samples: list[DataSample]) -> DataSample:
    """The first, with the pins and notes of all."""
    return dataclasses.replace(
        samples[0],
        fingerprints={key: value for sample in samples for key, value in sample.fingerprints.items()},
        former_fingerprints={key: value for sample in samples for key, value in sample.former_fingerprints.items()},
        hub_addresses={key: value for sample in samples for key, value in sample.hub_addresses.items()},
        notes=[note for sample in samples for note in sample.notes],
    )


def sample_source(preflight: Preflight, data: Data, key: str) -> DataSample:
    """A result that is yet to come is known by the prompts and the model of the run that will write it."""
    if not (parent := preflight.unfinished.get(getattr(data, key.removeprefix("data.")))):
        return preflight.once(_read_source, data, key)
    if parent.job["name"] != "generate":
        note = f"{key} is yet to come from {parent.name}: only the job can check it, and it is planned at its longest."
        return DataSample(*unknown_examples(data.max_length), {}, {}, [note], is_coming=True, is_guess=True)
    asked = sample_source(preflight, parent.data, "data.unlabeled")
    columns, examples = asked.columns, asked.examples
    if key != "data.unlabeled":
        model = _locate(preflight, parent.job["model"], f"{parent.name}'s model", download=False)
        columns, examples = as_predictions(examples, model.labels, parent.generate.max_new_tokens)
    note = f"{key} is yet to come from {parent.name}: it is checked by that run's prompts, and again in the job."
    return DataSample(columns, examples, {}, {}, [note], is_coming=True, is_guess=asked.is_guess)


def _read_source(data: Data, key: str) -> DataSample:
    name = key.removeprefix("data.")
    return _sample_of(open_reader(getattr(data, name), data, key), data, name)


def _sample_of(reader: Reader, data: Data, name: str) -> DataSample:
    fingerprint, examples = reader.fingerprint(), reader.first_examples(SAMPLE_ROWS)
    source, addresses = getattr(data, name), {}
    if source and not Path(source).is_absolute():
        from retorta_ml.data.hub import pinned_address  # its library is slow to import

        addresses[name] = pinned_address(source, reader.files)
    count = f" ({len(reader.files)} files)" if len(reader.files) > 1 else ""
    note = f"Reading {source or 'the built-in sample'}{count}: {reader.describe()}{describe_skipped(reader)}"
    former = {f"data.{name}": reader.former_fingerprint}
    return DataSample(
        reader.columns, examples, {f"data.{name}": fingerprint}, addresses, [note], former_fingerprints=former
    )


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
    parent = preflight.unfinished.get(name)
    if Path(name).suffix in SUFFIXES and (parent or Path(name).is_file()):
        raise RequestError(f"{label}={name} is data, not a model: give it to a key such as data.train.")
    if not parent:
        return preflight.once(locate, name, label, download=download)
    layers = parent.job.get("student_layers")
    if not (start := parent.job.get("teacher" if layers else "student") or parent.job.get("model")):
        raise RequestError(
            f"{label} is to come from {parent.name}, which names no job.model to check it by: submit when it has ended."
        )
    base = _locate(preflight, start, f"{label}'s base", download=download)
    labels, kind = base.labels, base.label_kind
    if base.family == "classifier" and (teacher := parent.job.get("teacher")):
        labels = _locate(preflight, teacher, f"{label}'s teacher", download=download).labels
    if base.family == "classifier" and parent.job["name"] not in ("refit", "export"):
        examples = []
        with contextlib.suppress(RequestError):  # a job of the user's may read its data in its own way
            examples = (sample := _sample_training(preflight, parent.data)).examples
            if len(examples) >= SAMPLE_ROWS or sample.is_coming:  # it may have more classes; the job will tell
                own = (found for found in preflight.found.values() if isinstance(found, DataSample))
                examples = examples + [example for found in own for example in found.examples]
        labels = sorted({label for example in examples for label in example.classes()} | set(labels or ()))
        kind = label_kind(examples)
        labels = ["score"] if kind == "score" else labels
    is_adapter = bool(parent.train.lora_rank) and parent.job["name"] != "refit"
    found = base.name, base.folder, base.revision, base if is_adapter else base.base
    coming = _ComingModel(
        *found, labels, layers or base.layers, kind, template_file=base.template_file, languages=base.languages
    )
    return as_configured(coming, parent.data)


def as_configured(files: ModelFiles, data: Data, template_file: Path | None = None) -> ModelFiles:
    """With the chat template and the languages that `data.` names."""
    if data.chat_template and files.family == "causal":
        files = dataclasses.replace(files, template_file=template_file or locate_template(data.chat_template))
    return dataclasses.replace(files, languages=files.languages | languages_for(files, data))


def _data_for(key: str, config: Config) -> Data:
    """A teacher keeps its own template, unless the student is cut from it."""
    is_teacher = key == "teacher" and not config.job.get("student_layers")
    return dataclasses.replace(config.data, chat_template=None) if is_teacher else config.data


def _freeze_template(preflight: Preflight, files: ModelFiles) -> None:
    if files.template_file and preflight.config.data.chat_template and not preflight.is_frozen:
        preflight.copies[_FROZEN_TEMPLATE + (".json" if files.template_file.suffix == ".json" else ".jinja")] = (
            files.template_file
        )


def _model_name(preflight: Preflight, key: str) -> str:
    if not (name := getattr(preflight.settings, key)):
        raise RequestError(f"job.{key} is not set: name a model on the hub, or a folder.")
    return str(name)


def check_labels(examples: list[Example], classes: Collection[str | None], key: str, owner: str) -> None:
    if unknown := next((label for example in examples for label in example.classes() if label not in classes), None):
        raise RequestError(
            f"{key} has the label {unknown!r}, which {owner} does not: {suggest(unknown, map(str, classes))}"
        )


def pin_model(preflight: Preflight, key: str) -> ModelFiles:
    """Find the model that the setting `job.KEY` names, so that the job loads this very one."""
    if not hasattr(preflight.settings, "trust_remote_code"):
        raise RequestError("A job that loads a model needs a dataclass `Settings` that extends TrainingSettings.")
    label = f"job.{key}"
    files = _locate(preflight, _model_name(preflight, key), label, download=preflight.may_download)
    preflight.inputs[label] = preflight.once(getattr, files, "pin")
    if not files.revision:
        preflight.former_inputs[label] = files.former_pin
    files = preflight.found[label] = as_configured(files, _data_for(key, preflight.config))
    _freeze_template(preflight, files)
    preflight.packages += files.tokenizer_packages
    if files.needs_own_code and not preflight.settings.trust_remote_code:
        raise RequestError(f"{label} comes with code of its own: if you trust it, add job.trust_remote_code=true.")
    return files


def pinned_model(job: Job, key: str) -> ModelFiles:
    """The model that `job.KEY` named at submission."""
    label = f"job.{key}"
    files = locate(getattr(job.settings, key), label, pin=(submitted := pin_of(job, label)))
    files = as_configured(
        files, _data_for(key, job.config), next((job.path / "work").glob(f"{_FROZEN_TEMPLATE}.*"), None)
    )
    # The pin of a run's result names the run, whatever it wrote.
    for pin, when in ((submitted, "was submitted"), (job.recall(key), "began")):
        if pin and not pin.startswith("run:") and not files.has_pin(pin):
            raise JobError(f"The files of {label}={files.name} changed after this run {when}: {_PUT_BACK}")
    job.remember(key, files.pin)
    return files


def began_in_earlier_release(job: Job) -> bool:
    """Its checkpoints then fit only the examples and the weights that it began with."""
    if (began := job.recall("began_earlier")) is None:
        job.remember("began_earlier", began := any(job.checkpoints_dir.glob("step-*")))
    return bool(began)


def read_data(job: Job) -> "Splits":
    """The examples that `data.` names, read through once and split."""
    from retorta_ml.data.splits import survey, survey_without_labels  # with NumPy, which submission does without

    config, data = job.config, job.config.data
    has_labels = bool(data.train or not data.unlabeled)
    splits = survey(config, sample_size=config.refit.corpus_cap) if has_labels else survey_without_labels(config)
    if data.long == "auto" and began_in_earlier_release(job):
        splits = dataclasses.replace(splits, long="truncate")
    _hold_to(job, splits.hashes, lambda: (open_readers if has_labels else open_held_out)(data))
    job.event("data", "; ".join(splits.notes), hashes=splits.hashes)
    for warning in splits.warnings:
        job.warn(warning)
    return splits


def read_source(job: Job, key: str) -> Reader:
    """What `check_source` pinned. Iterate it for the examples; the content is the same in every attempt."""
    name = key.removeprefix("data.")
    reader = open_reader(getattr(job.config.data, name), job.config.data, key)
    _hold_to(job, {key: reader.fingerprint()}, lambda: {name: reader})
    return reader


def _hold_to(job: Job, hashes: dict[str, str], readers: Callable[[], dict[str, Reader]]) -> None:
    """Keep the run to the content that it was submitted with, and that its first attempt read."""
    before, watched = job.recall("data") or {}, json.loads((job.path / "run.json").read_bytes()).get("watched", {})
    for key, digest in hashes.items():
        name, pin = key.removeprefix("data."), pin_of(job, key)
        if key in before or watched.get(key) == pin:  # the launcher pins and verifies what no `check` has read
            has_changed = before.get(key, digest) != digest
        else:  # the pin of a run's result names the run, whatever it wrote
            has_changed = not pin.startswith("run:") and pin != digest and pin != readers()[name].former_fingerprint()
        if has_changed:
            when = "began" if key in before else "was submitted"
            raise JobError(
                f"The content of {key} changed after this run {when} ({getattr(job.config.data, name)}): put "
                "the old file back to continue, or repeat the command to start a new run on the new one."
            )
    job.remember("data", before | hashes)


def seen_by_model(job: Job, key: str, examples: Iterable[Example]) -> int | None:
    """How many of the examples ask what the model of `job.KEY` was trained on, by its run or those it came from.

    None if no run made it, or if none were found but some of that data has gone or changed.
    """
    from retorta_ml.data.overlap import count_seen_in_training  # with NumPy, which submission does without
    from retorta_ml.stages.lineage import Lineage, run_holding

    folder = Path(getattr(job.settings, key))
    if not (folder.is_absolute() and (run := run_holding(folder))):
        return None
    seen = count_seen_in_training(examples, lineage := Lineage(run))
    return seen if seen or lineage.is_whole else None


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
