"""Trying the job's environment on the login node, with the very lines that its script will run."""

import re
import subprocess

from launcher.backends.script import render_activation, shell_word
from launcher.catalog import JobCode
from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.locations import shipped

# By import name, with the name that pip knows. The first are what the supervisor and the GPU check need.
_FOR_EVERY_JOB = {"yaml": "pyyaml", "psutil": "psutil", "pynvml": "nvidia-ml-py"}
_FOR_TRAINING = {name: name for name in ("transformers", "peft", "pyarrow", "openpyxl")}
_TIMEOUT_S = 120
_PROBE = """\
import importlib.util, sys
print("probe:", "%d.%d" % sys.version_info[:2], *[m for m in sys.argv[1:] if not importlib.util.find_spec(m)])
"""


def check_environment(config: Config, code: JobCode) -> None:
    env = config.env
    if env.is_current or not env.check:
        return
    needed = _FOR_EVERY_JOB | ({"torch": "torch"} if code.is_built_in else {})
    if code.is_built_in and code.name != "gpucheck":
        needed |= _FOR_TRAINING
    # An 8-bit optimizer can fall back to 32 bits, but not where the plan chose it for lack of memory.
    needs_8bit_state = "train.optimizer" in config.planned and config.train.optimizer.endswith("_8bit")
    if code.is_built_in and (needs_8bit_state or config.train.quantize != "none"):
        needed["bitsandbytes"] = "bitsandbytes"
    script = f"{render_activation(config)}\ncd / && python -c {shell_word(_PROBE)} {' '.join(needed)}"
    label = env.conda or env.venv
    try:
        answer = subprocess.run(
            ["bash", "-c", script], capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S,
            stdin=subprocess.DEVNULL,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise RequestError(f"Activating {label} took over {_TIMEOUT_S} s: skip this with env.check=false.") from None
    if not (probe := re.search(r"^probe: (\d+)\.(\d+)(.*)$", answer.stdout, re.MULTILINE)):
        said = answer.stderr.strip().rpartition("\n")[2].removeprefix("retorta: ")
        if env.file and "conda environment" in said:
            command = f"conda env create --file {shell_word(str(shipped('envs') / env.file))}"
            raise RequestError(
                f"The conda environment {label} does not activate: create it with `{command}`, or use env=current."
            )
        raise RequestError(said or f"The environment {label} has no working python: choose another with env=.")
    if (int(probe[1]), int(probe[2])) < (3, 11):
        raise RequestError(f"The environment {label} has Python {probe[1]}.{probe[2]}: use one with 3.11 or later.")
    if missing := " ".join(needed[module] for module in probe[3].split()):
        raise RequestError(f"The environment {label} lacks packages: activate it and run `pip install {missing}`.")
