"""Judge a model on a test file, by its answers and its loss, or on public benchmarks.

python -m launcher job=evaluate job.model=run:student data.test=exam.csv
python -m launcher job=evaluate job.model=run:student job.lm_eval=arc_easy
"""

import dataclasses

from launcher.api import Config, Estimate, Job, Place, Preflight, setting
from retorta_ml import api as ml


@dataclasses.dataclass
class Settings(ml.InferenceSettings):
    lm_eval: list[str] = setting([], "Tasks of lm-evaluation-harness: names, YAML files or folders of them.")


def check(preflight: Preflight) -> None:
    ml.check_inference(preflight, _source(preflight.config))
    ml.check_lm_eval(preflight, preflight.settings.lm_eval)


def plan(preflight: Preflight, places: list[Place]) -> list[Estimate]:
    return ml.plan_inference(preflight, places, _source(preflight.config))


def preview(config: Config, settings: Settings, as_json: bool, tokens: bool = False) -> None:
    ml.show_data(config, settings, "model", as_json=as_json, tokens=tokens)


def run(job: Job) -> None:
    with ml.in_allocation(job):
        model = ml.load_for_inference(job)
        if _source(job.config):
            ml.evaluate(job, model)
        ml.run_lm_eval(job, model, job.settings.lm_eval)


def _source(config: Config) -> str | None:
    """The harness's tasks bring their own data."""
    return None if config.job["lm_eval"] and not config.data.test else "data.test"
