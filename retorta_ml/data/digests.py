"""The samples by which the first release knew a large file. They serve only to recognise its runs."""

import hashlib
from pathlib import Path

from launcher.api import file_digest


def sampled_digest(path: Path, *, blocks: int, block_size: int, with_time: bool = False) -> bytes:
    status = path.stat()
    if status.st_size <= blocks * block_size:
        return file_digest(path)
    digest = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns * with_time}".encode())
    with path.open("rb") as file:
        for index in range(blocks):
            file.seek((status.st_size - block_size) * index // (blocks - 1))
            digest.update(file.read(block_size))
    return digest.digest()
