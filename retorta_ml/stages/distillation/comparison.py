"""The run's proof of its worth: the student beside its teacher, and beside itself trained without one."""

import contextlib
import dataclasses
import json
from typing import Any

from launcher.api import Job
from retorta_ml.data.splits import Split, Splits
from retorta_ml.distributed import ranks
from retorta_ml.evaluation.files import store_evaluation
from retorta_ml.evaluation.verdict import Scored, give_verdict
from retorta_ml.export.origin import read_origin
from retorta_ml.generation.speed import measure_speed
from retorta_ml.memory.answering import AnswerMemory
from retorta_ml.memory.estimate import frozen_bytes
from retorta_ml.memory.shapes import read_shape
from retorta_ml.models.loading import Model
from retorta_ml.stages.answering import max_length_of
from retorta_ml.stages.distillation.examining import Figures, examined, report_figures, scores_file, train_and_examine
from retorta_ml.stages.distillation.teacher import PreparedTeacher, load_student
from retorta_ml.stages.metric_checks import answer_figures
from retorta_ml.stages.models import for_a_while
from retorta_ml.stages.trainer_files import write_trainer_files
from retorta_ml.tasks import figures_of
from retorta_ml.tasks.distillation import default_lr
from retorta_ml.training.schedule import auto_epochs, steps_per_epoch

_MOST_BASELINE_EPOCHS, _MOST_OF_CLASSIFIER = 5, 50


def train_baseline(job: Job, teacher: PreparedTeacher, labelled: Splits, taught: Splits) -> None:
    """The same student, on the labels alone. To match the steps on `taught` it takes more epochs, up to a limit."""
    held = [split for split in (labelled.valid, labelled.test) if split]
    if any(examined(job, "baseline", split.name) is None for split in held):
        with for_a_while():
            _train_baseline(job, teacher, labelled, taught, held)
    for split in held:
        report_figures(job, "baseline", split.name, examined(job, "baseline", split.name) or {})


def _train_baseline(job: Job, teacher: PreparedTeacher, labelled: Splits, taught: Splits, held: list[Split]) -> None:
    model, train = load_student(job, teacher, labelled, "baseline_model"), job.config.train
    epochs = train.epochs or auto_epochs(taught.train_count, classifies=bool(model.labels))
    most_epochs = _MOST_OF_CLASSIFIER if model.labels else _MOST_BASELINE_EPOCHS
    matching = round(epochs * taught.train_count / labelled.train_count)
    lr = train.lr or (None if train.optimizer.startswith("sgd") else default_lr(model, taught))
    train = dataclasses.replace(train, epochs=max(min(matching, most_epochs), epochs), lr=lr)
    if train.max_steps and taught.taught_count:
        most = most_epochs * steps_per_epoch(labelled.train_count, train.batch_size)
        train = dataclasses.replace(train, max_steps=min(train.max_steps, most))
    train_and_examine(job, model, "baseline", labelled, dataclasses.replace(job.config, train=train), held)


def compare_with_teacher(job: Job, teacher: PreparedTeacher, student: Model, splits: Splits) -> None:
    """After `train`: record the models side by side, and the verdict that the run's summary begins with."""
    (is_in_haste,) = ranks.anyone(job.stop_requested)
    teachers, students = (_profile(job, model, times=not is_in_haste) for model in (teacher.model, student))
    split = "test" if splits.test and (job.config.eval.answer_test or job.config.eval.examples == 0) else "valid"
    others = {"teacher": teacher.role, "baseline": "baseline"}
    found = {role: (examined(job, name, split), scores_file(job, name, split)) for role, name in others.items()}
    if ranks.own() != 0:
        return
    own, rows = _student_figures(job, student, split)
    sides = {role: Scored(figures, file) for role, (figures, file) in found.items() if figures}
    sides["student"] = Scored(own, job.path / "scores" / f"{split}.npy")
    better = answer_figures(job.config, student.network.family, splits.references)
    verdict = give_verdict(sides, better, teacher.objection, is_ignored=teacher.is_ignored)
    teachers |= {"name": getattr(job.settings, teacher.teaching.key), "note": "tuned first" * teacher.was_tuned}
    layers = teacher.teaching.student_layers
    students |= {"name": teacher.placement.student.name, "note": f"cut to {layers} layers" if layers else ""}
    models = [
        {"role": role, **profile, "figures": _worth_showing(sides[role]) if role in sides else {}}
        for role, profile in {"teacher": teachers, "student": students, "baseline": students}.items()
        if role in sides or role == "teacher"
    ]
    store_evaluation(
        job.path, "comparison", {**dataclasses.asdict(verdict), "split": split, "rows": rows, "models": models}
    )
    speeds = {"teacher_tokens_per_s": teachers["tokens_per_s"], "student_tokens_per_s": students["tokens_per_s"]}
    if verdict.gap_closed is not None:
        job.report(gap_closed=verdict.gap_closed)
    job.report(**{name: value for name, value in speeds.items() if value})
    job.event("verdict", verdict.verdict, **dataclasses.asdict(verdict))
    write_trainer_files(job)


def _worth_showing(side: Scored) -> dict[str, Any]:
    return {name: figure for name, figure in side.figures.items() if name != "perplexity"}  # it repeats the loss


def _student_figures(job: Job, student: Model, split: str) -> tuple[Figures, int | None]:
    """As `train` has recorded them, with the number of rows that were answered."""
    file, metrics = job.path / "evaluation.json", read_origin(job.path).metrics
    answered = (json.loads(file.read_bytes()) if file.is_file() else {}).get(split, {})
    losses = {name: {"value": metrics[f"{split}_{name}"]} for name in figures_of(student.network.family)}
    return losses | answered.get("figures", {}), answered.get("rows")


def _profile(job: Job, model: Model, *, times: bool) -> dict[str, Any]:
    """Its size, and what answering one prompt takes."""
    network, length = model.network, max_length_of(job.config, model)
    memory = None
    if shape := read_shape(network.module.config.to_dict(), network.family):
        answering = AnswerMemory(shape, network.device.type, network.dtype.itemsize).batch(1, length, 0)
        memory = int(frozen_bytes(shape, network.dtype.itemsize, model.quantize)) + answering
    speed = None
    with contextlib.suppress(Exception):  # the run has warned if it cannot answer, and is not to be lost over that
        speed = measure_speed(model) if times else None
    return {"parameters": network.size(), "memory_bytes": memory, "tokens_per_s": speed}
