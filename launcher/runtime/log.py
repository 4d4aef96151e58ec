"""The lines of a run's log. They are printed: whoever starts a run points its output at the log file."""

import contextlib
import logging
import sys
from pathlib import Path

from launcher.credentials import exported_secrets, hide_secrets, holds_secret
from launcher.text import printable

_logger = logging.getLogger("retorta")
_MOST_AT_ONCE, _OVERLAP = 4 * 2**20, 1024


def start_log(also_to: Path | None = None) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stdout)]
    if also_to:
        handlers.append(logging.FileHandler(also_to, encoding="utf-8"))
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%m-%d %H:%M:%S"))
    _logger.handlers, _logger.propagate = handlers, False
    _logger.setLevel(logging.INFO)


def log(topic: str, message: str) -> None:
    _logger.info("%-14s %s", topic, printable(hide_secrets(message), keep_lines=True))


class LogGuard:
    """Closes a log to other users once a job has printed a secret in it."""

    def __init__(self, file: Path, start: int) -> None:
        self._file, self._read = file, start

    def look(self) -> None:
        with contextlib.suppress(OSError), self._file.open("rb") as log_file:
            if not (mode := self._file.stat().st_mode) & 0o077:
                return
            log_file.seek(max(self._read - _OVERLAP, 0))
            text, self._read = log_file.read(_MOST_AT_ONCE).decode(errors="replace"), log_file.tell()
            if holds_secret(text) or any(secret in text for secret in exported_secrets()):
                self._file.chmod(mode & 0o700)
                log("warning", "The job has printed what looks like a key or a password, so only you can read its log.")
