"""A user's own sbatch script as the program: what is checked of it, and giving it what sbatch would have."""

import base64
import contextlib
import gzip
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from launcher.api import Job, Preflight, RequestError, read_script

FROZEN_SCRIPT = ".sbatch/script"
_DIRECTIVE = re.compile(r"^#SBATCH\b", re.MULTILINE)
_WAITING_SRUN = re.compile(r"^[^#\n]*\bsrun\b(?!.*--overlap)", re.MULTILINE)
_OF_RANKS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME")


def check_script(preflight: Preflight) -> list[str]:
    """Return its words, among which are the files that it names."""
    config, path = preflight.config, Path(preflight.config.job["sbatch"])
    if config.job["command"] or config.env.image:
        other = "the command after --" if config.job["command"] else "env.image"
        raise RequestError(f"job.sbatch runs the script as sbatch would, so drop {other}, and write it in the script.")
    text, batch = read_script(path), config.job["batch"]
    if not any(line.strip() and not line.lstrip().startswith("#") for line in text.splitlines()):
        raise RequestError(f"{path.name} has no command to run: check that it was saved and copied whole.")
    if Path(_interpreter(text)[-1]).name in ("bash", "sh", "-l", "--login", "-e"):
        said = subprocess.run(["bash", "-O", "extglob", "-n"], input=text.encode(), capture_output=True)
        if said.returncode:
            first = said.stderr.decode(errors="replace").partition("\n")[0].removeprefix("bash: ")
            raise RequestError(f"{path.name}, {first}: mend that line.")
    if not _DIRECTIVE.search(text):
        preflight.notes.append(f"{path.name} has no #SBATCH line, so it gets one CPU and no GPU, unless keys say more.")
    preflight.notes += batch.pop("notes", "").splitlines()
    preflight.settings.batch = batch
    if _leaves_frozen_code(text, batch.get("chdir", ".")):
        preflight.notes.append(
            f"{path.name} goes to a folder by its full path. What it runs there is not frozen, and what it writes "
            "there is not the run's: `cd $SLURM_SUBMIT_DIR` leads to the frozen copy."
        )
    if not config.job["resumable"] and not config.runs_here:
        preflight.notes.append("If the script can go on from what it saved, job.resumable=true has it restarted.")
    preflight.label = re.sub(r"[^\w.-]+", "-", batch.get("job-name") or path.stem)[:40].strip(".-") or None
    return named_paths(text)


def named_paths(text: str) -> list[str]:
    return [word for word in re.findall(r"[^\s'\"();|&<]+", text) if not re.match(r"(.*=)?(/|\.\./)", word)]


def _leaves_frozen_code(text: str, chdir: str) -> bool:
    entered = re.search(r"""^[^#\n]*\bcd +["']?(/|~|\$\{?(HOME|WORK|SCRATCH)\b)""", text, re.MULTILINE)
    return bool(entered) or not (Path.cwd() / chdir).resolve().is_relative_to(Path.cwd())


def point_to_sbatch_key(preflight: Preflight) -> None:
    """For a command such as `bash job.sh`."""
    for word in preflight.config.job["command"][:3]:
        try:
            text = read_script(Path(word))
        except RequestError:
            continue
        if not _DIRECTIVE.search(text):
            continue
        cause = f"{word} has #SBATCH lines, which are not read after --"
        fix = f"write job.sbatch={shlex.quote(word)} in place of the command."
        if not preflight.config.runs_here and _WAITING_SRUN.search(text):
            raise RequestError(f"{cause}, and its srun would wait for ever: {fix}")
        preflight.notes.append(f"{cause}: to have them used, {fix}")


def _interpreter(text: str) -> list[str]:
    """As the kernel reads the first line: a program, and at most one argument."""
    return (text[2:].partition("\n")[0].strip().split(None, 1) if text.startswith("#!") else []) or ["bash"]


class BatchScript:
    """In the job."""

    def __init__(self, job: Job, work: Path, source: Path) -> None:
        self._job, self._work, self._batch = job, work, job.config.job["batch"]
        self.text = read_script(work / FROZEN_SCRIPT)
        folder = (source / self._batch.get("chdir", ".")).resolve()
        self.folder = work / folder.relative_to(source) if folder.is_relative_to(source) else folder
        array, index = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
        own_id = f"{array}_{index}" if array else os.environ.get("SLURM_JOB_ID")
        self._job_id = None if job.config.runs_here else own_id
        self.ends_with_its_shell = bool(self._job_id and "signal" in self._batch)  # the rest may never be told to stop

    def prepare(self) -> list[str]:
        """The command. Like Slurm it runs a copy, which here has plain line ends."""
        copy = self._job.path / "state" / f"ranks-{self._job.attempt}" / "slurm_script"
        copy.touch(0o700)
        copy.write_text(self.text, encoding="utf-8")
        if self._job_id and self._job.attempt > 1:  # an attempt that was killed may have left steps running
            listed = subprocess.run(["squeue", "-hs", f"--jobs={self._job_id}", "-o%i"], capture_output=True, text=True)
            if steps := re.findall(r"^\S+\.\d+$", listed.stdout, re.MULTILINE):
                subprocess.run(["scancel", "--signal=KILL", *steps], capture_output=True)
        return [*_interpreter(self.text), str(copy)]

    def environment(self) -> dict[str, str]:
        """That of the batch script before Retorta's own was activated, with the script's own view of its job."""
        config, batch = self._job.config, self._batch
        variables = {name: value for name, value in os.environ.items() if name not in _OF_RANKS}
        if packed := os.environ.get("RETORTA_BATCH_VARIABLES"):
            entries = os.fsdecode(gzip.decompress(base64.b64decode(packed))).split("\0")
            variables = dict(entry.split("=", 1) for entry in entries if "=" in entry)
        variables = {name: value for name, value in variables.items() if not name.startswith("SLURM_ARRAY_")}
        variables.setdefault("PYTHONUNBUFFERED", "1")
        variables["PATH"] = os.pathsep.join([variables.get("PATH", os.defpath), str(Path(sys.executable).parent)])
        variables["SLURM_SUBMIT_DIR"] = str(self._work)
        variables["SLURM_JOB_NAME"] = batch.get("job-name") or Path(config.job["sbatch"]).name
        if self._job_id:
            variables.setdefault("SLURM_NTASKS", str(config.world_size))
        if "gpus-per-task" in batch:
            variables["SLURM_GPUS_PER_TASK"] = batch["gpus-per-task"]
        if (task := config.job["array_task"]) is not None:
            values = [task, *batch.get("array", f"{task} {task} 1 1").split()]
            names = (f"SLURM_ARRAY_TASK_{name}" for name in ("ID", "MIN", "MAX", "STEP", "COUNT"))
            variables |= dict(zip(names, map(str, values), strict=True))
            variables["SLURM_ARRAY_JOB_ID"] = (self._job_id or "0").partition("_")[0]
        return variables

    def signal(self, number: signal.Signals, shell: int, processes: list[psutil.Process]) -> None:
        """As its --signal says, or else all of it. An srun that is signalled itself would kill its tasks at once."""
        aim = self._batch.get("signal") if self._job_id else None
        if self._job_id and aim != "shell":
            subprocess.run(["scancel", f"--signal={number.value}", self._job_id], capture_output=True)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                if (aim == "shell" and process.pid == shell) or (aim is None and process.name() != "srun"):
                    process.send_signal(number)
