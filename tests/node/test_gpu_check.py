"""The whole GPU check, through the real pynvml, on stand-ins for the driver's library and for torch."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pynvml
import pytest

from launcher.config.schema import Config, Train
from launcher.node import gpu_check
from launcher.node.gpu_check import check_gpus

STAND_INS = Path(__file__).parent / "stand_ins"
GIB = 2**30
HANG = -1


@dataclasses.dataclass
class Device:
    """The fields up to `name` are a line of the stand-in's input, in its order."""

    parent: int = -1
    slot: int = 0
    handle_error: int = 0
    query_error: int = 0
    mig_mode: int = 0
    compute_mode: int = 0
    remap_pending: int = 0
    remap_failed: int = 0
    ecc: int = 0
    total: int = 25_231_032_320
    free: int = 23 * GIB
    uuid: str = ""
    name: str = "NVIDIA A30"
    kernel: str | None = None


def uuid(number, prefix="GPU"):
    return f"{prefix}-{str(number) * 8}-d72c-4106-c12f-20bd9faed9f6"


def a30(number=0, **changes):
    return Device(**{"uuid": uuid(number)} | changes)


def a40(number=0, **changes):
    return a30(
        number,
        **{"name": "NVIDIA A40", "total": int(44.35 * GIB), "free": 44 * GIB, "mig_mode": -1} | changes,
    )


def instance(slot, **changes):
    figures = {"name": "NVIDIA A30 MIG 2g.12gb", "total": 12 * GIB, "free": 11 * GIB, "ecc": -1} | changes
    return Device(parent=0, slot=slot, uuid=uuid(5 + slot, "MIG"), **figures)


@pytest.fixture(scope="module")
def library_folder(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        give_up = pytest.fail if os.environ.get("RETORTA_REQUIRE_ALL") == "1" else pytest.skip
        give_up("The stand-in for NVML needs Linux and a C compiler: apt-get install gcc libc6-dev.")
    folder = tmp_path_factory.mktemp("nvml")
    compiler = ["cc", "-shared", "-fPIC", "-Wall", "-Werror"]
    subprocess.run([*compiler, "-o", folder / "libnvidia-ml.so.1", STAND_INS / "nvml.c"], check=True)
    return folder


class Node:
    def __init__(self, monkeypatch, log):
        self._monkeypatch, self._log = monkeypatch, log

    def check(self, devices, *, torch_sees=None, slurm=None, visible=None, driver=0, torch=None, **settings):
        """`slurm` is the allocated indices. What torch sees is stated, not worked out as the product does."""
        lines = [" ".join(map(str, dataclasses.astuple(device)[:-1])) for device in devices]
        seen = [dataclasses.asdict(device) for device in (devices if torch_sees is None else torch_sees)]
        scene = dict.fromkeys(["warning", "init", "on_import", "bitsandbytes"])
        scene |= {"cuda": "12.8", "gpus": seen, "log": str(self._log)} | (torch or {})
        variables = {
            "STAND_IN_NVML": "\n".join([f"{driver} 535.104.05 12020", *lines]),
            "STAND_IN_TORCH": json.dumps(scene),
        }
        if slurm is not None:
            variables["SLURM_JOB_ID"] = "42"
        if slurm:
            variables |= {"SLURM_STEP_GPUS": slurm, "SLURM_GPUS_ON_NODE": str(slurm.count(",") + 1)}
        if visible is not None:
            variables["CUDA_VISIBLE_DEVICES"] = visible
        for name, value in variables.items():
            self._monkeypatch.setenv(name, value)
        check = check_gpus(Config(**settings))
        assert json.loads(json.dumps(check.details, allow_nan=False))["ok"] == (check.problem is None)
        return check

    @property
    def log(self):
        return self._log.read_text().splitlines() if self._log.exists() else []

    @property
    def contexts(self):
        return {line.removeprefix("context ") for line in self.log if line.startswith("context")}


@pytest.fixture
def node(library_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "")  # so that what the check sets is undone
    for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library_folder), prepend=os.pathsep)
    monkeypatch.syspath_prepend(STAND_INS)
    return Node(monkeypatch, tmp_path / "torch.log")


@pytest.fixture
def no_driver(node, library_folder, monkeypatch, tmp_path):
    (tmp_path / "libnvidia-ml.so.1").touch()  # fails to load, and so hides a real driver too
    monkeypatch.setenv("LD_LIBRARY_PATH", os.environ["LD_LIBRARY_PATH"].replace(str(library_folder), str(tmp_path)))


