"""How much of the gap between a student that trains alone and its teacher is closed by `job=distill`.

    python -m benchmarks.distillation DATA RUNS [--trials NAME ...] [--seeds 0 1 2]
    python -m benchmarks.distillation DATA RUNS --choose job.temperature=2 job.on_policy=0.5,job.loss=reverse_kl ...

DATA has instructions/instructions.json, faquad/train.json and portuguese/train.jsonl. Each run has one core, and leaves
its figures in RUNS/results, from which a stopped benchmark goes on. `--choose` tries recipes, and never reads the
held-out rows; with `--classifier` it tries them on a classifier's task that no trial has.
"""

import argparse
import dataclasses
import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.distillation_data import Files, books, instructions, topics
from benchmarks.runs import events, launch

GPT2, DISTILGPT2, PYTHIA = "openai-community/gpt2", "distilbert/distilgpt2", "EleutherAI/pythia-70m"
MULTILINGUAL, MINILM = (
    f"sentence-transformers/{name}-v2" for name in ("paraphrase-multilingual-MiniLM-L12", "all-MiniLM-L6")
)
_EVERY_RUN = "cpus=1", "generate.max_new_tokens=32", "eval.examples=null"
_CHOOSING = (
    *("job.tune_teacher=never", "eval.examples=0", "job.alpha=1", "job.temperature=1", "job.loss=kl"),
    *("job.on_policy=0", "job.teacher_answers=1", "train.epochs=1", "train.lr=1e-4", "train.dropout=0"),
)
"""What a recipe of `--choose` changes."""
_TRL = "--beta=0", "--lr=2e-4", "--warm-up=LABELLED"
_SPEED_STEPS, _SPEED_BATCH = 16, 16

Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Trial:
    teacher: str
    student: str
    least: float
    """The share of the gap that must be closed."""
    is_tuned: bool = True
    settings: tuple[str, ...] | None = None
    """In place of the prompts."""


TRIALS = {
    "tuned": Trial(GPT2, DISTILGPT2, 0.75),
    "untuned": Trial(GPT2, DISTILGPT2, 0, is_tuned=False),
    "untuned-no-prompts": Trial(GPT2, DISTILGPT2, 0, is_tuned=False, settings=("train.epochs=5",)),
    "pythia": Trial(GPT2, PYTHIA, 0.5),
    "topics": Trial(MULTILINGUAL, MINILM, 0.5),
}


