"""Teach a model to prefer the chosen answer of each pair to the rejected one: direct preference optimisation.

python -m launcher job=dpo job.model=run:aluno data.train=pares.jsonl
"""

import dataclasses

from launcher.api import Config, Estimate, Job, Place, Preflight, setting
from retorta_ml import api as ml

fetch = ml.fetch


@dataclasses.dataclass
class Settings(ml.TrainingSettings):
    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub name or a folder; also the reference.", path="if_exists"
    )
    beta: float = setting(0.1, "The higher, the nearer the model stays to what it was.", above=0)


def check(preflight: Preflight) -> None:
    ml.check_preferences(preflight, "model")


def plan(preflight: Preflight, places: list[Place]) -> list[Estimate]:
    return ml.plan_training(preflight, places, "model", pairs=True)


def preview(config: Config, settings: Settings, as_json: bool, tokens: bool = False) -> None:
    ml.show_data(config, settings, "model", as_json=as_json, tokens=tokens, pairs=True)


def run(job: Job) -> None:
    with ml.in_allocation(job):
        splits = ml.read_data(job)
        model = ml.load_model(job, splits, "model")
        ml.train(job, ml.Preference(model, splits, beta=job.settings.beta))
        ml.save_model(job, model)