def assert_fault(check, owner, words):
    assert (check.device, check.details["fault"]) == ("none", owner), check.problem
    assert words in check.problem
    assert "\n" not in check.problem


def test_an_allocated_gpu_is_described_and_its_neighbour_left_alone(node):
    mine = a30(1)
    check = node.check([a30(0, free=GIB, ecc=4), mine], torch_sees=[mine], slurm="1", visible="1")
    assert check.summary.splitlines() == [
        "using cuda:0",
        "  Slurm allocated 1; CUDA_VISIBLE_DEVICES is '1'; driver 535.104.05 (CUDA 12.2) sees 2; "
        "torch 2.10.0 (CUDA 12.8) sees 1",
        "  cuda:0 NVIDIA A30: available, 23.0 GiB free of 23.5 GiB",
        "  GPU 0 NVIDIA A30: not seen by torch, 1.0 GiB free of 23.5 GiB",
    ]
    assert (check.device, check.problem, check.details["fault"]) == ("cuda:0", None, None)
    assert node.contexts == {mine.uuid}
    assert "order PCI_BUS_ID" in node.log


@pytest.mark.parametrize("others", [[], [a40(0, handle_error=pynvml.NVML_ERROR_NO_PERMISSION)]])
def test_a_device_cgroup_renumbers_the_allocated_gpu(node, others):
    check = node.check([*others, a40(1)], torch_sees=[a40(1)], slurm="1", visible="0")
    assert (check.device, len(check.details["driver"]["cards"])) == ("cuda:0", 1)


def test_every_allocated_gpu_runs_a_kernel(node):
    check = node.check([a30(0), a30(1, kernel="wrong")], slurm="0,1", visible="0,1")
    assert_fault(check, "node", "cuda:1 (NVIDIA A30) failed (a sum came to")
    assert "cuda:0 NVIDIA A30: available" in check.summary
    assert "cuda:1 NVIDIA A30: unusable" in check.summary


def test_outside_slurm_only_the_freest_gpu_gets_a_context(node):
    small, busy = a30(0), a40(1, free=5 * GIB)
    check = node.check([small, busy], torch_sees=[busy, small])  # CUDA lists the fastest first
    assert (check.device, node.contexts) == ("cuda:1", {small.uuid})
    assert "cuda:0 NVIDIA A40: not tried, 5.0 GiB free" in check.summary
    assert "order None" in node.log


def test_outside_slurm_bad_gpus_are_passed_over(node):
    check = node.check([a40(0, ecc=1), a40(1, kernel="CUDA error: unknown error"), a30(2, free=8 * GIB)])
    assert (check.device, node.contexts) == ("cuda:2", {uuid(1), uuid(2)})
    assert "warning: other processes hold 66% of cuda:2" in check.summary


@pytest.mark.parametrize("visible", [uuid(6, "MIG"), "MIG-6666", f"MIG-{uuid(0)}/2/0"])
@pytest.mark.parametrize("torch_uuid", [uuid(6, "MIG"), uuid(0)], ids=["own UUID", "parent's UUID"])
def test_a_mig_instance_reports_its_own_memory(node, visible, torch_uuid):
    devices = [a30(mig_mode=1), instance(0, free=GIB), instance(1)]
    seen = dataclasses.replace(instance(1), uuid=torch_uuid)
    check = node.check(devices, torch_sees=[seen], slurm="1", visible=visible)
    assert "cuda:0 NVIDIA A30 MIG 2g.12gb: available, 11.0 GiB free of 12.0 GiB" in check.summary


def test_two_mig_instances_are_not_two_gpus(node):
    first, second = instance(0), instance(1)
    visible = f"{first.uuid},{second.uuid}"
    check = node.check([a30(mig_mode=1), first, second], torch_sees=[first], slurm="0,1", visible=visible)
    assert_fault(check, "environment", "1 of the 2 MIG instances, so set gpus=1")


