"""A teacher that suits the task: judged on the validation data, and tuned first if it would not help."""

import dataclasses
import math

from launcher.api import Config, Job, Refit
from retorta_ml.data.splits import Splits
from retorta_ml.distributed import ranks
from retorta_ml.evaluation.verdict import Scored, why_no_help
from retorta_ml.models.loading import Model
from retorta_ml.models.locate import ModelFiles
from retorta_ml.stages.distillation.examining import examine, examined, report_figures, scores_file, train_and_examine
from retorta_ml.stages.distillation.tuning import tuned_teacher
from retorta_ml.stages.inputs import Teaching, pinned_model
from retorta_ml.stages.metric_checks import answer_figures
from retorta_ml.stages.models import Placement, for_a_while, load_learner, load_teacher, settle_placement
from retorta_ml.training.schedule import plan_schedule, steps_per_epoch

_ALPHA, _ALPHA_WITH_PROMPTS = 0.5, 1.0
_TRIAL_STEPS, _TRIAL_SHARE, _TRIAL_EPOCHS = 32, 0.1, 5


@dataclasses.dataclass(frozen=True)
class PreparedTeacher:
    model: Model
    teaching: Teaching
    placement: Placement
    was_tuned: bool
    objection: str | None
    """Why it would not help, if it was found so."""
    alpha: float
    """The setting, with `auto` decided."""

    @property
    def on_policy(self) -> float:
        return 0.0 if self.is_ignored else self.teaching.on_policy

    @property
    def role(self) -> str:
        """Under which it was examined."""
        return "tuned_teacher" if self.was_tuned else "teacher"

    @property
    def is_ignored(self) -> bool:
        """Whether the student learns from the labels alone."""
        return bool(self.objection) and self.teaching.alpha is None


def prepare_teacher(job: Job, splits: Splits, key: str, teaching: Teaching) -> PreparedTeacher:
    """Load the teacher of the student that `job.KEY` names, judge it, and tune it as `teaching.tune` says."""
    files, placement = pinned_model(job, teaching.key), settle_placement(job, splits, key, teaching)
    is_in_doubt = bool(splits.train_count) and (teaching.tune == "auto" or teaching.alpha is None)
    objection = None
    if files.family == "classifier" and not files.labels:
        objection = "has not been trained to classify"
    elif is_in_doubt and teaching.tune != "always":
        objection = _judge(job, splits, placement, teaching, files, "teacher")
    tuned = None
    if teaching.tune == "always" or (objection and teaching.tune == "auto"):
        job.log("teacher", f"it {objection}, so it is tuned first" if objection else "tuned first, as set")
        if tuned := tuned_teacher(job, splits, placement, teaching, files):
            is_in_doubt = teaching.alpha is None
            objection = _judge(job, splits, placement, teaching, tuned, "tuned_teacher") if is_in_doubt else None
        elif teaching.tune == "always" and not (
            objection := _judge(job, splits, placement, teaching, files, "teacher")
        ):
            job.warn("This node has no room to tune the teacher, which teaches as it is.", teacher="untuned")

    role = "tuned_teacher" if tuned else "teacher"
    model = load_teacher(job, placement, tuned or files, teaching.quantize, role)
    job.report(teacher_parameters=model.network.size())
    for split in (splits.valid, splits.test):
        if split and next(iter(split), None):
            report_figures(job, "teacher", split.name, examine(job, model, role, splits, split))
    if tuned and (before := examined(job, "teacher", "valid")):
        report_figures(job, "teacher", "valid", before, "_before")
    alpha = _settle_alpha(job, model, teaching, objection)
    if _began_in_students_template(job):
        trusts = job.settings.trust_remote_code
        model.tokenizer.chat_template = placement.student.load_tokenizer(trust_remote_code=trusts).chat_template
    teacher = PreparedTeacher(model, teaching, placement, bool(tuned), objection, alpha)
    shares = {"alpha": alpha, "on_policy": teacher.on_policy}
    job.event("recipe", ", ".join(f"{name} {value:g}" for name, value in shares.items()), **shares)
    if objection:
        _warn(job, teacher)
    return teacher


