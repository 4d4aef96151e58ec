"""Prompts with their references and the answers of several runs, the worst first. The files are read as streams."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from launcher.errors import RequestError
from launcher.results.evaluation import read_predictions
from launcher.results.figures import Figure, is_number, split_of
from launcher.results.history import History
from launcher.results.ranking import badness

Prediction = dict[str, Any]
_LONGEST_TEXT = 1500
_MOST_TURNS = _MOST_REFERENCES = 5


@dataclasses.dataclass(frozen=True)
class Answer:
    text: str
    score: float | None
    is_finished: bool
    probability: float | None


@dataclasses.dataclass(frozen=True)
class Case:
    row: int
    earlier_turns: list[tuple[str, str]]
    prompt: str
    references: list[str]
    answers: list[Answer | None]
    """Of each run; None if it was not asked this."""


@dataclasses.dataclass(frozen=True)
class SideBySide:
    histories: Sequence[History]
    split: str | None
    """None for answers that were not judged."""
    file: str
    score: Figure | None
    """What puts the cases in order. Without it they are the first of the file."""
    cases: list[Case]


def read_side_by_side(histories: Sequence[History], by: str | None, most: int) -> SideBySide | None:
    """Of the split that `by` is a figure of, or else of the main file. Runs that lack its answers are left out."""
    first = next((history for history in histories if history.evaluations or history.predictions), None)
    if not first:
        return None
    split = split_of(by) if by and split_of(by) in first.evaluations else _main_split(first)
    paths = {history.run: path for history in histories if (path := _file(history, split))}
    score = _score(first, split, by)
    rows = _same_prompts(list(paths.values()))
    if score:
        chosen = heapq.nsmallest(most, rows, key=lambda row: _worst_first(row, score))
    else:
        chosen = list(itertools.islice(rows, most))
    shown = [index for index in range(len(paths)) if any(row[index] for row in chosen)]
    having = [history for history in histories if history.run in paths]
    cases = [_case([row[index] for index in shown], score) for row in chosen]
    if not cases:
        return None
    return SideBySide([having[index] for index in shown], split, paths[having[0].run].name, score, cases)


def read_mistakes(history: History) -> Iterator[Prediction]:
    """The rows of its main file that did not get the best score there can be, in the data's order."""
    split = _main_split(history)
    if not (history.predictions and (score := _score(history, split, None))):
        raise RequestError(f"{history.name} has no judged answers: wait for its end, or judge it with job=evaluate.")
    perfect = 1 if score.better == "higher" else 0
    for prediction in read_predictions(history.predictions):
        if (own := _own_score(prediction, score)) is not None and own != perfect:
            yield prediction | {"score": own}


def _main_split(history: History) -> str | None:
    return next((split for split, own in history.evaluations.items() if own.predictions == history.predictions), None)


def _file(history: History, split: str | None) -> Path | None:
    if not split:
        return history.predictions
    return own.predictions if (own := history.evaluations.get(split)) and own.predictions.is_file() else None


def _score(history: History, split: str | None, by: str | None) -> Figure | None:
    """A figure that each row has of its own, which a macro F1 is not. It is named as the rows name it."""
    if not (split and (path := _file(history, split))):
        return None
    scores = next((row["scores"] for row in read_predictions(path) if row.get("scores")), ())
    for name in (by or "", *history.qualities):
        if name in history.qualities and (own := name.removeprefix(f"{split}_")) in scores:
            figure = history.figure(name)
            return dataclasses.replace(figure, name=own, better=figure.better or "higher")
    return None


def _same_prompts(paths: Sequence[Path]) -> Iterator[list[Prediction | None]]:
    """For each prompt of the first file, every file's prediction. All are in the order of their split's rows."""
    if not paths:
        return
    others = [read_predictions(path) for path in paths[1:]]
    heads = [next(other, None) for other in others]
    for first in read_predictions(paths[0]):
        for index, other in enumerate(others):
            while (head := heads[index]) and head["row"] < first["row"]:
                heads[index] = next(other, None)
        yield [first, *(head if head and head["prompt"] == first["prompt"] else None for head in heads)]


def _worst_first(row: Sequence[Prediction | None], score: Figure) -> tuple[float, ...]:
    """Prompts that all answered come first. Of a classifier's mistakes, the worst are those that it is surest of."""
    answered = [prediction for prediction in row if prediction]
    scores = [own for prediction in answered if (own := _own_score(prediction, score)) is not None]
    sureness = sum(prediction.get("probability") or 0 for prediction in answered)
    return not scores, -len(answered), -badness(score, fmean(scores)) if scores else math.inf, -sureness


def _own_score(prediction: Prediction, score: Figure | None) -> float | None:
    value = (prediction.get("scores") or {}).get(score.name) if score else None
    return value if is_number(value) else None


def _case(row: Sequence[Prediction | None], score: Figure | None) -> Case:
    first = next(filter(None, row))
    references = first.get("references") or [first.get("reference")]
    turns = (first.get("messages") or [])[-_MOST_TURNS - 1 : -1]
    return Case(
        row=first["row"],
        earlier_turns=[(turn["role"], _clip(turn["content"])) for turn in turns],
        prompt=_clip(first["prompt"]),
        references=[_clip(text) for text in references[:_MOST_REFERENCES] if text is not None],
        answers=[_answer(prediction, score) if prediction else None for prediction in row],
    )


def _answer(prediction: Prediction, score: Figure | None) -> Answer:
    text, is_finished = _clip(prediction["prediction"]), prediction.get("finished", True)
    return Answer(text, _own_score(prediction, score), is_finished, prediction.get("probability"))


def _clip(value: Any) -> str:
    """The middle goes, as the question is usually at the end of a long prompt."""
    text, half = str(value).strip(), _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} […] {text[-half:]}"
