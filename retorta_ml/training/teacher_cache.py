"""Computing the teacher once, for all epochs and for later runs.

What is kept is the teacher's last hidden state at each target, from which its head gives back the whole
distribution. Keeping the top logits instead would be biased, the more so the higher the temperature.
"""

import functools
import hashlib
import shutil
from pathlib import Path

import torch
from torch import Tensor

from launcher.api import Stopped, Train, format_bytes, trim_cached, use_cached
from retorta_ml.context import Reporter
from retorta_ml.data.token_cache import Tokens
from retorta_ml.distributed import ranks
from retorta_ml.tasks.distillation import Distillation
from retorta_ml.tasks.teacher import SHARD_EXAMPLES, FeatureStore, Teacher
from retorta_ml.training.micro_batching import LocalBatch, MicroBatcher
from retorta_ml.training.schedule import plan_schedule


def cache_teacher(task: Distillation, batcher: MicroBatcher, train: Train, root: Path, reporter: Reporter) -> None:
    teacher, data = task.teacher, task.data
    identity = f"{task.teacher_model.files.pin} {task.teacher_model.quantize}" + " own reading" * bool(teacher.reading)
    epochs = plan_schedule(train, len(data["train"])).epochs
    # Validation is repeated in every run; the training split only when it is read more than once.
    repeated = {"valid": True, "train": epochs > 1 and task.divergence.alpha > 0}
    for name in repeated:
        key = hashlib.sha256(f"{identity} {teacher.network.dtype} {data[name].key}".encode()).hexdigest()[:24]
        teacher.stores[data[name].key] = FeatureStore(use_cached(root / key))
    to_cache = [data[name] for name, is_repeated in repeated.items() if is_repeated]
    room = ranks.from_first(lambda: _make_room(root, task.cache_bytes, teacher, to_cache))
    decided = ranks.from_first(lambda: reporter.recall("teacher_cache") or {})

    for name, is_repeated in repeated.items():
        tokens = data[name]
        store = teacher.stores[tokens.key]
        # A resumed run uses the same share as before: cached and live features may differ in the last bit.
        wanted = decided.get(name, len(tokens))
        allowed = 2**63 if name in decided else room if is_repeated else 0
        count, missing = ranks.from_first(functools.partial(_plan_shards, teacher, tokens, store, wanted, allowed))
        if missing:
            reporter.log("teacher_cache", f"{name}: running the teacher on {count:,} examples")
        _write_shards(batcher, teacher, tokens, list(missing), reporter)
        store.count, written = count, sum(missing.values())
        room -= written
        decided[name] = store.count
        if store.count or is_repeated:
            short = "; job.teacher_cache= or the disk is too small for more" if is_repeated else ""
            reporter.event(
                "teacher_cache",
                f"{name}: {store.count:,} of {len(tokens):,} examples cached, {format_bytes(written)} of it new"
                + (short if store.count < len(tokens) else ""),
                split=name,
                examples=store.count,
                bytes_written=written,
                folder=str(store.folder),
            )
    reporter.remember("teacher_cache", decided)


def _make_room(root: Path, budget: int, teacher: Teacher, splits: list[Tokens]) -> int:
    """The bytes that may be written, once other teachers' outputs have made way."""
    root.mkdir(parents=True, exist_ok=True)
    plans = (_plan_shards(teacher, tokens, teacher.stores[tokens.key], len(tokens), budget) for tokens in splits)
    if wanted := sum(size for _, missing in plans for size in missing.values()):
        trim_cached(root, budget - wanted)
    used = sum(file.stat().st_size for file in root.glob("[!.]*/[!.]*/*.safetensors"))
    return min(budget - used, shutil.disk_usage(root).free // 2)


def _plan_shards(
    teacher: Teacher, tokens: Tokens, store: FeatureStore, wanted: int, room: int
) -> tuple[int, dict[int, int]]:
    """How many of `wanted` examples the store can have, and the bytes of each shard that it lacks, by its start."""
    network, present = teacher.network, store.starts()
    width = network.head.layer.in_features if network.head.layer else network.logits_width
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


def _write_shards(
    batcher: MicroBatcher, teacher: Teacher, tokens: Tokens, starts: list[int], reporter: Reporter
) -> None:
    """Each rank writes some."""
    store, is_stopped = teacher.stores[tokens.key], False
    for start in starts[ranks.own() :: ranks.count()]:
        local = batcher.local_batch([tokens[index] for index in _shard(tokens, start)], alone=True)
        with torch.no_grad():
            store.write_shard(start, batcher.run(local, functools.partial(_features_by_index, teacher, local)))
        if is_stopped := reporter.stop_requested:
            break
    if ranks.anyone(is_stopped)[0]:
        reporter.event("checkpoint", "the teacher's cache so far is kept", step=0)
        raise Stopped
    if starts and ranks.count() > 1:
        store.starts()


def _features_by_index(teacher: Teacher, local: LocalBatch) -> dict[int, Tensor]:
    features: dict[int, Tensor] = {}
    for batch in local.micro_batches:
        examples = batch.student.examples
        pieces = teacher.features(batch.teacher).cpu().split([example.target_count for example in examples])
        features.update(zip((example.address[1] for example in examples), pieces, strict=True))
    return features


def _shard(tokens: Tokens, start: int) -> range:
    return range(start, min(start + SHARD_EXAMPLES, len(tokens)))
