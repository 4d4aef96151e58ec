"""Running one of the harness's tasks on a loaded model."""

import contextlib
import copy
import hashlib
import json
import logging
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from retorta_ml.context import Reporter

if TYPE_CHECKING:
    from retorta_ml.models.loading import Model

Result = dict[str, Any]
"""A task's `figures` and `config` as the harness gives them, `higher_is_better`, and `rows`: by figure, each
row's key and score."""

_HARNESS_SEED = 1234  # its own default, so that few-shot examples are those of published figures
_BOOTSTRAP_DRAWS = 1000


@contextlib.contextmanager
def without_bars(reporter: Reporter) -> Iterator[None]:
    """The harness may draw a progress bar for each row, and has no switch for that. Its warnings are logged once."""
    logger, said = logging.getLogger("lm_eval"), set()

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            place = record.pathname, record.lineno
            if place not in said and record.funcName != "__init__":  # which only remark on defaults
                said.add(place)
                reporter.log("lm_eval", record.getMessage())

    with (
        Path(os.devnull).open("w") as nowhere,
        contextlib.redirect_stderr(nowhere),
        mock.patch.object(logger, "handlers", [Relay(logging.WARNING)]),
    ):
        yield


def wrap_model(model: "Model", batch_size: int | str) -> Any:
    import torch
    from lm_eval.models.huggingface import HFLM

    network = model.network
    return HFLM(
        network.module,
        backend=network.family,
        tokenizer=copy.deepcopy(model.tokenizer),  # to which it may add a token for padding
        batch_size=batch_size,
        softmax_dtype=torch.float32,
        mixed_precision_dtype=network.dtype if network.dtype.itemsize == 2 else None,
    )


def run_task(wrapped: Any, name: str, task: Any, *, seed: int, limit: int | None) -> Result:
    """Seeded anew, so that its result does not depend on the tasks before it."""
    import numpy as np
    import torch
    from lm_eval.evaluator import evaluate
    from lm_eval.utils import handle_non_serializable

    random.seed(seed)
    np.random.seed((_HARNESS_SEED + seed) % 2**32)
    torch.manual_seed(_HARNESS_SEED + seed)
    task.set_fewshot_seed(_HARNESS_SEED + seed)
    if task.get_config("num_fewshot") is None:
        task.set_config("num_fewshot", 0)
    with mock.patch.dict(os.environ, DISABLE_MULTIPROC="1"):  # or its bootstrap would take every core of the node
        found = evaluate(wrapped, {"tasks": {name: task}}, limit=limit, bootstrap_iters=_BOOTSTRAP_DRAWS)
    task._instances = None  # with every prompt and answer
    result = {
        "figures": found["results"][name],
        "higher_is_better": found["higher_is_better"][name],
        "config": found["configs"][name],
        "rows": _row_scores(name, found["samples"][name]),
    }
    plain: Result = json.loads(json.dumps(result, default=handle_non_serializable))
    return plain


def _row_scores(name: str, samples: list[dict[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    rows: dict[str, list[tuple[int, float]]] = {}
    for sample in samples:
        key = int.from_bytes(hashlib.blake2b(f"{name} {sample['doc_hash']}".encode(), digest_size=8).digest())
        for metric in sample["metrics"]:
            with contextlib.suppress(TypeError, ValueError):  # such as the texts that BLEU pools
                rows.setdefault(f"{metric},{sample['filter']}", []).append((key, float(sample[metric])))
    return rows
