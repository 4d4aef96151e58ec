"""Watching memory while the work runs: the workers are given up first, then the work."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")
_CHARACTERS_PER_CHECK = 20_000


class OutOfBudget(Exception):
    """Memory ran short, and there were no workers left to give up."""


@dataclasses.dataclass
class MemoryMonitor:
    memory_is_short: Callable[[], bool] = lambda: False
    on_fallback: Callable[[str], None] = lambda reason: None
    workers: int = 0

    def keeps_workers(self) -> bool:
        if self.workers > 1:
            self.check()
        return self.workers > 1

    def fall_back(self, reason: str) -> None:
        self.workers = 0
        self.on_fallback(reason)

    def check(self) -> None:
        if not self.memory_is_short():
            return
        if self.workers <= 1:
            raise OutOfBudget("memory ran short while the vocabulary was growing")
        self.fall_back("memory is too short for counting in workers")

    def watch(self, items: Iterable[_Item], every: int) -> Iterator[_Item]:
        for index, item in enumerate(items):
            if index % every == 0:
                self.check()
            yield item

    def drain(self, counts: Counter[str]) -> Iterator[tuple[str, int]]:
        """Empty `counts` as it is read. Checks go by length, as one entry may be a whole text."""
        characters = 0
        while counts:
            text, count = counts.popitem()
            if (characters := characters + len(text)) > _CHARACTERS_PER_CHECK:
                characters = 0
                self.check()
            yield text, count
