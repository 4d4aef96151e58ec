"""Counting in worker processes.

They are fresh interpreters. A fork would inherit the model, and multiprocessing's spawn would import the
parent's main module again, and torch with it.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from tokenizers import Tokenizer

from retorta_ml.vocabulary.memory_monitor import MemoryMonitor
from retorta_ml.vocabulary.vocabulary import Vocabulary
from retorta_ml.vocabulary.words import Word, count_words

_POLL_S = 0.02


def count_in_workers(tokenizer: Tokenizer, texts: Sequence[str], monitor: MemoryMonitor) -> Counter[Word] | None:
    """None if there are no workers, or they were given up. No worker outlives the call."""
    workers: dict[subprocess.Popen[bytes], IO[bytes]] = {}
    with contextlib.ExitStack() as cleanup:
        while monitor.keeps_workers():
            statuses = [worker.poll() for worker in workers]
            if failure := next(filter(None, statuses), None):
                how = f"was killed by signal {-failure}" if failure < 0 else f"exited with status {failure}"
                monitor.fall_back(f"a counting worker {how}")
            elif len(workers) < monitor.workers:
                try:
                    # Files, not pipes: neither side can block on the other, and they vanish with the processes.
                    output = cleanup.enter_context(tempfile.TemporaryFile())
                    worker = cleanup.enter_context(_start(tokenizer, texts[len(workers) :: monitor.workers], output))
                    cleanup.callback(worker.kill)
                    workers[worker] = output
                except OSError as error:
                    monitor.fall_back(f"a counting worker could not start: {error}")
            elif None in statuses:
                time.sleep(_POLL_S)
            else:
                monitor.workers, words = 0, Counter[Word]()
                for counted in workers.values():
                    counted.seek(0)
                    words.update(pickle.load(counted))
                return words
    return None


def _start(tokenizer: Tokenizer, texts: Sequence[str], output: IO[bytes]) -> subprocess.Popen[bytes]:
    # The run's frozen code is on our path, and must win over an installed copy or the working folder.
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environment = {**os.environ, "PYTHONPATH": path, "TOKENIZERS_PARALLELISM": "false"}
    with tempfile.TemporaryFile() as task:
        pickle.dump((tokenizer, texts), task)
        task.seek(0)
        command = [sys.executable, "-P", "-c", f"from {__name__} import work; work()"]
        return subprocess.Popen(command, stdin=task, stdout=output, env=environment)


def work() -> None:
    """A worker's whole life. The parent watches the job's memory."""
    tokenizer, texts = pickle.load(sys.stdin.buffer)
    pickle.dump(count_words(tokenizer, Vocabulary(tokenizer), texts, MemoryMonitor()), sys.stdout.buffer)
