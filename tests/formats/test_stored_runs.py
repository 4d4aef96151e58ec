"""Run folders that releases wrote must open, and go on, in every later one."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from launcher.config.stored import load_yaml
from launcher.runs.folder import FORMAT_VERSION, RunFolder
from launcher.submission.freeze import update
from record import PLACE, text_files

pytestmark = pytest.mark.slow


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), autouse=True)
def stored(request, retorta):
    shutil.copytree(Path(__file__).with_name(f"format-{request.param}"), retorta.folder, dirs_exist_ok=True)
    for path in text_files(retorta.folder / "runs"):
        path.write_text(path.read_text(encoding="utf-8").replace(PLACE, str(retorta.folder)), encoding="utf-8")


def test_a_finished_run_opens(retorta):
    status = retorta.status("finished")
    assert (status["state"], status["step"]) == ("completed", 8)
    assert "train.lr" in retorta("show", "finished").stdout
    assert "model_saved" in retorta("logs", "finished").stdout
    assert json.loads(retorta("compare", "finished", "--json").stdout)["figures"]["valid_loss"] > 0
    retorta("report", "finished", "interrupted", "--to", "both.html")
    assert "It was asked to stop." in (retorta.folder / "both.html").read_text(encoding="utf-8")


@pytest.mark.warm_workers
@pytest.mark.parametrize("is_sharded", [False, True])
def test_an_interrupted_run_goes_on_to_the_finished_ones_weights(retorta, is_sharded):
    checkpoints = retorta.folder / "runs/interrupted/checkpoints"
    if is_sharded:
        shutil.rmtree(checkpoints)
        (retorta.folder / "sharded").rename(checkpoints)
    stopped_at = int(max(checkpoints.iterdir()).name.removeprefix("step-"))
    assert is_sharded or retorta.status("interrupted")["step"] == stopped_at
    retorta("resume", "interrupted", "--refreeze")
    assert [event["step"] for event in retorta.events("interrupted", "resumed")] == [stopped_at]
    resumed, finished = map(load_file, retorta.folder.glob("runs/*/model/model.safetensors"))
    assert resumed.keys() == finished.keys()
    assert max(abs(resumed[name] - finished[name]).max() for name in finished) < 1e-3


def test_repeating_a_command_keeps_the_default_that_a_run_began_with(retorta):
    run = RunFolder(retorta.folder / "runs/interrupted")
    config, before = run.config(), load_yaml(run.config_file.read_text(encoding="utf-8"))
    config.train.compile = None
    update(config, run)
    assert load_yaml(run.config_file.read_text(encoding="utf-8"))["train"] == before["train"]
