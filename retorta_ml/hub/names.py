"""Fetching a model or a data set by its name alone, for code that Retorta cannot look into."""

from launcher.api import RequestError
from retorta_ml.data.hub import fetch_files, pinned_address
from retorta_ml.models.locate import locate


def fetch(name: str) -> str:
    """The name, at the revision that is now in the cache."""
    if name.startswith("hf://datasets/"):
        pinned = pinned_address(name, fetch_files(name, "data.train"))
        for key in ("data.valid", "data.test"):
            try:
                fetch_files(name, key)
            except RequestError as error:
                if "no file of that split" not in str(error):
                    raise
        return pinned
    return locate(name, "model").pin
