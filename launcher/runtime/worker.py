"""The worker: it checks the GPUs, then calls the job's `run`.

python -m launcher.runtime.worker RUN_FOLDER
"""

import contextlib
import errno
import importlib.metadata
import os
import platform
import signal
import sys
import threading
import traceback
from pathlib import Path

from launcher.catalog import BUILT_IN, JobCode, build_settings, find_job
from launcher.errors import JobError, RequestError, Stopped
from launcher.node.gpu_check import check_gpus
from launcher.runs.folder import RunFolder
from launcher.runtime.diagnosis import STOPPED_EXIT
from launcher.runtime.job import Job
from launcher.runtime.log import start_log

_RECORDED_PACKAGES = ("torch", "transformers", "tokenizers", "peft", "bitsandbytes", "safetensors", "numpy")


def execute(run: RunFolder) -> None:
    """Run the job in this process. Whatever ends it early is recorded, and raised again."""
    config = run.config()
    name = config.job["name"]
    code = find_job(name) if config.debug else JobCode(name, BUILT_IN)  # frozen beside this package
    job = Job(run, config)
    try:
        with contextlib.chdir(run.path):
            job.event("environment", python=platform.python_version(), packages=_package_versions())
            check = check_gpus(config)
            job.event("gpu_check", check.summary, **check.details)
            if check.problem:
                raise JobError(check.problem)
            module = code.load()
            job.device, job.settings = check.device, build_settings(module, config.job)
            module.run(job)
    except Stopped:
        raise
    except Exception as error:
        job.event("error", cause=describe_error(error))
        raise


def describe_error(error: Exception) -> str:
    if isinstance(error, JobError | RequestError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"The job's environment lacks {error.name}: install it there, or choose another with env=."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk or quota is full: free some space, then continue the run."
    first_line = str(error).strip().partition("\n")[0][:400]
    return f"{type(error).__name__}: {first_line} (the log has the traceback)"


def _package_versions() -> dict[str, str]:
    versions = {}
    for package in _RECORDED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _leave_with_supervisor() -> None:
    """End this process when the supervisor's pipe closes. The job itself gets no input."""
    pipe = os.dup(0)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        while os.read(pipe, 1):
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main(run: RunFolder) -> int:
    start_log()
    _leave_with_supervisor()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: run.stop_file.touch())
    try:
        execute(run)
    except Stopped:
        return STOPPED_EXIT
    except (JobError, RequestError):
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(RunFolder(Path(sys.argv[1]))))
