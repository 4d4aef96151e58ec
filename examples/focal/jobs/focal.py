"""Fine-tuning with the focal loss, which counts a token for less the better the model already predicts it."""

import dataclasses

from launcher.api import setting
from retorta_ml import api as ml


@dataclasses.dataclass
class Settings(ml.TrainingSettings):
    model: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "A hub name or a folder.", path="if_exists")
    gamma: float = setting(2.0, "How much less easy tokens count; 0 gives cross entropy.", at_least=0)


def check(preflight):
    ml.check_training(preflight, "model")


def plan(preflight, places):
    return ml.plan_training(preflight, places, "model")


def run(job):
    gamma = job.settings.gamma

    def focal_loss(logits, targets):
        log_p = logits.log_softmax(-1).gather(1, targets[:, None])
        return -((1 - log_p.exp()).clamp(min=1e-12) ** gamma * log_p).sum()

    with ml.in_allocation(job):
        splits = ml.read_data(job)
        model = ml.load_model(job, splits, "model")
        ml.train(job, ml.Supervised(model, splits, loss=focal_loss))
        ml.save_model(job, model)
