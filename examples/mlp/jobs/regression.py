"""The models and the task of the job `mlp`. This file imports torch, so that job imports it only inside `run`."""

from torch import nn

from retorta_ml import api as ml


def make_mlp(length: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(length, hidden), nn.ReLU(), nn.Linear(hidden, length))


class Regression(ml.Task):
    """Fit `mlp` to the answers of the examples or, given a teacher, to what that makes of their prompts."""

    def __init__(self, mlp: nn.Module, data: dict, teacher: nn.Module | None = None) -> None:
        super().__init__(mlp, data)
        self.mlp, self.teacher = mlp, teacher

    def loss(self, batch):
        prompts, answers = batch
        targets = self.teacher(prompts) if self.teacher else answers
        return (self.mlp(prompts) - targets).square().sum()

    def count(self, example) -> int:
        _prompt, answer = example
        return len(answer)
