"""Running out of memory in CUDA's own allocator, and compiling where it cannot work."""

import subprocess
import sys

import torch

from gpus import NEEDS_CUDA, needs_card, needs_stand_in
from results import COMPARABLE, assert_same_training
from retorta_ml.memory.readings import free_caches
from retorta_ml.training.meter import Meter
from support import ROOT, events_of

pytestmark = NEEDS_CUDA

LLAMA = (*COMPARABLE, "job=finetune", "job.model={llama}", "device=cuda", "train.max_steps=3", "data.valid_max=4")

# As under MIG, it will not tell which card is at an address.
REFUSING_NVML = """
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(void) { return 4; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return 4; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return 4; }
int nvmlDeviceGetComputeRunningProcesses(void) { return 4; }
int nvmlSystemGetCudaDriverVersion_v2(void) { return 4; }
"""
ASKING_TOO_MUCH = """
import torch
from launcher.runtime.diagnosis import diagnose_error
try:
    torch.empty(2**40, device="cuda")
except RuntimeError as error:
    print(type(error).__name__, diagnose_error(error).fault)
"""


def test_a_step_for_which_the_allocator_has_no_room_is_redone_in_smaller_pieces(train, monkeypatch):
    words = *LLAMA, "train.precision=fp32", "train.batch_size=64"
    end_step, taken = Meter.end_step, []

    def take_half_of_what_a_step_needs(meter, step, *rest):
        """As another user's process might."""
        end_step(meter, step, *rest)
        if step == 1:
            taken.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
            free_caches()
            room = torch.cuda.memory_reserved() + taken[0] // 2
            torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])

    undisturbed, failures = train(*words, "name=undisturbed"), torch.cuda.memory_stats()["num_ooms"]
    monkeypatch.setattr(Meter, "end_step", take_half_of_what_a_step_needs)
    try:
        run = train(*words)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert events_of(run, "out_of_memory")[0]["step"] == 2
    assert_same_training(run, undisturbed, 1e-4)


@needs_stand_in
def test_lack_of_memory_is_known_under_mig_too(tmp_path, monkeypatch):
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-xc", "-o", library, "-"], input=REFUSING_NVML, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    said = subprocess.check_output([sys.executable, "-c", ASKING_TOO_MUCH], cwd=ROOT, text=True)
    assert said.split() == ["RuntimeError", "gpu_memory"]


def test_a_node_without_a_compiler_trains_eagerly_and_says_so(retorta, models):
    retorta.environment["CC"] = "/no/such/gcc"
    retorta(*(word.format_map(models) for word in LLAMA), "refit.mode=never", "train.compile=true", "name=a")
    (event,) = retorta.events("a", "compile")
    assert not event["compiled"]
    assert "/no/such/gcc" in event["reason"]
    assert "Traceback" not in retorta("logs", "a").stdout


@needs_stand_in
def test_kernels_that_compute_nothing_are_noticed(train):
    run = train(*LLAMA, "train.compile=true")
    assert "an eager one's" in events_of(run, "compile")[0]["reason"]
    assert_same_training(run, train(*LLAMA, "train.compile=false", "name=eager"))


@needs_card
def test_a_compiled_run_with_dropout_passes_its_check(train):
    words = "job=distill", "job.teacher={gpt2-teacher}", "job.student={gpt2}", "device=cuda", "train.compile=true"
    assert events_of(train(*words), "compile")[0]["compiled"]
