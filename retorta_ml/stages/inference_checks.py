"""What is checked and planned of a job that only has a model answer. Nothing here imports torch."""

import dataclasses
import heapq
import itertools
from collections.abc import Sequence
from pathlib import Path

from launcher.api import Config, Data, Estimate, Place, Preflight, RequestError, Run, setting
from retorta_ml.data.examples import Example, label_kind
from retorta_ml.data.reading import open_reader
from retorta_ml.memory.answering import USEFUL_PROMPTS, AnswerMemory
from retorta_ml.memory.estimate import frozen_bytes
from retorta_ml.memory.lengths import estimate_lengths
from retorta_ml.memory.shapes import shape_of
from retorta_ml.memory.sizing import RUNTIME_BYTES
from retorta_ml.models.languages import check_languages
from retorta_ml.models.locate import ModelFiles
from retorta_ml.stages.architecture_checks import check_architecture
from retorta_ml.stages.checks import check_precision, check_ranks, check_shape
from retorta_ml.stages.inputs import (
    PACKAGES,
    DataSample,
    TrainingSettings,
    check_labels,
    check_source,
    find_model,
    pin_model,
)
from retorta_ml.stages.label_kinds import KINDS, settle_label_kind
from retorta_ml.stages.metric_checks import check_metrics
from retorta_ml.stages.planning import CUDA_HOST_BYTES, HOST_MARGIN, stored_bytes
from retorta_ml.stages.token_checks import check_template

NEW_TOKENS = 256
"""`generate.max_new_tokens=auto`, where no references tell how long an answer is."""
_QUANTIZATIONS = ("none", "8bit", "4bit")
_SCANNED_ROWS, _SCANNED_BYTES, _TOKENISED = 50_000, 2**24, 32
_MOST_CHARACTERS_A_TOKEN = 20


@dataclasses.dataclass
class InferenceSettings(TrainingSettings):
    """What the `Settings` of a job that only runs a model extend."""

    model: str = setting("", "A hub name, a folder or `run:NAME`.", path="if_exists")
    quantize: str = setting("none", "Storage of the model's weights.", choices=_QUANTIZATIONS)


def check_inference(preflight: Preflight, source: str | None) -> None:
    """Pin `job.model`, and the data that it will be given: `source` is "data.unlabeled", "data.test" or None."""
    config, settings = preflight.config, preflight.settings
    check_ranks(config)
    _check_sources(config, source)
    preflight.packages += PACKAGES + ["bitsandbytes"] * (settings.quantize != "none")
    _read_as_in_training(preflight)
    if source:
        settle_label_kind(preflight, "model", source)
    data = check_source(preflight, source) if source else None
    files = pin_model(preflight, "model")
    check_precision(config, files, "job.model")
    check_architecture(preflight, files, "job.model")
    check_languages(files, config.data, "job.model")
    if files.family == "classifier" and not files.labels:
        raise RequestError("job.model has not been trained to classify or to answer: run job=finetune on it first.")
    if not (source and data) or data.is_guess:
        return
    if source == "data.test":
        check_shape(files, data, "job.model")
        if files.family == "classifier" and (kind := label_kind(data.examples)) != files.label_kind:
            raise RequestError(
                f"job.model gives each text {KINDS[files.label_kind]}, but data.test has {KINDS[kind]}: "
                "check data.label and data.label_kind."
            )
        check_labels(data.examples, files.labels or [None], source, "job.model")
        check_metrics(preflight, files.family, data.examples)
    else:
        preflight.result = "predictions.jsonl"
        if data.columns.shape == "messages" and not (files.family == "causal" and files.has_chat_template):
            raise RequestError("job.model has no chat template to write messages with: choose an instruct model.")
    check_template(files, data.examples, "job.model", answers=source == "data.unlabeled")
    if not data.is_coming and data.columns.shape != "text":
        longest = preflight.once(_longest_prompts, config.data, source, data.fingerprints)
        _check_lengths(preflight, files, longest, source)


