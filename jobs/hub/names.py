"""Fetching a model or a data set by its name alone, for code that Retorta cannot look into."""

from jobs.data.hub import fetch_files, pinned_address
from jobs.models.locate import locate


def fetch(name: str) -> str:
    """The name, at the revision that is now in the cache."""
    if name.startswith("hf://datasets/"):
        return pinned_address(name, fetch_files(name, "data"))
    return locate(name, "model").pin
