"""What a run is told of its training, beyond what the loop itself records."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from launcher.api import Config, Job
from retorta_ml.context import Reporter
from retorta_ml.data.examples import Example, Family
from retorta_ml.data.tokenizing import as_pair
from retorta_ml.distributed import ranks
from retorta_ml.evaluation.faults import FAULTS
from retorta_ml.evaluation.intervals import wilson
from retorta_ml.evaluation.metrics import LABELS, SHARES
from retorta_ml.export.origin import read_origin
from retorta_ml.generation.choosing import Decoding
from retorta_ml.tasks.preference import Preference
from retorta_ml.tasks.supervised import TokenTask
from retorta_ml.tasks.task import Better

_SAMPLE_END = 900  # characters that an event keeps of each end of a text
_NEW_TOKENS, _DEBUG_NEW_TOKENS = 48, 8
_MOST_SHOWN = 2000  # characters, of a text that may be a book
_LABELS = {"loss": "Validation loss", "perplexity": None, "kl": None, "micro_f1": "Micro F1"}
_SHARES = {*SHARES, "agreement", "micro_f1", "preference_accuracy", "chosen_likelier"}


class Preliminary:
    """Reports a training that comes before the job's main one, without mixing their curves or decisions."""

    def __init__(self, job: Job, name: str) -> None:
        self._job, self._name = job, name
        self.alive, self.log, self.warn, self.progress = job.alive, job.log, job.warn, job.progress

    @property
    def stop_requested(self) -> bool:
        return self._job.stop_requested

    def event(self, event: str, message: str | None = None, /, **details: Any) -> None:
        if event == "checkpoint":  # which recovery counts as progress, though not in the main training's steps
            self._job.event(event, f"{self._name}: {message}", **details | {"step": None})
        else:
            self._job.event(f"{self._name}_{event}", message, **details)

    def report(self, **metrics: Any) -> None:
        self._job.report(**{f"{self._name}_{figure}": value for figure, value in metrics.items()})

    def remember(self, name: str, value: Any) -> None:
        self._job.remember(f"{self._name}-{name}", value)

    def recall(self, name: str) -> Any:
        return self._job.recall(f"{self._name}-{name}")


def describe_figures(
    job: Job, of_task: Mapping[str, Better], of_answers: Mapping[str, Better], splits: Sequence[str] = ("valid", "test")
) -> None:
    """Runs are ranked by the first that all of them have: the answers' quality, and only then a loss.

    Of losses, one per token would favour the vocabulary with the shortest tokens.
    """
    quality = {name: better for name, better in of_answers.items() if name not in FAULTS}
    others = {
        name: of_task[name] for name in sorted(of_task, key=lambda n: n != "bits_per_byte") if name not in quality
    }
    first = {name: others.pop(name) for name in ["preference_accuracy"] if name in others}
    for group in (first, quality, others, {name: better for name, better in of_answers.items() if name in FAULTS}):
        for split, (name, better) in itertools.product(splits, group.items()):
            label = (LABELS | _LABELS).get(name, name.replace("_", " ").capitalize())
            if name in FAULTS or (split == "test" and name != "loss" and name not in first | quality):
                label = None
            elif split == "test":
                label = "Test loss" if name == "loss" else f"{label}, test"
            job.describe_figure(f"{split}_{name}", better=better, label=label, is_share=name in _SHARES)


def report_preferences(job: Job, task: Preference) -> None:
    figures = read_origin(job.path).metrics if ranks.own() == 0 else {}
    for split in ("valid", "test"):
        if (share := figures.get(f"{split}_preference_accuracy")) is not None:
            pairs = len(task.data[split])
            found = wilson(share, pairs)
            message = f"{split}: the chosen answer is preferred in {share:.1%} of {pairs:,} pairs"
            job.event(
                "preferred", f"{message} ({found.low:.1%} to {found.high:.1%})", split=split, pairs=pairs, **vars(found)
            )
            if found.low <= 0.5 and split == "valid" and not job.config.debug:
                job.warn(
                    f"On {pairs:,} validation pairs, preferring the chosen answer in {share:.0%} may be chance: "
                    "add pairs, or raise train.lr or train.epochs."
                )


def show_samples(task: TokenTask, config: Config, reporter: Reporter, before: Mapping[str, str]) -> None:
    """A loss does not show what a model says: the first validation examples, as it and any teacher answer them.

    `before` has the untrained model's answers, by their questions.
    """
    encoder, decoding = task.encoder, Decoding(_DEBUG_NEW_TOKENS if config.debug else _NEW_TOKENS)
    try:
        usable = (example for example in task.splits.valid if encoder.encode([example])[-1].target_count)
        asked = [_as_question(example, encoder.family) for example in itertools.islice(usable, config.train.samples)]
        answers = task.answers([question for question, _ in asked], decoding) if asked else {}
        for index, (question, expected) in enumerate(asked):
            prompt, said = question.question(), {who: texts[index] for who, texts in answers.items()}
            if said["answer"] is not None:
                others = {"before training": before.get(prompt), "teacher": said.get("teacher_answer")}
                aside = "; ".join(f"{who}: {text[:100]!r}" for who, text in others.items() if text is not None)
                line = f"{prompt[-200:]!r} -> {said['answer']!r}" + f" ({aside})" * bool(aside)
                texts = {"prompt": prompt, "expected": expected, **said}
                reporter.event("sample", line, **{name: text and _shortened(text) for name, text in texts.items()})
    except Exception as error:  # a trained model is not to be lost over its illustrations
        reporter.warn(f"No sample answers could be generated: {error!r}")


def _shortened(text: str) -> str:
    return text if len(text) <= 2 * _SAMPLE_END else f"{text[:_SAMPLE_END]} … {text[-_SAMPLE_END:]}"


def _as_question(example: Example, family: Family) -> tuple[Example, str]:
    """With its expected answer. Of plain text, a model is given the beginning."""
    if example.text is None or example.label is not None:
        return example, "".join(example.references()[:1])
    if family == "seq2seq":
        beginning, rest = as_pair(Example(text=example.text[: 2 * _MOST_SHOWN]))
        return Example(text=beginning), rest
    cut = max(example.text.find(" ", min(len(example.text) // 2, 200)), 1)
    return Example(text=example.text[:cut]), example.text[cut:][:_MOST_SHOWN]
