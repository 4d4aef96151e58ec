"""Choosing columns: those that the user named, and for the rest those with a usual name."""

import dataclasses
import difflib
import functools
import re
import unicodedata
from collections.abc import Sequence

from launcher.api import Data, RequestError
from retorta_ml.data.examples import Shape

_INSTRUCTION = ("instruction", "instrucao")
_INPUT = ("input", "entrada")
_REFERENCE = ("reference", "references", "referencia", "referencias")  # beside an answer, these are its sources
_SEVERAL = ("answers", "respostas", *_REFERENCE)
_CHOSEN = re.compile(
    r"(chosen|preferred|accepted|better|good|winning)(response|answer|output|completion|messages|conversation|text)"
    r"|(response|answer|output|completion|text)(chosen|j)|chosen|preferred|accepted|(resposta)?(escolhid|preferid)[ao]"
    r"|melhorresposta|respostaboa"
)
_REJECTED = re.compile(
    r"(rejected|dispreferred|nonpreferred|worse|bad|losing)(response|answer|output|completion|messages|conversation|text)"
    r"|(response|answer|output|completion|text)(rejected|k)|rejected|reject|dispreferred|nonpreferred"
    r"|(resposta)?(rejeitad|preterid)[ao]|piorresposta|respostaruim"
)
_LABELS = ("labels", "rotulos", "classes")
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
class Verdict:
    """A column that marks each answer as good or bad."""

    column: str
    good: bool  # the mark of a row that is trained
    must_be_marked: bool


@dataclasses.dataclass(frozen=True)
class Columns:
    shape: Shape
    """A row of the shape `prompt` gives messages if it has a system turn, a history, reasoning or tools."""
    names: dict[str, str]  # by role
    context: tuple[str, ...] = ()
    input: str | None = None  # Alpaca's second half of the prompt, which many rows lack
    header: tuple[str, ...] = ()
    is_unlabeled: bool = False  # a response or a label is only a reference, which a row may lack
    is_predictions: bool = False  # a run's predictions.jsonl
    splits_lists: bool = False  # a list of texts is several right answers, and not one answer in JSON
    refuses_lists: bool = False  # nobody has said which of the two it is
    is_preference: bool = False  # the response is the chosen answer, and may hold the prompt too
    rejected: str | None = None
    sides: dict[str, str] = dataclasses.field(default_factory=dict)  # system, history, tools, reasoning, options
    system_text: str | None = None  # of every row
    finds_context: bool = False  # by its usual name, so a prompt may have it already
    verdicts: tuple[Verdict, ...] = ()
    grades: tuple[str, ...] = ()  # scores of the answers, which draw no line between good and bad
    media: dict[str, str] = dataclasses.field(default_factory=dict)  # the kind, by column; these must stay empty
    label_form: str = "one"

    @property
    def may_hold_several(self) -> bool:
        return fold(self.names.get("response", "")) in _SEVERAL

    def goes_with(self, other: "Columns") -> bool:
        """A prompt and its response are a conversation of one turn."""
        if self.shape == other.shape == "label":
            return (self.label_form == "one") == (other.label_form == "one")
        return self.shape == other.shape or {self.shape, other.shape} == {"prompt", "messages"}

    def mixes_with(self, other: "Columns") -> bool:
        """A model that writes can learn from plain text and from answers in one run."""
        return self.goes_with(other) or "label" not in (self.shape, other.shape)

    def used(self) -> list[str]:
        optional = ["messages", "tools", "finished", "references"] if self.is_predictions else [self.input]
        beside = [*self.sides.values(), *(verdict.column for verdict in self.verdicts), self.rejected]
        return [*self.names.values(), *self.context, *filter(None, [*optional, *beside])]

    def describe(self) -> str:
        answer = "chosen" if self.is_preference else "response"
        names = {answer if role == "response" else role: name for role, name in self.names.items()}
        if self.input in self.header:
            names["prompt"] += f" + {self.input}"
        names |= {"rejected": self.rejected or "", "context": " + ".join(self.context)} | self.sides
        names["good or bad"] = " + ".join(verdict.column for verdict in self.verdicts)
        if self.system_text:
            names["system"] = repr(listed([self.system_text]))
        chosen = ", ".join(f"{role}={name}" for role, name in names.items() if name)
        if self.is_predictions:
            return f"a run's predictions, {chosen}"
        unused = [name for name in self.header if name not in self.used()]
        return chosen + (f" (not used: {listed(unused)})" if unused else "")

    def remarks(self) -> list[str]:
        """What a user should know of how the rows are taken."""
        remarks = [
            f"Only the answers that {verdict.column} marks as good are used; "
            f"data.ignore={fold(verdict.column)} uses them all."
            for verdict in self.verdicts
        ]
        if self.rejected:
            chosen = self.names.get("response") or self.names["messages"]
            remarks.append(f"Of these preferences, job=dpo learns both answers, and any other job only {chosen}.")
        if self.grades:
            remarks.append(
                f"Every answer is used, however {listed(self.grades)} grades it: "
                "to leave out the poor ones, add a column is_good of true and false."
            )
        if self.label_form == "flags":
            remarks.append(f"{self.names['label']} has a 0 or 1 for each class, so the classes are numbered from 0.")
        return remarks


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A name without its case, accents, spaces and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold())) or name.strip()


