"""Run any program, in a frozen copy of the folder where it was submitted. See docs/own-jobs.md.

python -m launcher job=script -- python train.py --lr 1e-4
python -m launcher job=script job.sbatch=train.sh
"""

import dataclasses
from typing import ClassVar

from launcher.api import Job, JobSettings, Preflight, parse_mib, setting
from retorta_ml import api as ml


@dataclasses.dataclass
class Settings(JobSettings):
    takes_other_keys: ClassVar[bool] = True

    resumable: bool = setting(False, "It can go on from where it stopped, so it is restarted.", affects_result=False)
    command: list[str] = setting([], "The program and its arguments, which is what follows `--`.")
    stop_signal: str = setting(
        "TERM", "Tells the program to save and leave.", choices=("TERM", "INT", "USR1", "USR2"), affects_result=False
    )
    include: list[str] = setting([], "Patterns of more files to freeze as code.", affects_result=False)
    exclude: list[str] = setting([], "Patterns of files and folders to link to as data.", affects_result=False)
    max_code: str = setting("50M", "Most code to freeze.", parse=parse_mib, affects_result=False)
    sbatch: str | None = setting(None, "An sbatch script of yours, in place of a command.", path="always")
    array_task: int | None = setting(None, "Which task of that script's `--array`; by default all.", at_least=0)
    batch: dict[str, str] = setting({}, "Filled in at submission, from the script's lines.", affects_result=False)


def check(preflight: Preflight) -> None:
    settings, own_keys = preflight.settings, [field.name for field in dataclasses.fields(Settings)]
    most = parse_mib(settings.max_code) * 2**20
    ml.check_program(preflight, own_keys, include=settings.include, exclude=settings.exclude, max_code_bytes=most)


def run(job: Job) -> None:
    ml.run_program(job, job.settings.command, job.settings.stop_signal)
