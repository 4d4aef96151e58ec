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
    temperature: float = setting(2.0, "Softens both distributions; `mse` has none.", above=0)
    alpha: float = setting(0.5, "The teacher's share of the loss; the labels have the rest.", at_least=0, at_most=1)
    teacher_quantize: str = setting("none", "Storage of the teacher's weights.", choices=("none", "8bit", "4bit"))
    teacher_cache: str = setting(
        "20G", "Disk for all teachers' cached outputs; 0 turns it off.", parse=_parse_budget, affects_result=False
    )

    def teaching(self) -> ml.Teaching:
        return ml.Teaching("teacher", self.teacher_quantize, self.loss, self.student_layers)


def check(preflight: Preflight) -> None:
    ml.check_training(preflight, "student", preflight.settings.teaching())
    if preflight.config.train.class_weights and preflight.settings.alpha == 1:
        preflight.notes.append("train.class_weights does nothing: job.alpha=1 leaves the labels no share of the loss.")


def plan(preflight: Preflight, places: list[Place]) -> list[Estimate]:
    return ml.plan_training(preflight, places, "student", preflight.settings.teaching())


def preview(config: Config, settings: Settings, as_json: bool) -> None:
    ml.show_data(config, settings, settings.teaching().student_key("student"), as_json=as_json)


def run(job: Job) -> None:
    settings: Settings = job.settings
    with ml.in_allocation(job):
        splits = ml.read_data(job)
        student, teacher = ml.load_student_and_teacher(job, splits, "student", settings.teaching())
        task = ml.Distillation(
            student,
            teacher,
            splits,
            loss=settings.loss,
            temperature=settings.temperature,
            alpha=settings.alpha,
            cache_bytes=_parse_budget(settings.teacher_cache, "job.teacher_cache"),
        )
        ml.train(job, task)
        ml.save_model(job, student)
