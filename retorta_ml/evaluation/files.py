"""Writing a run's predictions and scores. See docs/run-folder.md."""

import contextlib
import json
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from retorta_ml.data.examples import Prediction
from retorta_ml.evaluation.faults import FAULTS

_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # which JSON leaves, and readers split at


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a draft, which becomes `path` when the block ends well. The next attempt writes over a killed one's."""
    draft = path.with_name(f".draft-{path.name}")
    path.parent.mkdir(exist_ok=True)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def encode_json(value: Any, indent: int | None = None) -> bytes:
    text = json.dumps(value, ensure_ascii=False, indent=indent).translate(_LINE_BREAKS)
    return text.encode(errors="backslashreplace") + b"\n"


def encode_prediction(prediction: Prediction, scores: Mapping[str, float]) -> bytes:
    example, is_class = prediction.example, prediction.probability is not None
    references, (messages, _) = example.references(), example.conversation()
    row = {
        "prompt": example.question(),
        "prediction": prediction.text,
        "reference": references[0] if references else None,
        "references": references if len(references) > 1 else None,
        "messages": messages if len(messages) > 1 or example.tools else None,
        "tools": example.tools,
        "row": prediction.row,
        "finished": None if is_class else prediction.finished,
        "probability": prediction.probability,
        "scores": scores or None,
    }
    return encode_json({key: value for key, value in row.items() if value is not None})


def store_evaluation(run: Path, key: str, entry: dict[str, Any]) -> None:
    path = run / "evaluation.json"
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    with whole_file(path) as file:
        file.write(encode_json(stored | {key: entry}, indent=2))


def write_row_values(file: IO[bytes], figures: Sequence[str], count: int, rows: Iterable[Sequence[float]]) -> None:
    """As a NumPy table, which paired tests read. Each of so many rows is its key, and its value of each figure."""
    from numpy.lib.format import write_array_header_1_0  # which submission does without

    fields = [("row key", "<u8"), *((name, "<f8") for name in figures)]
    write_array_header_1_0(file, {"descr": fields, "fortran_order": False, "shape": (count,)})
    layout = struct.Struct(f"<Q{len(figures)}d")
    file.writelines(layout.pack(*row) for row in rows)


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> dict[str, float]:
    """Without scores. Return the share of the answers that has each fault; classes have none."""
    faulty, answers = dict.fromkeys(FAULTS, 0), 0
    with whole_file(path) as file:
        for prediction in predictions:
            file.write(encode_prediction(prediction, {}))
            if prediction.probability is None:
                answers += 1
                for name, fault in FAULTS.items():
                    faulty[name] += fault.is_in(prediction)
    return {name: count / answers for name, count in faulty.items() if answers}
