"""Train a model on examples.

python -m launcher job=finetune job.model=distilbert/distilgpt2 data.train=menu.csv
"""

import dataclasses

from launcher.api import Config, Estimate, Job, Place, Preflight, setting
from retorta_ml.hub.names import fetch as fetch
from retorta_ml.memory.planning import plan_training
from retorta_ml.training.checks import TrainingSettings, check_data, check_model, check_trainable
from retorta_ml.training.method_checks import check_method, note_idle_ranks


@dataclasses.dataclass
class Settings(TrainingSettings):
    model: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "A hub name or a folder.", path="if_exists")


def check(preflight: Preflight) -> None:
    check_method(preflight.config)
    note_idle_ranks(preflight)
    check_trainable(preflight.config, check_model(preflight, "model", check_data(preflight)))


def plan(preflight: Preflight, places: list[Place]) -> list[Estimate]:
    return plan_training(preflight, places, "model")


def preview(config: Config, settings: Settings, as_json: bool) -> None:
    from retorta_ml.data.preview import show_data

    show_data(config, settings.model, "job.model", settings.trust_remote_code, as_json=as_json)


def run(job: Job) -> None:
    from retorta_ml.training import stages

    with stages.in_allocation(job):
        splits = stages.read_data(job)
        files = stages.pinned_model(job, "model")
        # A classifier that is trained further keeps its classes, and their order.
        labels = files.labels if splits.labels and set(splits.labels) <= set(files.labels or ()) else splits.labels
        dtype = stages.settle_precision(job, files)
        shards = stages.settle_sharding(job, splits, dtype, files)
        model = stages.load_trainable(job, files, dtype, labels, shards=shards)

        limit = stages.tune_memory(job, model, stages.longest_example(job, model, splits), distils=False)
        refit = stages.Refit(job, model, splits, limit)
        stages.train_and_evaluate(job, stages.Course(job, model, splits, limit, refit))
        stages.save_result(job, model)
