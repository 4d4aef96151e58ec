"""TRL's DistillationTrainer on a CPU: the student answers prompts, and learns from the teacher at its own tokens.

    python -m benchmarks.distillation_peer --teacher DIR --prompts A.jsonl B.jsonl --to OUT --seconds 300

Rows have `prompt`, and for --warm-up also `response`. TRL gets the tokens that Retorta would train on. The student
is saved for `job=evaluate`, and one line of JSON is printed. Its times leave out loading and saving, and its tokens
and their rates are those of the on-policy steps alone.

TRL pads prompts on the left, and gives the loss's passes no positions. A model with learned positions, as GPT-2 is,
then reads shifted ones. That is mended here, in TRL's favour, unless --shifted-positions is given.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read when the hub's client is imported

import datasets
import torch
import transformers
import trl

from retorta_ml.data.examples import Example
from retorta_ml.data.tokenizing import IGNORED, Encoder
from retorta_ml.models.locate import locate
from retorta_ml.models.precision import DTYPES

_RISING_SHARE = 0.05


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--student", default="distilbert/distilgpt2")
    parser.add_argument("--prompts", type=Path, nargs="+", required=True)
    parser.add_argument("--to", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--seconds", type=float, help="for the warm-up and the on-policy steps together")
    length.add_argument("--steps", type=int, help="on-policy ones")
    parser.add_argument("--clock", choices=("cpu", "wall"), default="cpu", help="that --seconds is counted on")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--batch-size", type=int, default=16, help="prompts a step, which are answered at once")
    parser.add_argument("--micro-batch", type=int, default=4, help="TRL sorts answers into these, to pad less")
    parser.add_argument("--beta", type=float, default=0.0, help="0 is the forward KL, 1 the reverse, between is JSD")
    parser.add_argument("--temperature", type=float, default=1.0, help="of both the sampling and the loss")
    parser.add_argument("--top-k", type=int, default=0, help="of the sampling alone; 1 is greedy")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--dropout", action="store_true", help="keep it on, which TRL then does while answering too")
    parser.add_argument("--shifted-positions", action="store_true", help="as TRL comes")
    parser.add_argument("--warm-up", type=Path, metavar="LABELLED", help="first train on these with SFTTrainer")
    parser.add_argument("--warm-up-epochs", type=float, default=2)
    parser.add_argument("--warm-up-lr", type=float, default=2e-4)
    args = parser.parse_args()
    if args.batch_size % args.micro_batch:
        parser.error(f"--micro-batch {args.micro_batch} does not divide --batch-size {args.batch_size}: change either")
    return args


class Schedule(transformers.TrainerCallback):
    """Times a training. Its learning rate rises, then falls to 0 at its last step, or after `budget` seconds."""

    def __init__(self, clock: str, budget: float | None = None) -> None:
        self._clock, self._budget = clock, budget
        self.spent = {"cpu": 0.0, "wall": 0.0}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.process_time(), time.perf_counter()

    def on_pre_optimizer_step(self, args: Any, state: Any, *_: Any, optimizer: Any, **__: Any) -> None:
        # By the middle of the step, so that neither the first nor the last is wasted.
        before, after = self.spent[self._clock], self._measure()
        done = (before + after) / 2 / self._budget if self._budget else (state.global_step + 0.5) / state.max_steps
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * max(min(done / _RISING_SHARE, (1 - done) / (1 - _RISING_SHARE)), 0)

    def on_step_end(self, _args: Any, state: Any, control: Any, **_: Any) -> None:
        spent = self._measure()
        if self._budget and spent + spent / state.global_step / 2 >= self._budget:  # no later step ends nearer to it
            control.should_training_stop = True

    def _measure(self) -> float:
        self.spent = {"cpu": time.process_time() - self._started[0], "wall": time.perf_counter() - self._started[1]}
        return self.spent[self._clock]


class OnGivenTokens(trl.DistillationTrainer):
    """Takes its prompts as tokens, and counts those that it trains on."""

    answer_tokens = prompt_tokens = 0

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return list(map(json.loads, prompts)), None, {}  # as text, or TRL would take a list for a conversation

    def _generate_and_score_completions(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        # Within one autocast, the weights are cast once, and not again for each new token.
        with torch.autocast("cpu", torch.bfloat16, enabled=self.args.bf16):
            batch: dict[str, Any] = super()._generate_and_score_completions(rows)
        self.answer_tokens += int(batch["completion_mask"].sum())
        self.prompt_tokens += int(batch["prompt_mask"].sum())
        return batch


def main() -> None:
    args = parse_arguments()
    torch.set_num_threads(args.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_folder(args.student))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoder, student = Encoder(tokenizer, "causal", args.max_length), _load(args.student, torch.float32)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        before = warm_up(student, encoder, args, scratch) if args.warm_up else Schedule(args.clock).spent
        left = args.seconds and args.seconds - before[args.clock]
        if args.seconds is not None and left <= 0:
            sys.exit(f"The warm-up took {before[args.clock]:.0f} s: raise --seconds, or lower --warm-up-epochs.")
        trainer = distil(student, encoder, args, scratch, schedule := Schedule(args.clock, left))
    student.config.use_cache = True  # which the trainer turned off
    student.save_pretrained(args.to)
    tokenizer.save_pretrained(args.to)
    figures = {
        "seconds": before["wall"] + schedule.spent["wall"],
        "cpu_seconds": before["cpu"] + schedule.spent["cpu"],
        "warm_up_seconds": before["wall"],
        "warm_up_cpu_seconds": before["cpu"],
        "steps": trainer.state.global_step,
        "answer_tokens": trainer.answer_tokens,
        "prompt_tokens": trainer.prompt_tokens,
        "answer_tokens_per_s": trainer.answer_tokens / schedule.spent["wall"],
        "answer_tokens_per_cpu_s": trainer.answer_tokens / schedule.spent["cpu"],
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


def warm_up(student: Any, encoder: Encoder, args: argparse.Namespace, scratch: str) -> dict[str, float]:
    """Train the student on the labelled rows, and return the seconds that it took on each clock."""
    rows = [
        {"input_ids": [*each.inputs.tolist(), each.answer()[-1]], "labels": [IGNORED, *each.targets.tolist()]}
        for each in encoder.encode(_read(args.warm_up, "prompt", "response"))
        if each.target_count
    ]
    options = _options(args, scratch) | dict(learning_rate=args.warm_up_lr, num_train_epochs=args.warm_up_epochs)
    config, schedule = trl.SFTConfig(max_length=None, **options), Schedule(args.clock)
    model = _load(args.student, torch.float32)  # a trainer patches its model, and the next must get a plain one
    given = dict(train_dataset=datasets.Dataset.from_list(rows), processing_class=encoder.tokenizer)
    trl.SFTTrainer(model, config, callbacks=[schedule], **given).train()
    student.load_state_dict(model.state_dict())
    return schedule.spent


def distil(student: Any, encoder: Encoder, args: argparse.Namespace, scratch: str, schedule: Schedule) -> OnGivenTokens:
    prompts = [encoder.encode_prompt(example)[0] for path in args.prompts for example in _read(path, "prompt")]
    rows = [{"prompt": json.dumps(tokens)} for tokens in prompts if len(tokens) < args.max_length]
    if len(rows) < args.batch_size:
        sys.exit(f"There are {len(rows)} prompts within --max-length, too few for a step: lower --batch-size.")
    teacher = _load(args.teacher, DTYPES[args.precision]).requires_grad_(False)
    for model in () if args.shifted_positions else (student, teacher):
        model.base_model.register_forward_pre_hook(_count_positions_after_padding, with_kwargs=True)
    config = trl.DistillationConfig(
        learning_rate=args.lr,
        max_steps=args.steps or 10**9,
        beta=args.beta,
        temperature=args.temperature,
        top_k=args.top_k,
        max_completion_length=args.max_new_tokens,
        disable_dropout=not args.dropout,
        **_options(args, scratch),
    )
    given = dict(train_dataset=datasets.Dataset.from_list(rows), processing_class=encoder.tokenizer)
    trainer = OnGivenTokens(student, teacher, config, callbacks=[schedule], **given)
    trainer.train()
    return trainer


def _options(args: argparse.Namespace, scratch: str) -> dict[str, Any]:
    return dict(
        output_dir=scratch,
        seed=args.seed,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=args.batch_size // args.micro_batch,
        lr_scheduler_type="constant",  # `Schedule` sets the rate
        optim="adamw_torch_fused",
        activation_checkpointing=False,
        bf16=args.precision == "bf16",
        use_cpu=True,
        dataloader_pin_memory=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def _count_positions_after_padding(_model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("position_ids") is not None:  # `generate` gives its own
        return None
    return args, kwargs | {"position_ids": (kwargs["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def _read(path: Path, *keys: str) -> list[Example]:
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines if line.strip()]
    if missing := [key for key in keys if not all(row.get(key) for row in rows)]:
        sys.exit(f"A row of {path} has no `{missing[0]}`: give every row one.")
    return [Example(*(row[key] for key in keys)) for row in rows]


def _folder(name: str) -> Path:
    """A model in the hub's cache is then loaded with no request."""
    return locate(str(Path(name).resolve()) if Path(name).is_dir() else name, "model").folder


def _load(name: str, dtype: torch.dtype) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(_folder(name), dtype=dtype, use_kernels=False)


if __name__ == "__main__":
    main()
