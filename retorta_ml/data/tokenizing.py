"""From examples to the tokens that a model reads and those that it must predict."""

import dataclasses
import hashlib
import json
import os.path
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from launcher.api import RequestError
from retorta_ml.data.examples import Example, Family, Message

IGNORED = -100
PROMPT_END = "\n"
_ANY_ANSWER = "Answer"
_TOKENS_TO_TURN_END = 3  # some templates put a space or a line break before the token that ends a turn

Span = tuple[int, int]


@dataclasses.dataclass(slots=True)
class Encoded:
    """For a causal model, `targets[i]` follows `inputs[i]`, or is IGNORED. For an encoder-decoder the targets
    are the answer, and for a classifier the one class."""

    inputs: NDArray[np.int32]
    targets: NDArray[np.int32]
    truncated: bool = False
    full_length: int = 0
    """Before truncation."""
    address: tuple[str, int] | None = dataclasses.field(default=None, init=False)
    """The key of the token cache that has it, and its index there. One that is generated or changed has none."""

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))

    def size(self, family: Family) -> int:
        """The tokens that pass through the model's layers."""
        return len(self.inputs) + (len(self.targets) if family == "seq2seq" else 0)

    def answer(self) -> list[int]:
        return self.targets[self.targets != IGNORED].tolist()  # type: ignore[no-any-return]