def load_student(job: Job, teacher: PreparedTeacher, splits: Splits, role: str = "model") -> Model:
    """Ready to be trained as `train.` says, with the teacher's classes. `role` names its event."""
    return load_learner(job, splits, teacher.placement, teacher.teaching, teacher.model, role)


def _judge(
    job: Job, splits: Splits, placement: Placement, teaching: Teaching, files: ModelFiles, role: str
) -> str | None:
    """Why the teacher would not help, if so. It must beat the student after a short trial on the labels alone."""
    decision = f"judged-{role}"
    if not (judged := ranks.from_first(lambda: job.recall(decision))):
        with for_a_while():
            judged = {"objection": _compare_with_trial(job, splits, placement, teaching, files, role)}
        said = judged["objection"] or "is better at the task than the student after a short trial"
        job.event("teacher_judged", f"the {role.replace('_', ' ')} {said}", role=role, **judged)
        job.remember(decision, judged)
    objection: str | None = judged["objection"]
    return objection


def _compare_with_trial(
    job: Job, splits: Splits, placement: Placement, teaching: Teaching, files: ModelFiles, role: str
) -> str | None:
    teacher = load_teacher(job, placement, files, teaching.quantize, role)
    figures = examine(job, teacher, role, splits, splits.valid)
    if examined(job, "trial", "valid") is None:
        student = load_learner(job, splits, placement, teaching, teacher, "trial_model")
        train_and_examine(job, student, "trial", splits, _trial_config(job.config, splits.train_count), [splits.valid])
    sides = (
        Scored(figures, scores_file(job, role, "valid")),
        Scored(examined(job, "trial", "valid") or {}, scores_file(job, "trial", "valid")),
    )
    better = answer_figures(job.config, teacher.network.family, splits.references)
    return ranks.from_first(lambda: why_no_help(*sides, better))


def _trial_config(config: Config, examples: int) -> Config:
    """Enough to learn the form of the answers, at a small part of the run's cost."""
    steps = max(_TRIAL_STEPS, math.ceil(_TRIAL_SHARE * plan_schedule(config.train, examples).total_steps))
    most = _TRIAL_EPOCHS * steps_per_epoch(examples, config.train.batch_size)
    steps = min(steps, config.train.max_steps or most, most)
    train = dataclasses.replace(config.train, max_steps=steps, eval_steps=steps, patience=None, best_by=None)
    return dataclasses.replace(config, train=dataclasses.replace(train, save_steps=None), refit=Refit(mode="never"))


def _settle_alpha(job: Job, teacher: Model, teaching: Teaching, objection: str | None) -> float:
    """Kept for later attempts, whose release may have other defaults."""
    auto = 0.0 if objection else _ALPHA_WITH_PROMPTS if job.config.data.unlabeled and not teacher.labels else _ALPHA
    chosen = {"alpha": auto if teaching.alpha is None else teaching.alpha}
    alpha: float = ranks.from_first(lambda: job.recall("recipe") or chosen)["alpha"]
    job.remember("recipe", {"alpha": alpha})
    return alpha


def _began_in_students_template(job: Job) -> bool:
    """Earlier releases gave the teacher the student's tokens, whatever its own template, and recorded no choice."""
    found = ranks.from_first(lambda: job.recall("reading") or {"is_students": any(job.checkpoints_dir.glob("step-*"))})
    job.remember("reading", found)
    return bool(found["is_students"])


def _warn(job: Job, teacher: PreparedTeacher) -> None:
    if teacher.was_tuned:
        found, fix = f"Even after tuning, the teacher {teacher.objection}", "choose a stronger teacher"
    elif teacher.teaching.tune == "never":
        found, fix = f"The teacher {teacher.objection}", "drop job.tune_teacher=never, or choose a stronger one"
    else:
        found = f"The teacher {teacher.objection}, and this node has no room to tune it"
        fix = "tune it with job=finetune on a larger GPU, or choose a smaller one"
    if teacher.is_ignored:
        unused = ", without data.unlabeled" * bool(job.config.data.unlabeled)
        job.warn(f"{found}. So the student learns from the labels alone{unused}: {fix}.", teacher="ignored")
    else:
        job.warn(f"{found}. It teaches all the same, as job.alpha is set: drop that, or {fix}.", teacher="unfit")
