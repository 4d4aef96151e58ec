"""Letting a teacher with the old vocabulary read what a grown student reads."""

import numpy as np

from retorta_ml.data.encoding import IGNORED, Encoded


class Alignment:
    """A grown token is a run of old ones, so the teacher reads the run, and predicts after its last part."""

    def __init__(self, old_size: int, parts: list[list[int]]) -> None:
        self.old_size = old_size
        self.first_parts = [run[0] for run in parts]
        self.widths = np.array([1] * old_size + [len(run) for run in parts], np.int64)
        self._starts = self.widths.cumsum() - self.widths
        self._runs = np.concatenate([np.arange(old_size), *parts]).astype(np.int32)

    def expand(self, example: Encoded) -> Encoded:
        widths = self.widths[example.inputs]
        ends = widths.cumsum()
        inputs = self._runs[np.repeat(self._starts[example.inputs] - (ends - widths), widths) + np.arange(ends[-1])]
        targets = np.full(len(inputs), IGNORED, np.int32)
        first_parts = self._runs[self._starts[np.maximum(example.targets, 0)]]
        targets[ends - 1] = np.where(example.targets == IGNORED, IGNORED, first_parts)
        return Encoded(inputs, targets)
