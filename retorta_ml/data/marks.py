"""Columns that mark an answer as good or bad."""

import re
from collections.abc import Sequence
from typing import Any

from retorta_ml.data.cell_values import is_blank
from retorta_ml.data.columns import Verdict, fold

_GOOD = "true t yes y good desirable correct right chosen accepted approved preferred pass passed ok up thumbsup like "
_GOOD += "liked upvote helpful safe positive verdadeiro sim s bom boa certo certa correto correta aprovado aprovada 👍"
_BAD = "false f no n bad undesirable incorrect wrong rejected dispreferred fail failed down thumbsdown dislike "
_BAD += "disliked downvote unhelpful unsafe harmful negative falso nao ruim mau ma errado errada incorreto incorreta "
_BAD += "reprovado reprovada rejeitado rejeitada 👎"
_WORDS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False)
_NUMBER = re.compile(r"([+-]?[01])([.,]0*)?")

_SAYS_GOOD = re.compile(
    r"(is|answer|response|human)?(ktotag|ktolabel|good|desirable|correct|correctness|accepted|approved|chosen|preferred"
    r"|helpful|safe|verified|passed|thumbsup|liked|boa|bom|corret[ao]|cert[ao]|aprovad[ao]|aceit[ao])(answer|response)?"
)
_SAYS_BAD = re.compile(
    r"(is|answer|response)?(bad|undesirable|incorrect|wrong|rejected|unsafe|hallucinated|hallucination|thumbsdown"
    r"|ruim|errad[ao]|incorret[ao]|rejeitad[ao]|reprovad[ao])(answer|response)?"
)
_GRADES = re.compile(
    r"(answer|response|human|user|overall)?(score|reward|rating|quality|helpfulness|correctness|nota|qualidade|rank)"
)
_MAY_SAY = re.compile(
    r"(answer|response|human|user|binary)?(labels?|rotulo|verdict|veredito|feedback|judge?ment|vote|thumbs?|preference"
    r"|avaliacao|weight|sampleweight|lossweight|peso)"
)


def as_mark(value: Any) -> bool | None:
    """True for good, False for bad, and None for what says neither."""
    if isinstance(value, bool):
        return value
    if not isinstance(value, str | int | float) or len(text := str(value).strip()) > 20:
        return None
    if number := _NUMBER.fullmatch(text):
        return int(number[1]) == 1
    return _WORDS.get(fold(text))


def may_judge(name: str) -> bool:
    return any(pattern.fullmatch(fold(name)) for pattern in (_SAYS_GOOD, _SAYS_BAD, _GRADES, _MAY_SAY))


def is_grade(name: str) -> bool:
    return bool(_GRADES.fullmatch(fold(name)))


def verdict_of(name: str, values: Sequence[Any]) -> Verdict | None:
    """By a column's first values. Under a name such as `label`, they may as well be topics."""
    filled = [value for value in values if not is_blank(value)]
    marks = list(map(as_mark, filled))
    says_bad, folded = bool(_SAYS_BAD.fullmatch(fold(name))), fold(name)
    # A slip among words is refused with its line. Among 0 and 1, another number shows that they are classes or grades.
    words = sum(
        mark is not None and not _NUMBER.fullmatch(str(v).strip()) for mark, v in zip(marks, filled, strict=True)
    )
    if not filled:
        is_verdict = says_bad or bool(_SAYS_GOOD.fullmatch(folded))
    elif is_grade(name):
        is_verdict = None not in marks and folded != "rank"
    else:
        is_verdict = None not in marks or (2 * words > len(filled) and "neutral" not in map(str, filled))
    if not is_verdict:
        return None
    is_weight = folded.endswith(("weight", "peso"))
    return Verdict(name, good=not says_bad, must_be_marked=not (says_bad or is_weight) and True in marks)
