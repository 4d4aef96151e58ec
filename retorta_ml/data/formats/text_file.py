"""A text file as a stream of blocks or lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Generator
from pathlib import Path

from launcher.api import RequestError, detect_encoding
from retorta_ml.data.limits import MAX_ROW_SIZE, check_expansion, row_too_large

GZIP_MAGIC = b"\x1f\x8b"
BLOCK_SIZE = 2**18
_SAMPLED_BLOCKS = 16


def read_bytes(path: Path) -> Generator[bytes]:
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
        try:
            while block := file.read(BLOCK_SIZE):
                check_expansion(path, raw.tell(), file.tell())
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise RequestError(f"{path} is a damaged or unfinished gzip file: copy it again.") from None


def _sample(path: Path) -> bytes:
    """A block from just before the first accent, as chardet weighs the letters of only 16 KB."""
    start = b"".join(itertools.islice(read_bytes(path), _SAMPLED_BLOCKS))
    accent = re.search(rb"[\x80-\xff]", start)
    offset = max(0, accent.start() // 64 - 1) * 64 if accent else 0  # even, for UTF-16
    return start[offset : offset + 2**18]


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.place = path, f"{path}, line"
        self.encoding = encoding or detect_encoding(_sample(path))

    def blocks(self) -> Generator[str]:
        """The text, with every line end as `\\n`."""
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self.encoding)(), translate=True)
        line = 1
        for index, block in enumerate(itertools.chain(read_bytes(self.path), [b""])):
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeError as error:
                line += len(re.findall(rb"\r\0*\n|\r|\n", block[: getattr(error, "start", 0)]))
                raise RequestError(
                    f"{self.place} {line}: the text is not valid {self.encoding}; "
                    "name its encoding, as in data.encoding=cp1252, or save the whole file as UTF-8."
                ) from None
            line += text.partition("\0")[0].count("\n")
            if "\0" in text:
                raise RequestError(
                    f"{self.place} {line}: it holds a NUL byte, so the file is damaged or is not "
                    f"{self.encoding} text; export it again, or set data.encoding."
                )
            yield text if index else text.removeprefix("\ufeff")

    def cut_after(self, end: str) -> Generator[str]:
        """The text in parts that close with `end`, and its rest. It stops at a rest that is too large for a row."""
        rest = ""
        for block in self.blocks():
            *parts, rest = (rest + block).split(end)
            yield from (part + end for part in parts)
            if len(rest) > MAX_ROW_SIZE:
                break
        yield rest

    def lines(self) -> Generator[str]:
        """Lines without their ends. Unlike `splitlines`, this leaves U+2028 and its kin inside a line."""
        for number, line in enumerate(filter(None, self.cut_after("\n")), 1):
            if len(line := line.removesuffix("\n")) > MAX_ROW_SIZE:
                raise row_too_large(f"{self.place} {number}")
            yield line

    def start(self) -> str:
        """The first block that is not blank."""
        return next((block for block in self.blocks() if block.strip()), "")
