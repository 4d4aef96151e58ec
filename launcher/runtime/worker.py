"""A worker, which is one rank: it checks the GPUs, then calls the job's `run`.

python -m launcher.runtime.worker RUN_FOLDER
"""

import contextlib
import dataclasses
import faulthandler
import importlib.metadata
import os
import platform
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from types import ModuleType

from launcher import files, shared_disk
from launcher.config.schema import Config
from launcher.config.units import parse_seconds
from launcher.credentials import hide_secrets
from launcher.errors import JobError, RequestError, Stopped
from launcher.node.allocation import node_name
from launcher.node.gpu_check import GpuCheck, check_gpus, number_gpus_as_slurm_does
from launcher.node.libraries import set_library_defaults
from launcher.requests.chains import check_in_job
from launcher.requests.inputs import describe_changed_inputs
from launcher.requests.job_code import BUILT_IN, JobCode, build_settings, find_job, with_former_values
from launcher.runs.cache import working_for
from launcher.runs.folder import RunFolder
from launcher.runtime.diagnosis import DISK_FULL_EXIT, diagnose_error, is_disk_full
from launcher.runtime.heartbeat import Heartbeat
from launcher.runtime.job import Job
from launcher.runtime.log import log, start_log
from launcher.runtime.ranks import CHECK_ONLY, Rank, Report, report_file, stack_file
from launcher.text import printable

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class _NodeFault(JobError):
    """The GPU check blames the node."""


def execute(run: RunFolder, rank: Rank | None = None, *, check_only: bool = False) -> None:
    """Run the job in this process: as a worker's `rank`, or else alone. What ends it is reported and raised again."""
    config, attempt, is_worker, rank = run.config(), len(run.attempts()), rank is not None, rank or Rank()
    set_library_defaults()
    name = config.job["name"]
    code = find_job(name) if config.debug else JobCode(name, BUILT_IN)  # frozen beside this package
    heartbeat = Heartbeat(Report(rank.number, node_name()), report_file(run, attempt, rank.number))
    if is_worker:
        heartbeat.start(parse_seconds(config.recovery.hang_after, "recovery.hang_after"))
    job = Job(run, config, rank, heartbeat, cleanup := contextlib.ExitStack())
    try:
        with contextlib.chdir(run.path), working_for(run), cleanup:
            job.event("environment", python=platform.python_version(), packages=_package_versions(run))
            check = _check_node(run, attempt, config, rank)
            if check.problem:
                raise (_NodeFault if check.details["fault"] == "node" else JobError)(check.problem)
            if check_only:
                heartbeat.update(end="completed")
                return
            if not config.job["resumable"]:
                _wait_for_all_nodes(run, attempt, rank)
            job.device, heartbeat.gpu_uuid = check.share_of(rank.local_number, rank.local_world_size)
            heartbeat.update(device=job.device)
            module = code.load()
            job.config = config = with_former_values(config, module)
            job.settings = build_settings(module, config.job)
            check_in_job(module, config, job.settings, job.inputs)
            if changes := describe_changed_inputs(run, config):
                raise JobError(
                    f"{changes[0]}: put the old content back to continue, or repeat the command for a new run."
                )
            _run(module, job)
            for change in describe_changed_inputs(run, config) if rank.number == 0 else ():
                job.warn(f"{change}, while it ran: its result may be of either content.", inputs="changed")
    except Stopped:
        heartbeat.update(end="stopped")
        raise
    except Exception as error:
        if is_disk_full(error):
            run.reserve_file.unlink(missing_ok=True)
        ending = diagnose_error(error, rank.world_size)
        heartbeat.update(
            end="raised",
            fault="node" if isinstance(error, _NodeFault) else ending.fault,
            cause=hide_secrets(ending.cause),
        )
        with contextlib.suppress(OSError):
            job.event("error", cause=ending.cause)
        raise
    heartbeat.update(end="completed")


