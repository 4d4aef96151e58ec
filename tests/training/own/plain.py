"""A job with a plain torch module. Its keys choose what it does, and what it does wrong."""

import contextlib

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from retorta_ml import api as ml


def make_data(count, seed):
    points = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return [{"point": point, "label": int(point[0] * point[1] > 0)} for point in points]


def make_module(noisy):
    middle = [nn.BatchNorm1d(16), nn.Dropout(0.2)] if noisy else []
    return nn.Sequential(nn.Linear(4, 16), *middle, nn.Tanh(), nn.Linear(16, 2))


class Classifying(ml.Task):
    figures = {"accuracy": "higher", "loss": "lower"}  # noqa: RUF012

    def __init__(self, module, options):
        super().__init__(module, {"train": make_data(30, 0), "valid": make_data(70, 1), "test": make_data(5, 2)})
        self.module, self.options = module, options
        self.temperature = torch.ones((), requires_grad="stray" in options)
        if "val" in options:
            self.data["val"] = self.data.pop("valid")
        if "loader" in options:
            self.data["train"] = torch.utils.data.DataLoader(self.data["train"])

    def batch(self, step, examples):
        if "generating" not in self.options:
            return examples
        # It depends on the module and on chance, as a student's own answers would.
        shift = torch.from_numpy(self.module(torch.eye(4, device=self.module[0].weight.device))[:, 0].cpu().numpy())
        return [example | {"point": example["point"] + shift + torch.randn(4) / 10} for example in examples]

    def loss(self, batch):
        if "cramped" in self.options and len(batch["label"]) > 2 and self.module.training:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        reduction = "mean" if "mean" in self.options else "sum"
        points = batch["point"] + (3 * torch.randn_like(batch["point"]) if "noisy" in self.options else 0)
        return cross_entropy(self.module(points) / self.temperature, batch["label"], reduction=reduction)

    def measure(self, batch):
        right = self.module(batch["point"]).argmax(-1) == batch["label"]
        total = right.float().mean() if "averaged" in self.options else right.sum()
        return {"loss": self.loss(batch), "right" if "misnamed" in self.options else "accuracy": total}


def run(job):
    options = job.settings.options.split("+")
    with contextlib.nullcontext() if "outside" in options else ml.in_allocation(job):
        module = make_module("noisy" in options)
        if "twice" in options:
            first = Classifying(module, options)
            first.data = {"train": first.data["train"]} if "unjudged" in options else first.data
            ml.train(job, first, name="" if "unnamed" in options else "first", epochs=2)
            module[0].bias.requires_grad_(False).add_(module(torch.randn(3, 4)).detach().mean())  # in no checkpoint
        ml.train(job, Classifying(module, options))
        if "unsaved" not in options:
            ml.save_model(job, module)
