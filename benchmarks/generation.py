"""Useful tokens a second when answering, beside transformers' batched `generate`; and the memory of a long file.

    python -m benchmarks.generation speed INSTRUCTIONS.json [--model NAME]
    python -m benchmarks.generation memory

Useful tokens are those of an answer, up to the one that ends it. The peer gets the same tokens, sorted by length.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.chaos import tiny_model
from benchmarks.runs import events, launch
from launcher.api import Data
from retorta_ml.data.reading import open_reader
from retorta_ml.generation.answering import Answerer, Prompt
from retorta_ml.generation.choosing import Decoding
from retorta_ml.memory.answering import AnswerMemory
from retorta_ml.memory.shapes import read_shape
from retorta_ml.models.loading import LoadOptions, Model, load_weights
from retorta_ml.models.locate import locate
from retorta_ml.models.network import Network

_TARGET = 1.3
_MOST_GROWTH = 1.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(required=True)
    speed, memory = parts.add_parser("speed"), parts.add_parser("memory")
    speed.add_argument("data", help="a file of prompts")
    speed.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    speed.add_argument("--prompts", type=int, default=128)
    speed.add_argument("--new-tokens", type=int, default=128)
    speed.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64, 128], help="of the peer")
    speed.add_argument("--device", default="cpu")
    speed.set_defaults(run=compare_speed)
    memory.add_argument("--counts", type=int, nargs=2, default=[10_000, 1_000_000])
    memory.set_defaults(run=compare_memory)
    args = parser.parse_args()
    return int(not args.run(args))


def compare_speed(args: argparse.Namespace) -> bool:
    files, dtype = locate(args.model, "--model"), torch.float32 if args.device == "cpu" else torch.bfloat16
    options = LoadOptions(dtype, trust_remote_code=False, labels=None)
    network = Network(load_weights(files, args.device, options)[0], files.family, dtype, 512)
    model = Model(files, network, files.load_tokenizer(trust_remote_code=False), None)
    answerer, peer = Answerer(model, 512, Decoding(args.new_tokens)), load_weights(files, args.device, options)[0]
    examples = list(itertools.islice(open_reader(args.data, Data(), "data.unlabeled"), 10_000))
    prompts = list(itertools.starmap(answerer.prompt, enumerate(random.Random(0).sample(examples, args.prompts))))
    shape = read_shape(files.config, files.family)
    assert shape
    memory = AnswerMemory(shape, network.device.type, dtype.itemsize)
    room = memory.useful() if args.device == "cpu" else torch.cuda.mem_get_info()[0] // 2
    for warm_up in (answerer.answer, partial(generate, peer, model)):
        warm_up([Prompt(0, prompts[0].tokens, 4)])

    started = time.perf_counter()
    batches = answerer.batches(prompts, partial(memory.fits, room))
    ours = {p.row: (a.text, a.tokens) for batch in batches for p, a in zip(batch, answerer.answer(batch), strict=True)}
    lengths = sorted(tokens for _, tokens in ours.values())
    own_speed = sum(lengths) / (time.perf_counter() - started)
    print(f"Answers have {lengths[0]} to {lengths[-1]} tokens, {sum(lengths) / len(lengths):.0f} on average.\n")
    print("| Side | Batch | Useful tokens/s | Answers equal to ours |\n|---|--:|--:|--:|")
    print(f"| Retorta | up to {max(map(len, batches))} | {own_speed:.0f} | |", flush=True)
    speeds, ordered = [], sorted(prompts, key=lambda prompt: -len(prompt.tokens))
    for size in args.batch_sizes:
        started, theirs = time.perf_counter(), {}
        for start in range(0, len(ordered), size):
            theirs |= generate(peer, model, ordered[start : start + size])
        speeds.append(sum(tokens for _, tokens in theirs.values()) / (time.perf_counter() - started))
        equal = sum(theirs[row] == answer for row, answer in ours.items())
        print(f"| transformers | {size} | {speeds[-1]:.0f} | {equal} of {len(ours)} |", flush=True)
    print(f"\nRetorta has {own_speed / max(speeds):.2f} times the best of these; the target is {_TARGET}.")
    return own_speed / max(speeds) >= _TARGET


def generate(peer: torch.nn.Module, model: Model, batch: Sequence[Prompt]) -> dict[int, tuple[str, int]]:
    tokenizer, is_causal = model.tokenizer, model.files.family == "causal"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    side = "left" if is_causal else "right"
    inputs = tokenizer.pad({"input_ids": [p.tokens for p in batch]}, padding_side=side, return_tensors="pt")
    output = peer.generate(**inputs.to(peer.device), max_new_tokens=batch[0].room, do_sample=False, num_beams=1)
    answers = {}
    for prompt, tokens in zip(
        batch, output[:, inputs["input_ids"].shape[1] if is_causal else 1 :].tolist(), strict=True
    ):
        count = tokens.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in tokens else len(tokens)
        answers[prompt.row] = tokenizer.decode(tokens[:count], skip_special_tokens=True), count
    return answers


def compare_memory(args: argparse.Namespace) -> bool:
    """The whole job, with a model so small that what grows with the file would show."""
    print("| Prompts | Peak MiB | Seconds |\n|--:|--:|--:|")
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        model, file = tiny_model(Path(scratch)), Path(scratch, "prompts.txt")
        for count in args.counts:
            with file.open("w", encoding="utf-8") as lines:
                lines.writelines(f"Quanto é {number:07}?\n" for number in range(count))
            words = "job=generate", f"job.model={model}", f"data.unlabeled={file}", "generate.max_new_tokens=2"
            started = time.perf_counter()
            status = launch(Path(scratch, "runs"), f"n{count}", *words, "eval.examples=null", "device=cpu", "cpus=1")
            peaks.append(events(status, "attempt_ended")[-1]["host_peak_bytes"])
            print(f"| {count:,} | {peaks[-1] / 2**20:.0f} | {time.perf_counter() - started:.0f} |", flush=True)
    return peaks[1] <= _MOST_GROWTH * peaks[0]


if __name__ == "__main__":
    sys.exit(main())
