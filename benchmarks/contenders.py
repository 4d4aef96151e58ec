"""One side of `benchmarks.speed`, in a process of its own, so that its peak memory is its own.

It takes a step for each line that it reads, and answers with a line of JSON.
"""

import dataclasses
import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch

LEARNING_RATE = 5e-5


@dataclasses.dataclass(frozen=True)
class Work:
    model: str
    teacher: str | None
    data: str
    folder: str
    device: str
    threads: int
    batch_size: int
    steps: int

    @property
    def words(self) -> list[str]:
        """The same work, as a user asks it of Retorta. With `alpha=1` and `temperature=1` the loss is TRL's."""
        job = ["job=finetune", f"job.model={self.model}"]
        if self.teacher:
            job = ["job=distill", f"job.teacher={self.teacher}", f"job.student={self.model}"]
            job += ["job.alpha=1", "job.temperature=1"]
        return [
            *job,
            *(f"data.train={self.data}", f"data.valid={self.folder}/valid.jsonl", f"runs_dir={self.folder}/runs"),
            *(f"device={self.device}", f"cpus={self.threads}", f"train.batch_size={self.batch_size}"),
            *(f"train.lr={LEARNING_RATE}", "train.schedule=constant", "train.warmup=0", "train.dropout=0"),
            *("train.save_steps=1000", "train.eval_steps=1000", "refit.mode=never"),
        ]


class Turns:
    """On one CPU thread the clock is CPU time, which other processes disturb least."""

    def __init__(self, work: Work) -> None:
        self._on_gpu = work.device == "cuda"
        self._clock = time.process_time if work.threads == 1 and not self._on_gpu else time.perf_counter
        self._answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._started: float | None = None

    def wait(self) -> None:
        if self._started is None:
            print("ready", file=self._answers, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self._started = self._clock()

    def answer(self, loss: float) -> None:
        assert self._started is not None
        if self._on_gpu:
            torch.cuda.synchronize()
        seconds = self._clock() - self._started
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if self._on_gpu else resident
        print(json.dumps({"seconds": seconds, "loss": loss, "peak": peak}), file=self._answers, flush=True)


def run_retorta(work: Work, turns: Turns, settings: list[str]) -> None:
    """The real job, paused between its steps."""
    from jobs.training.meter import Meter
    from launcher.backends.local import run_in_process
    from launcher.checking.checker import locate
    from launcher.checking.request import make_request
    from launcher.config.compose import compose
    from launcher.submission.freeze import Freezer

    start_step, end_step = Meter.start_step, Meter.end_step

    def start_in_turn(meter: Meter) -> None:
        turns.wait()
        start_step(meter)

    def end_and_answer(meter: Meter, step: int, loss: float, *rest: Any) -> None:
        end_step(meter, step, loss, *rest)
        turns.answer(loss)
        if step == work.steps:
            turns.wait()

    Meter.start_step, Meter.end_step = start_in_turn, end_and_answer
    request = make_request(compose([*work.words, *settings, f"name={os.getpid()}"]).config, may_download=True)
    Freezer().create(request, run := locate(request))
    run_in_process(run)


def run_peer(work: Work, turns: Turns, settings: list[str]) -> None:
    """On the tokens that Retorta trains on, in its order, so that the losses of the two can be compared."""
    import datasets
    import transformers
    import trl

    (micro_batch,) = map(int, settings)
    rows = json.loads(Path(work.folder, "tokens.json").read_text())
    config = transformers.AutoConfig.from_pretrained(work.model)
    config.update({key: 0.0 for key, value in vars(config).items() if "drop" in key and type(value) is float})
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    torch.set_num_threads(work.threads)
    torch.backends.cuda.enable_cudnn_sdp(False)  # as Retorta does: it would plan anew for each padded length

    class InTurns(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            turns.wait()

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            turns.answer(float(logs["loss"]))
            turns.wait()

    options = dict(
        output_dir=work.folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=work.batch_size // micro_batch,
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        activation_checkpointing=False,
        bf16=work.device == "cuda",
        use_cpu=work.device == "cpu",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    given = dict(train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer, callbacks=[InTurns()])
    if config.is_encoder_decoder:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(work.model, config=config, dtype=torch.float32)
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
        arguments = transformers.Seq2SeqTrainingArguments(**options)
        transformers.Seq2SeqTrainer(model, arguments, data_collator=collator, **given).train()
        return
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, config=config, dtype=torch.float32)
    if work.teacher:
        from trl.experimental.gkd import GKDConfig, GKDTrainer

        given["train_dataset"] = datasets.Dataset.from_list([row | {"prompt": ""} for row in rows])  # wanted, unread
        teacher = transformers.AutoModelForCausalLM.from_pretrained(work.teacher, dtype=torch.float32)
        GKDTrainer(model, teacher, GKDConfig(lmbda=0, beta=0, temperature=1, **options), **given).train()
    else:
        trl.SFTTrainer(model, trl.SFTConfig(completion_only_loss=True, **options), **given).train()


if __name__ == "__main__":
    side, described, *extra = sys.argv[1:]
    asked = Work(**json.loads(described))
    {"retorta": run_retorta, "peer": run_peer}[side](asked, Turns(asked), extra)
