"""Have a model answer a file of prompts, in the run's predictions.jsonl.

python -m launcher job=generate job.model=run:teacher data.unlabeled=questions.txt
"""

import dataclasses

from launcher.api import Chat, Config, Estimate, Job, Place, Preflight
from retorta_ml import api as ml


@dataclasses.dataclass
class Settings(ml.InferenceSettings):
    pass


def check(preflight: Preflight) -> None:
    ml.check_inference(preflight, "data.unlabeled")


def plan(preflight: Preflight, places: list[Place]) -> list[Estimate]:
    return ml.plan_inference(preflight, places, "data.unlabeled")


def preview(config: Config, settings: Settings, as_json: bool, tokens: bool = False) -> None:
    ml.show_data(config, settings, "model", as_json=as_json, tokens=tokens)


def chat(config: Config, settings: Settings, options: Chat) -> int:
    return ml.chat(config, settings, options)


def run(job: Job) -> None:
    with ml.in_allocation(job):
        ml.generate(job, ml.load_for_inference(job))
