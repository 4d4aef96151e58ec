"""A run's events and metrics, in the form of the two files that Hugging Face's Trainer leaves."""

import math
from typing import Any

from retorta_ml.export.origin import Origin

Entry = dict[str, float]
_NOT_FIGURES = ("time", "attempt", "step")


def all_results(run: Origin) -> dict[str, float]:
    """The final figures. The Trainer calls the validation split `eval`."""
    results = {
        _as_eval(name): value for name, value in _numbers(run.metrics).items() if name.startswith(("valid_", "test_"))
    }
    results |= {_as_eval(f"{event['split']}_samples"): event["examples"] for event in run.all("tokens")}
    if run.last("train"):
        results |= {name: value for name, value in _summary(run, _history(run)).items() if name != "step"}
    return results


def trainer_state(run: Origin, model_folder: str) -> dict[str, Any]:
    """For `TrainerState.load_from_json`, which refuses any other key. The run must have trained."""
    schedule, history = run.last("train"), _history(run)
    summary = _summary(run, history)
    best_step, best_metric = _best(run, history, int(summary["step"]))
    return {
        "best_global_step": best_step,
        "best_metric": best_metric,
        "best_model_checkpoint": None if best_step is None else model_folder,  # which loads, as a checkpoint would not
        "epoch": summary["epoch"],
        "global_step": summary["step"],
        "max_steps": schedule["total_steps"],
        "num_train_epochs": math.ceil(schedule["epochs"]),
        "train_batch_size": run.setting("train.batch_size"),
        **{name: schedule[name] for name in ("logging_steps", "eval_steps", "save_steps")},
        "log_history": [*history, summary],
        "num_input_tokens_seen": 0,
        "total_flos": 0.0,
        "is_local_process_zero": True,
        "is_world_process_zero": True,
        "is_hyper_param_search": False,
        "trial_name": None,
        "trial_params": None,
        "stateful_callbacks": {},
    }


def _history(run: Origin) -> list[Entry]:
    """By step, a step's loss before its validation. What a crash undid is left out."""
    entries: dict[tuple[int, bool], Entry] = {}
    resumed = {event.get("attempt"): event["step"] for event in run.all("resumed")}
    for event in run.events:
        if event["event"] == "train":
            entries = {key: entry for key, entry in entries.items() if key[0] <= resumed.get(event.get("attempt"), 0)}
        elif not isinstance(step := event.get("step"), int):
            continue
        elif event["event"] == "step" and "lr" in event:
            entry = {"loss": event["loss"], "grad_norm": event["grad_norm"], "learning_rate": event["lr"]}
            entries[step, False] = _numbers(entry)
        elif event["event"] == "eval" and event.get("split") == "valid":
            figures = {f"eval_{name}": value for name, value in _numbers(event).items() if name not in _NOT_FIGURES}
            entries.setdefault((step, True), {}).update(figures)
    epochs_a_step = (schedule := run.last("train"))["epochs"] / schedule["total_steps"]
    return [
        entry | {"epoch": round(step * epochs_a_step, 12), "step": step} for (step, _), entry in sorted(entries.items())
    ]


def _summary(run: Origin, history: list[Entry]) -> Entry:
    end = history[-1] if history else {"epoch": 0.0, "step": 0}
    summary = {"epoch": end["epoch"], "step": end["step"], "total_flos": 0.0, "train_runtime": _seconds_in_loop(run)}
    if logged := [entry for entry in history if "loss" in entry]:  # each is the mean since the one before
        starts = [0, *(entry["step"] for entry in logged)]
        total = sum(entry["loss"] * (entry["step"] - start) for entry, start in zip(logged, starts, strict=False))
        summary["train_loss"] = total / starts[-1]
    examples = next((event["examples"] for event in run.all("tokens") if event["split"] == "train"), None)
    samples = examples * end["epoch"] if examples else run.setting("train.batch_size") * end["step"]
    for name, count in {"samples": samples, "steps": end["step"]}.items():
        summary[f"train_{name}_per_second"] = round(count / summary["train_runtime"], 3)
    return summary


def _seconds_in_loop(run: Origin) -> float:
    """Of all attempts, with their validations and without the waits between them."""
    began, ended = {}, {}
    for event in run.events:
        if event["event"] == "train":
            began[event.get("attempt")] = event["time"]
        elif event["event"] == "step" or (event["event"] == "eval" and event.get("split") == "valid"):
            ended[event.get("attempt")] = event["time"]
    return float(max(round(sum(ended.get(attempt, time) - time for attempt, time in began.items()), 3), 0.001))


def _best(run: Origin, history: list[Entry], last_step: int) -> tuple[int | None, float | None]:
    """Only a run that keeps its best weights has any."""
    figure = run.setting("train.best_by")
    if not figure and not run.setting("train.patience"):
        return None, None
    step = run.last("early_stop").get("best_step", last_step)
    figures = {name: value for entry in history if entry["step"] == step for name, value in entry.items()}
    first = next((name for name in figures if name.startswith("eval_")), "")
    return step, figures.get(f"eval_{figure.removeprefix('valid_').removeprefix('eval_')}" if figure else first)


def _as_eval(name: str) -> str:
    return f"eval_{name.removeprefix('valid_')}" if name.startswith("valid_") else name


def _numbers(values: dict[str, Any]) -> Entry:
    return {name: value for name, value in values.items() if type(value) in (int, float)}
