"""How much memory is free for training, and giving back what earlier stages left."""

import dataclasses
import gc

import psutil
import torch

from launcher.api import Memory
from retorta_ml.memory.allocator import return_freed_memory
from retorta_ml.memory.sizing import RUNTIME_BYTES


def free_caches() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    return_freed_memory()


def keep_to_share(device: torch.device, share: float) -> None:
    """Slurm lets several jobs have shards of one GPU, and leaves it to each to take no more than its own."""
    if share < 1:
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(max(share - RUNTIME_BYTES["cuda"] / total, 0.0), device)


def gpu_memory(device: torch.device) -> Memory:
    """What torch holds in its cache is free, and what other processes hold is used."""
    free, total = torch.cuda.mem_get_info(device)
    allocated, allowed = torch.cuda.memory_allocated(device), torch.cuda.get_per_process_memory_fraction(device)
    free += torch.cuda.memory_reserved(device) - allocated
    limit = int(total * allowed)
    return Memory(limit, max(limit - free, allocated), "GPU")


def with_mapped_weights(memory: Memory) -> Memory:
    """Count the weights that `from_pretrained` left mapped from their files.

    Only Slurm's polling counts those, and only the pages that were read. Yet training makes trained weights
    private, and frozen ones must stay in memory or be read from the disk in every step.
    """
    mappings = psutil.Process().memory_maps(grouped=False) if psutil.LINUX else []
    uncounted = sum(
        mapping.size - (mapping.rss if memory.source == "Slurm" else mapping.anonymous)
        for mapping in mappings
        if mapping.perms == "rw-p" and mapping.path.startswith("/") and ".so" not in mapping.path.rpartition("/")[2]
    )
    return dataclasses.replace(memory, used=memory.used + uncounted)
