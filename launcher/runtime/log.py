"""The lines of a run's log. They are printed: whoever starts a run points its output at the log file."""

import logging
import sys
from pathlib import Path

_logger = logging.getLogger("retorta")


def start_log(also_to: Path | None = None) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stdout)]
    if also_to:
        handlers.append(logging.FileHandler(also_to, encoding="utf-8"))
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%m-%d %H:%M:%S"))
    _logger.handlers, _logger.propagate = handlers, False
    _logger.setLevel(logging.INFO)


def log(topic: str, message: str) -> None:
    _logger.info("%-14s %s", topic, message)
