import json

import pytest

from launcher.api import Data
from retorta_ml.data.reading import open_reader


@pytest.fixture
def save(tmp_path):
    """Writes bytes, text, or a list of rows as JSON Lines."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def read():
    return lambda source, key="data.train", **keys: open_reader(str(source), Data(**keys), key)


@pytest.fixture
def pairs(read):
    return lambda source, **keys: [(example.prompt, example.response) for example in read(source, **keys)]
