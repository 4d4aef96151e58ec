"""Hashes of a file's content: of all of it, or quickly, of evenly spaced blocks."""

import hashlib
from pathlib import Path


def full_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def sampled_digest(path: Path, *, blocks: int, block_size: int, with_time: bool = False) -> bytes:
    """Training changes weights everywhere. An edit changes data in one place, so data needs `with_time`."""
    status = path.stat()
    if status.st_size <= blocks * block_size:
        return full_digest(path)
    digest = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns * with_time}".encode())
    with path.open("rb") as file:
        for index in range(blocks):
            file.seek((status.st_size - block_size) * index // (blocks - 1))
            digest.update(file.read(block_size))
    return digest.digest()
