"""Taking up what the job was given: its CPUs, its GPU, and its place among the ranks."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from launcher.api import Job, JobError
from retorta_ml.context import Allocation
from retorta_ml.distributed.joining import joined
from retorta_ml.memory.readings import keep_to_share

_trainings: dict[Job, set[str]] = {}
"""While a job is in its allocation, the names of the trainings that it has begun."""


@contextmanager
def in_allocation(job: Job) -> Iterator[None]:
    """Run the block on the job's own CPUs and GPU, with torch seeded, and together with the other ranks.

    Left alone, torch and tokenizers start a thread for every core of the node, and CUDA takes GPU 0.
    """
    if job.device != "cpu":
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            # Packed micro-batches all differ in size, which would fragment segments of a fixed size.
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        torch.cuda.set_device(job.device)
        keep_to_share(torch.device(job.device), job.config.cluster.gpu_share)
        # From Hopper on, torch prefers cuDNN's attention, which takes up to a second to plan for each new length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if job.world_size > 1:
            job.may_spin()
    else:
        # oneDNN, which multiplies in 16 bits, would keep a kernel and its buffers for each length that it meets.
        # These are enough for one pass, whose layers repeat the same few products.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    torch.set_num_threads(job.cpus)
    os.environ["RAYON_NUM_THREADS"] = str(job.cpus)
    torch.manual_seed(job.config.seed)
    trainings = _trainings[job] = set()
    try:
        with joined(job.rank, job.world_size, job.device, job):
            yield
    finally:
        del _trainings[job]
    if trainings and job.rank == 0 and not (job.path / "model").exists():
        job.warn("The job has trained, but left `in_allocation` with no model saved: call `save_model` inside it.")


def note_training(job: Job, name: str) -> None:
    if job not in _trainings:
        raise JobError("Call `train` inside `with in_allocation(job):`, and make its modules there too.")
    if name in _trainings[job] or not re.fullmatch(r"\w*", name):
        raise JobError('Each training but the last of a job needs a name of its own, one word as in `name="teacher"`.')
    _trainings[job].add(name)


def allocation_of(job: Job) -> Allocation:
    return Allocation(job.device, job.cpus, job.config.nodes, job.cache_dir, job.memory)
