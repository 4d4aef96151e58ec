"""Reading and tokenising a JSON Lines file, beside `datasets.map` with the same tokenizer, on one thread.

    python -m benchmarks.preparing GSM8K_TRAIN.jsonl [--rows 100000 1000000]

Rows are the first and last sentence of GSM8K's questions, numbered so that all differ. Retorta hashes the
file, holds out a share, and marks the answers; the peer loads the file, and tokenises prompt and answer
as one text, with no marks. Each side is timed in CPU seconds after its imports, in a process of its own.
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launcher.api import Config, Data
from retorta_ml.data.splits import survey
from retorta_ml.data.token_cache import tokenize
from retorta_ml.data.tokenizing import Encoder
from retorta_ml.models.locate import locate

MODEL = "openai-community/gpt2"


def measure(side: str, file: str) -> None:
    import datasets

    tokenizer, cache = locate(MODEL, "model", download=False).load_tokenizer(trust_remote_code=False), file + ".cache"
    started = time.process_time()
    if side == "retorta":
        for split in survey(Config(data=Data(train=file)), sample_size=2000):
            tokenize(split, Encoder(tokenizer, "causal", 512), Path(cache))
    else:

        def encode(rows: dict[str, list[str]]) -> object:
            texts = [f"{prompt}\n{answer}" for prompt, answer in zip(rows["prompt"], rows["response"], strict=True)]
            return tokenizer(texts, truncation=True, max_length=512, return_attention_mask=False)

        rows = datasets.Dataset.from_json(file, cache_dir=cache)
        rows.map(encode, batched=True, remove_columns=rows.column_names)
    print(json.dumps([time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        measure(args.side, str(args.data))
        return
    questions = [
        json.loads(line)["question"].split(". ") for line in args.data.read_text(encoding="utf-8").splitlines()
    ]
    print(f"{'rows':>10}{'retorta s':>11}{'MiB':>7}{'datasets s':>12}{'MiB':>7}{'ratio':>7}")
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "rows.jsonl")
            with file.open("w", encoding="utf-8") as out:
                for number, sentences in zip(range(count), itertools.cycle(questions)):
                    print(json.dumps({"prompt": f"{number}. {sentences[0]}", "response": sentences[-1]}), file=out)
            # Side by side, so that a busy moment slows both.
            command = [sys.executable, "-m", "benchmarks.preparing", str(file), "--side"]
            environment = os.environ | {"RAYON_NUM_THREADS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
            sides = [
                subprocess.Popen([*command, side], stdout=subprocess.PIPE, env=environment)
                for side in ("retorta", "peer")
            ]
            (ours, our_peak), (theirs, their_peak) = (json.loads(side.communicate()[0]) for side in sides)
        print(
            f"{count:10,}{ours:11.1f}{our_peak:7,.0f}{theirs:12.1f}{their_peak:7,.0f}{theirs / ours:7.2f}", flush=True
        )


if __name__ == "__main__":
    main()
