"""Write a result as a standard Hugging Face folder or as a GGUF file: adapter merged, with a model card.

python -m launcher export NAME
"""

import dataclasses
from pathlib import Path

from launcher.api import Estimate, Job, Place, Preflight, RequestError, setting
from retorta_ml import api as ml


@dataclasses.dataclass
class Settings(ml.TrainingSettings):
    model: str = setting("", "The result to export, as `run:NAME`.", path="if_exists")
    to: str = setting("", "The folder to write, which must be new or empty; or the GGUF file.", path="always")
    precision: str = setting(
        "auto",
        "Of a folder's weights; `auto` loses nothing, so it merges an adapter in fp32.",
        choices=("auto", "fp32", "bf16", "fp16"),
    )
    format: str = setting("hf", "A Hugging Face folder, or a file for llama.cpp and Ollama.", choices=("hf", "gguf"))
    quantize: str = setting("f16", "Of a GGUF file's weights; `q8_0` halves its size.", choices=("f16", "q8_0"))


def check(preflight: Preflight) -> None:
    settings: Settings = preflight.settings
    if not (settings.model and settings.to):
        raise RequestError("job=export needs job.model and job.to: `retorta export NAME` fills them in.")
    if settings.format == "gguf" and settings.precision != "auto":
        raise RequestError("job.precision is for a folder: for a GGUF file, choose job.quantize=f16 or q8_0.")
    if settings.format != "gguf" and settings.quantize != "f16":
        raise RequestError("job.quantize is for a GGUF file: add --format gguf, or use job.precision=bf16.")
    ml.check_export(preflight, "model", Path(settings.to), settings.precision, gguf=_gguf(settings))


def plan(preflight: Preflight, places: list[Place]) -> list[Estimate]:
    return ml.plan_export(preflight, places, "model", preflight.settings.precision, gguf=_gguf(preflight.settings))


def run(job: Job) -> None:
    ml.export_model(job, "model", Path(job.settings.to), job.settings.precision, gguf=_gguf(job.settings))
    job.report(exported=job.settings.to)


def _gguf(settings: Settings) -> str | None:
    return settings.quantize if settings.format == "gguf" else None
