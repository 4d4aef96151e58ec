"""How near the plan's estimate is to the peak of the training loop on the CPU. docs/memory.md keeps the tables.

    python -m benchmarks.memory traced [WORD]      on fake tensors: no weights
    python -m benchmarks.memory measured [WORD]    two real steps on the CPU; downloads the models

WORD keeps the rows that contain it. The exit status is 1 if a row is more than 15% off.
"""

import dataclasses
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from retorta_ml.memory.estimate import Frozen, Lengths, Method, Workload, step_memory
from retorta_ml.memory.shapes import read_shape
from retorta_ml.tasks import LOSS_BYTES

TOLERANCE = 0.15

MODELS = ("GPT-2", "SmolLM2-135M", "Qwen3-0.6B", "T5 small", "BERT base")

_SMOL, _BERT = "job.model=HuggingFaceTB/SmolLM2-135M-Instruct", "job.model=google-bert/bert-base-uncased"
_DISTILGPT2, _T5 = "job.model=distilbert/distilgpt2", "job.model=google-t5/t5-small"
RUNS = {
    "distilgpt2, full": [_DISTILGPT2],
    "distilgpt2, 8-bit state": [_DISTILGPT2, "train.optimizer=adamw_8bit"],
    "SmolLM2-135M, full": [_SMOL],
    "SmolLM2-135M, LoRA, 4-bit": [_SMOL, "train.quantize=4bit"],
    "SmolLM2-135M, LoRA, 8-bit": [_SMOL, "train.quantize=8bit"],
    "t5-small, full": [_T5],
    "bert-base, LoRA, checkpointing": [_BERT, "train.lora_rank=16", "train.gradient_checkpointing=true"],
}


@dataclasses.dataclass(frozen=True)
class Case:
    lora_rank: int = 0
    recomputes: bool = False
    distils: bool = False

    def __str__(self) -> str:
        return ("LoRA" if self.lora_rank else "full") + ", checkpointing" * self.recomputes + ", teacher" * self.distils


CASES = [Case(), Case(16), Case(recomputes=True), Case(distils=True)]


def traced_row(model: str, case: Case, layers: int | None = None) -> tuple[int, int]:
    """The estimate and the trace, for two micro-batches of three examples of 256 tokens."""
    from benchmarks.blanks import SHAPES, with_layers
    from benchmarks.memory_trace import trace_peak

    family, config = SHAPES[model][0], with_layers(SHAPES[model][1], layers)
    length, tokens, method, shape = 256, 768, Method(case.lora_rank), read_shape(config, family)
    lengths = Lengths(length, length, 1 / length if family == "classifier" else 0.5)
    frozen = Frozen(shape, "none", LOSS_BYTES["kl"]) if case.distils else None
    work = Workload(shape, lengths, 2 * tokens // length, "cpu", 4, frozen=frozen)
    teacher = config if case.distils else None
    return (
        step_memory(work, method, tokens, recomputes=case.recomputes).peak,
        trace_peak(config, work, method, tokens, recomputes=case.recomputes, teacher_config=teacher),
    )


def measured_row(settings: list[str]) -> tuple[int, int]:
    """What `plan` says of a run, and the most resident memory that its process had by the last step."""
    root = Path(__file__).resolve().parent.parent
    with tempfile.TemporaryDirectory() as folder:
        words = ["job=finetune", "cluster=local", "device=cpu", "cpus=1", "name=run", f"runs_dir={folder}"]
        words += ["train.max_steps=2", "train.batch_size=16", "train.samples=0", "eval.examples=0", "data.valid_max=2"]
        words += ["refit.mode=never", *settings]
        if _BERT in settings:
            rows = map(json.loads, (root / "retorta_ml/data/sample.jsonl").read_text(encoding="utf-8").splitlines())
            lines = (json.dumps({"text": row["response"], "label": "ab"[i % 2]}) for i, row in enumerate(rows))
            Path(folder, "labelled.jsonl").write_text("\n".join(lines))
            words.append(f"data.train={folder}/labelled.jsonl")
        command = [sys.executable, "-m", "launcher"]
        plan = json.loads(subprocess.check_output([*command, "plan", "--json", *words], cwd=root))
        subprocess.run([*command, *words], cwd=root, check=True, stdout=subprocess.DEVNULL)
        events = map(json.loads, Path(folder, "run/events.jsonl").read_text().splitlines())
        peak = max(event["host_peak_bytes"] for event in events if event["event"] == "step")
    return plan["places"][0]["planned"]["peak_bytes"], peak


def rows(kind: str, word: str) -> Iterator[tuple[str, int, int]]:
    if kind == "measured":
        yield from ((name, *measured_row(settings)) for name, settings in RUNS.items() if word in name)
        return
    for model in MODELS:
        for case in CASES:
            if word in (name := f"{model}, {case}"):
                yield name, *traced_row(model, case)


def main(kind: str = "traced", word: str = "") -> int:
    print(f"| Case | Estimate, MiB | {kind.capitalize()}, MiB | Off by |\n|---|--:|--:|--:|")
    worst = 0.0
    for name, estimate, peak in rows(kind, word):
        worst = max(worst, abs(estimate / peak - 1))
        print(f"| {name} | {estimate / 2**20:,.0f} | {peak / 2**20:,.0f} | {estimate / peak - 1:+.0%} |", flush=True)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