def plan_inference(preflight: Preflight, places: Sequence[Place], source: str | None) -> list[Estimate]:
    """Each rank has the whole model, and batches as large as the memory beside it allows."""
    config, files, asked = preflight.config, find_model(preflight, "model"), preflight.settings.quantize
    if not (shape := shape_of(files, None)):
        preflight.notes.append("No plan: the model's config does not give its size, so only the node can tell.")
        return []
    width, count = files.max_positions or config.data.max_length, USEFUL_PROMPTS["cuda"]
    if source:
        data: DataSample = preflight.found.get(source) or check_source(preflight, source)
        width, count = estimate_lengths(data.examples, files, width, is_whole=True).longest, len(data.examples)
    else:
        width = min(width, config.data.max_length)
    new_tokens, estimates = config.generate.max_new_tokens or NEW_TOKENS, []
    for place, quantize in itertools.product(places, _QUANTIZATIONS[_QUANTIZATIONS.index(asked) :]):
        is_half = config.train.precision in ("bf16", "fp16") or (config.train.precision, place.device) == (
            "auto",
            "cuda",
        )
        memory, ranks = AnswerMemory(shape, place.device, 4 - 2 * is_half), config.ranks_per_node
        sharing = ranks if place.device == "cpu" else 1
        parts = {
            "weights": int(frozen_bytes(shape, memory.value_bytes, quantize)),
            "runtime": RUNTIME_BYTES[place.device],
        }
        room = (place.memory_bytes or 2**50) * (1 - config.train.memory_reserve) / sharing - sum(parts.values())
        each = memory.batch(1, width, new_tokens)
        prompts = max(min(int(min(room, memory.useful()) // each), USEFUL_PROMPTS[place.device], count), 1)
        parts = {name: sharing * size for name, size in (parts | {"activations": prompts * each}).items()}
        peak = sum(parts.values())
        estimate = Estimate(
            place=place.name,
            method="answering" + f" with {quantize.removesuffix('bit')}-bit weights" * (quantize != "none"),
            settings={"job.quantize": quantize},
            parts=parts,
            peak_bytes=peak,
            host_bytes=int(
                HOST_MARGIN * (stored_bytes(files) + (peak if place.device == "cpu" else ranks * CUDA_HOST_BYTES))
            ),
            disk_bytes=0,
            is_guess=not shape.is_known,
            remark=f"batches of about {prompts} of the longest prompts",
        )
        estimates.append(estimate)
    return estimates


def _check_sources(config: Config, source: str | None) -> None:
    job, name = f"job={config.job['name']}", source and source.removeprefix("data.")
    for other in ("train", "valid", "test", "unlabeled"):
        if other != name and getattr(config.data, other):
            fix = f"name the file with {source}" if name and not getattr(config.data, name) else "drop it"
            raise RequestError(f"{job} does not read data.{other}: {fix}.")
    if name and not getattr(config.data, name):
        needed = "prompts to answer" if name == "unlabeled" else "examples to judge the model on"
        raise RequestError(f"{job} needs {needed}: add {source}=FILE.")
    if name == "unlabeled" and config.eval.metrics:
        raise RequestError(f"{job} judges nothing, so eval.metrics has no use: drop it, or use job=evaluate.")
    if config.eval.examples is not None or not config.eval.answer_test:
        key = "eval.examples" if config.eval.answer_test else "eval.answer_test"
        raise RequestError(f"{job} answers every row, and {key} is for a training: drop it.")


def _read_as_in_training(preflight: Preflight) -> None:
    """A run's model is given text in the form that it learnt from."""
    folder, data = Path(preflight.settings.model), preflight.config.data
    parent = preflight.unfinished.get(str(folder))
    if not parent and folder.is_absolute() and (folder.parent / "run.json").is_file():
        parent = Run(folder.parent).config()
    if not parent:
        return
    unset = (key for key in ("normalize", "max_length") if getattr(data, key) == getattr(Data(), key))
    if taken := {key: value for key in unset if (value := getattr(parent.data, key)) != getattr(data, key)}:
        preflight.config.data = dataclasses.replace(data, **taken)
        preflight.notes.append(f"As in the model's training: {', '.join(f'data.{k}={v}' for k, v in taken.items())}.")
    if parent.data.context and not data.context:
        preflight.notes.append(
            f"The model was trained with data.context={parent.data.context} before each prompt, and gets none here: "
            "name those columns, unless the prompts already begin with them."
        )


def _longest_prompts(data: Data, source: str, _content: object) -> list[tuple[int, str]]:
    """Of as much of the file as a submission has time for, each with its number. The job sees to the rest."""
    prompts, size = [], 0
    for number, example in enumerate(open_reader(getattr(data, source.removeprefix("data.")), data, source), 1):
        prompts.append((number, _all_that_is_asked(example)))
        size += len(prompts[-1][1])
        if number == _SCANNED_ROWS or size > _SCANNED_BYTES:
            break
    return heapq.nlargest(_TOKENISED, prompts, key=lambda prompt: len(prompt[1].encode()))


def _all_that_is_asked(example: Example) -> str:
    return "\n".join(turn["content"] for turn in example.conversation()[0]) or example.question()


def _check_lengths(preflight: Preflight, files: ModelFiles, prompts: list[tuple[int, str]], source: str) -> None:
    """A causal model is refused a prompt that it cannot read whole. An encoder's is cut, as it is in training."""
    max_length, file = preflight.config.data.max_length, files.tokenizer_folder / "tokenizer.json"
    most = files.max_positions if files.family == "causal" else min(max_length, files.max_positions or max_length)
    # A token has at least a byte, so the tokenizer seldom has to be loaded.
    if not most or len(prompts[0][1].encode()) < most - 1 or not file.is_file():
        return
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    for number, prompt in sorted(prompts):
        if len(tokenizer.encode(prompt[: _MOST_CHARACTERS_A_TOKEN * most])) + (files.family == "causal") < most:
            continue
        which = f"Example {number:,} of {source} ({prompt[:40]!r}...)"
        if files.family == "causal":
            raise RequestError(
                f"{which} is too long for the context of job.model, whose {most:,} tokens must hold both prompt and "
                "answer: shorten such prompts, or choose a model with a longer context."
            )
        more = "the model reads no more" if most == files.max_positions else "data.max_length would allow more"
        preflight.notes.append(f"{which} is too long, and it and others like it are cut to {most:,} tokens: {more}.")
        return
