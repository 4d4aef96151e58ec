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
_REFERENCE = ("reference", "references", "referencia", "referencias")  # beside an answer, these are its sources
_SEVERAL = ("answers", "respostas", *_REFERENCE)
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
    is_unlabeled: bool = False  # a response or a label is only a reference, which a row may lack
    is_predictions: bool = False  # a run's predictions.jsonl
    splits_lists: bool = False  # a list of texts is several right answers, and not one answer in JSON

    @property
    def may_hold_several(self) -> bool:
        return fold(self.names.get("response", "")) in _SEVERAL

    def goes_with(self, other: "Columns") -> bool:
        """A run's predictions hold a conversation of one turn as a prompt, so there the two shapes are one."""
        are_questions = {self.shape, other.shape} == {"prompt", "messages"}
        return self.shape == other.shape or (are_questions and (self.is_predictions or other.is_predictions))

    def used(self) -> list[str]:
        optional = ["messages", "finished", "references"] if self.is_predictions else filter(None, [self.input])
        return [*self.names.values(), *self.context, *optional]

    def describe(self) -> str:
        names = dict(self.names)
        if self.input in self.header:
            names["prompt"] += f" + {self.input}"
        if self.context:
            names["context"] = " + ".join(self.context)
        chosen = ", ".join(f"{role}={name}" for role, name in names.items())
        if self.is_predictions:
            return f"a run's predictions, {chosen}"
        unused = [name for name in self.header if name not in self.used()]
        return chosen + (f" (not used: {_listed(unused)})" if unused else "")

    def spelled_in(self, header: Sequence[str], file: object) -> "Columns":
        """The same choice in another file of the source."""
        names = {role: _find(name, header, f"data.{role}", file) for role, name in self.names.items()}
        context = tuple(_find(name, header, "data.context", file) for name in self.context)
        found = self.input and next((name for name in header if fold(name) == fold(self.input)), self.input)
        return dataclasses.replace(self, names=names, context=context, input=found, header=tuple(header))


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A name without its case, accents, spaces and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold())) or name.strip()


def count_known(data: Data, cells: Sequence[str]) -> int:
    known = {name for names in _USUAL.values() for name in names} | {"references"}
    known.update(fold(name) for name in (*_given(data).values(), *data.context))
    return sum(fold(cell) in known for cell in cells if len(cell) < 500)


def choose_columns(header: Sequence[str], data: Data, file: object, key: str = "data.train") -> Columns:
    if _holds_predictions(header, data):
        return _of_predictions(header, is_unlabeled=key == "data.unlabeled")
    columns = (_of_prompts if key == "data.unlabeled" else _of_examples)(header, data, file)
    # A training file's list of `answers` may be what the model should write, as it is under any other name.
    is_reference = "response" not in _given(data) and fold(columns.names.get("response", "")) in _REFERENCE
    return dataclasses.replace(columns, splits_lists=columns.may_hold_several and (key != "data.train" or is_reference))


def _of_examples(header: Sequence[str], data: Data, file: object) -> Columns:
    given, context, free = _named_and_free(_given(data), header, data, file)
    usual = _usual(free)
    shape = _given_shape(list(given)) if given else _usual_shape(usual)
    if shape is None:
        raise RequestError(
            f"{file} has no column with a usual name (it has {_listed(header)}): name them with data.prompt "
            "and data.response, or data.text; if these are values, add a header row."
        )
    usual["response"] = usual["response"] or [name for name in free if fold(name) in _REFERENCE]
    if given:  # whoever names only the output means the one text-like column as the input
        usual["prompt"], usual["text"] = usual["prompt"] or usual["text"], usual["text"] or usual["prompt"]
    names = {role: given.get(role) or _only(usual[role], role, header, file) for role in _ROLES[shape]}
    return Columns(shape, names, context, _input_after(names.get("prompt", ""), free, header), tuple(header))


