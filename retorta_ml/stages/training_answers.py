"""What a model answers before, during and after its training, and how good that is."""

import hashlib
import heapq
import itertools
import math
import statistics
from collections.abc import Sequence

from launcher.api import Config, Job, JobError
from retorta_ml.data.examples import Example, Prediction
from retorta_ml.data.splits import Splits
from retorta_ml.data.token_ids import count_tokens
from retorta_ml.distributed import ranks
from retorta_ml.generation.answering import STEP_TOKENS, Answerer
from retorta_ml.generation.choosing import Decoding
from retorta_ml.generation.journal import CannotAnswer, Journal, Progress
from retorta_ml.memory.answering import USEFUL_PROMPTS
from retorta_ml.models.loading import Model
from retorta_ml.stages.answering import answer_rows, journal_of, room_for_references, warn_of_long_prompts
from retorta_ml.stages.judging import Judge
from retorta_ml.stages.metric_checks import answer_figures
from retorta_ml.tasks.supervised import TokenTask
from retorta_ml.training.schedule import plan_schedule

_COUNTS = (8, 16, 32, 64, 128)  # few, so that the runs of a sweep mostly answer the same prompts
DEBUG_ROWS = 2
_SHARE_OF_TIME = 0.1
# Costs, in tokens that a model reads in a prompt.
_TRAINED_TOKEN, _WRITTEN_TOKEN = 3, 2
_STARTING = {"cpu": 10_000, "cuda": 500_000}

Row = tuple[int, Example]


class TrainingAnswers:
    """Every rank calls each method. Plain text has no answers, and then they do nothing."""

    def __init__(self, job: Job, task: TokenTask) -> None:
        self._job, self._config, self._model, self._splits = job, job.config, task.model, task.splits
        self._judge = Judge(job, task.network.family, task.splits.references, task.model.labels)
        self.figures = self._judge.figures
        followed = job.config.train.followed_figure
        self._are_followed = followed in self.figures and followed not in task.figures
        """Whether the best checkpoint is chosen by them, so that each validation must answer."""
        self._valid = validation_rows(job, task.model, task.splits) if self.figures else []
        self._before: list[Prediction] | None = None
        if self._are_followed and not self._valid:
            raise JobError(f"No validation prompt can be answered for train.best_by={followed}: choose another figure.")

    def before_training(self) -> None:
        """Also before the refit, whose new tokens would make the untouched model look worse than it is."""
        if self._valid and self._model.labels == self._model.files.labels:  # a new head would only guess
            journal = journal_of(self._job, "before")
            try:
                self._answer(self._valid, journal, "validation prompts before training")
            except CannotAnswer as error:
                if self._are_followed:
                    raise
                return self._give_up(error)
            self._before = list(journal.predictions(self._valid)) if ranks.own() == 0 else None
            self._judge.score(self._before or ())  # a user's metric that fails on real answers should fail now
        return None

    def untrained(self) -> dict[str, str]:
        """On rank 0, the answers before training, by their questions."""
        return {prediction.example.question(): prediction.text for prediction in self._before or ()}

    def validate(self) -> dict[str, float]:
        journal = Journal()
        self._answer(self._valid, journal, "validation prompts")
        return ranks.from_first(lambda: self._judge.score(journal.predictions(self._valid)))

    def after_training(self, *, has_new_weights: bool) -> None:
        """Steps that were taken again may have rounded differently, so earlier answers then count for nothing."""
        journals = {name: journal_of(self._job, name) for name in ("valid", "test", "before")}
        for name in ("valid", "test") if has_new_weights else ():
            journals[name].discard()
        try:
            self._answer_and_record(journals["valid"], journals["test"])
        except CannotAnswer as error:
            self._give_up(error)
        for journal in journals.values():
            journal.discard()

    def _answer_and_record(self, valid_journal: Journal, test_journal: Journal) -> None:
        """Both are answered before either is judged, so that a stop between them does not repeat the warnings."""
        test = self._splits.test if self.figures and self._config.eval.answer_test else None
        most = DEBUG_ROWS if self._config.debug else None
        if self._valid:
            self._answer(self._valid, valid_journal, "validation prompts")
        if test:
            room = room_for_references(self._config, self._model, itertools.islice(test, most))
            rows = enumerate(itertools.islice(test, most))
            tested = answer_rows(self._job, self._model, rows, test_journal, what="test prompts", max_new_tokens=room)
            warn_of_long_prompts(self._job, self._model, tested, "test prompts")
        if ranks.own() != 0:
            return
        seen = self._splits.seen_in_training
        if self._valid:
            self._judge.record(
                "valid",
                valid_journal.predictions(self._valid),
                file="valid_predictions.jsonl" if test else "predictions.jsonl",
                available=sum(1 for _ in self._splits.valid),
                seen_in_training=seen.get("valid", 0),
                before=self._before,
            )
        if test:
            predictions = test_journal.predictions(enumerate(itertools.islice(test, most)))
            self._judge.record(
                "test",
                predictions,
                file="predictions.jsonl",
                available=tested.answered,
                seen_in_training=seen.get("test", 0),
            )

    def _answer(self, rows: Sequence[Row], journal: Journal, what: str) -> Progress:
        return answer_rows(self._job, self._model, rows, journal, what=what, max_new_tokens=self._room(rows))

    def _room(self, rows: Sequence[Row]) -> int:
        return room_for_references(self._config, self._model, (example for _, example in rows))

    def _give_up(self, error: CannotAnswer) -> None:
        """A trained model is not to be lost over its examination."""
        self._job.warn(f"The run is judged by its loss alone. {error}", answers="impossible")
        self._valid, self.figures = [], {}


