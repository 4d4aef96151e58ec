"""Plain text: an example on each line or, where prose is wrapped at a fixed width, in each paragraph."""

import itertools
import re
from collections.abc import Collection

from retorta_ml.data.formats.table import Rows, Table
from retorta_ml.data.formats.text_file import TextFile
from retorta_ml.data.limits import MB

_SAMPLED_LINES = 2000
_WIDTHS = range(30, 161)
_SENTENCE_END = re.compile(r"""[.?!:…]["'”\u2019»)\]]*\Z""")
_SENTENCE_WITHIN = re.compile(r"[.?!] +\S")


def open_plain_text(file: TextFile) -> Table:
    sample = [line.rstrip() for line in itertools.islice(file.lines(), _SAMPLED_LINES)]
    width = _wrapping_width(sample)
    has_blank_lines = sample.count("") > len(sample) / 50

    def lines(_: Collection[str]) -> Rows:
        for number, line in enumerate(file.lines(), 1):
            if text := line.rstrip():
                yield number, {"text": text}

    def paragraphs(_: Collection[str]) -> Rows:
        text, start = "", 0
        padded = itertools.chain(map(str.rstrip, file.lines()), [""])
        for number, (line, following) in enumerate(itertools.pairwise(padded), 1):
            if not line:
                continue
            text, start = text + line.lstrip(), start or number
            is_full = _is_full(line, following, width)
            is_last = bool(_SENTENCE_END.search(line)) and (not (is_full or has_blank_lines) or len(text) > MB)
            if not following or is_last or len(text) > 2 * MB:
                yield start, {"text": text}
                text, start = "", 0
            else:  # a line that ends early, as verse does, keeps its break
                text += "\n" if not is_full else "" if re.search(r"\w-\Z", line) else " "

    return Table(["text"], paragraphs if width else lines, file.place, file.encoding)


def _wrapping_width(lines: list[str]) -> int:
    """0 unless most lines end in mid-sentence, where the next word would not have fitted."""
    pairs = [(line, following) for line, following in itertools.pairwise(lines) if line and following]
    if not pairs or (width := sorted(len(line) for line, _ in pairs)[len(pairs) * 9 // 10]) not in _WIDTHS:
        return 0
    broken = [after for line, after in pairs if _is_full(line, after, width) and not _SENTENCE_END.search(line)]
    go_on = sum(line.lstrip()[0].islower() for line in broken)
    is_prose = any(_SENTENCE_WITHIN.search(line) for line, _ in pairs) or any(map(_SENTENCE_END.search, lines))
    return width if is_prose and 2 * len(broken) > len(pairs) and 2 * go_on > len(broken) else 0


def _is_full(line: str, following: str, width: int) -> bool:
    return len(line) + 1 + len(following.lstrip().partition(" ")[0]) > 0.85 * width
