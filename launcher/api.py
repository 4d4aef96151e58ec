"""The public API: for writing jobs, Retorta's own and its users', and for submitting them. See docs/own-jobs.md.

A job is a module in `jobs/` with `run(job: Job)`. It may also have a dataclass `Settings` for its `job.`
keys, and two functions that are called before anything is queued: `check(preflight: Preflight)`, and
`plan(preflight: Preflight, places: list[Place]) -> list[Estimate]`, which tells the memory that it needs.

From a notebook, `submit`, `sweep`, `get_run` and `list_runs` give `Run`s.
"""

from launcher.client import Run, get_run, list_runs, submit, sweep
from launcher.config.fields import setting
from launcher.config.sbatch_file import read_script
from launcher.config.schema import Config, Data, JobSettings, Refit, Train
from launcher.config.units import format_bytes, parse_mib
from launcher.contents import file_digest
from launcher.errors import JobError, MissingInput, RequestError, Stopped, Transient, is_out_of_gpu_memory, suggest
from launcher.files import remove_drafts, whole_folder
from launcher.node.budget import Memory
from launcher.requests.hooks import Chat, Estimate, Place, Preflight
from launcher.results.lineup import read_lineup
from launcher.runs.cache import trim_cached, use_cached
from launcher.runs.status import Status
from launcher.runtime.job import Job
from launcher.shared_disk import refresh_folder
from launcher.text import detect_encoding

__all__ = [
    "Chat",
    "Config",
    "Data",
    "Estimate",
    "Job",
    "JobError",
    "JobSettings",
    "Memory",
    "MissingInput",
    "Place",
    "Preflight",
    "Refit",
    "RequestError",
    "Run",
    "Status",
    "Stopped",
    "Train",
    "Transient",
    "detect_encoding",
    "file_digest",
    "format_bytes",
    "get_run",
    "is_out_of_gpu_memory",
    "list_runs",
    "parse_mib",
    "read_lineup",
    "read_script",
    "refresh_folder",
    "remove_drafts",
    "setting",
    "submit",
    "suggest",
    "sweep",
    "trim_cached",
    "use_cached",
    "whole_folder",
]
