"""Writing a result as a standard Hugging Face folder. Only a conversion imports torch."""

import functools
import os
import shutil
from pathlib import Path

from launcher.api import Estimate, Job, JobError, Place, Preflight, RequestError, whole_folder
from retorta_ml.export.card import write_card
from retorta_ml.export.origin import Origin, read_origin
from retorta_ml.memory.shapes import shape_of
from retorta_ml.models.locate import ModelFiles
from retorta_ml.stages.inputs import PACKAGES, find_model, pin_model, pinned_model

_PROGRAM_BYTES = 2**30


def check_export(preflight: Preflight, key: str, target: Path, precision: str = "auto") -> None:
    """Pin the model that `job.KEY` names, and see that it can be written to `target`."""
    name = getattr(preflight.settings, key)
    preflight.packages += PACKAGES
    if preflight.config.world_size > 1:
        raise RequestError("An export is one process: drop nodes=, ranks= and gpus=.")
    if not preflight.is_frozen:  # the job looks for itself, and knows its own folder
        _check_target(target, Path(name))
    files = pin_model(preflight, key)
    if precision == "fp16" and files.overflows_fp16:
        raise RequestError("This model is a T5, which overflows fp16: use job.precision=bf16.")
    is_bare = files.family == "classifier" and not files.labels and name not in preflight.unfinished
    if is_bare and not _is_standard(files, precision):
        raise RequestError("This encoder has no trained head by which to check a conversion: drop job.precision.")


def plan_export(preflight: Preflight, places: list[Place], key: str, precision: str = "auto") -> list[Estimate]:
    files = find_model(preflight, key)
    if not (shape := shape_of(files, None)):
        return []
    is_copied = _is_standard(files, precision) and getattr(preflight.settings, key) not in preflight.unfinished
    weights = 4 * shape.parameters
    parts = {"program": _PROGRAM_BYTES, "weights": 0 if is_copied else int(1.2 * weights)}
    peak, method = sum(parts.values()), "copying" if is_copied else "converting"
    return [Estimate(place.name, method, {}, parts, peak, int(1.5 * peak), 0, not shape.is_known) for place in places]


def export_model(job: Job, key: str, target: Path, precision: str = "auto") -> None:
    """With any adapter merged, its tokenizer and a model card. The folder appears whole or not at all."""
    files, earlier = pinned_model(job, key), job.recall("draft") or {}
    if earlier:
        shutil.rmtree(earlier["path"], ignore_errors=True)
    if not (earlier.get("inode") and target.is_dir() and target.stat().st_ino == earlier["inode"]):
        _export(job, files, target, precision)
    job.event("exported", str(target), path=str(target))


def _export(job: Job, files: ModelFiles, target: Path, precision: str) -> None:
    _check_target(target, files.folder)
    origin = read_origin(files.folder.parent)
    with whole_folder(target, replace=False) as draft:
        # The draft keeps its inode when it is renamed, by which this attempt and the next know the folder as theirs.
        inode = draft.stat().st_ino
        job.remember("draft", {"path": str(draft), "inode": inode})
        if _is_standard(files, precision):
            shutil.copytree(files.folder, draft, dirs_exist_ok=True, copy_function=shutil.copyfile)
            remark = "These are the trained model's own weights."
        else:
            remark = _convert(job, files, origin, precision, draft)
        write_card(draft, target.name, files, origin, remark)
    if target.stat().st_ino != inode:
        raise JobError(f"{target} was written by something else meanwhile: export to another folder.")


def _convert(job: Job, files: ModelFiles, origin: Origin, precision: str, folder: Path) -> str:
    from retorta_ml.export.merging import convert  # these import torch, which a copy does without
    from retorta_ml.stages.allocation import in_allocation
    from retorta_ml.stages.models import load_frozen

    with in_allocation(job):
        tokenizer = files.load_tokenizer(trust_remote_code=job.settings.trust_remote_code)
        return convert(functools.partial(load_frozen, job), files, tokenizer, origin, precision, folder, job)


def _is_standard(files: ModelFiles, precision: str) -> bool:
    return not (files.base or files.is_quantized) and precision == "auto"


def _check_target(target: Path, result: Path) -> None:
    if target.is_relative_to(result):
        raise RequestError(f"{target} is inside the result itself: choose another folder with --to.")
    nearest = next(path for path in (target, *target.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK | os.X_OK)):
        raise RequestError(f"{nearest} is not a folder that you can write in: choose another with --to.")
    if nearest == target and any(target.iterdir()):
        raise RequestError(f"{target} is not empty: remove it, or choose another folder with --to.")
