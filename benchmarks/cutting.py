"""The held-out loss of a cut student before any training: with evenly spaced layers, and with the chosen ones.

    python -m benchmarks.cutting INSTRUCTIONS.json [--cuts NAME=LAYERS ...]

The layers are chosen on other rows than the loss is measured on.
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from retorta_ml.data.examples import Example
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.models.head import label_loss
from retorta_ml.models.importance import few_examples, most_important_layers
from retorta_ml.models.layers import evenly_spaced_layers
from retorta_ml.models.loading import LoadOptions, Model, load_weights
from retorta_ml.models.locate import ModelFiles, locate
from retorta_ml.models.network import Network

_MAX_LENGTH = 256
_CUTS = ["HuggingFaceTB/SmolLM2-135M-Instruct=20", "openai-community/gpt2=6"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="with the columns instruction, input and output")
    parser.add_argument("--cuts", nargs="+", default=_CUTS, help="each a teacher, and the layers to keep")
    parser.add_argument("--held-out", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    examples = read_shuffled(args.data, args.seed)
    held_out, sample, is_better = examples[: args.held_out], examples[args.held_out :], True
    for name, _, count in (cut.rpartition("=") for cut in args.cuts):
        files = locate(name, "--cuts")
        teacher, started = load(files, args.device), time.process_time()
        chosen = most_important_layers(teacher.network, few_examples(teacher, sample, _MAX_LENGTH), int(count))
        print(f"{name}: {count} of {files.layers} layers, chosen in {time.process_time() - started:.0f} s of CPU time")
        print(f"  {'all':14}{mean_loss(teacher, held_out):6.2f}")
        losses = {}
        for way, kept in (
            ("evenly spaced", evenly_spaced_layers(teacher.network.module, int(count))),
            ("chosen", chosen),
        ):
            losses[way] = mean_loss(load(files, args.device, kept), held_out)
            print(f"  {way:14}{losses[way]:6.2f}  {kept}", flush=True)
        is_better &= losses["chosen"] <= losses["evenly spaced"]
    return 0 if is_better else 1


def read_shuffled(path: Path, seed: int) -> list[Example]:
    rows = json.loads(path.read_text(encoding="utf-8"))
    random.Random(seed).shuffle(rows)
    return [Example(f"{row['instruction']}\n\n{row['input']}".strip(), row["output"]) for row in rows]


def load(files: ModelFiles, device: str, layers: list[list[int]] | None = None) -> Model:
    weights, _ = load_weights(files, device, LoadOptions(torch.float32, False, None, layers=layers))
    network = Network(weights, files.family, torch.float32, _MAX_LENGTH)
    return Model(files, network, files.load_tokenizer(trust_remote_code=False), None)


@torch.no_grad()
def mean_loss(model: Model, examples: Sequence[Example]) -> float:
    network = model.network
    batch = network.collate(Encoder(model.tokenizer, network.family, _MAX_LENGTH).encode(examples))
    logits = network.head.finish(network.head.projection()(network.features(batch)))
    return float(label_loss(logits, batch.targets)) / len(batch.targets)


if __name__ == "__main__":
    sys.exit(main())
