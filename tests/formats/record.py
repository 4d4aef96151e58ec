"""Record the run folders of a new format:  PYTHONPATH=.:tests python tests/formats/record.py

Those of a released format are never recorded again: they are what every later release must open.
"""

import shutil
import signal
import socket
import tempfile
from pathlib import Path

import tiny
from launcher.runs.folder import FORMAT_VERSION
from support import Retorta, wait_until, write_jsonl

PLACE = "/project"  # stands for wherever the folders are
WORDS = "job=finetune job.model=base data.train=train.jsonl data.max_length=96 device=cpu cpus=1 train.max_steps=8"
WORDS += " train.lr=3e-3 train.logging_steps=1 train.dropout=0 train.samples=1 refit.mode=always refit.new_tokens=16"


def text_files(folder):
    return [path for path in folder.rglob("*") if path.suffix in (".json", ".jsonl", ".yaml", ".log")]


def record(folder):
    tiny.make_model("gpt2", n_embd=8, n_head=2, n_layer=1, n_positions=96, vocab_size=264).save_pretrained(
        folder / "base"
    )
    tiny.make_tokenizer(size=264).save_pretrained(folder / "base")
    write_jsonl(folder / "train.jsonl", sorted(tiny.sample_rows(), key=lambda row: len(str(row)))[:20])
    retorta = Retorta(folder)
    retorta(*WORDS.split(), "name=finished")

    slow_disk = retorta.write(".state/slow-progress", "2")
    retorta.environment |= {"MISHAPS": str(slow_disk.parent)}
    for name, layout in (("interrupted", ()), ("sharded", ("ranks=2", "train.parallel=fsdp"))):
        process = retorta.start(*WORDS.split(), *layout, f"name={name}")
        wait_until(lambda name=name: len(retorta.events(name, "step")) >= 3)
        process.send_signal(signal.SIGINT)
        process.wait()
    (folder / "runs/sharded/checkpoints").rename(folder / "sharded")

    # Frozen code is left out for its size, so the test resumes with today's.
    for pattern in (".state", "runs/sharded", "runs/.retorta-cache", "runs/*/code", "runs/finished/checkpoints"):
        for path in list(folder.glob(pattern)):
            shutil.rmtree(path)
    for path in text_files(folder / "runs"):
        text = path.read_text(encoding="utf-8").replace(str(folder), PLACE)
        path.write_text(text.replace(socket.gethostname(), "laptop"), encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch).resolve())
        shutil.copytree(scratch, Path(__file__).with_name(f"format-{FORMAT_VERSION}"))
