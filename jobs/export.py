"""Write a result as a standard Hugging Face folder: adapter merged, with its tokenizer and a model card.

python -m launcher export NAME
"""

import dataclasses
from pathlib import Path

from launcher.api import Estimate, Job, Place, Preflight, RequestError, setting
from retorta_ml import api as ml


@dataclasses.dataclass
class Settings(ml.TrainingSettings):
    model: str = setting("", "The result to export, as `run:NAME`.", path="if_exists")
    to: str = setting("", "The folder to write, which must be new or empty.", path="always")
    precision: str = setting(
        "auto",
        "Of the exported weights; `auto` loses nothing, so it merges an adapter in fp32.",
        choices=("auto", "fp32", "bf16", "fp16"),
    )


def check(preflight: Preflight) -> None:
    settings: Settings = preflight.settings
    if not (settings.model and settings.to):
        raise RequestError("job=export needs job.model and job.to: `retorta export NAME` fills them in.")
    ml.check_export(preflight, "model", Path(settings.to), settings.precision)


def plan(preflight: Preflight, places: list[Place]) -> list[Estimate]:
    return ml.plan_export(preflight, places, "model", preflight.settings.precision)


def run(job: Job) -> None:
    ml.export_model(job, "model", Path(job.settings.to), job.settings.precision)
    job.report(exported=job.settings.to)
