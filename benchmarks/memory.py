"""How near the plan's estimate is to the peak of the training loop. docs/memory.md keeps the tables.

    python -m benchmarks.memory traced [WORD]      on fake tensors: no weights, no GPU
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

from jobs.memory.estimate import Lengths, Method, Workload, step_memory
from jobs.memory.shapes import read_shape

TOLERANCE = 0.15

_LLAMA = dict(model_type="llama", rms_norm_eps=1e-5)
_GPT2 = dict(model_type="gpt2", vocab_size=50257, n_embd=768, n_head=12, n_positions=1024)
MODELS = {
    "GPT-2": ("causal", _GPT2 | dict(n_layer=12, attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1)),
    "Llama 135M": (
        "causal",
        _LLAMA | dict(vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30)
        | dict(num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True),
    ),
    "Llama 7B": (
        "causal",
        _LLAMA | dict(vocab_size=32000, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32)
        | dict(num_attention_heads=32),
    ),
    "T5 small": (
        "seq2seq",
        dict(model_type="t5", vocab_size=32128, d_model=512, d_ff=2048, d_kv=64, num_heads=8, num_layers=6)
        | dict(dropout_rate=0.1),
    ),
    "BERT base": (
        "classifier",
        dict(model_type="bert", vocab_size=30522, hidden_size=768, intermediate_size=3072, num_hidden_layers=12)
        | dict(num_attention_heads=12, max_position_embeddings=512)
        | dict(hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1),
    ),
}  # fmt: skip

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
    device: str
    method: Method
    recomputes: bool = False
    micro_batches: int = 2
    distils: bool = False

    def __str__(self) -> str:
        method = self.method
        words = {
            "LoRA" if method.lora_rank else "full": True,
            f"{method.quantize[0]}-bit weights": method.quantize != "none",
            "8-bit state": method.optimizer.endswith("_8bit"),
            "checkpointing": self.recomputes,
            "one micro-batch": self.micro_batches == 1,
            "teacher": self.distils,
        }
        return ("GPU, " if self.device == "cuda" else "CPU, ") + ", ".join(word for word in words if words[word])


CASES = [
    Case("cpu", Method()),
    Case("cpu", Method(16)),
    Case("cuda", Method(), micro_batches=1),
    Case("cuda", Method(optimizer="adamw_8bit"), recomputes=True),
    Case("cuda", Method(16), micro_batches=1),
    Case("cuda", Method(16, "8bit"), micro_batches=1),
    Case("cuda", Method(16, "4bit"), recomputes=True, micro_batches=1),
    Case("cuda", Method(), micro_batches=1, distils=True),
]


def traced_row(model: str, case: Case) -> tuple[int, int]:
    """The estimate and the trace, for examples of 256 tokens on the CPU and 1,024 (BERT: 512) on a GPU."""
    from benchmarks.memory_trace import trace_peak

    family, config = MODELS[model]
    length, tokens, value_bytes = 256, 768, 4
    if case.device == "cuda":
        length, tokens, value_bytes = 512 if family == "classifier" else 1024, 4096, 2
        # With dropout the CPU's attention keeps every weight, as a GPU's does not.
        config = {key: 0.0 if "drop" in key else value for key, value in config.items()}
    shape = read_shape(config, family)
    lengths = Lengths(length, length, 1 / length if family == "classifier" else 0.5)
    examples = case.micro_batches * tokens // length
    work = Workload(shape, lengths, examples, case.device, value_bytes, teacher=shape if case.distils else None)
    teacher = config if case.distils else None
    return (
        step_memory(work, case.method, tokens, recomputes=case.recomputes).peak,
        trace_peak(config, work, case.method, tokens, recomputes=case.recomputes, teacher_config=teacher),
    )


def measured_row(settings: list[str]) -> tuple[int, int]:
    """What `plan` says of a run, and the most resident memory that its process had by the last step."""
    root = Path(__file__).resolve().parent.parent
    with tempfile.TemporaryDirectory() as folder:
        words = ["job=finetune", "cluster=local", "device=cpu", "cpus=1", "name=run", f"runs_dir={folder}"]
        words += ["train.max_steps=2", "train.batch_size=16", "train.samples=0", "data.valid_max=2"]
        words += ["refit.mode=never", *settings]
        if _BERT in settings:
            rows = map(json.loads, (root / "jobs/data/sample.jsonl").read_text(encoding="utf-8").splitlines())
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
