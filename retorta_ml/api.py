"""The library's public API, for the built-in jobs and for yours. See docs/own-training.md.

A name is imported when it is first used. So a job that writes `from retorta_ml import api as ml`, and uses those that
need torch only inside `run`, is still submitted quickly, and from a machine without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

_NAMES_BY_MODULE = {
    "stages.allocation": ["in_allocation"],
    "stages.chat.start": ["chat"],
    "stages.checks": ["check_refit", "check_training"],
    "stages.distillation.checks": ["check_distillation"],
    "stages.distillation.comparison": ["compare_with_teacher", "train_baseline"],
    "stages.distillation.planning": ["plan_distillation"],
    "stages.distillation.teacher": ["load_student", "prepare_teacher"],
    "stages.distillation.teacher_answers": ["add_teacher_answers"],
    "stages.export": ["check_export", "export_model", "plan_export"],
    "stages.inference": ["evaluate", "generate"],
    "stages.inference_checks": ["InferenceSettings", "check_inference", "plan_inference"],
    "stages.inputs": ["Teaching", "TrainingSettings", "fetch", "read_data"],
    "stages.lm_eval": ["check_lm_eval", "run_lm_eval"],
    "stages.models": ["load_for_inference", "load_model", "save_model"],
    "stages.planning": ["plan_training"],
    "stages.preferences": ["check_preferences"],
    "stages.preview": ["show_data"],
    "stages.program.command": ["check_program"],
    "stages.program.process": ["run_program"],
    "stages.training": ["refit_vocabulary", "train"],
    "tasks.distillation": ["Distillation"],
    "tasks.preference": ["Preference"],
    "tasks.supervised": ["Supervised"],
    "tasks.task": ["Task"],
}

if TYPE_CHECKING:
    from retorta_ml.stages.allocation import in_allocation as in_allocation
    from retorta_ml.stages.chat.start import chat as chat
    from retorta_ml.stages.checks import check_refit as check_refit, check_training as check_training
    from retorta_ml.stages.distillation.checks import check_distillation as check_distillation
    from retorta_ml.stages.distillation.comparison import (
        compare_with_teacher as compare_with_teacher,
        train_baseline as train_baseline,
    )
    from retorta_ml.stages.distillation.planning import plan_distillation as plan_distillation
    from retorta_ml.stages.distillation.teacher import load_student as load_student, prepare_teacher as prepare_teacher
    from retorta_ml.stages.distillation.teacher_answers import add_teacher_answers as add_teacher_answers
    from retorta_ml.stages.export import (
        check_export as check_export,
        export_model as export_model,
        plan_export as plan_export,
    )
    from retorta_ml.stages.inference import evaluate as evaluate, generate as generate
    from retorta_ml.stages.inference_checks import (
        InferenceSettings as InferenceSettings,
        check_inference as check_inference,
        plan_inference as plan_inference,
    )
    from retorta_ml.stages.inputs import (
        Teaching as Teaching,
        TrainingSettings as TrainingSettings,
        fetch as fetch,
        read_data as read_data,
    )
    from retorta_ml.stages.lm_eval import check_lm_eval as check_lm_eval, run_lm_eval as run_lm_eval
    from retorta_ml.stages.models import (
        load_for_inference as load_for_inference,
        load_model as load_model,
        save_model as save_model,
    )
    from retorta_ml.stages.planning import plan_training as plan_training
    from retorta_ml.stages.preferences import check_preferences as check_preferences
    from retorta_ml.stages.preview import show_data as show_data
    from retorta_ml.stages.program.command import check_program as check_program
    from retorta_ml.stages.program.process import run_program as run_program
    from retorta_ml.stages.training import refit_vocabulary as refit_vocabulary, train as train
    from retorta_ml.tasks.distillation import Distillation as Distillation
    from retorta_ml.tasks.preference import Preference as Preference
    from retorta_ml.tasks.supervised import Supervised as Supervised
    from retorta_ml.tasks.task import Task as Task
else:
    __all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names)

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(f"retorta_ml.{module}"), name)
        raise AttributeError(f"retorta_ml.api has no {name}, but {', '.join(__all__)}")
