"""The teacher's answers to `data.unlabeled`, as further examples to train on."""

import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

from launcher.api import Job, JobError, refresh_folder, whole_folder
from retorta_ml.data.reading import Reader, describe_skipped
from retorta_ml.data.splits import Splits
from retorta_ml.data.taught import ANSWERS_FILE, with_taught
from retorta_ml.distributed import ranks
from retorta_ml.evaluation.faults import FAULTS
from retorta_ml.evaluation.files import encode_prediction, whole_file
from retorta_ml.generation.choosing import Decoding
from retorta_ml.models.loading import Model
from retorta_ml.stages.answering import answer_rows, journal_of, room_for_references
from retorta_ml.stages.distillation.kept import cache_folder
from retorta_ml.stages.distillation.teacher import PreparedTeacher
from retorta_ml.stages.inference_checks import NEW_TOKENS
from retorta_ml.stages.inputs import read_source

_SAMPLING_TEMPERATURE = 0.7
_DEBUG_PROMPTS = 8
_WORRYING_SHARE = 0.25
_COUNTS = "counts.json"


def add_teacher_answers(job: Job, teacher: PreparedTeacher, splits: Splits) -> Splits:
    """`splits`, with an example for each sound answer. Without `data.unlabeled` they stay as they are."""
    if not job.config.data.unlabeled or teacher.is_ignored:
        return splits
    reader, file = read_source(job, "data.unlabeled"), job.path / ANSWERS_FILE
    if not (counts := ranks.from_first(lambda: file.is_file() and job.recall("teacher_answers"))):
        counts = _answer_or_fetch(job, teacher, splits, reader, file)
        job.remember("teacher_answers", counts)
    ranks.wait_for_all()
    refresh_folder(job.path)
    taught, held_out = with_taught(splits, file, job.config, classifies=bool(teacher.model.labels))
    _report(job, counts, taught, held_out)
    return taught


def _answer_or_fetch(job: Job, teacher: PreparedTeacher, splits: Splits, reader: Reader, file: Path) -> dict[str, int]:
    config, model = job.config, teacher.model
    most = _DEBUG_PROMPTS if config.debug else None
    prompts = sum(1 for _ in itertools.islice(reader, most))
    decodings = _decodings(job, teacher, splits)
    hashes = ranks.from_first(lambda: job.recall("data"))
    job.event("data", f"data.unlabeled: {prompts:,} prompts{describe_skipped(reader)}", hashes=hashes)
    job.event("recipe", alpha=teacher.alpha, on_policy=teacher.on_policy, teacher_answers=len(decodings))
    reading = reader.columns.describe(), config.data.normalize, config.data.encoding, config.data.max_length, most
    loading = model.files.pin, model.quantize, model.network.dtype, model.tokenizer.chat_template
    cached = cache_folder(job, "teacher-answers", hashes["data.unlabeled"], reading, loading, decodings)

    if ranks.from_first(cached.is_dir):
        job.log("teacher_answers", "taken from an earlier run, which asked this teacher the same")
    else:
        _answer(job, model, reader, most, decodings, cached)

    def copy() -> dict[str, int]:
        with whole_file(file) as target, (cached / ANSWERS_FILE).open("rb") as source:
            shutil.copyfileobj(source, target)
        return dict(json.loads((cached / _COUNTS).read_bytes()))

    return ranks.from_first(copy)


def _decodings(job: Job, teacher: PreparedTeacher, splits: Splits) -> list[Decoding]:
    """One for each answer to a prompt. They do not take the run's seed, so that a sweep can share the answers."""
    config, count = job.config, teacher.teaching.answers
    room = config.generate.max_new_tokens or NEW_TOKENS
    if splits.train_count:
        room = room_for_references(config, teacher.model, itertools.chain(splits.sample, splits.valid))
    temperatures = [config.generate.temperature, *[config.generate.temperature or _SAMPLING_TEMPERATURE] * (count - 1)]
    return [Decoding(room, temperature, config.generate.top_p, seed) for seed, temperature in enumerate(temperatures)]


def _answer(job: Job, model: Model, reader: Reader, most: int | None, decodings: list[Decoding], folder: Path) -> None:
    journals = [journal_of(job, f"unlabeled-{number}") for number in range(len(decodings))]
    for number, (journal, decoding) in enumerate(zip(journals, decodings, strict=True), 1):
        what = "unlabeled prompts" + f" ({number} of {len(decodings)} times)" * (len(decodings) > 1)
        rows = enumerate(itertools.islice(reader, most))
        answer_rows(job, model, rows, journal, what=what, max_new_tokens=decoding.max_new_tokens, decoding=decoding)
    if ranks.own() == 0:
        counts = Counter[str]()
        with whole_folder(folder, replace=False) as draft, (draft / ANSWERS_FILE).open("wb") as lines:
            for journal in journals:
                for answer in journal.predictions(enumerate(itertools.islice(reader, most))):
                    faults = (name for name, fault in FAULTS.items() if not model.labels and fault.is_in(answer))
                    counts[outcome := next(faults, "kept").removesuffix("_share")] += 1
                    if outcome == "kept":
                        lines.write(encode_prediction(answer, {}))
                    job.alive()
            (draft / _COUNTS).write_text(json.dumps(counts))
    ranks.wait_for_all()
    for journal in journals:
        journal.discard()


def _report(job: Job, counts: dict[str, int], taught: Splits, held_out: list[int]) -> None:
    total, kept = sum(counts.values()), counts.get("kept", 0)
    faulty = {name: counts.get(name, 0) for name in (name.removesuffix("_share") for name in FAULTS)}
    described = ", ".join(f"{count:,} {name}" for name, count in faulty.items())
    job.event(
        "teacher_answers",
        f"{taught.taught_count:,} of {total:,} are trained on; left out: {described}, "
        f"{len(held_out):,} to held-out prompts",
        answers=total,
        kept=taught.taught_count,
        held_out=len(held_out),
        held_out_digests=sorted(set(held_out)),
        classifies=taught.shape == "label",
        **faulty,
    )
    fix = "If they are good as far as they go, raise generate.max_new_tokens. Otherwise choose an instruct model as "
    fix += "the teacher, or give labelled examples with data.train, on which it is tuned."
    if not taught.train_count:
        raise JobError(f"Too few of the teacher's {total:,} answers can be trained on ({described}). {fix}")
    if total - kept >= _WORRYING_SHARE * total:
        job.warn(
            f"{1 - kept / total:.0%} of the teacher's answers were left out ({described}). {fix}", teacher="faulty"
        )
