"""Data sets on the hub, against a server on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api, hf_hub_url

from launcher.api import MissingInput, RequestError

COMMIT = "a" * 40
# Each file holds its own name.
REPOS = {
    "ana/splits": ["README.md", "meta.json", "data/train-0.txt", "data/train-1.txt", "data/test-0.txt"],
    "ana/plain": ["rows [1].txt"],
    "ana/subsets": ["en/train.txt", "pt/train.txt", "pt/validation.txt"],
    "ana/carded": ["README.md", "a.txt", "b.txt", "train.txt"],
}
CARD = """---
configs:
- {config_name: en, default: true, data_files: [{split: train, path: a.txt}, {split: test, path: b.txt}]}
- {config_name: pt, data_files: train.txt}
---
"""


def content(repo, name):
    return CARD if (repo, name) == ("ana/carded", "README.md") else name


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        parts = unquote(urlsplit(self.path).path).removeprefix("/api").split("/")
        repo, action, name = "/".join(parts[2:4]), "".join(parts[4:5]), "/".join(parts[6:])
        if repo not in REPOS:
            return self.reply(404, "", {"X-Error-Code": "RepoNotFound"})
        if action == "resolve":
            return self.reply(200, content(repo, name), {"X-Repo-Commit": COMMIT, "ETag": blob_id(name)})
        if action == "tree":
            tree = [{"type": "file", "path": n, "size": len(content(repo, n)), "oid": blob_id(n)} for n in REPOS[repo]]
            return self.reply(200, json.dumps(tree), {})
        return self.reply(200, json.dumps({"id": repo, "sha": COMMIT}), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def blob_id(name):
    return hashlib.sha1(name.encode()).hexdigest()


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # What HF_ENDPOINT and its kin set when the library is imported.
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        assert hf_hub_url("ana/plain", "a").startswith(url)
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("source", "key", "expected"),
    [
        ("ana/splits", "data.train", ["data/train-0.txt", "data/train-1.txt"]),
        ("ana/splits", "data.test", ["data/test-0.txt"]),
        ("ana/plain", "data.train", ["rows [1].txt"]),
        ("hf://datasets/ana/splits/data/test-0.txt", "data.valid", ["data/test-0.txt"]),
        (f"hf://datasets/ana/splits@{COMMIT}/data/*-1.txt", "data.train", ["data/train-1.txt"]),
        ("hf://datasets/ana/subsets/pt", "data.valid", ["pt/validation.txt"]),
    ],
)
def test_only_the_split_is_fetched_and_then_the_cache_serves(server, read, source, key, expected):
    assert [example.text for example in read(source, key)] == expected
    fetched = {unquote(path).split(f"{COMMIT}/")[1] for path in server.requests if "/resolve/" in path}
    assert fetched - {"README.md"} == {*expected}
    server.requests.clear()
    assert [example.text for example in read(source, key)] == expected
    assert not server.requests


def test_a_second_split_is_fetched_after_the_first(read):
    read("ana/splits")
    assert [example.text for example in read("ana/splits", "data.test")] == ["data/test-0.txt"]


@pytest.mark.parametrize(
    ("source", "key", "message"),
    [
        ("ana/splits", "data.valid", "no file of that split"),
        ("ana/plain", "data.test", "no file of that split"),
        ("ana/subsets", "data.train", r"several subsets \(en, pt\).*hf://datasets/ana/subsets/pt"),
        ("hf://datasets/ana/plain/other.csv", "data.train", "matches no data file"),
        ("hf://ana/plain", "data.train", "not a data set's address"),
        ("ana/absent", "data.train", "does not exist, here or on the hub"),
    ],
)
def test_wrong_requests(read, source, key, message):
    with pytest.raises(RequestError, match=message):
        read(source, key)


def test_offline_without_a_copy_is_a_missing_input(read, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(MissingInput, match="not on this machine"):
        read("ana/plain")


def test_a_card_chooses_the_files_also_from_the_cache(read, server):
    def texts(source, key="data.train"):
        return [example.text for example in read(source, key)]

    assert (texts("ana/carded"), texts("ana/carded", "data.test")) == (["a.txt"], ["b.txt"])
    assert texts("hf://datasets/ana/carded/pt") == ["train.txt"]
    server.requests.clear()
    assert (texts("ana/carded"), server.requests) == (["a.txt"], [])