@pytest.mark.parametrize(
    ("changes", "owner", "words"),
    [
        ({"ecc": 2}, "node", "2 uncorrected ECC error(s), so run on another node"),
        ({"remap_failed": 1}, "node", "failed to remap"),
        ({"compute_mode": pynvml.NVML_COMPUTEMODE_PROHIBITED}, "node", "Prohibited"),
        ({"free": 2 * GIB}, "node", "other processes hold 91% of cuda:0 (NVIDIA A30) and leave 2.0 GiB"),
        ({"kernel": "CUDA error: CUDA-capable device(s) is/are busy or unavailable"}, "node", "busy"),
        ({"kernel": "crash"}, "node", "a crash: Killed"),
        ({"kernel": "CUDA error: no kernel image is available"}, "environment", "compute capability 8.0"),
    ],
)
def test_a_bad_allocated_gpu_ends_the_job(node, changes, owner, words):
    assert_fault(node.check([a30(**changes)], slurm="0", visible="0"), owner, words)
    assert bool(node.contexts) == ("kernel" in changes)


@pytest.mark.parametrize(("changes", "warnings"), [({"remap_pending": 1}, 1), ({"ecc": -1}, 0)])
def test_a_pending_remap_or_ecc_turned_off_is_no_fault(node, changes, warnings):
    check = node.check([a30(**changes)], slurm="0", visible="0")
    assert (check.device, len(check.details["warnings"])) == ("cuda:0", warnings)


