"""The GPU check with the real torch and bitsandbytes. Those marked `gpu` need a card: pytest -m gpu."""

import contextlib
import os
import subprocess
import sys

import pytest

from launcher.config.schema import Config, Train
from launcher.node import cuda, nvml
from launcher.node.gpu_check import check_gpus
from launcher.node.probe import Probe


@pytest.fixture
def card():
    if not nvml.read_driver().cards:
        pytest.skip("The NVIDIA driver finds no GPU on this machine.")


def chosen(check):
    assert check.problem is None
    return check.details["gpus"][int(check.device.removeprefix("cuda:"))]


@pytest.mark.gpu
@pytest.mark.usefixtures("card")
def test_torch_and_the_driver_agree_on_a_real_card():
    gpu = chosen(check_gpus(Config(device="cuda")))
    assert gpu["card"], "no card of NVML has torch's UUID"
    assert gpu["total_bytes"] == pytest.approx(gpu["card"]["total_bytes"], rel=0.1)


@pytest.mark.gpu
@pytest.mark.usefixtures("card")
def test_bitsandbytes_runs_on_a_real_card():
    assert chosen(check_gpus(Config(device="cuda", train=Train(quantize="4bit"))))["was_tried"]


@pytest.mark.gpu
@pytest.mark.usefixtures("card")
def test_another_process_counts_against_a_real_card(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen(check_gpus(Config(device="cuda")))["card"]["uuid"])
    before = chosen(check_gpus(Config(device="cuda", gpus=1)))["free_bytes"]
    hold = "import torch; x = torch.ones(2**28, device='cuda'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        during = chosen(check_gpus(Config(device="cuda", gpus=1)))["free_bytes"]
        other.communicate(b"\n")
    assert before - during >= 2**30


@pytest.mark.slow
def test_the_real_torch_with_no_gpu_to_see_is_a_fault(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    check = check_gpus(Config(device="cuda"))
    assert (check.device, check.details["torch"]["import_error"]) == ("none", None)
    assert f"torch {check.details['torch']['version']} " in check.summary


@pytest.mark.slow
def test_the_real_bitsandbytes_passes_the_trial_on_the_cpu(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # on some CPUs its import looks for a kernel to download
    with contextlib.closing(Probe()) as probe:
        assert probe.call(cuda.run_bitsandbytes, "cpu", limit_s=300) is None
