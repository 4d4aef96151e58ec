"""Distillation between two plain torch.nn MLPs, as a job of your own. From this example's folder:

    python make_data.py
    retorta job=mlp

Each MLP maps the token ids of a prompt to as many numbers. The teacher is fitted to the ids of the answer; then it is
frozen, and the student is fitted to its outputs. Such models are too plain to answer anything: the point is the job.
"""

import dataclasses
import hashlib
import math
from pathlib import Path

from launcher.api import Job, JobError, JobSettings, Preflight, RequestError, Stopped, setting

COLUMNS = ["prompt", "answer"]
SPLITS = ["train", "valid", "test"]


@dataclasses.dataclass
class Settings(JobSettings):
    teacher_hidden: int = setting(5000, "Width of the teacher's hidden layer.", at_least=1)
    student_hidden: int = setting(1500, "Width of the student's hidden layer.", at_least=1)
    teacher_epochs: int = setting(2, "Passes that fit the teacher; `train.epochs` counts the student's.", at_least=0)
    tokenizer: str = setting("google-bert/bert-base-uncased", "A name on the hub, or a folder.", path="if_exists")


def check(preflight: Preflight) -> None:
    """On the login node, so without torch: what is wrong here never waits in the queue."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if preflight.config.world_size > 1:
        raise RequestError("This job uses one device: ask for gpus=1 nodes=1.")
    for split in SPLITS:
        path = getattr(preflight.config.data, split)
        try:
            table = pq.ParquetFile(path)
        except (OSError, TypeError, pa.ArrowException):
            raise RequestError(f"data.{split}={path} is no Parquet file: name one, or run make_data.py.") from None
        if not set(COLUMNS) <= set(table.schema_arrow.names) or not table.metadata.num_rows:
            raise RequestError(f"data.{split} needs rows with the columns prompt and answer: mend {path}.")
        with Path(path).open("rb") as file:  # other content makes another run
            preflight.inputs[f"data.{split}"] = hashlib.file_digest(file, "sha256").hexdigest()
    if preflight.may_download:
        load_tokenizer(preflight.settings.tokenizer)  # into the cache, as a node may have no network


def load_tokenizer(name: str):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        file = Path(name, "tokenizer.json") if Path(name).is_dir() else hf_hub_download(name, "tokenizer.json")
        return Tokenizer.from_file(str(file))
    except Exception as error:
        raise RequestError(f"job.tokenizer={name} does not load ({type(error).__name__}): check its name.") from None


def read_split(path: str, tokenizer):
    """The token ids of prompts and of answers, scaled to lie between 0 and 1."""
    import pyarrow.parquet as pq
    import torch

    table = pq.read_table(path, columns=COLUMNS).drop_null()
    texts = ([str(text).lower().strip() for text in table[column].to_pylist()] for column in COLUMNS)
    ids = ([encoding.ids for encoding in tokenizer.encode_batch(column)] for column in texts)
    return [torch.tensor(column) / tokenizer.get_vocab_size() for column in ids]


def make_mlp(length: int, hidden: int):
    from torch import nn

    return nn.Sequential(nn.Linear(length, hidden), nn.ReLU(), nn.Linear(hidden, length))


def run(job: Job) -> None:
    import torch
    from safetensors.torch import save_file
    from torch.nn.functional import mse_loss

    settings, train, length = job.settings, job.config.train, job.config.data.max_length
    torch.set_num_threads(job.cpus)
    torch.manual_seed(job.config.seed)
    tokenizer = load_tokenizer(settings.tokenizer)
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    data = {split: read_split(getattr(job.config.data, split), tokenizer) for split in SPLITS}
    prompts, answers = data["train"]

    teacher = make_mlp(length, settings.teacher_hidden).to(job.device)
    student = make_mlp(length, settings.student_hidden).to(job.device)
    # A step moves only the model that has gradients, so one optimizer serves both in turn.
    optimizer = torch.optim.Adam([*teacher.parameters(), *student.parameters()], lr=train.lr or 1e-3)
    parts = {"teacher": teacher, "student": student, "optimizer": optimizer}
    checkpoint = job.checkpoints_dir / "last.pt"

    def save(step: int) -> None:
        draft = checkpoint.with_suffix(".draft")
        torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, draft)
        draft.replace(checkpoint)  # whole or not at all
        job.event("checkpoint", step=step)

    def restore() -> int:
        if not checkpoint.exists():
            return 0
        state = torch.load(checkpoint, map_location=job.device)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        job.event("resumed", f"from step {state['step']}", step=state["step"])
        return state["step"]

    @torch.no_grad()
    def evaluate(split: str, step: int) -> None:
        batches = (batch.to(job.device) for batch in data[split][0].split(1024))
        total = sum(mse_loss(student(batch), teacher(batch), reduction="sum").item() for batch in batches)
        loss = total / data[split][0].numel()
        job.event("eval", f"{split} loss {loss:.3g} at step {step}", split=split, step=step, loss=loss)
        job.report(**{f"{split}_loss": loss})

    per_epoch = math.ceil(len(prompts) / train.batch_size)
    total_steps = per_epoch * (settings.teacher_epochs + train.epochs)
    first = restore()
    for step in range(first, total_steps):
        epoch, place = divmod(step, per_epoch)
        if step == first or place == 0:  # the order follows from the epoch, so a resumed run sees the same batches
            order = torch.randperm(len(prompts), generator=torch.Generator().manual_seed(job.config.seed + epoch))
        rows = order[place * train.batch_size : (place + 1) * train.batch_size]
        batch, distils = prompts[rows].to(job.device), epoch >= settings.teacher_epochs
        if distils:
            loss = mse_loss(student(batch), teacher(batch).detach())
        else:
            loss = mse_loss(teacher(batch), answers[rows].to(job.device))
        if not loss.isfinite():
            raise JobError(f"The loss is not finite at step {step + 1}: lower train.lr.")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        job.progress(step + 1, total_steps, loss=loss.item())
        if place + 1 == per_epoch:
            job.event("step", step=step + 1, loss=loss.item())
            if distils:
                evaluate("valid", step + 1)
        if (must_stop := job.stop_requested) or place + 1 == per_epoch:
            save(step + 1)
        if must_stop:
            raise Stopped

    evaluate("test", total_steps)
    with job.saving_model() as folder:
        save_file(student.state_dict(), folder / "student.safetensors")
        save_file(teacher.state_dict(), folder / "teacher.safetensors")
        tokenizer.save(str(folder / "tokenizer.json"))