def _check_node(run: RunFolder, attempt: int, config: Config, rank: Rank) -> GpuCheck:
    """The node's first rank makes the GPU check, and the others read its result."""
    file = run.ranks_dir(attempt) / f"gpus-{rank.node_number}.json"
    if rank.local_number:
        number_gpus_as_slurm_does()
        while not (shared := files.read_json(file)):  # if the first rank dies, this one is ended too
            _pause(run)
        return GpuCheck(**shared)
    check = check_gpus(config)
    check.details["node"] = node_name()
    files.write_json(file, dataclasses.asdict(check))
    log("gpu_check", f"{node_name()}: {check.summary}" if rank.world_size > rank.local_world_size else check.summary)
    if rank.number == 0:
        run.append_event("gpu_check", attempt=attempt, **check.details)
    return check


def _wait_for_all_nodes(run: RunFolder, attempt: int, rank: Rank) -> None:
    """Until all have passed, for a job that may begin only once. If one fails, this rank is ended with it."""
    nodes = rank.world_size // rank.local_world_size
    while sum(not files.read_json(file)["problem"] for file in run.ranks_dir(attempt).glob("gpus-*.json")) < nodes:
        if run.is_asked_to_stop():
            raise Stopped
        _pause(run)


def _pause(run: RunFolder) -> None:
    time.sleep(shared_disk.pause_s(run.path, local=0.05, networked=0.5))


def _run(module: ModuleType, job: Job) -> None:
    try:
        module.run(job)
    except SystemExit as leaving:
        if leaving.code:
            raise
        if job.stop_requested:  # code that has saved commonly exits with 0
            raise Stopped from None


def _package_versions(run: RunFolder) -> dict[str, str]:
    versions = {}
    for package in run.manifest().get("packages", ()):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _leave_with_supervisor() -> None:
    """End this process and its children when the supervisor's pipe closes. The job itself gets no input."""
    pipe = os.dup(0)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        while os.read(pipe, 1):
            pass
        if os.getpgid(0) == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _stop_on_signals(run: RunFolder) -> None:
    """Only in the rank itself: a forked child gets the usual handlers back, so that a pool can terminate it."""

    def request_stop(_number: int, _frame: object) -> None:
        with contextlib.suppress(OSError):
            run.stop_file.touch()

    numbers = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    usual = {number: signal.signal(number, request_stop) for number in numbers}
    forking = threading.local()

    def block() -> None:  # or a child would lose a signal that comes before its handlers are back
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for number, handler in usual.items():
            if signal.getsignal(number) is request_stop:
                signal.signal(number, handler)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def _explain(error: Exception, rank: Rank) -> None:
    """A traceback, unless the cause says it all or another rank has the real one."""
    if isinstance(error, JobError | RequestError):
        return
    ending = diagnose_error(error, rank.world_size)
    text = f"{ending.cause}\n" if ending.fault == "lost_contact" else "".join(traceback.format_exception(error))
    with contextlib.suppress(OSError):
        text = printable(hide_secrets(text), keep_lines=True)
        sys.stderr.write(f"rank {rank.number}: {text}" if rank.world_size > 1 else text)


def main(run: RunFolder) -> int:
    start_log()
    _leave_with_supervisor()
    rank = Rank.from_environment(os.environ)
    os.environ |= {"RANK": str(rank.number), "LOCAL_RANK": str(rank.local_number)}
    _stop_on_signals(run)
    try:
        faulthandler.register(signal.SIGUSR2, stack_file(run, len(run.attempts()), rank.number).open("w"))
        execute(run, rank, check_only=CHECK_ONLY in sys.argv[2:])
    except Stopped:
        return 0  # any other status would have srun kill the ranks that are still saving
    except Exception as error:
        _explain(error, rank)
        # At once: a clean shutdown can wait for ever on ranks that are gone.
        os._exit(DISK_FULL_EXIT if is_disk_full(error) else 1)
    return 0


if __name__ == "__main__":
    sys.exit(main(RunFolder(Path(sys.argv[1]))))
