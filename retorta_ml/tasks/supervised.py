"""Training a transformer on the answers or classes in its data."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from launcher.api import JobError
from retorta_ml.context import Reporter
from retorta_ml.data.examples import Example
from retorta_ml.data.splits import Splits
from retorta_ml.data.token_cache import Counts, Tokens, tokenize
from retorta_ml.data.token_ids import decode_all
from retorta_ml.data.tokenizing import Encoded, Encoder
from retorta_ml.distributed import ranks
from retorta_ml.evaluation.sums import (
    classification_figures,
    correlation,
    count_by_class,
    count_flags,
    flag_figures,
    language_figures,
    sum_scores,
)
from retorta_ml.generation.answering import Answerer
from retorta_ml.generation.choosing import Decoding
from retorta_ml.models.batch import Batch
from retorta_ml.models.head import LABEL_LOSSES, ChunkedLoss, Loss, label_loss
from retorta_ml.models.loading import Model
from retorta_ml.models.network import Network
from retorta_ml.tasks import figures_of
from retorta_ml.tasks.task import Task, add_up
from retorta_ml.tasks.weighting import weighted

_SUMS = {"class": count_by_class, "classes": count_flags, "score": sum_scores}


def report_tokens(reporter: Reporter, split: str, counts: Counts, max_length: int) -> None:
    reporter.event("tokens", f"{split}: {counts.describe(max_length)}", split=split, **dataclasses.asdict(counts))
    if counts.examples and (warning := counts.warning(split, max_length)):
        reporter.warn(warning, lost_share=counts.lost_share)


class TokenTask(Task[Encoded]):
    """Of a transformer. Its figure `loss` is always the labels' cross entropy, so that it compares across jobs."""

    unit = "tokens"
    network: Network
    data: Mapping[str, Tokens]
    encoder: Encoder
    keeps_old_tokens = False
    """Whether another model must still read the text in the old tokens, once the vocabulary has grown."""
    loss_bytes: int | None = None
    """For the memory's tuning, if the loss reads another model's logits too."""
    sequences = 1
    """That one example passes through the model."""

    def __init__(self, model: Model, splits: Splits) -> None:
        super().__init__(model.network, {})
        self.model, self.splits = model, splits
        self.figures = figures_of(self.network.family, self.network.label_kind)
        full, adapted = (3e-4, 1e-3) if self.network.family == "seq2seq" else (5e-5, 3e-4)
        self.default_lr = adapted if model.adapter else full

    def tokenize(self, max_length: int, cache_dir: Path, reporter: Reporter) -> None:
        """Fill `data`, and again whenever the tokenizer has grown."""
        self.encoder, data = self._make_encoder(max_length), {}
        with ranks.in_order(min(ranks.own(), 1), 2):  # the others find rank 0's tokens in the cache
            for split in self.splits:
                tokens = data[split.name] = tokenize(split, self.encoder, cache_dir)
                report_tokens(reporter, split.name, tokens.counts, max_length)
                if not len(tokens):
                    raise JobError(
                        f"No {split.name} example has any of its answer within data.max_length={max_length} "
                        "tokens: raise it, or shorten the prompts."
                        + " data.long=drop leaves out the rest."
                        * (self.splits.long == "drop")
                    )
        if not self.data:  # grown tokens could make room for a dropped example, which would shift the data's order
            self.splits = self.splits.without_training_examples(data["train"].dropped)
        self.data = data

    def answers(self, examples: Sequence[Example], decoding: Decoding) -> dict[str, list[str | None]]:
        """For the samples at the end of a run, by who answers."""
        answerer = Answerer(self.model, self.encoder.max_length, decoding)
        return {"answer": answerer.texts([answerer.prompt(row, example) for row, example in enumerate(examples)])}

    def weigh_classes(self, weights: Sequence[float]) -> None:
        """Multiply each example's training loss by the weight of its class. The figures stay unweighted."""
        raise JobError(f"{type(self).__name__} has a loss of its own, which cannot take train.class_weights: drop it.")

    def before_refit(self, reporter: Reporter) -> None:
        """The memory has been tuned, and the tokenizer is still as it was loaded."""

    def obstacle_to_growth(self) -> str | None:
        return None

    def note_growth(self, parts: list[list[int]]) -> None:
        """The tokenizer has a further token for each of these runs of older ones."""

    def count(self, example: Encoded) -> int:
        return 1 if self.network.family == "classifier" else example.target_count

    def size(self, example: Encoded) -> int:
        return example.size(self.network.family)

    def summarize(self, sums: Mapping[str, Tensor], count: int) -> dict[str, float]:
        means = super().summarize({name: total for name, total in sums.items() if name in self.figures}, count)
        if self.network.label_kind == "score":
            return means | {"correlation": correlation(sums, count)}
        if self.network.label_kind == "classes":
            return means | flag_figures(sums)
        if self.network.family == "classifier":
            return means | classification_figures(sums)
        return means | language_figures(means["loss"], count, float(sums["bytes"]))

    def _make_encoder(self, max_length: int) -> Encoder:
        return Encoder(self.model.tokenizer, self.network.family, max_length, self.model.labels, long=self.splits.long)

    def _measure(
        self, batch: Batch, features: Tensor, more: Callable[[Tensor, slice], dict[str, Tensor]] = lambda *_: {}
    ) -> dict[str, Any]:
        """`more` gives further sums, from a chunk's logits and its rows."""
        head, is_classifier = self.network.head, self.network.family == "classifier"
        project = head.projection()

        def measure_chunk(rows: slice) -> dict[str, Tensor]:
            logits, targets = head.finish(project(features[rows])), batch.targets[rows]
            counts = _SUMS[self.network.label_kind](logits, targets) if is_classifier else {}
            return {"loss": LABEL_LOSSES[self.network.label_kind](logits, targets)} | counts | more(logits, rows)

        sums = add_up(map(measure_chunk, head.chunks(features)))
        if is_classifier:
            return sums
        answers = decode_all(self.model.tokenizer, [example.answer() for example in batch.examples])
        return sums | {"bytes": sum(len(text.encode()) for text in answers)}


class Supervised(TokenTask):
    """`loss(logits, targets)` gets a row of logits and an id for each target, and gives their losses or their sum."""

    def __init__(self, model: Model, splits: Splits, loss: Loss = label_loss) -> None:
        super().__init__(model, splits)
        self.loss_of_logits = self._unweighted_loss = (
            LABEL_LOSSES[model.network.label_kind] if loss is label_loss else loss
        )

    def weigh_classes(self, weights: Sequence[float]) -> None:
        if type(self).loss is not Supervised.loss:
            super().weigh_classes(weights)
        self.loss_of_logits = weighted(self._unweighted_loss, weights, self.network.device)

    def collate(self, examples: Sequence[Encoded]) -> Batch:
        return self.network.collate(examples)

    def loss(self, batch: Batch) -> ChunkedLoss:
        features = self.network.features(batch)
        return ChunkedLoss(self.network.head, features, self.loss_of_logits, lambda rows: (batch.targets[rows],))

    def measure(self, batch: Batch) -> dict[str, Any]:
        return self._measure(batch, self.network.features(batch))
