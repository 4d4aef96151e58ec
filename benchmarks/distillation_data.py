"""The files of the distillation benchmark, cut from public data."""

import collections
import dataclasses
import json
import random
from pathlib import Path

_LABELLED = 100

Row = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Files:
    held_out: Path
    taught: Path
    """All other rows, on which the teacher is tuned."""
    labelled: Path
    unlabeled: Path


def instructions(data: Path, folder: Path, *, for_choosing: bool) -> Files:
    """Of 1,100 rows, 200 are held out. For choosing defaults those are never read, and 150 of the rest stand in."""
    found = json.loads((data / "instructions" / "instructions.json").read_bytes())
    rows = [{"prompt": f"{row['instruction']}\n\n{row['input']}".strip(), "response": row["output"]} for row in found]
    random.Random(0).shuffle(rows)
    held_out, taught = (rows[-150:], rows[200:-150]) if for_choosing else (rows[:200], rows[200:])
    return _write(folder, held_out, taught, "prompt")


def topics(data: Path, folder: Path) -> Files:
    """FaQuAD's questions, by which of its 25 articles they ask about. The labelled ones have every class alike."""
    articles = json.loads((data / "faquad" / "train.json").read_bytes())["data"]
    asked = {qa["question"]: a["title"] for a in articles for part in a["paragraphs"] for qa in part["qas"]}
    rows = [{"text": question, "label": title} for question, title in asked.items()]
    random.Random(0).shuffle(rows)
    seen, labelled, others = collections.Counter[str](), list[Row](), list[Row]()
    for row in rows:
        seen[row["label"]] += 1
        (labelled if seen[row["label"]] <= _LABELLED // len(set(asked.values())) else others).append(row)
    return _write(folder, others[-200:], labelled + others[:-200], "text")


def books(data: Path, folder: Path) -> Files:
    """The first words of Machado's passages, by which of seven books they are from. For choosing defaults alone."""
    lines = (data / "portuguese" / "train.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [{"text": " ".join(row["text"].split()[:20]), "label": row["work"]} for row in map(json.loads, lines)]
    random.Random(0).shuffle(rows)
    return _write(folder, rows[:400], rows[400:1100], "text")


def _write(folder: Path, held_out: list[Row], taught: list[Row], asks: str) -> Files:
    unlabeled = [{asks: row[asks]} for row in taught[_LABELLED:]]
    parts = {"held_out": held_out, "taught": taught, "labelled": taught[:_LABELLED], "unlabeled": unlabeled}
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in parts.items():
        if not (file := folder / f"{name}.jsonl").is_file():
            file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return Files(**{name: folder / f"{name}.jsonl" for name in parts})
