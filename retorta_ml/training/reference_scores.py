"""The reference model's log-probabilities: computed once, before the first step, for all epochs, attempts and runs."""

import functools
import hashlib
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from launcher.api import Stopped, use_cached, whole_folder
from retorta_ml.context import Reporter
from retorta_ml.data.pairs import Pairs
from retorta_ml.distributed import ranks
from retorta_ml.tasks.preference import Preference
from retorta_ml.training.micro_batching import LocalBatch, MicroBatcher

_SHARD_PAIRS = 256
_FILE = "scores.npy"


def score_reference(task: Preference, batcher: MicroBatcher, root: Path, reporter: Reporter) -> None:
    """The model must be as it was loaded. A new adapter changes nothing yet."""
    model = task.model
    model.network.module.eval()
    for name, pairs in task.data.items():
        identity = f"{model.files.pin} {model.quantize} {model.network.dtype} {bool(model.adapter)} {pairs.key}"
        folder = use_cached(root / hashlib.sha256(identity.encode()).hexdigest()[:24])
        starts = range(0, len(pairs), _SHARD_PAIRS)
        missing = ranks.from_first(functools.partial(_missing, folder, starts))
        if missing:
            reporter.log("reference", f"{name}: scoring {len(pairs):,} pairs with the untrained model")
        for start in missing:
            _write_shard(task, batcher, pairs, start, folder / str(start))
            if ranks.anyone(reporter.stop_requested)[0]:
                reporter.event("checkpoint", "the reference's log-probabilities so far are kept", step=0)
                raise Stopped
        pairs.reference = ranks.from_first(functools.partial(_read, folder, starts))
        computed = sum(min(_SHARD_PAIRS, len(pairs) - start) for start in missing)
        message = f"{name}: {len(pairs):,} pairs, {computed:,} of them newly scored"
        reporter.event("reference", message, split=name, pairs=len(pairs), computed=computed)


def _missing(folder: Path, starts: range) -> list[int]:
    return [start for start in starts if not (folder / str(start) / _FILE).is_file()]


def _read(folder: Path, starts: range) -> NDArray[np.float64]:
    return np.concatenate([np.load(folder / str(start) / _FILE) for start in starts])


def _write_shard(task: Preference, batcher: MicroBatcher, pairs: Pairs, start: int, folder: Path) -> None:
    indices = range(start, min(start + _SHARD_PAIRS, len(pairs)))
    local = batcher.local_batch([pairs[index] for index in indices])
    own = batcher.run(local, functools.partial(_scores_by_index, task, local))
    scores = {index: row for part in ranks.gather(own) for index, row in part.items()}
    if ranks.own() == 0:
        with whole_folder(folder, replace=False) as draft:
            np.save(draft / _FILE, np.array([scores[index] for index in indices]))


@torch.no_grad()
def _scores_by_index(task: Preference, local: LocalBatch) -> dict[int, list[float]]:
    scores: dict[int, list[float]] = {}
    for batch in local.micro_batches:
        with task.network.autocast():
            scores.update(zip(batch.indices, task.log_probabilities(batch).tolist(), strict=True))
    return scores
