"""Counting in worker processes.

They are fresh interpreters. A fork would inherit the model, and multiprocessing's spawn would import the
parent's main module again, and torch with it.
"""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from tokenizers import Tokenizer

from retorta_ml.vocabulary.counting import Word, WordRules
from retorta_ml.vocabulary.guard import Guard

_POLL_S = 0.02


def count_in_workers(
    tokenizer: Tokenizer, rules: WordRules, texts: Sequence[str], guard: Guard
) -> Counter[Word] | None:
    """None if the guard has fallen back to serial. No worker outlives the call."""
    header = {"tokenizer": tokenizer.to_str(), "rules": dataclasses.asdict(rules)}
    shares = guard.workers
    with contextlib.ExitStack() as cleanup:
        workers, outputs = [], []
        for share in range(shares):
            guard.check()
            if not guard.parallel:
                return None
            try:
                # Files, not pipes: neither side can block on the other, and they vanish with the processes.
                outputs.append(cleanup.enter_context(tempfile.TemporaryFile()))
                workers.append(_start({**header, "texts": list(texts[share::shares])}, outputs[-1]))
            except OSError as error:
                guard.fall_back(f"a counting worker could not start: {error}")
                return None
            cleanup.callback(_stop, workers[-1])
        _wait(workers, guard)
        return _add_up(outputs) if guard.parallel else None


def _start(task: dict[str, object], output: IO[bytes]) -> subprocess.Popen[bytes]:
    # The run's frozen code is on our path, and must win over an installed copy or the working folder.
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    with tempfile.TemporaryFile() as source:
        source.write(json.dumps(task, ensure_ascii=False).encode())
        source.seek(0)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker"],
            stdin=source,
            stdout=output,
            env={**os.environ, "PYTHONPATH": path, "TOKENIZERS_PARALLELISM": "false"},
        )


def _stop(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    worker.wait()


def _wait(workers: list[subprocess.Popen[bytes]], guard: Guard) -> None:
    while guard.parallel:
        statuses = [worker.poll() for worker in workers]
        if failure := next(filter(None, statuses), None):
            how = f"was killed by signal {-failure}" if failure < 0 else f"exited with status {failure}"
            guard.fall_back(f"a counting worker {how}")
        elif None not in statuses:
            return
        else:
            time.sleep(_POLL_S)
            guard.check()


def _add_up(outputs: Sequence[IO[bytes]]) -> Counter[Word]:
    words: Counter[Word] = Counter()
    for output in outputs:
        output.seek(0)
        for line in output:
            count, *tokens = json.loads(line)
            words[tuple(map(sys.intern, tokens))] += count
    return words
