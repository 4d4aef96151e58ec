"""Train a small student to predict as a larger, frozen teacher does.

python -m launcher job=distill job.teacher=openai-community/gpt2 job.student=distilbert/distilgpt2
"""

import dataclasses

from launcher.api import Config, Estimate, Job, Place, Preflight, RequestError, parse_mib, setting
from retorta_ml.memory.planning import plan_training
from retorta_ml.tokenizer.comparison import knows_every_token
from retorta_ml.training.checks import TrainingSettings, check_data, check_labels, check_model, check_trainable
from retorta_ml.training.method_checks import check_method, note_idle_ranks


def _parse_budget(text: str, key: str) -> int:
    return 0 if text == "0" else parse_mib(text, key) * 2**20


@dataclasses.dataclass
class Settings(TrainingSettings):
    teacher: str = setting("HuggingFaceTB/SmolLM2-360M-Instruct", "A hub name or a folder.", path="if_exists")
    student: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "A hub name or a folder.", path="if_exists")
    student_layers: int | None = setting(
        None, "Cut the student from the teacher, keeping this many layers.", at_least=1
    )
    loss: str = setting("kl", "How the student's outputs are compared.", choices=("kl", "reverse_kl", "jsd", "mse"))
    temperature: float = setting(2.0, "Softens both distributions; `mse` has none.", above=0)
    alpha: float = setting(0.5, "The teacher's share of the loss; the labels have the rest.", at_least=0, at_most=1)
    teacher_quantize: str = setting("none", "Storage of the teacher's weights.", choices=("none", "8bit", "4bit"))
    teacher_cache: str = setting(
        "20G",
        "Disk for all teachers' cached outputs; 0 turns it off.",
        parse=_parse_budget,
        affects_result=False,
    )


def check(preflight: Preflight) -> None:
    check_method(preflight.config)
    note_idle_ranks(preflight)
    data, layers = check_data(preflight), preflight.settings.student_layers
    teacher = check_model(preflight, "teacher", data)
    student = teacher if layers else check_model(preflight, "student", data)
    check_trainable(preflight.config, student, is_cut=bool(layers))
    if layers and layers > (teacher.layers or 0):
        raise RequestError(f"The teacher has {teacher.layers} layers: keep fewer with job.student_layers=.")
    if teacher.family != student.family:
        raise RequestError(f"The teacher is {teacher.family} and the student {student.family}: choose two of a kind.")
    if teacher.family == "classifier" and not teacher.labels:
        raise RequestError("The teacher has not been trained to classify: run job=finetune on it first.")
    if teacher.labels:
        check_labels(data.examples, teacher.labels, "data.train", "the teacher")
    if preflight.once(knows_every_token, teacher.tokenizer_folder, student.tokenizer_folder):
        return
    if not preflight.once(knows_every_token, student.tokenizer_folder, teacher.tokenizer_folder):
        raise RequestError(
            f"{teacher.name} and {student.name} have different tokenizers, so their predictions do not compare: "
            "choose a student of the teacher's family, or cut one from it with job.student_layers=N."
        )
    if student.family != "causal" or preflight.settings.loss == "mse":
        raise RequestError(
            "The student has tokens that the teacher lacks, which only a causal student under a loss other than "
            "mse can align: refit the teacher instead, and the student will adopt its tokens."
        )


def plan(preflight: Preflight, places: list[Place]) -> list[Estimate]:
    layers = preflight.settings.student_layers
    return plan_training(preflight, places, "teacher" if layers else "student", teacher_key="teacher", layers=layers)


def preview(config: Config, settings: Settings, as_json: bool) -> None:
    from retorta_ml.data.preview import show_data

    key = "teacher" if settings.student_layers else "student"
    show_data(config, getattr(settings, key), f"job.{key}", settings.trust_remote_code, as_json=as_json)


def run(job: Job) -> None:
    from retorta_ml.training import stages

    settings: Settings = job.settings
    with stages.in_allocation(job):
        splits = stages.read_data(job)
        teacher_files = stages.pinned_model(job, "teacher")
        student_files = teacher_files if settings.student_layers else stages.pinned_model(job, "student")
        dtype = stages.settle_precision(job, teacher_files, student_files)
        shards = stages.settle_sharding(
            job, splits, dtype, student_files, teacher_files, layers=settings.student_layers
        )
        teacher = stages.load_frozen(job, teacher_files, dtype, settings.teacher_quantize, shards=shards)
        student = stages.load_trainable(
            job, student_files, dtype, teacher.labels, settings.student_layers, shards=shards
        )

        limit = stages.tune_memory(job, student, stages.longest_example(job, student, splits), distils=True)
        refit = stages.Refit(job, student, splits, limit, teacher)
        course = stages.Course(job, student, splits, limit, refit, teacher)
        identity = f"{teacher_files.pin} {settings.teacher_quantize}"
        stages.cache_teacher(job, course, identity, _parse_budget(settings.teacher_cache, "job.teacher_cache"))
        job.report(teacher_parameters=teacher.size())
        stages.train_and_evaluate(job, course)
        stages.save_result(job, student)
