"""The processes of an attempt: one srun for all its ranks, or here a child for each."""

import contextlib
import os
import signal
import subprocess

from launcher.config.schema import Config
from launcher.runs.folder import RunFolder
from launcher.runtime.frozen import frozen_command, frozen_environment

_KILL_WAIT_S = 60  # a process can be stuck in a driver, where no signal reaches it


class RankProcesses:
    def __init__(self, run: RunFolder, config: Config, variables: dict[str, str], *, on_slurm: bool) -> None:
        inherited = {key: value for key, value in os.environ.items() if key not in ("RANK", "LOCAL_RANK")}
        environment, command = frozen_environment(inherited) | variables, frozen_command("worker", run)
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
