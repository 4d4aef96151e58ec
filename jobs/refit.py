"""Grow a model's vocabulary on the data, and save the tokenizer and the model. Nothing is trained.

python -m launcher job=refit job.model=distilbert/distilgpt2 data.train=contos.txt
"""

from jobs import finetune
from launcher.api import Job, Preflight
from retorta_ml import api as ml

Settings, preview = finetune.Settings, finetune.preview


def check(preflight: Preflight) -> None:
    ml.check_refit(preflight, "model")


def run(job: Job) -> None:
    with ml.in_allocation(job):
        model = ml.refit_vocabulary(job, ml.read_data(job), "model")
        job.report(vocabulary=len(model.tokenizer))
        ml.save_model(job, model)