def count_known(data: Data, cells: Sequence[str]) -> int:
    known = {name for names in _USUAL.values() for name in names} | {"references", *_LABELS}
    named = (*_given(data).values(), *data.context, data.chosen, data.rejected)
    known.update(fold(name) for name in named if name)
    names = [fold(cell) for cell in cells if len(cell) < 500]
    is_pair = any(map(_CHOSEN.fullmatch, names)) and any(map(_REJECTED.fullmatch, names))
    return sum(name in known or (is_pair and _is_of_pair(name)) for name in names)


def _is_of_pair(name: str) -> bool:
    return bool(_CHOSEN.fullmatch(name) or _REJECTED.fullmatch(name))


def usual_responses(names: Sequence[str]) -> list[str]:
    return _usual(names)["response"]


def choose_columns(header: Sequence[str], data: Data, file: object, key: str = "data.train") -> Columns:
    if _holds_predictions(header, data):
        return _of_predictions(header, is_unlabeled=key == "data.unlabeled")
    if key == "data.unlabeled":
        columns = _of_prompts(header, data, file)
    else:
        columns = _of_preferences(header, data, file) or _of_examples(header, data, file)
    # A training file's list of `answers` may be what the model should write, as it is under any other name.
    is_reference = "response" not in _given(data) and fold(columns.names.get("response", "")) in _REFERENCE
    return dataclasses.replace(columns, splits_lists=columns.may_hold_several and (key != "data.train" or is_reference))


def _of_preferences(header: Sequence[str], data: Data, file: object) -> Columns | None:
    named = _given(data) | {role: name for role in ("chosen", "rejected") if (name := getattr(data, role))}
    if clash := next((role for role in ("text", "label", *["response"] * bool(data.chosen)) if role in named), None):
        if data.chosen or data.rejected:
            key = "data.chosen" if data.chosen else "data.rejected"
            raise RequestError(f"{key} and data.{clash} do not go together: drop one of them.")
        return None
    given, context, free = _named_and_free(named, header, data, file)
    found = _usual(free) | {role: [name] for role, name in given.items()}
    chosen = found.get("chosen") or [name for name in free if _CHOSEN.fullmatch(fold(name))]
    rejected = found.get("rejected") or [name for name in free if _REJECTED.fullmatch(fold(name))]
    if "response" in given:
        if chosen and "rejected" not in given:  # the user wants neither of the two
            return None
        chosen = found["response"]
    is_asked = bool(found["prompt"] or found["messages"])
    is_pair = (rejected and (chosen or is_asked)) or data.chosen or data.rejected
    if not is_pair and (not (chosen and is_asked) or found["response"]):
        return None
    role: Shape = "messages" if found["messages"] and ("messages" in given or "prompt" not in given) else "prompt"
    names: dict[str, str] = {role: _only(found[role], role, header, file)} if is_asked else {}
    if not is_asked and found["text"]:
        names["prompt"] = _only(found["text"], "prompt", header, file)
    if chosen or role == "prompt":  # or else the conversation ends with the chosen answer
        names["response"] = _only(chosen or found["response"], "chosen", header, file)
    return Columns(
        role,
        names,
        context,
        _input_after(names.get("prompt", ""), free, header),
        tuple(header),
        is_preference=True,
        rejected=_only(rejected, "rejected", header, file) if rejected else None,
    )


