"""Write a result as a standard Hugging Face folder: adapter merged, with its tokenizer and a model card.

python -m launcher export NAME
"""

import dataclasses
import os
import shutil
from pathlib import Path

from launcher.api import Estimate, Job, JobError, Place, Preflight, RequestError, setting, whole_folder
from retorta_ml.export.card import write_card
from retorta_ml.export.origin import read_origin
from retorta_ml.memory.shapes import read_shape
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.pinning import pinned_model
from retorta_ml.training.checks import TrainingSettings, find_model, pin_model

_PROGRAM_BYTES = 2**30


@dataclasses.dataclass
class Settings(TrainingSettings):
    model: str = setting("", "The result to export, as `run:NAME`.", path="if_exists")
    to: str = setting("", "The folder to write, which must be new or empty.", path="always")
    precision: str = setting(
        "auto",
        "Of the exported weights; `auto` loses nothing, so it merges an adapter in fp32.",
        choices=("auto", "fp32", "bf16", "fp16"),
    )


def check(preflight: Preflight) -> None:
    settings: Settings = preflight.settings
    if not (settings.model and settings.to):
        raise RequestError("job=export needs job.model and job.to: `retorta export NAME` fills them in.")
    if preflight.config.world_size > 1:
        raise RequestError("An export is one process: drop nodes=, ranks= and gpus=.")
    if not preflight.is_frozen:  # the job looks for itself, and knows its own folder
        _check_target(Path(settings.to), Path(settings.model))
    files = pin_model(preflight, "model")
    if settings.precision == "fp16" and files.overflows_fp16:
        raise RequestError("This model is a T5, which overflows fp16: use job.precision=bf16.")
    is_bare = files.family == "classifier" and not files.labels and settings.model not in preflight.unfinished
    if is_bare and not _is_standard(files, settings):
        raise RequestError("This encoder has no trained head by which to check a conversion: drop job.precision.")


def plan(preflight: Preflight, places: list[Place]) -> list[Estimate]:
    files, settings = find_model(preflight, "model"), preflight.settings
    if not (shape := read_shape(files.config, files.family)):
        return []
    is_copied = _is_standard(files, settings) and settings.model not in preflight.unfinished
    weights = 4 * shape.parameters
    parts = {"program": _PROGRAM_BYTES, "weights": 0 if is_copied else int(1.2 * weights)}
    peak, method = sum(parts.values()), "copying" if is_copied else "converting"
    return [Estimate(place.name, method, {}, parts, peak, int(1.5 * peak), 0, not shape.is_known) for place in places]


def run(job: Job) -> None:
    target, files = Path(job.settings.to), pinned_model(job, "model")
    earlier = job.recall("draft") or {}
    if earlier:
        shutil.rmtree(earlier["path"], ignore_errors=True)
    if not (earlier.get("inode") and target.is_dir() and target.stat().st_ino == earlier["inode"]):
        _export(job, files, target)
    job.event("exported", str(target), path=str(target))
    job.report(exported=str(target))


def _export(job: Job, files: ModelFiles, target: Path) -> None:
    _check_target(target, files.folder)
    origin = read_origin(files.folder.parent)
    with whole_folder(target, replace=False) as draft:
        # The draft keeps its inode when it is renamed, by which this attempt and the next know the folder as theirs.
        inode = draft.stat().st_ino
        job.remember("draft", {"path": str(draft), "inode": inode})
        if _is_standard(files, job.settings):
            shutil.copytree(files.folder, draft, dirs_exist_ok=True, copy_function=shutil.copyfile)
            remark = "These are the trained model's own weights."
        else:
            from retorta_ml.export.merging import convert  # torch, which a copy does without

            remark = convert(job, files, origin, draft)
        write_card(draft, target.name, files, origin, remark)
        for weights in draft.glob("*.safetensors"):  # which are written for their owner alone, whatever the umask
            shutil.copymode(draft / "README.md", weights)
    if target.stat().st_ino != inode:
        raise JobError(f"{target} was written by something else meanwhile: export to another folder.")


def _is_standard(files: ModelFiles, settings: Settings) -> bool:
    return not (files.base or files.is_quantized) and settings.precision == "auto"


def _check_target(target: Path, result: Path) -> None:
    if target.is_relative_to(result):
        raise RequestError(f"{target} is inside the result itself: choose another folder with --to.")
    nearest = next(path for path in (target, *target.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK | os.X_OK)):
        raise RequestError(f"{nearest} is not a folder that you can write in: choose another with --to.")
    if nearest == target and any(target.iterdir()):
        raise RequestError(f"{target} is not empty: remove it, or choose another folder with --to.")
