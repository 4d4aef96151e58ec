"""Train a small student to predict as a larger, frozen teacher does.

python -m launcher job=distill job.teacher=openai-community/gpt2 job.student=distilbert/distilgpt2
"""

import dataclasses

from launcher.api import Config, Estimate, Job, Place, Preflight, parse_mib, setting
from retorta_ml import api as ml


def _parse_budget(text: str, key: str) -> int:
    return 0 if text == "0" else parse_mib(text, key) * 2**20


@dataclasses.dataclass
class Settings(ml.TrainingSettings):
    teacher: str = setting("HuggingFaceTB/SmolLM2-360M-Instruct", "A hub name or a folder.", path="if_exists")
    student: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "A hub name or a folder.", path="if_exists")
    student_layers: int | None = setting(
        None, "Cut the student from the teacher, keeping this many layers.", at_least=1
    )
    loss: str = setting("kl", "How the student's outputs are compared.", choices=("kl", "reverse_kl", "jsd", "mse"))
    temperature: float = setting(1.0, "Softens both distributions; `mse` has none.", above=0, formerly=2.0)
    alpha: float | None = setting(
        None,
        "The teacher's share of the loss; `auto` is 0.5, or 1 if it writes answers, or 0 if it would not help.",
        at_least=0,
        at_most=1,
        formerly=0.5,
    )
    on_policy: float = setting(
        0.0, "Share of the steps, after a warm-up, in which the student answers.", at_least=0, at_most=1
    )
    teacher_answers: int = setting(1, "Answers to each prompt of `data.unlabeled`.", at_least=1)
    tune_teacher: str = setting(
        "auto", "`auto` tunes a teacher that would not help.", choices=("auto", "always", "never"), formerly="never"
    )
    baseline: bool = setting(False, "Also train the student without a teacher, to measure the gain.")
    teacher_quantize: str = setting("none", "Storage of the teacher's weights.", choices=("none", "8bit", "4bit"))
    teacher_cache: str = setting(
        "20G", "Disk for all teachers' cached outputs; 0 turns it off.", parse=_parse_budget, affects_result=False
    )

    def teaching(self) -> ml.Teaching:
        shares = self.alpha, self.on_policy, self.teacher_answers
        return ml.Teaching(
            "teacher", self.teacher_quantize, self.loss, self.student_layers, *shares, self.tune_teacher, self.baseline
        )


def check(preflight: Preflight) -> None:
    ml.check_distillation(preflight, "student", preflight.settings.teaching())


def plan(preflight: Preflight, places: list[Place]) -> list[Estimate]:
    return ml.plan_distillation(preflight, places, "student", preflight.settings.teaching())


def preview(config: Config, settings: Settings, as_json: bool, tokens: bool = False) -> None:
    ml.show_data(config, settings, settings.teaching().student_key("student"), as_json=as_json, tokens=tokens)


def run(job: Job) -> None:
    settings: Settings = job.settings
    with ml.in_allocation(job):
        labelled = ml.read_data(job)
        teacher = ml.prepare_teacher(job, labelled, "student", settings.teaching())
        splits = ml.add_teacher_answers(job, teacher, labelled)
        if settings.baseline:
            ml.train_baseline(job, teacher, labelled, splits)
        student = ml.load_student(job, teacher, splits)
        task = ml.Distillation(
            student,
            teacher.model,
            splits,
            loss=settings.loss,
            temperature=settings.temperature,
            alpha=teacher.alpha,
            on_policy=teacher.on_policy,
            cache_bytes=_parse_budget(settings.teacher_cache, "job.teacher_cache"),
        )
        ml.train(job, task)
        ml.compare_with_teacher(job, teacher, student, splits)
        ml.save_model(job, student)