def _of_examples(header: Sequence[str], data: Data, file: object) -> Columns:
    given, context, free = _named_and_free(_given(data), header, data, file)
    usual = _usual(free)
    shape = _given_shape(list(given)) if given else _usual_shape(usual)
    if list(given) == ["response"] and usual["messages"] and not (usual["prompt"] or usual["text"]):
        shape = "messages"
    if shape is None:
        raise RequestError(
            f"{file} has no column with a usual name (it has {listed(header)}): say which to use with data.prompt "
            "and data.response, or with data.text. If that line is already an example, add a header row."
        )
    usual["response"] = usual["response"] or [name for name in free if fold(name) in _REFERENCE]
    if given:  # whoever names only the output means the one text-like column as the input
        usual["prompt"], usual["text"] = usual["prompt"] or usual["text"], usual["text"] or usual["prompt"]
    names = {role: given.get(role) or _only(usual[role], role, header, file) for role in _ROLES[shape]}
    names |= given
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
            f"{file} begins with {listed([name])!r}, which looks like a prompt or a title, not a column's name: "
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
    given = {role: find_column(name, header, f"data.{role}", file) for role, name in named.items()}
    context = tuple(find_column(name, header, "data.context", file) for name in data.context)
    taken = [*given.values(), *context]
    if twice := next((name for name in taken if taken.count(name) > 1), None):
        raise RequestError(f"The column {twice} is named twice in the data. keys: give each its own column.")
    return given, context, [name for name in header if name not in taken]


def _usual(free: Sequence[str]) -> dict[str, list[str]]:
    usual = {role: [name for name in free if fold(name) in names] for role, names in _USUAL.items()}
    usual["label"] = usual["label"] or [name for name in free if fold(name) in _LABELS]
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
    if set(roles) == {"messages", "response"}:
        return "messages"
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
            f"{file} has no column with a usual name for the {role}: set data.{role} to one of {listed(header)}."
        )
    if len(set(candidates)) > 1:
        raise RequestError(
            f"{file} has several columns that could be the {role} ({listed(candidates)}): choose one with data.{role}."
        )
    return find_column(candidates[0], header, f"data.{role}", file)


def find_column(name: str, header: Sequence[str], key: str, file: object) -> str:
    matches = [each for each in header if each == name] or [each for each in header if fold(each) == fold(name)]
    if len(matches) > 1:
        raise RequestError(f"{file} has {len(matches)} columns named {name}: rename all but one.")
    if not matches:
        by_fold = {fold(each): each for each in header}
        nearest = difflib.get_close_matches(fold(name), by_fold, n=1, cutoff=0.7)
        fix = f"did you mean {by_fold[nearest[0]]}?" if nearest else f"choose from {listed(header)}."
        raise RequestError(f"{file} has no column {name} for {key}: {fix}")
    return matches[0]


def listed(names: Sequence[str]) -> str:
    shown = [" ".join(name[:40].split()) for name in names[:12]]
    return ", ".join(shown) + (f" and {len(names) - 12} more" if names[12:] else "")
