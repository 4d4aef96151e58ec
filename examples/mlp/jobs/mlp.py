"""Distillation between two plain torch.nn MLPs, on Retorta's loop. From this example's folder:

    python make_data.py
    retorta job=mlp

Each MLP maps the token ids of a prompt to as many numbers. The teacher is fitted to the ids of the answer; then it is
frozen, and the student is fitted to its outputs. Such models are too plain to answer anything: the point is the job.
"""

import dataclasses
from pathlib import Path

from launcher.api import Job, JobSettings, Preflight, RequestError, setting
from retorta_ml import api as ml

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

    ml.check_training(preflight)
    preflight.packages += ["pyarrow"]
    for split in SPLITS:
        path = getattr(preflight.config.data, split)
        try:
            table = pq.ParquetFile(path)
        except (OSError, TypeError, pa.ArrowException):
            raise RequestError(f"data.{split}={path} is no Parquet file: name one, or run make_data.py.") from None
        if not set(COLUMNS) <= set(table.schema_arrow.names) or not table.metadata.num_rows:
            raise RequestError(f"data.{split} needs rows with the columns prompt and answer: mend {path}.")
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
    return torch.utils.data.TensorDataset(*(torch.tensor(column) / tokenizer.get_vocab_size() for column in ids))


def run(job: Job) -> None:
    from jobs.regression import Regression, make_mlp
    from safetensors.torch import save_file

    settings, length = job.settings, job.config.data.max_length
    tokenizer = load_tokenizer(settings.tokenizer)
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    data = {split: read_split(getattr(job.config.data, split), tokenizer) for split in SPLITS}

    with ml.in_allocation(job):
        teacher = make_mlp(length, settings.teacher_hidden).to(job.device)
        student = make_mlp(length, settings.student_hidden).to(job.device)
        if settings.teacher_epochs:
            ml.train(job, Regression(teacher, data), name="teacher", epochs=settings.teacher_epochs)
        ml.train(job, Regression(student, data, teacher.requires_grad_(False)))
        if job.rank == 0:
            with job.saving_model() as folder:
                save_file(student.state_dict(), folder / "student.safetensors")
                save_file(teacher.state_dict(), folder / "teacher.safetensors")
                tokenizer.save(str(folder / "tokenizer.json"))
