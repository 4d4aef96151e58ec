"""Run any program, in a frozen copy of the folder where it was submitted. See docs/own-jobs.md.

python -m launcher job=script -- python train.py --lr 1e-4
"""

import dataclasses
from pathlib import Path
from typing import ClassVar

from launcher.api import Job, JobSettings, Preflight, parse_mib, setting
from retorta_ml.stages.program.command import check_command, check_keys, fill_in, pin_data, with_frozen_paths
from retorta_ml.stages.program.folder import survey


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


def check(preflight: Preflight) -> None:
    settings: Settings = preflight.settings
    check_keys(preflight.config, declared=[field.name for field in dataclasses.fields(Settings)])
    pin_data(preflight)
    if preflight.is_frozen:
        return
    check_command(preflight.config)
    limit, runs_dir = parse_mib(settings.max_code) * 2**20, Path(preflight.config.runs_dir)
    folder = preflight.once(survey, Path.cwd(), settings.command, settings.include, settings.exclude, runs_dir, limit)
    preflight.copies, preflight.links = folder.copies, folder.links
    preflight.config.job["command"] = with_frozen_paths(settings.command, folder, runs_dir)
    preflight.notes.append(
        f"The program starts in its run's work/, with copies of {len(folder.copies)} file(s) of code "
        f"and links to the rest of {folder.root}."
    )
    preflight.notes += folder.warnings


def run(job: Job) -> None:
    from retorta_ml.stages.program.process import run_program

    run_program(job, fill_in(job.settings.command, job.config, job.path))
