"""Writing a result as a standard Hugging Face folder, or as a GGUF file. Only a conversion imports torch.

`gguf` is the precision of the file, `f16` or `q8_0`, or None for a folder.
"""

import functools
import json
import os
import shutil
import tempfile
from pathlib import Path

from launcher.api import Estimate, Job, JobError, Place, Preflight, RequestError, whole_folder
from retorta_ml.export.card import card_beside, write_card, write_gguf_card
from retorta_ml.export.gguf.architectures import architecture_of
from retorta_ml.export.gguf.vocabulary import splitting_of
from retorta_ml.export.origin import Origin, read_origin
from retorta_ml.memory.shapes import shape_of
from retorta_ml.models.locate import ModelFiles
from retorta_ml.stages.inputs import PACKAGES, find_model, pin_model, pinned_model

_PROGRAM_BYTES = 2**30


def check_export(
    preflight: Preflight, key: str, target: Path, precision: str = "auto", *, gguf: str | None = None
) -> None:
    """Pin the model that `job.KEY` names, and see that it can be written to `target`."""
    name = getattr(preflight.settings, key)
    preflight.packages += PACKAGES
    if preflight.config.world_size > 1:
        raise RequestError("An export is one process: drop nodes=, ranks= and gpus=.")
    if not preflight.is_frozen:  # the job looks for itself, and knows its own folder
        _check_target(target, Path(name), is_file=bool(gguf))
    files = pin_model(preflight, key)
    if gguf:
        preflight.packages.append("gguf")
        _check_for_gguf(files)
    if precision == "fp16" and files.overflows_fp16:
        raise RequestError("This model is a T5, which overflows fp16: use job.precision=bf16.")
    is_bare = files.family == "classifier" and not files.labels and name not in preflight.unfinished
    if is_bare and not _is_standard(files, precision):
        raise RequestError("This encoder has no trained head by which to check a conversion: drop job.precision.")


def plan_export(
    preflight: Preflight, places: list[Place], key: str, precision: str = "auto", *, gguf: str | None = None
) -> list[Estimate]:
    files = find_model(preflight, key)
    if not (shape := shape_of(files, None)):
        return []
    is_known = getattr(preflight.settings, key) not in preflight.unfinished
    is_copied = is_known and not gguf and _is_standard(files, precision)
    weights = 4 * shape.parameters
    parts = {"program": _PROGRAM_BYTES, "weights": 0 if is_copied else int(1.2 * weights)}
    if gguf:  # the largest tensor is converted whole
        parts["converting"] = 12 * shape.vocabulary * shape.hidden
    peak, method = sum(parts.values()), "copying" if is_copied else "converting"
    return [Estimate(place.name, method, {}, parts, peak, int(1.5 * peak), 0, not shape.is_known) for place in places]


def export_model(job: Job, key: str, target: Path, precision: str = "auto", *, gguf: str | None = None) -> None:
    """With any adapter merged, its tokenizer and a model card. It appears whole or not at all."""
    files, earlier = pinned_model(job, key), job.recall("draft") or {}
    if earlier:
        shutil.rmtree(earlier["path"], ignore_errors=True)
    if gguf:
        _export_gguf(job, files, target, gguf, earlier.get("files", {}))
    elif not (earlier.get("inode") and target.is_dir() and target.stat().st_ino == earlier["inode"]):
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


def _export_gguf(job: Job, files: ModelFiles, target: Path, quantize: str, earlier: dict[str, list[int]]) -> None:
    from transformers import AutoModelForCausalLM

    from retorta_ml.export.gguf.writing import write_gguf
    from retorta_ml.stages.allocation import in_allocation

    for path in (target, card_beside(target)):  # an attempt that was killed may have left them
        if path.is_file() and _mark_of(path) == earlier.get(path.name):
            path.unlink()
    _check_target(target, files.folder, is_file=True)
    origin = read_origin(files.folder.parent)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as scratch:
        job.remember("draft", {"path": scratch})
        draft, source = Path(scratch, target.name), files.folder
        if not _is_standard(files, "auto"):
            _convert(job, files, origin, "auto", source := Path(scratch, "merged"))
        with in_allocation(job):
            tokenizer = files.load_tokenizer(trust_remote_code=job.settings.trust_remote_code)
            stops = write_gguf(AutoModelForCausalLM.from_pretrained(source), tokenizer, draft, target.stem, quantize)
        write_gguf_card(draft, files, origin, quantize, stops)
        written = card_beside(draft), draft
        job.remember("draft", {"path": scratch, "files": {path.name: _mark_of(path) for path in written}})
        _check_target(target, files.folder, is_file=True)
        for path in written:
            with path.open("rb") as file:
                os.fsync(file.fileno())
            path.rename(target.with_name(path.name))


def _mark_of(path: Path) -> list[int]:
    """What a file keeps when it is renamed, and another of its name would not have."""
    status = path.stat()
    return [status.st_ino, status.st_size]


def _check_for_gguf(files: ModelFiles) -> None:
    architecture_of(files.text_config)
    if files.family != "causal":
        raise RequestError("GGUF is for models that write, and this is a classifier: drop --format gguf.")
    if (file := files.tokenizer_folder / "tokenizer.json").is_file():
        splitting_of(json.loads(file.read_bytes()))


def _convert(job: Job, files: ModelFiles, origin: Origin, precision: str, folder: Path) -> str:
    from retorta_ml.export.merging import convert  # these import torch, which a copy does without
    from retorta_ml.stages.allocation import in_allocation
    from retorta_ml.stages.models import load_frozen

    with in_allocation(job):
        tokenizer = files.load_tokenizer(trust_remote_code=job.settings.trust_remote_code)
        return convert(functools.partial(load_frozen, job), files, tokenizer, origin, precision, folder, job)


def _is_standard(files: ModelFiles, precision: str) -> bool:
    return not (files.base or files.is_quantized) and precision == "auto"


def _check_target(target: Path, result: Path, *, is_file: bool = False) -> None:
    if is_file and target.suffix != ".gguf":
        raise RequestError(f"{target} is no name for a GGUF file: give one that ends in .gguf with --to.")
    if is_file and (taken := next(filter(os.path.lexists, (target, card_beside(target))), None)):
        raise RequestError(f"{taken} exists: remove it, or choose another file with --to.")
    if target.is_relative_to(result):
        raise RequestError(f"{target} is inside the result itself: choose another folder with --to.")
    nearest = next(path for path in (target, *target.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK | os.X_OK)):
        raise RequestError(f"{nearest} is not a folder that you can write in: choose another with --to.")
    if nearest == target and any(target.iterdir()):
        raise RequestError(f"{target} is not empty: remove it, or choose another folder with --to.")
