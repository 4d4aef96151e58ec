"""Runs whose answers are made up in an instant, and then judged as a model's are."""

import json
import shutil

from support import Retorta

ANSWERING_JOB = """
    from retorta_ml.data.examples import Example, Prediction
    from retorta_ml.stages.judging import Judge

    def predict(job, split):
        '''Of every ten rows, the first `job.right` are right, and each seed adds one.'''
        settings = job.settings
        for row in range(settings.answered if split == "valid" else 40):
            prompt = f"{settings.word} {settings.exam} {split} {row}?"
            is_right = row % 10 < settings.right + job.config.seed
            if settings.classes:
                label, wrong = (f"{settings.word}{place % settings.classes}" for place in (row, row + 1))
                example = Example(text=prompt, label=label)
                yield Prediction(row, example, label if is_right else wrong, probability=0.5 + row / 100)
            else:
                example = Example(prompt, f"{settings.word} é pão quente")
                yield Prediction(row, example, example.response if is_right else settings.wrong if row % 2 else "é pão")

    def run(job):
        settings, splits = job.settings, [split for split in ("valid", "test") if split in job.settings.splits]
        examples = [prediction.example for prediction in predict(job, "test")]
        labels = sorted({example.label for example in examples}) if settings.classes else None
        judge = Judge(job, "classifier" if labels else "causal", examples, labels)
        for split in splits:
            for name, better in judge.figures.items():
                job.describe_figure(f"{split}_{name}", better=better, label=name.replace("_", " "), is_share=True)
        if settings.loss:
            job.describe_figure("valid_loss", better="lower", label="Validation loss")
            for step in range(1, 5):
                job.event("step", step=step, loss=settings.loss + 4 - step)
                job.event("eval", split="valid", step=step, loss=settings.loss + 4 - step)
        for split in splits:
            file = "predictions.jsonl" if split == splits[-1] else "valid_predictions.jsonl"
            seen = settings.seen if split == "test" else 0
            judge.record(split, predict(job, split), file=file, available=40, seen_in_training=seen)
"""
_DEFAULTS = dict(
    right=5, loss=2.0, splits="valid test", answered=40, wrong="nada", word="x", exam="a", classes=0, seen=0
)
MARKUP = r"""<img src=x.png onerror="document.title='ran'">$\frac{a_b}$ & 100% não|*sim*"""
RUNS = {
    "good": ["job.right=8", "job.loss=2.033"],
    "close": ["job.right=7", "job.loss=2.5", "train.lr=1e-3"],
    "blank": ["job.right=1", "job.loss=2.026", "job.wrong= "],
    "teacher": ["job.right=9", "job.loss=0", "job.splits=test"],
    "silent": ["job.splits=neither", "job.loss=1.0"],
    "sampled": ["job.answered=20", "job.right=2", "generate.temperature=0.7", "job.seen=3"],
    "elsewhere": ["job.exam=b"],
    "marked": [f"job.word={MARKUP}"],
    "_$three$": ["job.classes=3", f"job.word={MARKUP}"],
    "many": ["job.classes=35", "job.right=3"],
}


class Shelf:
    """Each run is made when it is first asked for."""

    def __init__(self, folder):
        self._retorta = Retorta(folder)
        add_answering_job(self._retorta)

    def copy(self, retorta, *names):
        for name in names:
            if not (run := self._retorta.folder / "runs" / name).exists():
                self._retorta("job=answer", "device=cpu", f"name={name}", *RUNS[name])
            shutil.copytree(run, retorta.folder / "runs" / name, ignore=shutil.ignore_patterns("code"))
        return names


def add_answering_job(retorta):
    retorta.write("jobs/answer.py", ANSWERING_JOB)
    retorta.write("conf/job/answer.yaml", "".join(f"{key}: {json.dumps(value)}\n" for key, value in _DEFAULTS.items()))


def compared(retorta, *words):
    return [json.loads(line) for line in retorta("compare", "--json", *words).stdout.splitlines()]
