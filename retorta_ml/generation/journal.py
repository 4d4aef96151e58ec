"""Answering any number of examples: shared among the ranks, kept on disk as it goes, and resumed after a stop.

Examples are read a window at a time, so memory does not grow with the file. A window's batches depend neither on
the number of ranks nor on where an attempt began, so rounding does not either.
"""

import dataclasses
import json
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from launcher.api import JobError, Stopped, is_out_of_gpu_memory, whole_folder
from retorta_ml.context import Reporter, first_line
from retorta_ml.data.examples import Example, Prediction
from retorta_ml.distributed import ranks
from retorta_ml.generation.answering import Answer, Answerer, Fits, Prompt

_WINDOW_EXAMPLES, _WINDOW_CHARACTERS = 2048, 2**22
_SAVE_AFTER_S = 30.0
_LOOK_FOR_STOP_S = 1.0  # each look asks a shared file system
_NO_ROOM = Answer("", finished=False, tokens=0)

Rows = Iterable[tuple[int, Example]]
"""Examples, each after its index in its split."""


class CannotAnswer(JobError):
    """Raised on every rank, when the model fails on one."""


@dataclasses.dataclass
class Progress:
    answered: int = 0
    """By this attempt and those before."""
    tokens: int = 0
    """Written by this attempt."""
    without_room: int = 0
    """Prompts that fill the model's context, and so get an empty answer."""
    truncated: int = 0
    is_saved: bool = False
    """Whether new answers have just been put on disk, ahead of a stop or because the time had come."""


class Journal:
    """The answers so far. With no `folder` they stay in memory. Every rank calls `fill`, and rank 0 reads."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._kept: dict[int, dict[int, Answer]] = {}

    def fill(
        self, answerer: Answerer, rows: Rows, fits: Fits, reporter: Reporter, tell: Callable[[Progress], None]
    ) -> Progress:
        """Answer what is missing. If one rank is asked to stop, all raise `Stopped`."""
        progress, saved_at = Progress(), time.monotonic()
        for number, window in enumerate(_windows(rows)):
            answers, before = ranks.from_first(lambda: self._load(number)), progress.answered  # noqa: B023
            progress.answered, progress.is_saved = before + len(answers), False
            prompts = [answerer.prompt(row, example) for row, example in window]
            answers |= {prompt.row: _NO_ROOM for prompt in prompts if not prompt.fits}
            progress.without_room += sum(not prompt.fits for prompt in prompts)
            progress.truncated += sum(prompt.truncated for prompt in prompts)
            batches = answerer.batches([prompt for prompt in prompts if prompt.fits], fits)
            batches = [batch for batch in batches if any(prompt.row not in answers for prompt in batch)]
            if batches:
                tell(progress)
            for new, should_stop in _in_rounds(answerer, batches, reporter):
                answers |= new
                progress.answered = before + len(answers)
                progress.tokens += sum(answer.tokens for answer in new.values())
                is_due = should_stop or time.monotonic() - saved_at > _SAVE_AFTER_S
                progress.is_saved = is_due and bool(self._folder and progress.tokens)
                if progress.is_saved:
                    self._save(number, answers)
                    saved_at = time.monotonic()
                tell(progress)
                if should_stop:
                    raise Stopped
            if batches or progress.without_room:
                self._save(number, answers)
            progress.answered = before + len(window)
            reporter.alive()
        return progress

    def predictions(self, rows: Rows) -> Iterator[Prediction]:
        """For the rows that `fill` was given, in their order."""
        for number, window in enumerate(_windows(rows)):
            answers = self._load(number)
            for row, example in window:
                yield Prediction(row, example, answers[row].text, answers[row].finished, answers[row].probability)

    def discard(self) -> None:
        if self._folder and ranks.own() == 0:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _load(self, window: int) -> dict[int, Answer]:
        if not self._folder:
            return self._kept.get(window, {})
        try:
            stored = json.loads((self._folder / str(window) / "answers.json").read_bytes())
        except (FileNotFoundError, ValueError):  # what is damaged is answered again
            return {}
        return {row: Answer(*values) for row, *values in stored}

    def _save(self, window: int, answers: dict[int, Answer]) -> None:
        if not self._folder:
            self._kept[window] = answers
        elif ranks.own() == 0:
            with whole_folder(self._folder / str(window)) as draft:
                stored = [[row, *vars(answer).values()] for row, answer in answers.items()]
                (draft / "answers.json").write_text(json.dumps(stored))


def _windows(rows: Rows) -> Iterator[list[tuple[int, Example]]]:
    window, characters = [], 0
    for row, example in rows:
        window.append((row, example))
        characters += sum(map(len, example.texts()))
        if len(window) == _WINDOW_EXAMPLES or characters >= _WINDOW_CHARACTERS:
            yield window
            window, characters = [], 0
    if window:
        yield window


def _in_rounds(
    answerer: Answerer, batches: Sequence[Sequence[Prompt]], reporter: Reporter
) -> Iterator[tuple[dict[int, Answer], bool]]:
    """For each round, in which a rank takes one batch: its answers by row, and whether to stop."""
    network = answerer.network
    own, count = (0, 1) if answerer.needs_all_ranks else (ranks.own(), ranks.count())
    should_stop = (lambda: False) if network.is_sharded else _now_and_then(lambda: reporter.stop_requested)
    for start in range(0, len(batches), count):
        answers, failure = {}, None
        try:
            for batch in batches[start + own : start + own + 1]:
                answers = dict(zip((prompt.row for prompt in batch), answerer.answer(batch, should_stop), strict=True))
        except Stopped:
            pass
        except Exception as error:  # each model that cannot take our inputs fails in its own way
            if _is_of_the_node(error):
                raise
            failure = f"{type(error).__name__}: {first_line(error)}"
        outcomes = ranks.gather((answers, failure, reporter.stop_requested))
        network.reshard_tables()
        if failure := next((failure for _, failure, _ in outcomes if failure), None):
            raise CannotAnswer(f"{answerer.model.files.name} cannot generate here ({failure}): choose another model.")
        merged = {row: answer for answers, _, _ in outcomes[:count] for row, answer in answers.items()}
        yield merged, any(is_asked for _, _, is_asked in outcomes)


def _is_of_the_node(error: Exception) -> bool:
    """Such a fault is for the supervisor to diagnose, and another attempt may well do better."""
    is_named = re.search("CUDA|CUBLAS|cuDNN|NCCL|[Gg]loo|memory", str(error))
    return isinstance(error, OSError | MemoryError | JobError) or is_out_of_gpu_memory(error) or bool(is_named)


def _now_and_then(look: Callable[[], bool]) -> Callable[[], bool]:
    looked_at = time.monotonic()

    def seldom() -> bool:
        nonlocal looked_at
        if time.monotonic() - looked_at < _LOOK_FOR_STOP_S:
            return False
        looked_at = time.monotonic()
        return look()

    return seldom