class Encoder:
    """`widths` counts each token as so many of another model's, which has room for `max_width` of them."""

    def __init__(
        self,
        tokenizer: Any,
        family: Family,
        max_length: int,
        labels: Sequence[str] | None = None,
        widths: NDArray[np.int64] | None = None,
        max_width: int | None = None,
    ) -> None:
        self.tokenizer, self.family, self.max_length = tokenizer, family, max_length
        self._classes = {label: index for index, label in enumerate(labels or ())}
        self._widths, self._max_width = widths, max_width
        self._has_template = tokenizer.chat_template is not None
        self._eos: int | None = tokenizer.eos_token_id
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self._special = {i for i, token in self._backend.get_added_tokens_decoder().items() if token.special}
        self._suffix_length = self._backend.encode("a").special_tokens_mask[::-1].index(0)

    def fingerprint(self) -> str:
        """Equal for two encoders only if they encode alike."""
        settings = [self.family, self.max_length, self._classes, self._eos, self._max_width]
        described = json.dumps([*settings, self.tokenizer.chat_template]) + self._backend.to_str()
        return hashlib.sha256(described.encode()).hexdigest()

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        if not examples:
            return []
        if self.family == "causal":
            texts, spans = zip(*map(self._render, examples), strict=True)
            encodings = self._backend.encode_batch(texts, add_special_tokens=not self._is_chat(examples[0]))
            return list(map(self._mark_answers, encodings, texts, spans))
        if self.family == "seq2seq":
            sources, answers = (self._ids(list(side)) for side in zip(*map(as_pair, examples), strict=True))
            return list(map(self._pair, sources, map(self._with_eos, answers)))
        sources = self._ids([example.text or "" for example in examples])
        return [self._pair(ids, [self._class_of(e)]) for ids, e in zip(sources, examples, strict=True)]

    def encode_prompt(self, example: Example) -> tuple[list[int], bool]:
        """The tokens that precede the last answer in training, and whether they were cut. Plain text is continued."""
        if self.family != "causal":
            encoded = self._pair(self._ids([example.question()])[0], [])
            return encoded.inputs.tolist(), encoded.truncated
        if example.text is not None:
            ids = self._backend.encode(example.text).ids
            return ids[: len(ids) - self._suffix_length], False
        # An answer's first token may take in the prompt's last space, so some answer must follow: not the true one.
        answered = Example(example.prompt, _ANY_ANSWER)
        if example.messages:
            answered = Example(messages=[*example.conversation()[0], Message(role="assistant", content=_ANY_ANSWER)])
        text, spans = self._render(answered)
        encoding = self._backend.encode(text, add_special_tokens=not self._is_chat(example))
        return encoding.ids[: _first_token_from(encoding, spans[-1][0])], False

    def end_of_turn(self) -> int | None:
        """The last token that a causal model learns of an answer."""
        if self.family != "causal" or not self._has_template:
            return self._eos
        text, spans = self._render(Example(prompt="?", response="!"))
        encoding = self._backend.encode(text, add_special_tokens=False)
        labels = self._label_answers(encoding, text, spans)[1]
        return labels[-1] if labels and labels[-1] in self._special else self._eos

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts)]

    def _with_eos(self, ids: list[int]) -> list[int]:
        return ids if self._eos is None or ids[-1:] == [self._eos] else [*ids, self._eos]

    def _class_of(self, example: Example) -> int:
        if example.label not in self._classes:
            known = ", ".join(list(self._classes)[:20])
            raise RequestError(f"The label {example.label!r} is not among the classes ({known}): mend its rows.")
        return self._classes[example.label]

    def _pair(self, inputs: list[int], targets: list[int]) -> Encoded:
        length = max(len(inputs), len(targets))
        if len(inputs) > self.max_length:  # an encoder expects its closing tokens whatever is cut
            closing = inputs[len(inputs) - self._suffix_length :]
            inputs = inputs[: self.max_length - len(closing)] + closing
        kept = np.array(inputs, np.int32), np.array(targets[: self.max_length], np.int32)
        return Encoded(*kept, truncated=length > self.max_length, full_length=length)

    def _is_chat(self, example: Example) -> bool:
        return example.text is None and self._has_template

    def _render(self, example: Example) -> tuple[str, list[Span]]:
        """The text that a causal model reads, and where in it the answers are."""
        if example.text is not None:
            return example.text, [(0, len(example.text))]
        prompt, response = example.prompt or "", example.response or ""
        if self._is_chat(example):
            pair = [Message(role="user", content=prompt), Message(role="assistant", content=response)]
            return self._render_chat(example.messages or pair)
        if example.messages is not None:
            raise RequestError("Chat messages need a model with a chat template: choose an instruct model.")
        text = prompt + PROMPT_END + response
        return text, [(len(text) - len(response), len(text))]

    def _render_chat(self, messages: list[Message]) -> tuple[str, list[Span]]:
        def render(turns: list[Message], *, prompting: bool) -> str:
            try:
                return str(self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=prompting))
            except jinja2.TemplateError as error:
                raise RequestError(f"The model's chat template refuses a row ({error}): mend it.") from None

        text, spans = render(messages, prompting=False), []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or not index:
                continue
            start = len(os.path.commonprefix([render(messages[:index], prompting=True), text]))  # noqa: RUF071
            # A template may trim an answer, or drop the reasoning that opens it, but keeps its last line.
            answer = message["content"].strip()
            for kept in (answer, answer.rpartition("\n")[2]):
                if (found := text.find(kept, start)) >= 0:
                    spans.append((start, found + len(kept)))
                    break
        return text, spans

    def _label_answers(self, encoding: Encoding, text: str, spans: list[Span]) -> tuple[list[int], list[int]]:
        """By characters: a prompt's tokens need not be a prefix of those of prompt and answer together."""
        ids: list[int] = encoding.ids
        labels: list[int] = []
        for start, end in spans:
            first = _first_token_from(encoding, start) if start else 0
            last = _first_token_from(encoding, end) if end < len(text) else len(ids)
            # The token that ends the turn is learned too, or the model would never stop.
            following = range(last, min(last + _TOKENS_TO_TURN_END, len(ids)))
            closing = next((token for token in following if ids[token] in self._special), None) if following else None
            if closing is not None:
                last = closing + 1
            elif end == spans[-1][1]:
                ids = self._with_eos(ids)
                last = len(ids)
            labels += [IGNORED] * (first - len(labels)) + ids[max(first, len(labels)) : last]
        return ids, labels

    def _mark_answers(self, encoding: Encoding, text: str, spans: list[Span]) -> Encoded:
        ids, labels = self._label_answers(encoding, text, spans)
        room = min(self.max_length, len(labels))
        if self._widths is not None and self._max_width:
            room = int(np.searchsorted(self._widths[ids[:room]].cumsum(), self._max_width, side="right"))
        inputs, targets = np.array(ids[: max(room - 1, 0)], np.int32), np.array(labels[1:room], np.int32)
        return Encoded(inputs, targets, len(labels) > room, len(labels))


def _first_token_from(encoding: Encoding, position: int) -> int:
    """The token with the character at `position`, or else the next: offsets may leave out spaces."""
    if (token := encoding.char_to_token(position)) is not None:
        return int(token)
    return next((token for token, (_, end) in enumerate(encoding.offsets) if end > position), len(encoding))


def as_pair(example: Example) -> tuple[str, str]:
    """From plain text, an encoder-decoder learns to write the second half given the first."""
    if example.text is None:
        return example.prompt or "", example.response or ""
    middle = len(example.text) // 2
    cut = space if (space := example.text.rfind(" ", 0, middle + 1)) > 0 else middle
    return example.text[:cut], example.text[cut:].lstrip()
