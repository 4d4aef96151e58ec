"""The number that an answer comes to, written as in Portuguese or as in English."""

import dataclasses
import re
from decimal import Decimal
from fractions import Fraction

from retorta_ml.evaluation.overlap import exact_match

_SPACE = "[ \u00a0\u2009\u202f]"
_CURRENCY = rf"(?:R\$|US\$|\\?\$|€|£){_SPACE}?"
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![\w%)])[-\u2212\u2013])?
    (?P<currency>{_CURRENCY})?
    (?:
        (?<![\d/]) (?P<numerator>\d+) / (?P<denominator>0*[1-9]\d*) (?![\d/]|[.,]\d)
      | (?P<digits>
            [1-9]\d{{0,2}} (?P<separator>[.,]|{_SPACE}) \d{{3}} (?:(?P=separator)\d{{3}})* (?!\d)
            (?:(?!(?P=separator))[.,]\d+)?
          | (?<!\d[.,]) \d+[.,]\d+ (?![.,]?\d)
          | \d+
          | (?<![\w.)])\.\d+
        )
        (?P<exponent>[eE][-+]?\d{{1,3}}\b)?
    )
    (?P<percent>{_SPACE}?(?:\\?%|por\ cento|percent\b))?
    """,
    re.VERBOSE,
)
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_MARKED = re.compile(r"(?<!#)####(?!#| *\d+[.)] +\w)([^\n]*)|\\boxed\{([^{}]*)\}")  # but not a numbered heading
_LEAD_IN = re.compile(r"(?:^|####|\\boxed\{|\b(?:answer|resposta)(?: final)?(?: is| é|:))[\s:*$]*\Z", re.IGNORECASE)
_OTHER_MARK = {".": ",", ",": "."}


@dataclasses.dataclass(frozen=True)
class _Number:
    written: re.Match[str]
    decimal_mark: str | None
    """As the number shows it, or else the others in its text."""

    def values(self, other: "_Number") -> set[Fraction]:
        """What it may mean beside the number that it is compared with."""
        written, digits = self.written, self.written["digits"]
        if digits is None:
            values = {_read(written["numerator"], None) / _read(written["denominator"], None)}
        else:
            values = {_read(digits, self.decimal_mark)}
            if not self.decimal_mark and _may_have_decimals(digits, other.decimal_mark):
                values.add(_read(digits, digits[-4]))
        scale = Fraction(Decimal("1" + (written["exponent"] or ""))) * (-1 if written["minus"] else 1)
        scales = [scale, scale / 100] if written["percent"] and not other.written["percent"] else [scale]
        return {value * scale for value in values for scale in scales}


def number_match(prediction: str, reference: str) -> float:
    """A reference without a number must be matched word for word."""
    given, expected = _final_number(prediction), _final_number(reference)
    if not expected:
        return exact_match(prediction, reference)
    return float(bool(given and given.values(expected) & expected.values(given)))


def has_number(text: str) -> bool:
    return bool(_NUMBER.search(text))


def is_numeric_answer(text: str) -> bool:
    """Whether it is a number alone, or ends in one that is marked as the answer."""
    numbers = list(_NUMBER.finditer(text))
    if not numbers or text[numbers[-1].end() :].strip(" \t\r\n.*$}"):
        return False
    return bool(_LEAD_IN.search(text[: numbers[-1].start()]))


def _final_number(text: str) -> _Number | None:
    text = text.replace("{,}", ",")  # as LaTeX has it
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    marked = [number for mark in _MARKED.finditer(text) if (number := _NUMBER.search(mark[1] or mark[2] or ""))]
    final = (marked or numbers)[-1]
    if _AMBIGUOUS.fullmatch(final["digits"] or "") and not _decimal_mark(final):
        marks = set(map(_decimal_mark, numbers)) - {None}
        return _Number(final, marks.pop() if len(marks) == 1 else None)
    return _Number(final, _decimal_mark(final))


def _decimal_mark(number: re.Match[str]) -> str | None:
    digits = number["digits"] or ""
    if _AMBIGUOUS.fullmatch(digits):
        return "," if (number["currency"] or "").startswith("R$") and "." in digits else None
    marks: list[str] = re.findall("[.,]", digits)
    if not marks:
        return None
    return _OTHER_MARK[marks[-1]] if marks[-1] == number["separator"] else marks[-1]


def _may_have_decimals(digits: str, others_mark: str | None) -> bool:
    """Few would write 2.500 for two and a half, unless the other number shows that habit, or 5.000 for five."""
    if not _AMBIGUOUS.fullmatch(digits) or digits.endswith("000"):
        return False
    return not digits.endswith("0") or digits[-4] == others_mark


def _read(digits: str, decimal_mark: str | None) -> Fraction:
    kept = "".join("." if sign == decimal_mark else sign for sign in digits if sign.isdigit() or sign == decimal_mark)
    return Fraction(Decimal(kept))  # int() refuses the thousands of digits that a model in a loop may write
