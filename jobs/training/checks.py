"""What is checked of any training job before it is queued. Nothing here imports torch."""

import dataclasses

from jobs.data.reading import fingerprint
from jobs.data.splits import open_readers
from jobs.models.locate import ModelFiles, locate
from launcher.api import Config, JobSettings, Preflight, RequestError, setting

_SHAPES = {"causal": ("prompt", "text", "messages"), "seq2seq": ("prompt",), "classifier": ("label",)}
_NEEDS = {
    "causal": "a causal model, which learns from prompts and responses, text or messages",
    "seq2seq": "an encoder-decoder, which learns from prompts and responses",
    "classifier": "an encoder, which learns from texts and labels",
}


@dataclasses.dataclass
class TrainingSettings(JobSettings):
    trust_remote_code: bool = setting(False, "Run the Python code that comes with a model.")


def check_method(config: Config) -> None:
    if (config.gpus or 0) > 1 or config.nodes > 1:
        raise RequestError(
            "Training uses one GPU on one node, and others would stay idle: ask for gpus=1 nodes=1."
        )
    if config.train.quantize != "none" and not config.train.lora_rank:
        raise RequestError("Quantized weights cannot be trained, only adapted: add train.lora_rank=16.")


def check_data(preflight: Preflight) -> tuple[str, str]:
    """The shape of the examples, and the columns that give it."""
    readers = open_readers(preflight.config.data)
    for name, reader in readers.items():
        preflight.inputs[f"data.{name}"] = fingerprint(reader.source, quick=True)
    columns = readers["train"].columns
    preflight.notes.append(
        f"Reading {preflight.config.data.train or 'the built-in sample'}: {columns.describe()}"
    )
    return columns.shape, columns.describe()


def check_model(preflight: Preflight, key: str, data: tuple[str, str]) -> ModelFiles:
    """Pin the model that the setting `job.KEY` names, and see that it suits the data."""
    config, (shape, columns) = preflight.config, data
    name, label = getattr(preflight.settings, key), f"job.{key}"
    if not name:
        raise RequestError(f"{label} is not set: name a model on the hub, or a folder.")
    files = locate(name, label, download=preflight.may_download)
    preflight.inputs[label] = files.pin
    if shape not in _SHAPES[files.family]:
        raise RequestError(
            f"{label} is {_NEEDS[files.family]}, but the data has {columns}: change one of them."
        )
    if shape == "messages" and not files.has_chat_template and key != "teacher":
        raise RequestError(f"{label} has no chat template to write messages with: choose an instruct model.")
    if files.needs_own_code and not preflight.settings.trust_remote_code:
        raise RequestError(
            f"{label} comes with code of its own: if you trust it, add job.trust_remote_code=true."
        )
    if files.max_positions and config.data.max_length > files.max_positions:
        raise RequestError(
            f"{label} reads {files.max_positions} tokens at most: set data.max_length={files.max_positions}."
        )
    if config.train.precision == "fp16" and files.overflows_fp16:
        raise RequestError(f"{label} is a T5, which overflows fp16: use train.precision=bf16 or fp32.")
    return files


def check_trainable(config: Config, files: ModelFiles, *, is_cut: bool = False) -> None:
    if config.train.quantize != "none" and (files.base or is_cut):
        raise RequestError(
            "A LoRA result or a cut model is saved with its adapter merged, which quantized weights cannot hold: "
            "drop train.quantize."
        )