@dataclasses.dataclass(frozen=True)
class Bench:
    runs: Path
    name: str
    files: Files
    figure: str
    precision: str

    def teacher(self, model: str) -> Result:
        epochs, lr = (2, 2e-4) if model == GPT2 else (6, 2e-4)
        return self._tune(f"teacher-{Path(model).name}", model, self.files.taught, epochs, lr, 0, keeps=True)

    def alone(self, model: str, seed: int) -> Result:
        epochs = 50 if model == MINILM else 5  # a new head needs more steps
        return self._tune(f"alone-{Path(model).name}-{seed}", model, self.files.labelled, epochs, 1e-4, seed)

    def distil(self, name: str, trial: Trial, seed: int, *settings: str) -> Result:
        teacher = self._model(self.teacher(trial.teacher)) if trial.is_tuned else trial.teacher
        words = ["job=distill", f"job.teacher={teacher}", f"job.student={trial.student}", f"seed={seed}"]
        words += [f"data.train={self.files.labelled}", *(trial.settings or [f"data.unlabeled={self.files.unlabeled}"])]
        return self._run(f"{name}-{seed}", [*words, *settings], keeps=(name, seed) == ("tuned", 0))

    def peer(self, name: str, seed: int, seconds: float, *options: str) -> Result:
        folder = self.runs / f"{self.name}-{name}-{seed}-model"

        def measure() -> Result:
            trained = self._trl(folder, f"--seconds={seconds}", f"--seed={seed}", *options)
            judged = self._launch(f"{name}-{seed}", ["job=evaluate", f"job.model={folder}"], keeps=False)
            shutil.rmtree(folder)
            return judged | trained | {"settings": options}

        return self._kept(f"{name}-{seed}", measure)

    def on_policy_speeds(self) -> Result:
        """Tokens of prompts and answers a second. Both start from a trained student, so their answers are as long."""

        def measure() -> Result:
            student, teacher = self._model(self.distil("tuned", TRIALS["tuned"], 0)), self._model(self.teacher(GPT2))
            words = ["job=distill", f"job.teacher={teacher}", f"job.student={student}", "job.tune_teacher=never"]
            words += ["job.alpha=1", "job.on_policy=1", f"data.train={self.files.taught}", "train.lr=1e-5"]
            words += [f"train.max_steps={2 * _SPEED_STEPS}", f"train.batch_size={_SPEED_BATCH}", "cpus=1"]
            words += [f"train.precision={self.precision}", f"train.logging_steps={_SPEED_STEPS}"]
            status = launch(self.runs, "speed", *words)
            options = f"--student={student}", f"--steps={_SPEED_STEPS}", f"--batch-size={_SPEED_BATCH}", "--lr=1e-5"
            peer = self._trl(self.runs / "speed-model", *options)
            for folder in (status["path"], self.runs / "speed-model"):
                shutil.rmtree(folder)
            theirs = (peer["answer_tokens"] + peer["prompt_tokens"]) / peer["seconds"]
            return {"retorta": events(status, "step")[-1]["tokens_per_s"], "trl": theirs}

        return self._kept("on-policy-speed", measure)

    def _trl(self, folder: Path, *options: str) -> Result:
        prompts = "--prompts", str(self.files.labelled), str(self.files.unlabeled)
        given = f"--teacher={self._model(self.teacher(GPT2))}", f"--to={folder}", *prompts
        options = tuple(option.replace("LABELLED", str(self.files.labelled)) for option in options)
        command = [
            sys.executable,
            "-m",
            "benchmarks.distillation_peer",
            f"--precision={self.precision}",
            *given,
            *options,
        ]
        return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))

    def _tune(
        self, name: str, model: str, data: Path, epochs: int, lr: float, seed: int, keeps: bool = False
    ) -> Result:
        """On all of `data`, of which the validation rows are a part too: nothing is chosen by them."""
        words = ["job=finetune", f"job.model={model}", f"data.train={data}", f"data.valid={self.files.labelled}"]
        words += [f"train.epochs={epochs}", f"train.lr={lr}", "train.batch_size=16", "train.eval_steps=10000"]
        return self._run(name, [*words, "refit.mode=never", "eval.examples=0", f"seed={seed}"], keeps=keeps)

    def _run(self, name: str, words: Sequence[str], *, keeps: bool) -> Result:
        return self._kept(name, lambda: self._launch(name, words, keeps=keeps))

    def _launch(self, name: str, words: Sequence[str], *, keeps: bool) -> Result:
        common = *_EVERY_RUN, f"train.precision={self.precision}", f"data.test={self.files.held_out}"
        status = launch(self.runs, f"{self.name}-{name}", *common, *words)
        run, metrics = Path(status["path"]), status["metrics"]
        for weights in [*run.glob("checkpoints"), *run.glob("teacher"), *(() if keeps else run.glob("model"))]:
            shutil.rmtree(weights)
        return {
            "run": run.name,
            "score": 100 * metrics[f"test_{self.figure}"],
            "loss": metrics["test_loss"],
            "kl": metrics.get("test_kl"),
            "cpu_seconds": sum(event["cpu_seconds"] for event in events(status, "attempt_ended")),
            "settings": [word for word in words if str(self.runs) not in word],
            "teacher_was_tuned": bool(events(status, "teacher_tuned")),
            "verdict": next((event["verdict"] for event in events(status, "verdict")), None),
        }

    def _model(self, result: Result) -> Path:
        return self.runs / str(result["run"]) / "model"

    def _kept(self, name: str, measure: Callable[[], Result]) -> Result:
        if not (file := self.runs / "results" / f"{self.name}-{name}.json").is_file():
            result = measure()
            file.parent.mkdir(exist_ok=True)
            file.write_text(json.dumps(result, ensure_ascii=False))
        return dict(json.loads(file.read_bytes()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=lambda text: Path(text).resolve())
    parser.add_argument("--trials", nargs="+", choices=[*TRIALS, "trl", "speed"], default=[*TRIALS, "trl", "speed"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--choose", nargs="+", metavar="RECIPE", help="settings joined by commas, or trl and its options"
    )
    parser.add_argument("--classifier", action="store_true", help="that --choose is for")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32", help="bf16 only if the CPU has it")
    args = parser.parse_args()
    if args.choose and args.classifier:
        of_books = Bench(args.runs, "books", books(args.data, args.runs / "books"), "accuracy", args.precision)
        return choose(of_books, TRIALS["topics"], args.choose, args.seeds)
    name = "choosing" if args.choose else "instructions"
    files = instructions(args.data, args.runs / name, for_choosing=bool(args.choose))
    bench = Bench(args.runs, name, files, "rouge_l", args.precision)
    if args.choose:
        return choose(bench, TRIALS["tuned"], args.choose, args.seeds)
    of_topics = Bench(args.runs, "topics", topics(args.data, args.runs / "topics"), "accuracy", args.precision)
    met = [
        close_gap(of_topics if name == "topics" else bench, name, args.seeds) for name in args.trials if name in TRIALS
    ]
    met += [beat_trl(bench, args.seeds)] if "trl" in args.trials else []
    met += [outrun_trl(bench)] if "speed" in args.trials else []
    return 0 if all(met) else 1


def close_gap(bench: Bench, name: str, seeds: Sequence[int]) -> bool:
    trial = TRIALS[name]
    teacher, alone = bench.teacher(trial.teacher), [bench.alone(trial.student, seed) for seed in seeds]
    distilled, start = [bench.distil(name, trial, seed) for seed in seeds], _mean(alone)
    closed = [100 * (result["score"] - start) / (teacher["score"] - start) for result in distilled]
    print(
        f"{name}: tuned teacher {teacher['score']:.1f}, alone {_scores(alone)}, distilled {_scores(distilled)}; "
        f"{_spread(closed)}% of the gap, and at least {trial.least:.0%} is wanted",
        flush=True,
    )
    return statistics.fmean(closed) >= 100 * trial.least


def beat_trl(bench: Bench, seeds: Sequence[int]) -> bool:
    """TRL trains for as long as the longest whole run of ours took, with its loading, answering and judging."""
    ours = [bench.distil("tuned", TRIALS["tuned"], seed) for seed in seeds]
    seconds = max(result["cpu_seconds"] for result in ours)
    theirs = [bench.peer("trl", seed, seconds, *_TRL) for seed in seeds]
    print(f"trl: in {seconds:.0f} s of CPU time, TRL {_scores(theirs)} and Retorta {_scores(ours)}", flush=True)
    return _mean(ours) > _mean(theirs)


def outrun_trl(bench: Bench) -> bool:
    ours, theirs = bench.on_policy_speeds().values()
    print(f"speed: on-policy, TRL {theirs:.0f} and Retorta {ours:.0f} tokens a second: {ours / theirs:.2f} times")
    return bool(ours >= 1.5 * theirs)


def choose(bench: Bench, trial: Trial, recipes: Sequence[str], seeds: Sequence[int]) -> int:
    print(f"{bench.teacher(trial.teacher)['score']:.1f}  the teacher", flush=True)
    for recipe in recipes:
        name, words = recipe.replace("=", "-").replace(",", "_"), recipe.split(",")
        if words[0] == "alone":
            results = [bench.alone(trial.student, seed) for seed in seeds]
        elif words[0] == "trl":
            results = [bench.peer(name, seed, float(words[1]), *words[2:]) for seed in seeds]
        else:
            results = [bench.distil(name, trial, seed, *_CHOOSING, *words) for seed in seeds]
        loss, seconds = (statistics.fmean(result[key] for result in results) for key in ("loss", "cpu_seconds"))
        print(f"{_scores(results)}  loss {loss:.3f}  {seconds:.0f} s  {recipe}", flush=True)
    return 0


def _mean(results: Sequence[Result]) -> float:
    return statistics.fmean(result["score"] for result in results)


def _scores(results: Sequence[Result]) -> str:
    return _spread([result["score"] for result in results])


def _spread(values: Sequence[float]) -> str:
    """The mean, and the standard deviation."""
    return f"{statistics.fmean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")


if __name__ == "__main__":
    sys.exit(main())
