"""How growing a tokenizer can end."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Growth:
    tokenizer_json: str
    parts: list[list[int]]
    """For each new token in the order of its id, the old ids that it stands for, or that come nearest."""
    mended: int
    """How many of the new tokens, the first ones, are characters that the old tokenizer could not write."""
    exact: bool
    """Whether expanding the new ids by `parts` gives the old tokenizer's ids, for any text."""


class CannotGrow(Exception):
    """This kind of tokenizer cannot be grown soundly. The message says why."""


class OutOfBudget(Exception):
    """Memory ran short, and there were no workers left to give up."""
