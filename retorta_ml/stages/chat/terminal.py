"""The two ways to talk to a model: in a terminal, and through a pipe. Only answers go to standard output."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from launcher.api import Data, detect_encoding
from retorta_ml.context import harmless
from retorta_ml.data.cell_values import clean_text

if TYPE_CHECKING:
    from retorta_ml.generation.conversation import Conversation

_CLEAR = "/clear"


def tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def confirm(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes", b"s", b"sim")


def converse(conversation: "Conversation", data: Data) -> int:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` its line editing)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    memory = f"{_CLEAR} starts a new conversation" if conversation.remembers else "Each line is answered on its own"
    tell(f"{memory}. Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        try:
            if (line := input("> ")).strip() == _CLEAR:
                conversation.clear()
            elif question := _as_prompt(line, data):
                _stream(conversation, question)
        except KeyboardInterrupt:
            print(flush=True)
        except EOFError:
            print()
            return 0


def answer_lines(conversation: "Conversation", data: Data) -> int:
    """A line for each line, so that the two can be pasted side by side. Return 1 if any could not be answered."""
    status = 0
    for number, line in enumerate(_piped_lines(data), 1):
        answer = ""
        if question := _as_prompt(line, data):
            conversation.clear()
            reply = conversation.ask(question)
            answer = " ".join(filter(None, map(str.strip, harmless("".join(reply.pieces)).splitlines())))
            status |= not reply.fits
            for remark in reply.remarks:
                tell(f"line {number}: {remark}")
        print(answer, flush=True)
    return status


def _stream(conversation: "Conversation", question: str) -> None:
    reply = conversation.ask(question)
    with contextlib.closing(reply.pieces) as pieces:
        for piece in pieces:
            print(harmless(piece), end="", flush=True)
    if reply.fits:
        print("" if reply.probability is None else f" ({reply.probability:.0%})", flush=True)
    for remark in reply.remarks:
        tell(f"[{remark}]")


def _piped_lines(data: Data) -> Iterator[str]:
    """Each as soon as it has come, so the encoding is told by what comes first."""
    stream = sys.stdin.buffer
    assert isinstance(stream, io.BufferedReader)
    yield from io.TextIOWrapper(stream, data.encoding or detect_encoding(stream.peek()), errors="replace")


def _as_prompt(line: str, data: Data) -> str:
    """As a line of a text file is read."""
    return clean_text(line.removeprefix("\ufeff").rstrip(), data.normalize)
