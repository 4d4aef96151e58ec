"""Work that is done once: it lies in the run's folder, and in the cache for later runs."""

import hashlib
import os
import shutil
from pathlib import Path

from launcher.api import Job, use_cached, whole_folder


def cache_folder(job: Job, kind: str, *identity: object) -> Path:
    return use_cached(job.cache_dir / kind / hashlib.sha256(repr(identity).encode()).hexdigest()[:24])


def share_folder(source: Path, target: Path) -> None:
    """Weights are linked, so that they take the disk once, and deleting either folder leaves the other whole."""
    with whole_folder(target, replace=False) as draft:
        for file in source.iterdir():
            try:
                (os.link if file.suffix == ".safetensors" else shutil.copyfile)(file, draft / file.name)
            except OSError:  # a file system without hard links
                shutil.copyfile(file, draft / file.name)
