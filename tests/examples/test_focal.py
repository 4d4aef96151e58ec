"""The example of a loss of one's own, from the command line. tests/training has its numerics, ranks and resuming."""

import json
import shutil
import sys

import pytest

from support import ROOT

EXAMPLE = ROOT / "examples/focal"


def test_it_has_40_lines_at_most_and_the_manual_shows_them():
    assert sum(len(file.read_text().splitlines()) for file in EXAMPLE.glob("**/focal.*[yl]")) <= 40
    manual = (ROOT / "docs/own-training.md").read_text()
    assert (EXAMPLE / "jobs/focal.py").read_text() in manual
    assert (ROOT / "examples/mlp/jobs/regression.py").read_text().partition("class ")[2] in manual


@pytest.mark.slow
@pytest.mark.warm_workers
def test_it_is_planned_without_torch_and_then_trained_and_reported(retorta, models):
    shutil.copytree(EXAMPLE, retorta.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
    words = "job=focal", f"job.model={models['gpt2']}", "device=cpu", "cpus=1", "train.max_steps=3", "refit.mode=never"
    planned = retorta.call(sys.executable, "-X", "importtime", "-m", "launcher", "plan", *words, "--json")
    assert "full training" in json.dumps(json.loads(planned.stdout))
    assert "torch" not in planned.stderr.split()
    retorta(*words, "name=a")
    retorta("report", "a", "--to", "a.html")
    assert "Bits per byte" in (retorta.folder / "a.html").read_text()
