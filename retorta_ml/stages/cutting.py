"""Choosing the layers of a student that is cut from its teacher."""

import hashlib

from launcher.api import Job
from retorta_ml.data.splits import Splits
from retorta_ml.distributed import ranks
from retorta_ml.memory.readings import free_caches
from retorta_ml.models.importance import few_examples, most_important_layers
from retorta_ml.models.layers import evenly_spaced_layers, layer_stacks, needs_last_layer
from retorta_ml.models.loading import Model


def choose_layers(job: Job, teacher: Model, splits: Splits, count: int) -> list[list[int]]:
    """For each of the teacher's stacks, the `count` layers to keep. Chosen once for each teacher of a run."""
    spaced = evenly_spaced_layers(teacher.network.module, count)
    decision = ranks.from_first(lambda: f"layers-{count}-{hashlib.sha256(teacher.files.pin.encode()).hexdigest()[:16]}")
    kept: list[list[int]] | None = ranks.from_first(lambda: job.recall(decision))
    if kept:
        return kept
    if is_older := ranks.from_first(lambda: _began_evenly_spaced(job)):
        kept, reason = spaced, "evenly spaced, as when this run began"
    elif examples := few_examples(teacher, splits.sample, job.config.data.max_length):
        measured = most_important_layers(teacher.network, examples, count)
        if needs_last_layer(teacher.network.module):
            measured[-1][-1] = len(layer_stacks(teacher.network.module)[-1]) - 1
        kept, reason = ranks.from_first(lambda: measured), f"those that matter most on {len(examples)} examples"
        free_caches()
    else:
        kept, reason = spaced, "evenly spaced, as no sampled example has its answer within data.max_length"
    job.remember("chooses_layers", not is_older)
    job.remember(decision, kept)
    named = (", ".join(map(str, own)) for own in kept)
    job.event(
        "layers",
        f"the student keeps layers {' and, of the next stack, '.join(named)}: {reason}",
        kept=kept,
        reason=reason,
    )
    return kept


def _began_evenly_spaced(job: Job) -> bool:
    """Earlier releases recorded no choice. A checkpoint of theirs fits only the layers that they kept."""
    return not job.recall("chooses_layers") and any(job.checkpoints_dir.glob("step-*"))
