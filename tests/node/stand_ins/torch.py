"""A stand-in for a CUDA build of torch. It plays STAND_IN_TORCH, and logs what would touch a GPU."""

import ctypes
import json
import os
import signal
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy

scene = json.loads(os.environ["STAND_IN_TORCH"])
__version__ = "2.10.0"
version = SimpleNamespace(cuda=scene["cuda"])


def _log(line):
    with Path(scene["log"]).open("a") as log:
        print(line, file=log)


def _play(fault):
    if fault == "hang":
        ctypes.PyDLL(None).sleep(60)  # with the GIL held, as torch holds it while CUDA starts
    elif fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault and fault != "wrong":
        raise RuntimeError(f"{fault}\nCUDA kernel errors might be asynchronously reported.")


def _gpu(device):
    return scene["gpus"][int(device.removeprefix("cuda:"))]


def _touch(device):
    _log(f"context {_gpu(device)['uuid']}")
    return _gpu(device)


def _is_available():
    _log(f"order {os.environ.get('CUDA_DEVICE_ORDER')}")
    if scene["warning"]:
        warnings.warn(scene["warning"], stacklevel=1)
    return bool(scene["gpus"])


def _properties(index):
    gpu = scene["gpus"][index]
    return SimpleNamespace(uuid=gpu["uuid"][4:], name=gpu["name"], major=8, minor=0, total_memory=gpu["total"])


def ones(*shape, device):
    fault = _touch(device)["kernel"]
    _play(fault)
    return numpy.full(shape, 2.0 if fault == "wrong" else 1.0)


def linspace(start, end, steps, *, device):
    _touch(device)
    return numpy.linspace(start, end, steps)


cuda = SimpleNamespace(
    is_available=_is_available,
    init=lambda: _play(scene["init"]),
    device_count=lambda: len(scene["gpus"]),
    get_device_properties=_properties,
    set_device=_touch,
    mem_get_info=lambda device: (_touch(device)["free"], _gpu(device)["total"]),
)

_log("import")
_play(scene["on_import"])
