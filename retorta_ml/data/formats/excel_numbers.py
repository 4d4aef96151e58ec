"""A number as Excel shows it. Typing `R$ 1,50` or `15%` leaves only a number and a format in the file."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal

# Quoted text, an escaped character, a currency, a colour or condition, padding, or any other character.
_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|(.)')
_DIGITS = re.compile(r"(?P<whole>[#0?,]*[#0?])(\.(?P<fraction>[#0?]+))?")
_WIDE = Context(prec=400, rounding=ROUND_HALF_UP)


def show_number(number: float, number_format: str) -> str | None:
    """None for a format that is not covered, such as a fraction or the mask of a telephone number."""
    plain = f"{number:.15g}"  # Excel keeps 15 digits
    if number_format.lower() in ("general", "@", ""):
        return format(Decimal(plain), "f")
    sections = number_format.split(";")
    has_own_sign = number < 0 and len(sections) > 1
    prefix, digits, suffix, scale = "", "", "", 1
    for quoted, escaped, currency, bare in _TOKEN.findall(sections[has_own_sign]):
        literal = quoted + escaped + currency + bare
        scale *= 100 if bare == "%" else 1
        if bare and bare in "#0?,.":
            if suffix:
                return None
            digits += bare
        elif digits:
            suffix += literal
        else:
            prefix += literal
    if not (pattern := _DIGITS.fullmatch(digits)):
        return None
    text = _spell(abs(Decimal(plain)) * scale, pattern["whole"], pattern["fraction"] or "")
    if "R$" in prefix + suffix:  # the file does not say which separators its author saw, but the real does
        text = text.translate(str.maketrans(",.", ".,"))
    sign = "-" if number < 0 and not has_own_sign else ""
    if prefix.endswith("R$"):
        prefix += " "
    return (sign + prefix + text + suffix).strip()


def _spell(number: Decimal, whole_pattern: str, fraction_pattern: str) -> str:
    rounded = _WIDE.quantize(number, Decimal(1).scaleb(-len(fraction_pattern)))
    whole, _, fraction = format(rounded, ",f" if "," in whole_pattern else "f").partition(".")
    fraction = fraction.rstrip("0").ljust(fraction_pattern.count("0"), "0")
    return whole.zfill(whole_pattern.count("0")) + ("." + fraction if fraction else "")
