"""Computing the teacher once, for all epochs and for later runs.

What is kept is the teacher's last hidden state at each target, from which its head gives back the whole
distribution. Keeping the top logits instead would be biased, the more so the higher the temperature.
"""

import hashlib
import shutil
from collections.abc import Callable

from torch import Tensor

from jobs.data.token_cache import Tokens
from jobs.training.batches import MicroBatchLimit, cut, size_of
from jobs.training.cadence import plan_cadence
from jobs.training.course import Course
from jobs.training.feature_store import SHARD_EXAMPLES, FeatureStore
from jobs.training.teacher import Teacher
from launcher.api import Job, Stopped, format_bytes


def cache_teacher(job: Job, course: Course, identity: str, budget: int) -> None:
    """`budget` bounds the caches of all teachers together. `identity` changes whenever the teacher does."""
    teacher, data, limit = course.objective.teacher, course.data, course.objective.limit
    if not teacher or not budget or job.config.debug:
        return
    if course.refit.has_later_rounds:
        job.log("teacher_cache", "not used, as each round of the refit moves the positions that it would hold")
        return
    root = job.cache_dir / "teachers"
    root.mkdir(parents=True, exist_ok=True)
    used = sum(file.stat().st_size for file in root.glob("[!.]*/[!.]*/*.safetensors"))
    room = min(budget - used, shutil.disk_usage(root).free // 2)
    epochs = plan_cadence(job.config.train, len(data["train"])).epochs
    decided = job.recall("teacher_cache") or {}

    def between_shards() -> None:
        if job.stop_requested:
            job.event("checkpoint", "the teacher's cache so far is kept", step=0)
            raise Stopped

    # Validation is repeated in every run; the training split only when it is read more than once.
    for name, is_repeated in (("valid", True), ("train", epochs > 1)):
        tokens = data[name]
        key = hashlib.sha256(f"{identity} {teacher.network.dtype} {tokens.key}".encode()).hexdigest()[:24]
        store = teacher.stores[tokens.key] = FeatureStore(root / key)
        # A resumed run uses the same share as before: cached and live features may differ in the last bit.
        wanted = decided.get(name, len(tokens))
        allowed = 2**63 if name in decided else room if is_repeated else 0
        if allowed > 0 and wanted and not store.has_shard(wanted - 1):
            job.log("teacher_cache", f"{name}: running the teacher on {wanted:,} examples")
        written = fill(teacher, tokens, store, limit, wanted, allowed, between_shards)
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


def fill(
    teacher: Teacher,
    tokens: Tokens,
    store: FeatureStore,
    limit: MicroBatchLimit,
    wanted: int,
    room: int,
    between_shards: Callable[[], None] = lambda: None,
) -> int:
    """Extend the store to `wanted` examples, writing at most `room` bytes. Return the bytes written."""
    network, written = teacher.network, 0
    width = network.head.layer.in_features if network.head.layer else _output_width(teacher)
    for start in range(0, wanted, SHARD_EXAMPLES):
        indices = range(start, min(start + SHARD_EXAMPLES, len(tokens)))
        if not store.has_shard(start):
            counts = [tokens[index].target_count for index in indices]
            size = sum(counts) * width * network.dtype.itemsize + 128 * len(indices)  # with the file's index
            if written + size > room:
                break
            sizes = [size_of(teacher.view(tokens[index]), network.family) for index in indices]
            features: dict[int, Tensor] = {}
            for group in cut(sizes, limit, packed=network.packs):
                rows = teacher.features(teacher.prepare(tokens, [indices[member] for member in group])).cpu()
                pieces = rows.split([counts[member] for member in group])
                features |= {indices[member]: piece for member, piece in zip(group, pieces, strict=True)}
            store.write_shard(start, features)
            written += size
            between_shards()
        store.count = indices.stop
    return written


def _output_width(teacher: Teacher) -> int:
    config = teacher.network.model.config
    return int(config.num_labels if teacher.network.family == "classifier" else config.get_text_config().vocab_size)
