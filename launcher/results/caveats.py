"""What makes the figures of runs incomparable, or better than their models are."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from launcher.config.overrides import format_setting
from launcher.results.figures import SPLITS, Figure, is_loss, split_of
from launcher.results.history import History
from launcher.results.settings import only_differing

_READING_KEYS = ("prompt", "response", "context", "text", "label", "messages", "normalize", "system", "chosen")
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")
_MOST_NAMES = 6


@dataclasses.dataclass(frozen=True)
class Caveat:
    text: str
    runs: Sequence[History]


@dataclasses.dataclass(frozen=True)
class _HeldOut:
    """The examples that a run was judged on."""

    settings: tuple[tuple[str, str], ...]
    """What decided them, by config key."""
    digest: str | None = None
    rows: int = 0
    available: int = 0


def other_data(histories: Sequence[History], by: str | None) -> list[list[str]]:
    """For each run, the keys by which its held-out examples differ from those of most of the runs."""
    held_out = [_held_out(history, by) for history in histories]
    if not (counts := Counter(filter(None, held_out))):
        return [[] for _ in histories]
    alike = {one: [own for own in counts if not _differences(own, one)] for one in counts}
    most = max(alike.values(), key=lambda group: sum(counts[own] for own in group))
    # A small sample passes for a part of any larger one, so it cannot tell those apart.
    usual = max(most, key=lambda own: (own.rows, counts[own]))
    return [_differences(own, usual) if own else [] for own in held_out]


def of_other_data(histories: Sequence[History], differences: Sequence[Sequence[str]]) -> Iterator[Caveat]:
    flagged = ((", ".join(keys), history) for history, keys in zip(histories, differences, strict=True) if keys)
    for keys, runs in _gather(flagged):
        fix = ": give all the runs one data.valid" if "seed" in keys else ""
        yield Caveat(f"* Evaluated on other data, through {keys}, so not comparable ({name_runs(runs)}){fix}.", runs)


def of_answers(histories: Sequence[History], by: Figure | None) -> Iterator[Caveat]:
    if by:
        yield from _lacking(histories, by)
        yield from _answered_otherwise([h for h in histories if by.name in h.qualities], split_of(by.name))
    findings = ((" ".join(finding for finding, _ in _warnings(history)), history) for history in histories)
    for text, runs in _gather(pair for pair in findings if pair[0]):
        yield Caveat(f"{name_runs(runs)}: {text}", runs)


def warnings_of(history: History) -> list[str]:
    """What a reader of the figures of its answers must know. Advice that holds for both splits is given once."""
    by_advice: dict[str, list[str]] = {}
    for finding, advice in _warnings(history):
        by_advice.setdefault(advice, []).append(finding)
    return [" ".join([*findings, advice]).strip() for advice, findings in by_advice.items()]


def name_runs(histories: Sequence[History]) -> str:
    names = [history.name for history in histories]
    if len(names) > _MOST_NAMES:
        return f"{', '.join(names[: _MOST_NAMES - 1])} and {len(names) - _MOST_NAMES + 1} more"
    return ", ".join(names)


def _warnings(history: History) -> Iterator[tuple[str, str]]:
    """Each as its first sentence, which says what is wrong, and the rest."""
    for split, own in history.evaluations.items():
        if seen := own.seen_in_training:
            rows = f"{seen:,} of the {own.available:,} {SPLITS[split]} rows"
            finding = f"{rows} also occur{'s' * (seen == 1)} in the training data."
            yield finding, "A model may have learnt such rows by heart, which makes its figures too good."
    changed_inputs = (str(event.get("message")) for event in history.all("warning") if "inputs" in event)
    for message in (*history.answer_warnings, *changed_inputs):
        finding, *advice = _SENTENCE_END.split(message, maxsplit=1)
        yield finding, "".join(advice)


def _lacking(histories: Sequence[History], by: Figure) -> Iterator[Caveat]:
    completed = [history for history in histories if history.status.state == "completed"]
    answered = [history for history in completed if history.qualities]
    fix = "`retorta job=evaluate job.model=run:NAME data.test=FILE` judges the answers of any run"
    if lacking := [history for history in completed if by.name not in history.figures]:
        is_unjudged = any(split_of(by.name) not in history.evaluations for history in lacking)
        advice = f" {fix}." if is_unjudged and any(by.name in history.qualities for history in answered) else ""
        yield Caveat(f"Not ranked, for lack of {by.name}: {name_runs(lacking)}.{advice}", lacking)
    silent = [history for history in completed if by.name in history.figures and not history.qualities]
    if answered and silent and is_loss(by.name):
        text = f"A loss can mislead, and the answers of {name_runs(silent)} were not judged. {fix}."
        yield Caveat(text, silent)


def _answered_otherwise(histories: Sequence[History], split: str) -> Iterator[Caveat]:
    evaluations = [history.evaluations[split] for history in histories]
    sizes = {own.rows for own in evaluations}
    if len(sizes) > 1 and len({own.available for own in evaluations}) == 1:
        yield Caveat(
            f"The runs answered from {min(sizes):,} to {max(sizes):,} of the {SPLITS[split]} rows, so their figures "
            "are of different samples: give them all one eval.examples.",
            histories,
        )
    generating = [history for history in histories if not history.evaluations[split].classes]
    ways = [{k: v for k, v in history.settings.items() if k.startswith("generate.")} for history in generating]
    if keys := dict.fromkeys(key for own in only_differing(ways) for key in own):
        yield Caveat(f"The runs answered with different {', '.join(keys)}, which also moves the figures.", generating)


def _gather(pairs: Iterable[tuple[str, History]]) -> Iterable[tuple[str, list[History]]]:
    gathered: dict[str, list[History]] = {}
    for text, history in pairs:
        gathered.setdefault(text, []).append(history)
    return gathered.items()


def _differences(own: _HeldOut, usual: _HeldOut) -> list[str]:
    if own.digest and own.digest == usual.digest:
        return []
    ours, theirs = dict(own.settings), dict(usual.settings)
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    if own.digest and usual.digest:  # answers are judged against whole references
        keys = [key for key in keys if key != "data.max_length"]
    sources = [key for key in keys if key in ("data.valid", "data.test")] or [k for k in keys if k == "data.train"]
    # Of the same split, a smaller sample is a part of a larger one.
    is_other_sample = own.digest and usual.digest and (own.rows == usual.rows or own.available != usual.available)
    return sources or keys or (["the prompts or references"] if is_other_sample else [])


def _held_out(history: History, by: str | None) -> _HeldOut | None:
    """None if it has not been judged."""
    split = split_of(by)
    if not any(name.startswith(f"{split}_") for name in history.figures):
        return None
    settings, inputs, tokens = history.settings, history.inputs, history.last("tokens", split=split)
    source = f"data.{split}" if settings.get(f"data.{split}") else "data.train"
    found: dict[str, Any] = {source: inputs.get(source, settings.get(source)), "debug": settings["debug"]}
    found |= {f"data.{key}": settings.get(f"data.{key}") for key in _READING_KEYS}
    if source == "data.train" and tokens:
        found |= {
            "seed": settings["seed"],
            "the number held out": tokens.get("rows", tokens["examples"] + tokens["dropped"]),
        }
    if tokens.get("truncated") or tokens.get("dropped"):
        found["data.max_length"] = settings["data.max_length"]
    answers = history.evaluations[split] if by in history.qualities else None
    deciding = tuple((key, format_setting(value)) for key, value in found.items())
    return _HeldOut(deciding, answers.digest, answers.rows, answers.available) if answers else _HeldOut(deciding)