@pytest.mark.parametrize(
    ("scene", "owner", "words"),
    [
        ({"torch": {"cuda": None}}, "environment", "torch 2.10.0 is a CPU build"),
        (
            {"torch": {"cuda": "13.0"}},
            "environment",
            "535.104.05 goes up to 12.2, so install a torch built for",
        ),
        (
            {"torch": {"on_import": "libcudnn.so.9: cannot open"}},
            "environment",
            "cannot be imported (libcudnn",
        ),
        ({"torch": {"warning": "CUDA unknown error"}}, "node", "finds 1 GPU(s) and torch 0 (CUDA unknown"),
        ({"driver": pynvml.NVML_ERROR_DRIVER_NOT_LOADED}, "node", "Driver Not Loaded"),
        ({"driver": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "node", "version mismatch"),
        ({"devices": []}, "node", "allocated 1 GPU(s) and the driver finds 0"),
        ({"slurm": "1", "visible": "1"}, "node", "allocated GPU 1, which the driver does not find"),
        ({"devices": [a30(handle_error=pynvml.NVML_ERROR_GPU_IS_LOST)]}, "node", "GPU is lost"),
        ({"devices": [a30(query_error=pynvml.NVML_ERROR_RESET_REQUIRED)]}, "node", "requires restart"),
        ({"devices": [a30(mig_mode=1)]}, "node", "MIG is on, with no instance"),
        ({"visible": ""}, "environment", "hides every GPU"),
        ({"visible": "3"}, "environment", "'3' is repeated or names no single GPU"),
        ({"gpus": 2}, "environment", "gave this job 1 of 2 GPUs"),
    ],
)
def test_an_allocated_gpu_that_torch_cannot_see_ends_the_job(node, scene, owner, words):
    check = node.check(**{"devices": [a30()], "torch_sees": [], "slurm": "0", "visible": "0"} | scene)
    assert_fault(check, owner, words)


def test_a_newer_cuda_that_works_through_a_compatibility_package_is_accepted(node):
    assert node.check([a30()], slurm="0", visible="0", torch={"cuda": "13.0"}).device == "cuda:0"


@pytest.mark.parametrize("visible", [None, "0", "0,1", "GPU-0000"])
def test_cuda_is_not_started_where_it_would_show_another_jobs_gpu(node, visible):
    check = node.check([a30(0), a30(1)], slurm="1", visible=visible)
    assert_fault(check, "environment", "GPUs that Slurm did not give this job")
    assert node.log == []


def test_a_gpu_whose_uuid_is_not_the_allocated_one_gets_no_context(node, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    check = node.check([a30(0), a40(1)], torch_sees=[a40(1)], slurm="0", visible="0")
    assert_fault(check, "environment", "CUDA_DEVICE_ORDER")
    assert node.contexts == set()


def test_a_lost_card_does_not_hand_the_job_its_neighbour(node):
    devices = [a30(0, handle_error=pynvml.NVML_ERROR_GPU_IS_LOST), a30(1)]
    assert_fault(node.check(devices, torch_sees=[a30(1)], slurm="0", visible="0"), "node", "GPU is lost")
    assert node.contexts == set()


def test_a_job_without_gpus_does_not_take_one_that_it_can_see(node):
    assert node.check([a30()], slurm="").device == "cpu"
    assert_fault(node.check([a30()], slurm="", device="cuda"), "environment", "no GPU, so submit it with gpus=1")
    assert node.log == []


@pytest.mark.parametrize("settings", [{"device": "cpu"}, {"gpus": 0}])
def test_the_cpu_is_taken_as_asked_without_torch_or_the_driver(node, settings):
    check = node.check([a30()], slurm="0", driver=HANG, train=Train(quantize="4bit"), **settings)
    assert (check.device, check.summary) == ("cpu", "using the CPU, as asked; 1 allocated GPU(s) stay idle")
    assert node.log == []


@pytest.mark.usefixtures("no_driver")
def test_a_laptop_without_a_driver_does_not_wait_for_torch(node):
    check = node.check([])
    assert (check.device, check.summary, node.log) == ("cpu", "no GPU; using the CPU", [])


@pytest.mark.usefixtures("no_driver")
def test_without_nvml_a_gpu_that_was_asked_for_is_still_tried(node):
    assert_fault(node.check([], device="cuda"), "node", "no NVIDIA driver")
    assert "available, 23.0 GiB free" in node.check([a30()], device="cuda").summary


def test_a_workstation_says_why_its_gpu_is_not_used(node):
    check = node.check([a30()], torch_sees=[], torch={"cuda": None})
    assert (check.device, check.problem) == ("cpu", None)
    assert "using the CPU: torch 2.10.0 is a CPU build" in check.summary


@pytest.mark.parametrize(
    ("scene", "owner", "words"),
    [
        ({"devices": [a30()], "gpus": 2}, "environment", "has 1 GPU(s), not 2, so set gpus=1"),
        ({"torch_sees": [a30()], "visible": "0", "gpus": 2}, "environment", "names too few GPUs"),
        (
            {"devices": [a30(free=2**20, kernel="CUDA error: out of memory")], "gpus": 1},
            "node",
            "so wait for",
        ),
        ({"devices": [], "gpus": 1}, "node", "finds no GPU"),
    ],
)
def test_a_workstation_that_lacks_what_was_asked_for_fails(node, scene, owner, words):
    assert_fault(node.check(**{"devices": [a30(0), a30(1)]} | scene), owner, words)


@pytest.mark.parametrize(
    "scene",
    [{"driver": HANG}, {"torch": {"init": "hang"}}, {"devices": [a30(kernel="hang")]}],
    ids=["NVML", "CUDA's start", "kernel"],
)
def test_a_hung_call_is_cut_short_and_leaves_no_process(node, monkeypatch, scene):
    monkeypatch.setattr(gpu_check, "CALL_LIMIT_S", 2)
    children, start = psutil.Process().children(), time.monotonic()
    check = node.check(**{"devices": [a30()], "slurm": "0", "visible": "0"} | scene)
    assert_fault(check, "node", "no answer in 2 s")
    assert time.monotonic() - start < 20
    assert set(psutil.Process().children()) <= set(children)


@pytest.mark.parametrize(
    ("settings", "fault", "words"),
    [
        ({"train": Train(quantize="4bit")}, "No compatible CUDA binary", "or set train.quantize=none"),
        ({"job": {"teacher_quantize": "8bit"}}, "wrong", "or set job.teacher_quantize=none"),
    ],
)
def test_quantized_weights_need_a_working_bitsandbytes(node, settings, fault, words):
    assert node.check([a30()], **settings).device == "cuda:0"
    assert_fault(node.check([a30()], torch={"bitsandbytes": fault}, **settings), "environment", words)


@pytest.mark.parametrize(("optimizer", "is_tried"), [("adamw_8bit", True), ("adamw", False)])
def test_a_broken_bitsandbytes_only_warns_an_8bit_optimizer(node, optimizer, is_tried):
    check = node.check([a30()], torch={"bitsandbytes": "no binary"}, train=Train(optimizer=optimizer))
    assert check.device == "cuda:0"
    assert ("warning: bitsandbytes does not work (no binary)" in check.summary) == is_tried
    assert (check.details["bitsandbytes_error"] is not None) == is_tried


def test_a_missing_bitsandbytes_is_noticed_on_the_cpu_too(node, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert_fault(node.check([], device="cpu", train=Train(quantize="8bit")), "environment", "not installed")
