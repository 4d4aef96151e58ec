"""Finding, in the job, the very model that was checked at submission."""

from launcher.api import Job, JobError
from retorta_ml.models.locate import ModelFiles, locate


def pinned_model(job: Job, key: str) -> ModelFiles:
    """The model that `job.KEY` named at submission."""
    label = f"job.{key}"
    files = locate(getattr(job.settings, key), label, pin=job.inputs[label])
    if files.pin != (job.recall(key) or files.pin):
        raise JobError(f"The files of {label} changed after this run began: repeat the command to start anew.")
    job.remember(key, files.pin)
    return files
