"""Train a model on examples.

python -m launcher job=finetune job.model=distilbert/distilgpt2 data.train=menu.csv
"""

import dataclasses

from launcher.api import Config, Estimate, Job, Place, Preflight, setting
from retorta_ml import api as ml

fetch = ml.fetch


@dataclasses.dataclass
class Settings(ml.TrainingSettings):
    model: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "A hub name or a folder.", path="if_exists")


def check(preflight: Preflight) -> None:
    ml.check_training(preflight, "model")


def plan(preflight: Preflight, places: list[Place]) -> list[Estimate]:
    return ml.plan_training(preflight, places, "model")


def preview(config: Config, settings: Settings, as_json: bool, tokens: bool = False) -> None:
    ml.show_data(config, settings, "model", as_json=as_json, tokens=tokens)


def run(job: Job) -> None:
    with ml.in_allocation(job):
        splits = ml.read_data(job)
        model = ml.load_model(job, splits, "model")
        ml.train(job, ml.Supervised(model, splits))
        ml.save_model(job, model)
