"""Grow a model's vocabulary on the data, and save the tokenizer and the model. Nothing is trained.

python -m launcher job=refit job.model=distilbert/distilgpt2 data.train=contos.txt
"""

from jobs import finetune
from launcher.api import Job, Preflight, RequestError
from retorta_ml.training.checks import check_data, pin_model
from retorta_ml.training.method_checks import check_ranks

Settings, preview = finetune.Settings, finetune.preview


def check(preflight: Preflight) -> None:
    if preflight.config.refit.every_samples:
        raise RequestError("job=refit does not train, so refit.every_samples has nothing to count: drop it.")
    check_ranks(preflight.config)
    if preflight.config.world_size > 1 and preflight.config.train.parallel != "fsdp":
        preflight.notes.append(
            "job=refit trains nothing, so one rank is as quick: more only help with train.parallel=fsdp."
        )
    check_data(preflight)
    if pin_model(preflight, "model").is_quantized:
        raise RequestError("job.model is stored quantized: refit its unquantized model.")


def run(job: Job) -> None:
    from retorta_ml.training import stages

    with stages.in_allocation(job):
        splits = stages.read_data(job)
        files = stages.pinned_model(job, "model")
        shards = job.world_size > 1 and job.config.train.parallel == "fsdp"
        model = stages.load_frozen(job, files, stages.lossless_precision(job, files), event="model", shards=shards)
        stages.Refit(job, model, splits, stages.MicroBatchLimit(job.config.data.max_length)).note_untrained_rows()
        job.report(vocabulary=len(model.tokenizer))
        stages.save_result(job, model)
