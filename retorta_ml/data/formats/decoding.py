"""A text file as a stream of blocks or lines, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path

from launcher.api import RequestError, detect_encoding
from retorta_ml.data.limits import MAX_ROW_SIZE, check_expansion, row_too_large

GZIP_MAGIC = b"\x1f\x8b"
BLOCK_SIZE = 2**18


def read_bytes(path: Path) -> Generator[bytes]:
    """Unpacked blocks, none of which ends inside a UTF-8 character."""
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
        try:
            while block := file.read(BLOCK_SIZE):
                for _ in range(3):
                    if b"\x80" <= file.peek(1)[:1] < b"\xc0":
                        block += file.read(1)
                check_expansion(path, raw.tell(), file.tell())
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise RequestError(f"{path} is a damaged or unfinished gzip file: copy it again.") from None


def read_blocks(path: Path) -> Generator[str]:
    """The file's text, with every line end as `\\n`."""
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        for text in _decode(read_bytes(path)):
            text = line_ends.decode(text)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise RequestError(
                    f"{path}, line {line}: it holds a NUL byte, so the file is damaged or is not text; export it again."
                )
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line += line_ends.decode(before, final=True).count("\n")
        raise RequestError(
            f"{path}, line {line}: the text is in an unknown encoding, or in another than the rest; "
            "save the whole file as UTF-8."
        ) from None
    yield line_ends.decode("", final=True)


def _decode(blocks: Iterator[bytes]) -> Iterator[str]:
    # The first accent decides, however late it comes.
    for block in blocks:
        if not block.isascii() or b"\0" in block:
            break
        yield block.decode("ascii")
    else:
        return
    encoding = detect_encoding(block)
    decoder = codecs.getincrementaldecoder(encoding)()
    yield decoder.decode(block)
    for block in blocks:
        if encoding == "cp1252" and not block.isascii() and detect_encoding(block) != encoding:
            block.decode("ascii")  # raises at the first accent in the other encoding
        yield decoder.decode(block)
    yield decoder.decode(b"", final=True)


def read_lines(path: Path) -> Generator[str]:
    """Lines without their ends. Unlike `splitlines`, this leaves U+2028 and its kin inside a line."""
    unfinished, count = "", 0
    for block in read_blocks(path):
        lines = block.split("\n")
        lines[0] = unfinished + lines[0]
        if len(lines[0]) > MAX_ROW_SIZE:
            raise row_too_large(f"{path}, line {count + 1}")
        unfinished = lines.pop()
        count += len(lines)
        yield from lines
    if unfinished:
        yield unfinished


def read_start(path: Path) -> str:
    """The first block that is not blank."""
    return next((block for block in read_blocks(path) if block.strip()), "")
