"""What a run's model has learned from: that run's training data, and that of the runs it came from."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from launcher.api import Data, RequestError
from retorta_ml.data.examples import Example
from retorta_ml.data.reading import SAMPLE, open_reader
from retorta_ml.data.splits import training_examples
from retorta_ml.data.taught import ANSWERS_FILE, Answers
from retorta_ml.export.origin import Origin, read_origin

_TRAIN_NO_WEIGHTS = ("generate", "evaluate", "refit", "export")
_MODEL_KEYS = ("model", "student", "teacher")


class Lineage:
    """Iterate it for the examples. After that, `is_whole` says whether all of them could be found."""

    def __init__(self, run: Path) -> None:
        self._run, self.is_whole = run, True

    def __iter__(self) -> Iterator[Example]:
        runs = [self._run]
        for run in runs:  # which grows by each one's parents
            origin = read_origin(run)
            named = [origin.setting(f"job.{key}") for key in _MODEL_KEYS]
            if origin.setting("job.name") not in _TRAIN_NO_WEIGHTS:
                yield from self._trained_on(origin)
                yield from self._taught(run, origin)
                if (source := origin.setting("data.train") or "").endswith("/predictions.jsonl"):
                    named.append(source)
            for path in (Path(name) for name in named if isinstance(name, str) and Path(name).is_absolute()):
                if (parent := run_holding(path)) and parent not in runs:
                    runs.append(parent)
                self.is_whole &= bool(parent) or path.exists()

    def _trained_on(self, origin: Origin) -> Iterator[Example]:
        """A job that read its data in its own way has left no hash of it."""
        stored, digest = origin.config.get("data", {}), origin.last("data").get("hashes", {}).get("data.train")
        if stored.get("unlabeled") and not stored.get("train") and origin.last("teacher_answers"):
            return
        data = Data(**{field.name: stored[field.name] for field in dataclasses.fields(Data) if field.name in stored})
        try:
            reader = open_reader(data.train or SAMPLE, data, "data.train") if digest else None
            if reader and reader.fingerprint() == digest:
                yield from training_examples(reader, data, origin.setting("seed"))
                return
        except RequestError:  # it has been moved or rewritten since
            pass
        self.is_whole = False

    def _taught(self, run: Path, origin: Origin) -> Iterator[Example]:
        if not (event := origin.last("teacher_answers")):
            return
        if (file := run / ANSWERS_FILE).is_file():
            yield from Answers(file, event["classifies"], (), frozenset(event["held_out_digests"]))
        else:
            self.is_whole = False


def run_holding(path: Path) -> Path | None:
    """Of its result, or of a checkpoint."""
    return next((folder for folder in path.parents[:3] if (folder / "run.json").is_file()), None)