def validation_rows(job: Job, model: Model, splits: Splits, fewest: int = 0) -> list[Row]:
    """By a hash of the prompt: fair to a sorted file, alike for every seed, and fewer are always among more.

    The first model to ask decides how many, so that all of a run's models answer the same.
    """
    config, rows = job.config, [(row, example) for row, example in enumerate(splits.valid) if example.references()]
    if config.eval.examples == 0:
        return []
    if model.labels and not config.debug:  # all, or these figures would differ from the validation's own
        return rows
    answerer = Answerer(model, config.data.max_length, Decoding(1))
    most = DEBUG_ROWS if config.debug else config.eval.examples or _COUNTS[-1]
    drawn = heapq.nsmallest(most, rows, key=lambda row: hashlib.sha256(row[1].question().encode()).digest())
    drawn = [row for row in drawn if answerer.prompt(*row).fits]
    followed, family = config.train.followed_figure, model.network.family
    are_followed = followed in answer_figures(config, family, splits.references)
    if drawn and not (config.eval.examples or are_followed):
        count = ranks.from_first(
            lambda: job.recall("examples") or max(_affordable(config, answerer, splits.train_count, drawn), fewest)
        )
        job.remember("examples", count)
        drawn = drawn[:count]
    return sorted(drawn, key=lambda row: row[0])


def _affordable(config: Config, answerer: Answerer, examples: int, rows: Sequence[Row]) -> int:
    """Modelled, and not timed, so that the same command answers the same prompts however busy its node is."""
    device, tokenizer = answerer.network.device.type, answerer.model.tokenizer
    prompt = statistics.fmean(len(answerer.prompt(*row).tokens) for row in rows)
    answer = statistics.fmean(count_tokens(tokenizer, e.references()[0]) + 1 for _, e in rows)
    schedule = plan_schedule(config.train, max(examples, 1))
    trained = schedule.epochs * examples * min(prompt + answer, config.data.max_length)
    training = _STARTING[device] + _TRAINED_TOKEN * (trained + schedule.total_steps * STEP_TOKENS[device])

    def cost(count: int) -> float:
        """An untrained model may never stop, and of the trained one's answers some may not."""
        room = room_for_references(config, answerer.model, (example for _, example in rows[:count]))
        batches = math.ceil(count / USEFUL_PROMPTS[device])
        return 2 * batches * room * STEP_TOKENS[device] + count * (2 * prompt + _WRITTEN_TOKEN * (room + answer))

    counts = [min(count, len(rows)) for count in _COUNTS]
    # On a GPU, more than the fewest are nearly free.
    budget = max(_SHARE_OF_TIME * training, 1.25 * cost(counts[0]))
    return max(count for count in counts if cost(count) <= budget)
