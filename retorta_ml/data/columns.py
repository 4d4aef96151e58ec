"""Choosing columns: those that the user named, and for the rest those with a usual name."""

import dataclasses
import difflib
import functools
import unicodedata
from collections.abc import Sequence

from launcher.api import Data, RequestError
from retorta_ml.data.examples import Shape

_INSTRUCTION = ("instruction", "instrucao")
_INPUT = ("input", "entrada")
_USUAL = {
    "prompt": (
        *("prompt", "question", "questions", "inputs", "query", "problem"),
        *("pergunta", "perguntas", "questao", *_INSTRUCTION, *_INPUT),
    ),
    "response": (
        *("response", "answer", "answers", "output", "target", "targets", "completion", "solution"),
        *("resposta", "respostas", "saida"),
    ),
    "text": ("text", "sentence", "texto", "frase"),
    "label": ("label", "class", "sentiment", "rotulo", "classe", "sentimento"),
    "messages": ("messages", "conversations", "conversation", "mensagens", "conversa"),
}
_ROLES: dict[Shape, tuple[str, ...]] = {
    "messages": ("messages",),
    "prompt": ("prompt", "response"),
    "text": ("text",),
    "label": ("text", "label"),
}


@dataclasses.dataclass(frozen=True)
class Columns:
    shape: Shape
    names: dict[str, str]  # by role
    context: tuple[str, ...] = ()
    input: str | None = None  # Alpaca's second half of the prompt, which many rows lack
    header: tuple[str, ...] = ()

    def used(self) -> list[str]:
        return [*self.names.values(), *self.context, *([self.input] if self.input else [])]

    def describe(self) -> str:
        names = dict(self.names)
        if self.input in self.header:
            names["prompt"] += f" + {self.input}"
        if self.context:
            names["context"] = " + ".join(self.context)
        chosen = ", ".join(f"{role}={name}" for role, name in names.items())
        unused = [name for name in self.header if name not in self.used()]
        return chosen + (f" (not used: {_listed(unused)})" if unused else "")

    def spelled_in(self, header: Sequence[str], file: object) -> "Columns":
        """The same choice in another file of the source."""
        names = {role: _find(name, header, f"data.{role}", file) for role, name in self.names.items()}
        context = tuple(_find(name, header, "data.context", file) for name in self.context)
        found = self.input and next((name for name in header if fold(name) == fold(self.input)), self.input)
        return Columns(self.shape, names, context, found, tuple(header))


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A name without its case, accents, spaces and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold())) or name.strip()


def count_known(data: Data, cells: Sequence[str]) -> int:
    known = {name for names in _USUAL.values() for name in names}
    known.update(fold(name) for name in (*_given(data).values(), *data.context))
    return sum(fold(cell) in known for cell in cells if len(cell) < 500)


def choose_columns(header: Sequence[str], data: Data, file: object) -> Columns:
    given = {role: _find(name, header, f"data.{role}", file) for role, name in _given(data).items()}
    context = tuple(_find(name, header, "data.context", file) for name in data.context)
    taken = [*given.values(), *context]
    if twice := next((name for name in taken if taken.count(name) > 1), None):
        raise RequestError(f"The column {twice} is named twice in the data. keys: give each its own column.")
    free = [name for name in header if name not in taken]
    usual = {role: [name for name in free if fold(name) in names] for role, names in _USUAL.items()}
    shape = _given_shape(list(given)) if given else _usual_shape(usual)
    if shape is None:
        raise RequestError(
            f"{file} has no column with a usual name (it has {_listed(header)}): name them with data.prompt "
            "and data.response, or data.text; if these are values, add a header row."
        )

    inputs = [name for name in free if fold(name) in _INPUT]
    if any(fold(name) in _INSTRUCTION for name in usual["prompt"]):
        usual["prompt"] = [name for name in usual["prompt"] if name not in inputs]
    if given:  # whoever names only the output means the one text-like column as the input
        usual["prompt"], usual["text"] = usual["prompt"] or usual["text"], usual["text"] or usual["prompt"]
    names = {role: given.get(role) or _only(usual[role], role, header, file) for role in _ROLES[shape]}
    input_name = None
    if fold(names.get("prompt", "")) in _INSTRUCTION:
        # In JSON the key may first appear beyond the rows that were sampled.
        input_name = next(iter(inputs), None if "input" in map(fold, header) else "input")
    return Columns(shape, names, context, input_name, tuple(header))


def _given(data: Data) -> dict[str, str]:
    return {role: name for role in _USUAL if (name := getattr(data, role))}


def _given_shape(roles: list[str]) -> Shape:
    for shape, needed in _ROLES.items():
        if set(roles) <= set(needed):
            return shape
    raise RequestError(
        f"{' and '.join(f'data.{role}' for role in roles)} do not go together: set prompt and response, "
        "or text, or text and label, or messages."
    )


def _usual_shape(usual: dict[str, list[str]]) -> Shape | None:
    if usual["messages"]:
        return "messages"
    if usual["text"] and usual["label"] and not (usual["prompt"] and usual["response"]):
        return "label"
    # Half a pair is asked about: falling back on a text column would train something else.
    if usual["prompt"] or usual["response"]:
        return "prompt"
    if usual["label"]:
        return "label"
    return "text" if usual["text"] else None


def _only(candidates: list[str], role: str, header: Sequence[str], file: object) -> str:
    if not candidates:
        raise RequestError(
            f"{file} has no column with a usual name for the {role}: set data.{role} to one of {_listed(header)}."
        )
    if len(set(candidates)) > 1:
        raise RequestError(
            f"{file} has several columns that could be the {role} ({_listed(candidates)}): choose one with data.{role}."
        )
    return _find(candidates[0], header, f"data.{role}", file)


def _find(name: str, header: Sequence[str], key: str, file: object) -> str:
    matches = [each for each in header if each == name] or [each for each in header if fold(each) == fold(name)]
    if len(matches) > 1:
        raise RequestError(f"{file} has {len(matches)} columns named {name}: rename all but one.")
    if not matches:
        by_fold = {fold(each): each for each in header}
        nearest = difflib.get_close_matches(fold(name), by_fold, n=1, cutoff=0.7)
        fix = f"did you mean {by_fold[nearest[0]]}?" if nearest else f"choose from {_listed(header)}."
        raise RequestError(f"{file} has no column {name} for {key}: {fix}")
    return matches[0]


def _listed(names: Sequence[str]) -> str:
    shown = [" ".join(name[:40].split()) for name in names[:12]]
    return ", ".join(shown) + (f" and {len(names) - 12} more" if names[12:] else "")
