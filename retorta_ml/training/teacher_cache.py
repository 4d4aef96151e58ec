"""Computing the teacher once, for all epochs and for later runs.

What is kept is the teacher's last hidden state at each target, from which its head gives back the whole
distribution. Keeping the top logits instead would be biased, the more so the higher the temperature.
"""

import functools
import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from launcher.api import Job, Stopped, format_bytes
from retorta_ml.data.token_cache import Tokens
from retorta_ml.distributed import ranks
from retorta_ml.training.cadence import plan_cadence
from retorta_ml.training.course import Course
from retorta_ml.training.feature_store import SHARD_EXAMPLES, FeatureStore
from retorta_ml.training.objective import MicroBatch, Objective
from retorta_ml.training.shrinking import in_smaller_pieces
from retorta_ml.training.teacher import Teacher


def cache_teacher(job: Job, course: Course, identity: str, budget: int) -> None:
    """`budget` bounds the caches of all teachers together. `identity` changes whenever the teacher does."""
    teacher, data = course.objective.teacher, course.data
    if not teacher or not budget or job.config.debug:
        return
    if course.refit.has_later_rounds:
        job.log("teacher_cache", "not used, as each round of the refit moves the positions that it would hold")
        return
    root = job.cache_dir / "teachers"
    room, decided = ranks.from_first(lambda: (_room(root, budget), job.recall("teacher_cache") or {}))
    epochs = plan_cadence(job.config.train, len(data["train"])).epochs

    # Validation is repeated in every run; the training split only when it is read more than once.
    for name, is_repeated in (("valid", True), ("train", epochs > 1)):
        tokens = data[name]
        key = hashlib.sha256(f"{identity} {teacher.network.dtype} {tokens.key}".encode()).hexdigest()[:24]
        store = teacher.stores[tokens.key] = FeatureStore(root / key)
        # A resumed run uses the same share as before: cached and live features may differ in the last bit.
        wanted = decided.get(name, len(tokens))
        allowed = 2**63 if name in decided else room if is_repeated else 0
        count, missing = ranks.from_first(functools.partial(_plan_shards, teacher, tokens, store, wanted, allowed))
        if missing:
            job.log("teacher_cache", f"{name}: running the teacher on {count:,} examples")
        _write_shards(job, course.objective, tokens, store, list(missing))
        store.count, written = count, sum(missing.values())
        room -= written
        decided[name] = len(store)
        if len(store) or is_repeated:
            short = "; job.teacher_cache= or the disk is too small for more" if is_repeated else ""
            job.event(
                "teacher_cache",
                f"{name}: {len(store):,} of {len(tokens):,} examples cached, {format_bytes(written)} of it new"
                + (short if len(store) < len(tokens) else ""),
                split=name,
                examples=len(store),
                bytes_written=written,
                folder=str(store.folder),
            )
    job.remember("teacher_cache", decided)


def _room(root: Path, budget: int) -> int:
    root.mkdir(parents=True, exist_ok=True)
    used = sum(file.stat().st_size for file in root.glob("[!.]*/[!.]*/*.safetensors"))
    return min(budget - used, shutil.disk_usage(root).free // 2)


def _plan_shards(
    teacher: Teacher, tokens: Tokens, store: FeatureStore, wanted: int, room: int
) -> tuple[int, dict[int, int]]:
    """How many of `wanted` examples the store can have, and the bytes of each shard that it lacks, by its start."""
    network, present = teacher.network, store.starts()
    width = network.head.layer.in_features if network.head.layer else _output_width(teacher)
    count, missing = 0, {}
    for start in range(0, wanted, SHARD_EXAMPLES):
        indices = _shard(tokens, start)
        if start not in present:
            targets = sum(tokens[index].target_count for index in indices)
            size = targets * width * network.dtype.itemsize + 128 * len(indices)  # with the file's index
            if (room := room - size) < 0:
                break
            missing[start] = size
        count = indices.stop
    return count, missing


@torch.no_grad()
def _write_shards(job: Job, objective: Objective, tokens: Tokens, store: FeatureStore, starts: list[int]) -> None:
    """Each rank writes some."""
    teacher, is_stopped = objective.teacher, False
    assert teacher

    def features_of(micro_batches: Sequence[MicroBatch]) -> dict[int, Tensor]:
        features: dict[int, Tensor] = {}
        for micro in micro_batches:
            assert micro.teacher_input
            pieces = teacher.features(micro.teacher_input).cpu().split([tokens[i].target_count for i in micro.indices])
            features.update(zip(micro.indices, pieces, strict=True))
        return features

    for start in starts[ranks.own() :: ranks.count()]:
        share = objective.share(tokens, _shard(tokens, start), alone=True)
        store.write_shard(start, in_smaller_pieces(objective, share, features_of))
        if is_stopped := job.stop_requested:
            break
    if ranks.anyone(is_stopped)[0]:
        job.event("checkpoint", "the teacher's cache so far is kept", step=0)
        raise Stopped
    if starts and ranks.count() > 1:
        store.starts()


def _shard(tokens: Tokens, start: int) -> range:
    return range(start, min(start + SHARD_EXAMPLES, len(tokens)))


def _output_width(teacher: Teacher) -> int:
    config = teacher.network.model.config
    return int(config.num_labels if teacher.network.family == "classifier" else config.get_text_config().vocab_size)
