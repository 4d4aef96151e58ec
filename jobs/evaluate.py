"""Judge a model on a test file, by its answers and its loss.

python -m launcher job=evaluate job.model=run:student data.test=exam.csv
"""

import dataclasses

from launcher.api import Config, Estimate, Job, Place, Preflight
from retorta_ml import api as ml


@dataclasses.dataclass
class Settings(ml.InferenceSettings):
    pass


def check(preflight: Preflight) -> None:
    ml.check_inference(preflight, "data.test")


def plan(preflight: Preflight, places: list[Place]) -> list[Estimate]:
    return ml.plan_inference(preflight, places, "data.test")


def preview(config: Config, settings: Settings, as_json: bool) -> None:
    ml.show_data(config, settings, "model", as_json=as_json)


def run(job: Job) -> None:
    with ml.in_allocation(job):
        ml.evaluate(job, ml.load_for_inference(job))
