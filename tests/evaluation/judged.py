"""Real runs without a model, which judge the answers that a test gives them."""

import contextlib
import itertools
import json
from pathlib import Path

from launcher.config.compose import compose
from launcher.requests.request import make_request
from launcher.runs.folder import RunFolder
from launcher.runtime.heartbeat import Heartbeat
from launcher.runtime.job import Job
from launcher.runtime.ranks import Rank, Report
from launcher.submission.freeze import Freezer
from retorta_ml.data.examples import Example, Prediction
from retorta_ml.stages.judging import Judge
from retorta_ml.stages.metric_checks import check_metrics


def answers(rows, **more):
    """Each row is an answer, then its references."""
    return [
        Prediction(row, Example(f"Pergunta {row}?", reference, other_responses=others or None), text, **more)
        for row, (text, reference, *others) in enumerate(rows)
    ]


def classes(predicted, expected):
    return [
        Prediction(row, Example(text=f"Texto {row}", label=str(label)), str(guess), probability=0.75)
        for row, (guess, label) in enumerate(zip(predicted, expected, strict=True))
    ]


def checked(words, family, examples):
    request = make_request(compose(["job=gpucheck", "debug=true", *words]).config, may_download=False)
    check_metrics(request.preflight, family, examples)
    return request


class Judged:
    """A run under the working folder, with its judge."""

    _numbers = itertools.count()

    def __init__(self, predictions, *words):
        family = "causal" if predictions[0].probability is None else "classifier"
        examples = [prediction.example for prediction in predictions]
        request = checked(words, family, examples)
        self.run = RunFolder(Path(request.config.runs_dir, f"run-{next(self._numbers)}"))
        Freezer().create(request, self.run)
        heartbeat = Heartbeat(Report(0, "here"), self.run.state_dir / "report.json")
        self.job = Job(self.run, request.config, Rank(), heartbeat, contextlib.ExitStack())
        self.judge, self.predictions = Judge(self.job, family, examples, ()), predictions

    def record(self, split="test", predictions=None, **more):
        options = dict(file="predictions.jsonl", available=len(self.predictions), seen_in_training=None) | more
        self.values = self.judge.record(split, iter(predictions or self.predictions), **options)
        return self

    def evaluation(self):
        return json.loads((self.run.path / "evaluation.json").read_bytes())

    def rows(self):
        return list(map(json.loads, (self.run.path / "predictions.jsonl").read_text(encoding="utf-8").splitlines()))

    def warnings(self):
        return {event["answers"]: event["message"] for event in self.run.events() if event["event"] == "warning"}
