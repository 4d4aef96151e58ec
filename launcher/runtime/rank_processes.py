"""Starting an attempt's ranks from the run's frozen code: one srun for all of them, or here a child for each."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from launcher.config.fields import flatten
from launcher.config.schema import Config
from launcher.environments.images import in_image
from launcher.runs.folder import RunFolder
from launcher.slurm import current_job
from launcher.slurm.tools import query_address

_KILL_WAIT_S = 60  # a process can be stuck in a driver, where no signal reaches it
_LOOPBACK = "127.0.0.1"


class RankProcesses:
    def __init__(
        self, run: RunFolder, config: Config, variables: dict[str, str], *arguments: str, on_slurm: bool
    ) -> None:
        """`arguments` are the workers'."""
        inherited = {key: value for key, value in os.environ.items() if key not in ("RANK", "LOCAL_RANK")}
        environment, command = frozen_environment(inherited) | variables, frozen_command("worker", run, *arguments)
        if config.env.image:
            command = [*in_image(config, _folders_of(run, config), run.code_dir), *command[1:]]
        if on_slurm:
            starts = [([*_srun(config), *command], environment)]
        else:
            numbers = map(str, range(config.world_size))
            starts = [(command, environment | {"RANK": number, "LOCAL_RANK": number}) for number in numbers]
        self._on_slurm = on_slurm
        # A worker leaves when its pipe closes, so a killed supervisor leaves no orphan writing to the run.
        self._processes = [
            subprocess.Popen(words, cwd=run.code_dir, env=env, stdin=subprocess.PIPE, process_group=0)
            for words, env in starts
        ]

    def exit_code(self) -> int | None:
        """None while all is well and some still run. One rank's failure is the end for all."""
        codes = [process.poll() for process in self._processes]
        if -signal.SIGKILL in codes:  # rather than the error of a rank that has only lost that one
            return -signal.SIGKILL
        return min(filter(None, codes), default=None if None in codes else 0)

    def signal_ranks(self, number: int) -> None:
        """srun passes SIGUSR2 on to its tasks."""
        for process in self._processes:
            process.send_signal(number)

    def signal_groups(self, number: int) -> None:
        """The children of local ranks too."""
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def kill(self, *, job_is_ending: bool) -> None:
        """In a job that is ending, srun can no longer kill its step, and Slurm is about to."""
        if self._on_slurm and not job_is_ending:
            self._processes[0].terminate()  # which srun takes as an order to kill its step
            self._wait()
        self.signal_groups(signal.SIGKILL)
        self._wait()
        for process in self._processes:
            assert process.stdin
            process.stdin.close()

    def _wait(self) -> None:
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_KILL_WAIT_S)


def _folders_of(run: RunFolder, config: Config) -> list[Path]:
    """What a job reads and writes: the runs and their cache, its inputs, and whatever its program has links to."""
    values = (value for _, value in flatten({"data": vars(config.data), "job": config.job, "eval": vars(config.eval)}))
    texts = [
        text for value in values for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)
    ]
    named = [Path(found[1]) for text in texts if (found := re.fullmatch(r"(?:[-\w.]+=)?(/[^\0]*?)(:\w+)?", text))]
    links = [link for link in run.work_dir.glob("*") if link.is_symlink()]
    return [run.path.parent, Path(run.manifest().get("source", "/")), *named, *map(Path.resolve, links)]


def _srun(config: Config) -> list[str]:
    """In a step of their own, ranks that Slurm kills for their memory do not take the supervisor along."""
    cpus = os.environ.get("SLURM_CPUS_PER_TASK", "1")  # srun does not inherit it in 22.05 and 23.02
    shape = f"--nodes={config.nodes} --ntasks={config.world_size} --ntasks-per-node={config.ranks_per_node}"
    return [
        "srun",
        *shape.split(),
        f"--cpus-per-task={cpus}",
        "--distribution=block",
        "--kill-on-bad-exit",
        "--export=ALL",
    ]


def frozen_command(module: str, run: RunFolder, *arguments: str) -> list[str]:
    """To be started in `run.code_dir`: unlike PYTHONPATH, a working folder can have a colon in its name."""
    return [sys.executable, "-m", f"launcher.runtime.{module}", str(run.path), *arguments]


def frozen_environment(environment: Mapping[str, str]) -> dict[str, str]:
    defaults = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    kept = {key: value for key, value in environment.items() if key != "PYTHONSAFEPATH"}
    return defaults | kept | {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", "PYTHONFAULTHANDLER": "1"}


@contextmanager
def rendezvous(config: Config, own_node: str, first_node: str) -> Iterator[dict[str, str]]:
    """Where the ranks find each other, in torchrun's variables. Rank 0 runs on `first_node`."""
    # A node's name does not always resolve, but the address that Slurm reaches it by does.
    address = _LOOPBACK if config.nodes == 1 else query_address(first_node) or first_node
    with socket.socket() as reservation:
        # Bound but not listening: rank 0 can take the port, and the kernel offers it to no other job.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((_LOOPBACK if address == _LOOPBACK else "", 0))
        port = (first_node != own_node and current_job.free_port_on(first_node)) or reservation.getsockname()[1]
        variables = {
            "MASTER_ADDR": address,
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(config.world_size),
            "LOCAL_WORLD_SIZE": str(config.ranks_per_node),
        }
        if address == _LOOPBACK:
            variables["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        yield variables
