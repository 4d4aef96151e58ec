"""From examples to the tokens that a model reads and those that it must predict."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.api import RequestError
from retorta_ml.data.examples import Example, Family
from retorta_ml.data.templates import ChatTemplate, Exchange, turns_of
from retorta_ml.data.token_ids import TokenIds, decode_all

IGNORED = -100
PROMPT_END = "\n"


@dataclasses.dataclass(slots=True)
class Encoded:
    """For a causal model, `targets[i]` follows `inputs[i]`, or is IGNORED. For an encoder-decoder the targets
    are the answer. For a classifier they are the class, or a 0 or 1 for each class, or a score's bits."""

    inputs: NDArray[np.int32]
    targets: NDArray[np.int32]
    lost: int = 0
    """The tokens that were cut from it."""
    full_length: int = 0
    """Before it was cut or split."""
    turns: tuple[int, ...] = ()
    """Of a conversation, those that it trains."""
    address: tuple[str, int] | None = dataclasses.field(default=None, init=False)
    """The key of the token cache that has it, and its index there. One that is generated or changed has none."""

    @property
    def truncated(self) -> bool:
        return self.lost > 0

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))

    def size(self, family: Family) -> int:
        """The tokens that pass through the model's layers."""
        return len(self.inputs) + (len(self.targets) if family == "seq2seq" else 0)

    def answer(self) -> list[int]:
        return self.targets[self.targets != IGNORED].tolist()  # type: ignore[no-any-return]


