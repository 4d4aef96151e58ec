"""Downloads, from a hub on loopback."""

import shutil
import socket

import pytest

import tiny
from hub_server import serve_hub
from support import ON_CARBONO, write_jsonl

TOKEN = "hf_" + "x" * 34


@pytest.fixture
def hub(tmp_path, models):
    (tmp_path / "served").mkdir()
    shutil.copy(tiny.SAMPLE, tmp_path / "served/train.jsonl")
    with serve_hub({"ana/tiny-model": models["gpt2"], "ana/rows": tmp_path / "served"}) as hub:
        hub.variables |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        yield hub


@pytest.fixture
def online(retorta, hub):
    retorta.environment |= hub.variables
    retorta.environment.pop("HF_TOKEN", None)
    return retorta


def test_what_was_fetched_is_found_without_the_hub(online, hub):
    pins = online("fetch", "ana/tiny-model", "hf://datasets/ana/rows").stdout.split()
    assert [pin.partition("@")[0] for pin in pins] == ["ana/tiny-model", "hf://datasets/ana/rows"]
    hub.requests.clear()
    again = online("fetch", "job=finetune", "job.model=ana/tiny-model", "data.train=ana/rows").stdout.split()
    assert again == [f"job.model={pins[0]}", f"data.train={pins[1]}"]
    assert not hub.requests
    assert not (online.folder / "runs").exists()


def test_a_download_that_does_not_fit_does_not_start(online, hub):
    hub.claimed_sizes["model.safetensors"] = 2**50
    assert "point HF_HOME at a larger folder" in online("fetch", "ana/tiny-model", expect=2).stderr
    assert not [path for path in hub.requests if "safetensors" in path]


def test_a_misspelt_or_gated_model_is_explained(online, hub):
    assert "did you mean ana/tiny-model?" in online("fetch", "ana/tiny-modle", expect=2).stderr
    hub.gated["ana/tiny-model"] = TOKEN
    assert "is gated: accept its terms" in online("fetch", "ana/tiny-model", expect=2).stderr


def test_a_token_that_no_header_can_carry_is_not_shown(online):
    online.environment["HF_TOKEN"] = f"{TOKEN}\x7fé"
    result = online("fetch", "ana/tiny-model", expect=2)
    assert TOKEN not in result.stdout + result.stderr


@pytest.mark.slurm
@pytest.mark.slow
def test_a_job_needs_no_network_keeps_its_revisions_and_writes_no_token(cluster, hub):
    hub.gated["ana/tiny-model"] = TOKEN
    cluster.environment |= hub.variables | {"HF_TOKEN": TOKEN}
    words = "job=finetune", "job.model=ana/tiny-model", "data.train=ana/rows", "train.max_steps=1", "train.lora_rank=2"
    cluster(*ON_CARBONO, *words, "refit.mode=never", "name=a", "cluster.directives=[--hold]")
    # While it waits, the data set changes, and another command downloads its branch again.
    write_jsonl(hub.repos["ana/rows"] / "train.jsonl", [{"other": "column"}])
    assert (
        cluster.call(
            cluster.command[0],
            "-c",
            "import huggingface_hub as h; h.snapshot_download('ana/rows', repo_type='dataset')",
        ).returncode
        == 0
    )
    hub.requests.clear()
    cluster.call("scontrol", "release", cluster.status("a")["slurm_job_id"])
    assert cluster.wait("a")["state"] == "completed"
    assert not hub.requests
    assert not [
        file for file in cluster.folder.glob("runs/**/*") if file.is_file() and TOKEN.encode() in file.read_bytes()
    ]


def test_an_adapter_without_a_tokenizer_is_not_asked_for_again(online, hub, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "ana/tiny-model"}')
    (folder / "adapter_model.safetensors").write_bytes(b"weights")
    hub.repos["ana/adapter"] = folder
    pin = online("fetch", "ana/adapter").stdout.strip()
    hub.requests.clear()
    assert online("fetch", pin).stdout.strip() == pin
    assert not hub.requests


@pytest.mark.slow
def test_a_hub_that_never_answers_is_given_up_on(online):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        online.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        online.environment |= {"HF_HUB_DOWNLOAD_TIMEOUT": "1", "HF_HUB_ETAG_TIMEOUT": "1"}
        assert "does not download (timed out)" in online("fetch", "ana/tiny-model", expect=2).stderr