def _of_prompts(header: Sequence[str], data: Data, file: object) -> Columns:
    """The keys may describe a training file too, with columns that this one does without."""
    if named := list(_given(data)):
        _given_shape(named)
    present = set(map(fold, header))
    is_bare = len(present - set(map(fold, data.context))) == 1
    wanted = {
        role: name
        for role, name in _given(data).items()
        if fold(name) in present or not (is_bare or role in ("response", "label"))
    }
    given, context, free = _named_and_free(wanted, header, data, file)
    usual = _usual(free)
    usual["response"] = usual["response"] or [name for name in free if fold(name) in _REFERENCE]
    found = usual | {role: [name] for role, name in given.items()}

    shape: Shape = "messages" if "messages" in given or (usual["messages"] and not given) else "prompt"
    is_text = "prompt" not in given and ("text" in given or _usual_shape(found) == "label")
    asking = found["messages"] if shape == "messages" else (is_text and found["text"]) or found["prompt"]
    if not asking and not (asking := found["text"]) and is_bare:
        asking = [_as_heading(name, file) for name in free if not any(name in names for names in found.values())]
    names: dict[str, str] = {shape: _only(asking, shape, header, file)}
    answer = "label" if "label" in given or (shape == "prompt" and not found["response"]) else "response"
    if found[answer]:
        names[answer] = _only(found[answer], answer, header, file)
    input_name = _input_after(names.get("prompt", ""), free, header)
    return Columns(shape, names, context, input_name, tuple(header), is_unlabeled=True)


def _as_heading(name: str, file: object) -> str:
    """Without a header, the first prompt would be lost as the column's name."""
    if len(name.split()) > 3 or name.endswith(("?", ".", "!", ":")) or name.startswith("#"):
        raise RequestError(
            f"{file} begins with {_listed([name])!r}, which looks like a prompt or a title, not a column's name: "
            "add the header `prompt` above the prompts, or name the column with data.prompt."
        )
    return name


def _holds_predictions(header: Sequence[str], data: Data) -> bool:
    if not {"prompt", "prediction"} <= set(header):
        return False
    if "row" in header:  # as a run wrote it; keys that name none of its columns are meant for the other files
        return not {data.response, data.label, data.text} & (set(header) - {"prompt", "prediction"})
    return (
        not _given(data) and not data.context and not any(_usual(header)[role] for role in _USUAL.keys() - {"prompt"})
    )


def _of_predictions(header: Sequence[str], *, is_unlabeled: bool) -> Columns:
    asked, answer = ("text", "label") if "probability" in header else ("prompt", "response")
    shape: Shape = "messages" if "messages" in header else "prompt"
    if is_unlabeled:
        names = {"prompt": "prompt"} | ({answer: "reference"} if "reference" in header else {})
    else:
        shape, names = "label" if answer == "label" else shape, {asked: "prompt", answer: "prediction"}
    return Columns(shape, names, header=tuple(header), is_unlabeled=is_unlabeled, is_predictions=True)


def _named_and_free(
    named: dict[str, str], header: Sequence[str], data: Data, file: object
) -> tuple[dict[str, str], tuple[str, ...], list[str]]:
    """As the file spells them: the named columns by role, those of the context, and the rest."""
    given = {role: _find(name, header, f"data.{role}", file) for role, name in named.items()}
    context = tuple(_find(name, header, "data.context", file) for name in data.context)
    taken = [*given.values(), *context]
    if twice := next((name for name in taken if taken.count(name) > 1), None):
        raise RequestError(f"The column {twice} is named twice in the data. keys: give each its own column.")
    return given, context, [name for name in header if name not in taken]


def _usual(free: Sequence[str]) -> dict[str, list[str]]:
    usual = {role: [name for name in free if fold(name) in names] for role, names in _USUAL.items()}
    if any(fold(name) in _INSTRUCTION for name in usual["prompt"]):
        usual["prompt"] = [name for name in usual["prompt"] if fold(name) not in _INPUT]
    return usual


def _input_after(prompt: str, free: Sequence[str], header: Sequence[str]) -> str | None:
    if fold(prompt) not in _INSTRUCTION:
        return None
    # In JSON the key may first appear beyond the rows that were sampled.
    return next((name for name in free if fold(name) in _INPUT), None if "input" in map(fold, header) else "input")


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
