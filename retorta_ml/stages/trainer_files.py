"""`all_results.json` and `trainer_state.json`, for notebooks that read what Hugging Face's Trainer leaves."""

import json

from launcher.api import Job
from retorta_ml.export.origin import read_origin
from retorta_ml.export.trainer_state import all_results, trainer_state


def write_trainer_files(job: Job) -> None:
    """From the events and metrics so far, so call it last. A run that has not trained has only results."""
    if job.rank:
        return
    run = read_origin(job.path)
    contents = {"all_results.json": all_results(run)}
    if run.last("train"):
        contents["trainer_state.json"] = trainer_state(run, str(job.path / "model"))
    for name, content in contents.items():
        draft = job.path / f".{name}.draft"
        draft.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        draft.replace(job.path / name)