class Encoder:
    """`long` is as `data.long`. `widths` counts each token as so many of another model's, which reads `max_width`."""

    def __init__(
        self,
        tokenizer: Any,
        family: Family,
        max_length: int,
        labels: Sequence[str] | None = None,
        widths: NDArray[np.int64] | None = None,
        max_width: int | None = None,
        *,
        long: str = "truncate",
    ) -> None:
        self.tokenizer, self.family, self.max_length, self.long = tokenizer, family, max_length, long
        self._classes = {label: index for index, label in enumerate(labels or ())}
        self._widths, self._max_width = widths, max_width
        self._eos: int | None = tokenizer.eos_token_id
        self._ids = TokenIds(tokenizer)
        self.answer_ids = TokenIds(tokenizer, of_answers=True) if family == "seq2seq" else self._ids
        self._source = tokenizer.chat_template if family == "causal" else None

    def fingerprint(self) -> str:
        """Equal for two encoders only if they encode alike."""
        settings = [self.family, self.max_length, self.long, self._classes, self._eos, self._max_width]
        around = self.answer_ids.opening, self.answer_ids.closing
        described = json.dumps([*settings, *around, self._source, self.tokenizer.special_tokens_map])
        return hashlib.sha256((described + self._ids.describe()).encode()).hexdigest()

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        return list(itertools.chain.from_iterable(self.encode_rows(examples)))

    def encode_rows(self, examples: Sequence[Example]) -> list[list[Encoded]]:
        """One or more for each: long text has windows, and a conversation may need one for each answer.

        One that is dropped is there too, with no targets.
        """
        examples = list(map(self._readable, examples))
        if self.family == "classifier":
            texts = self._ids.whole([example.text or "" for example in examples])
            return [[self._classified(ids, example)] for ids, example in zip(texts, examples, strict=True)]
        if self.family == "seq2seq":
            pairs = list(map(as_pair, examples))
            sources = self._ids.whole([source for source, _ in pairs])
            answers = map(self._with_eos, self.answer_ids.whole([answer for _, answer in pairs]))
            return list(map(self._translated, examples, sources, answers))
        plain = iter(self._ids.whole([example.text for example in examples if example.text is not None]))
        answered = self._conversations([example for example in examples if example.text is None])
        return [next(answered) if example.text is None else self._windows(next(plain)) for example in examples]

    def encode_prompt(self, example: Example) -> tuple[list[int], bool]:
        """The tokens that precede the last answer in training, and whether they were cut. Plain text is continued."""
        example = self._readable(example)
        if self.family != "causal":
            (ids,) = self._ids.whole([example.question()])
            return self._cut_source(ids), len(ids) > self.max_length
        if example.text is not None or not self._source:
            return self._ids.opened(
                self._ids.bare([example.question() + PROMPT_END * (example.text is None)])[0]
            ), False
        turns = example.conversation()[0] or turns_of(example)[:1]
        return self._ids.bare([self._template.asked(turns, example.tools)])[0], False

    def end_of_turn(self) -> int | None:
        """The last token that a causal model learns of an answer."""
        end = self._source and self._template.end_of_turn
        return self.tokenizer.convert_tokens_to_ids(end) if end else self._eos

    def template_tokens(self) -> list[int]:
        """The tokens of their own that the template puts around a question and its answer."""
        if not self._source:
            return []
        (exchange,) = self._template.exchanges(turns_of(Example("?", "!")), None)
        return sorted(set(self._ids.bare([exchange.asked + exchange.answer])[0]) & self._added.keys())

    def parts(self, example: Example, pieces: Sequence[Encoded]) -> list[Example]:
        """For each of an example's pieces, an example that another tokenizer can read in its place."""
        if len(pieces) == 1:
            return [example]
        if example.messages:
            return [example.with_answers(piece.turns) for piece in pieces]
        read, written = (decode_all(self.tokenizer, rows) for rows in zip(*map(_both_sides, pieces), strict=True))
        return list(map(Example, read, written)) if self.family == "seq2seq" else [Example(text=t) for t in written]

    @functools.cached_property
    def _added(self) -> dict[int, Any]:
        return {index: token for index, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()}

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        added = self._added.values()
        ends = [token.content for token in added if token.special], [token.content for token in added]
        return ChatTemplate(self._source or "", self.tokenizer.special_tokens_map, ends)

    def _readable(self, example: Example) -> Example:
        if self._source or not example.messages:
            return example
        if example.uses_tools():
            raise RequestError("Tools need a chat template: choose an instruct model, or set data.chat_template.")
        return example.without_turns()

    def _with_eos(self, ids: list[int]) -> list[int]:
        """mBART's language code follows its EOS."""
        has_eos = self._eos is None or self._eos in ids[-max(len(self.answer_ids.closing), 1) :]
        return ids if has_eos or self._eos is None else [*ids, self._eos]

    def _classified(self, ids: list[int], example: Example) -> Encoded:
        if example.score is not None:
            targets = np.array([example.score], np.float32).view(np.int32)
        elif example.labels is not None:
            targets = np.zeros(len(self._classes), np.int32)
            targets[list(map(self._class_of, example.labels))] = 1
        else:
            targets = np.array([self._class_of(example.label)], np.int32)
        lost = max(len(ids) - self.max_length, 0)
        return self._unless_dropped(Encoded(np.array(self._cut_source(ids), np.int32), targets, lost, len(ids)))

    def _class_of(self, label: str | None) -> int:
        if label not in self._classes:
            known = ", ".join(list(self._classes)[:20])
            raise RequestError(f"The label {label!r} is not among the classes ({known}): mend its rows.")
        return self._classes[label]

    def _cut_source(self, ids: list[int]) -> list[int]:
        """An encoder expects its closing tokens whatever is cut."""
        closing = self._ids.closing
        return ids if len(ids) <= self.max_length else ids[: self.max_length - len(closing)] + closing

    def _translated(self, example: Example, source: list[int], answer: list[int]) -> list[Encoded]:
        length, most = max(len(source), len(answer)), self.max_length
        if length > most and example.text is not None and self._splits:
            return list(self._halved_windows(example.text))
        kept = np.array(self._cut_source(source), np.int32), np.array(answer[:most], np.int32)
        return [self._unless_dropped(Encoded(*kept, len(source) + len(answer) - sum(map(len, kept)), length))]

    def _halved_windows(self, text: str) -> Iterator[Encoded]:
        (ids,), source, answer = self._ids.bare([text]), self._ids, self.answer_ids
        room = max(self.max_length - len(source.opening) - max(len(source.closing), len(answer.closing), 1), 1)
        for window in np.array_split(np.array(ids), -(-len(ids) // (2 * room))):
            first, second = (half.tolist() for half in np.array_split(window, 2))
            sides = source.closed(source.opened(first)), self._with_eos(answer.closed(answer.opened(second)))
            yield Encoded(np.array(sides[0], np.int32), np.array(sides[1], np.int32), 0, len(ids))

    @property
    def _splits(self) -> bool:
        return self.long in ("auto", "split")

    def _windows(self, ids: list[int]) -> list[Encoded]:
        """Each token is predicted once. A later window reads the BOS and the token before it, untrained."""
        ids = self._with_eos(ids)
        if not self._splits or self._room(ids) == len(ids):
            return [self._fitted(ids, ids)]
        windows, start, read = [], 1, ids[:1]
        while start < len(ids):
            new = ids[start : start + self.max_length]
            new = new[: max(self._room(read + new) - len(read), 1)]
            targets = np.array([IGNORED] * (len(read) - 1) + new, np.int32)
            windows.append(Encoded(np.array(read + new[:-1], np.int32), targets, 0, len(ids)))
            start, read = start + len(new), self._ids.opening + new[-1:]
        return windows

    def _conversations(self, examples: Sequence[Example]) -> Iterator[list[Encoded]]:
        """Answers share an example as long as each one's prompt begins with all that came before."""
        rows = list(map(self._exchanges, examples))
        exchanges = list(itertools.chain.from_iterable(rows))
        # The end of a prompt is enough to show how its answer begins.
        end = self._template.opening if self._source and exchanges else PROMPT_END
        contexts = [end if end and each.asked.endswith(end) else each.asked for each in exchanges]
        prompts = iter(self._ids.bare([each.asked for each in exchanges]))
        answers = iter(self._ids.following(contexts, [each.answer for each in exchanges]))
        for row in rows:
            pieces: list[tuple[list[int], list[int], tuple[int, ...]]] = []
            for exchange in row:
                prompt, answer = next(prompts), self._ended(next(answers))
                prompt = prompt if self._source else self._ids.opened(prompt)
                goes_on = pieces and prompt[: len(pieces[-1][0])] == pieces[-1][0]
                _, labels, turns = pieces.pop() if goes_on else ([], [], ())
                labels = labels + [IGNORED] * (len(prompt) - len(labels)) + answer
                pieces.append((prompt + answer, labels, (*turns, exchange.turn)))
            yield [self._fitted(*piece) for piece in pieces or [([], [], ())]]

    def _exchanges(self, example: Example) -> list[Exchange]:
        if self._source:
            return self._template.exchanges(turns_of(example), example.tools)
        return [Exchange(1, (example.prompt or "") + PROMPT_END, example.response or "")]

    def _ended(self, answer: list[int]) -> list[int]:
        """The token that ends the turn is learned too, or the model would never stop."""
        if not self._source:
            return self._with_eos(self._ids.closed(answer))
        last = self._added.get(answer[-1]) if answer else None
        has_end = last and self._template.end_of_turn and (last.special or last.content == self._template.end_of_turn)
        return answer if has_end else self._with_eos(answer)

    def _room(self, ids: list[int]) -> int:
        """How many of them fit."""
        if self._widths is None or not self._max_width:
            return min(self.max_length, len(ids))
        return int(np.searchsorted(self._widths[ids[: self.max_length]].cumsum(), self._max_width, side="right"))

    def _fitted(self, ids: list[int], labels: list[int], turns: tuple[int, ...] = ()) -> Encoded:
        room = self._room(ids)
        inputs, targets = np.array(ids[: max(room - 1, 0)], np.int32), np.array(labels[1:room], np.int32)
        return self._unless_dropped(Encoded(inputs, targets, len(ids) - room, len(ids), turns))

    def _unless_dropped(self, encoded: Encoded) -> Encoded:
        if not encoded.lost or (self.long != "drop" and encoded.target_count):
            return encoded
        nothing, lost = np.empty(0, np.int32), encoded.lost + encoded.size(self.family) + (self.family == "causal")
        return Encoded(nothing, nothing, lost, encoded.full_length, encoded.turns)


def _both_sides(piece: Encoded) -> tuple[list[int], list[int]]:
    return piece.inputs.tolist(), piece.answer()


def as_pair(example: Example) -> tuple[str, str]:
    """From plain text, an encoder-decoder learns to write the second half given the first."""
    if example.text is None:
        return example.prompt or "", example.response or ""
    middle = len(example.text) // 2
    cut = space if (space := example.text.rfind(" ", 0, middle + 1)) > 0 else middle
    return example.text[:cut], example.text[cut:].lstrip()
