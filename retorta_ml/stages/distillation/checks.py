"""What is checked of a distillation before it is queued. Nothing here imports torch."""

import dataclasses
from collections.abc import Collection

from launcher.api import Config, Preflight, RequestError
from retorta_ml.data.coming import as_predictions
from retorta_ml.data.examples import label_kind
from retorta_ml.data.reading import check_alike
from retorta_ml.models.locate import ModelFiles
from retorta_ml.models.vocabularies import knows_every_token
from retorta_ml.stages.checks import check_figures, check_model, check_settings, check_trainable
from retorta_ml.stages.class_weights import check_class_weights
from retorta_ml.stages.inputs import DataSample, Teaching, check_labelled, check_labels, check_source, pin_model
from retorta_ml.stages.token_checks import note_lost_tokens
from retorta_ml.tasks import DISTILLATION_FIGURES


def check_distillation(preflight: Preflight, key: str, teaching: Teaching, *, figures: Collection[str] = ()) -> None:
    """As `check_training`, for the student that `job.KEY` names, with its teacher and any `data.unlabeled`."""
    config, layers = preflight.config, teaching.student_layers
    check_settings(preflight, quantizes=teaching.quantize != "none")
    has_labels = bool(config.data.train or not config.data.unlabeled)
    data = check_labelled(preflight) if has_labels else None
    teacher = pin_model(preflight, teaching.key)
    student = teacher if layers else pin_model(preflight, key)
    if (teacher.family == "classifier") != (student.family == "classifier"):
        raise RequestError(
            f"The teacher is {teacher.family} and the student {student.family}, but only a classifier can teach a "
            "classifier or learn from one: choose two classifiers, or two models that write."
        )
    if teacher.family == "classifier" and not teacher.labels and (teaching.tune == "never" or not has_labels):
        raise RequestError("The teacher has not been trained to classify: run job=finetune on it first.")
    if (
        teacher.label_kind != "class"
        or config.data.label_kind in ("classes", "score")
        or (data and label_kind(data.examples) != "class")
    ):
        raise RequestError(
            "Only a classifier that gives each text one class can teach: for scores or several classes, train the "
            "small model with job=finetune."
        )
    held_out = {} if data else {name: check_source(preflight, f"data.{name}") for name in _given_held_out(config)}
    judged = data or next(iter(held_out.values()), None)
    if config.data.unlabeled:
        data = preflight.found["data"] = _check_prompts(preflight, data, held_out, teacher, student)
    assert data
    check_class_weights(preflight, data)
    check_model(preflight, teaching.key, data, is_teacher=True)
    if not layers:
        check_model(preflight, key, data)
    else:
        note_lost_tokens(preflight, teacher, data)
    check_trainable(preflight, student, is_cut=bool(layers))
    if layers and layers > (teacher.layers or 0):
        raise RequestError(f"The teacher has {teacher.layers} layers: keep fewer with job.student_layers=.")
    if teacher.labels and teaching.tune != "always":
        check_labels(data.examples, teacher.labels, "data.train", "the teacher")
    _check_recipe(preflight, teaching, teacher, student, has_labels=has_labels)
    if not (judged := judged or data).is_guess:
        check_figures(preflight, student.family, judged, [*figures, *DISTILLATION_FIGURES])


def _given_held_out(config: Config) -> list[str]:
    return [name for name in ("valid", "test") if getattr(config.data, name)]


def _check_prompts(
    preflight: Preflight,
    labelled: DataSample | None,
    held_out: dict[str, DataSample],
    teacher: ModelFiles,
    student: ModelFiles,
) -> DataSample:
    """The sample to check and plan by: the labelled examples, and the prompts with stand-ins for their answers."""
    config, prompts = preflight.config, check_source(preflight, "data.unlabeled")
    if labelled and labelled.columns.shape == "text":
        raise RequestError(
            "data.train is plain text, which does not mix with answers to data.unlabeled: drop one of them, or put "
            "more plain text in data.train."
        )
    can_converse = teacher.family == student.family == "causal" and student.has_chat_template
    for name, sample in {"unlabeled": prompts, **held_out}.items():
        if not can_converse and any(example.messages for example in sample.examples):
            raise RequestError(
                f"data.{name} has conversations, which need a causal teacher and a student with a chat template: "
                "choose an instruct model, or give plain prompts."
            )
    known = labelled.examples if labelled else []
    classes = teacher.labels or sorted({example.label for example in known if example.label})
    columns, answered = as_predictions(prompts.examples, classes, config.generate.max_new_tokens, like=known)
    if labelled:
        return dataclasses.replace(labelled, examples=known + answered, stand_ins=len(answered))
    for name, sample in held_out.items():
        if not (sample.is_guess or prompts.is_guess):
            check_alike(name, sample.columns, columns, "the teacher's answers")
            check_labels(sample.examples, teacher.labels or [None], f"data.{name}", "the teacher")
    if len(answered) < 2 and not config.data.valid:
        raise RequestError("data.unlabeled has one prompt, too few to train and validate: add rows, or data.valid.")
    references = [example for sample in held_out.values() if not sample.is_guess for example in sample.examples]
    return DataSample(columns, references + answered, {}, {}, [], is_coming=True, is_guess=prompts.is_guess)


def _check_recipe(
    preflight: Preflight, teaching: Teaching, teacher: ModelFiles, student: ModelFiles, *, has_labels: bool
) -> None:
    config, is_classifier = preflight.config, student.family == "classifier"
    if not has_labels and (teaching.baseline or teaching.tune == "always"):
        key = "job.baseline" if teaching.baseline else "job.tune_teacher=always"
        raise RequestError(f"{key} trains on labelled examples, and there are none: add data.train, or drop it.")
    if teaching.answers > 1 and not config.data.unlabeled:
        raise RequestError("job.teacher_answers counts answers to data.unlabeled: name that file, or drop it.")
    if is_classifier and (teaching.on_policy or teaching.answers > 1):
        key = "job.on_policy" if teaching.on_policy else "job.teacher_answers"
        raise RequestError(f"{key} is for models that write their answers, and these classify: drop it.")
    if config.train.class_weights and teaching.alpha == 1:
        preflight.notes.append("train.class_weights does nothing: job.alpha=1 leaves the labels no share of the loss.")
    if teaching.loss == "mse" and not is_classifier:
        is_known = preflight.once(knows_every_token, teacher.tokenizer_folder, student.tokenizer_folder)
        if not is_known or teacher.family != student.family:
            raise RequestError(
                f"job.loss=mse compares logits one by one, but {student.name} has tokens that {teacher.name} lacks: "
                "drop job.loss, or choose a student with the teacher's tokenizer."
            )
