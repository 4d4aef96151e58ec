"""The public API for jobs, Retorta's own and its users'. See docs/own-jobs.md.

A job is a module in `jobs/` with `run(job: Job)`. It may also have a dataclass `Settings` for its `job.`
keys, and two functions that are called before anything is queued: `check(preflight: Preflight)`, and
`plan(preflight: Preflight, places: list[Place]) -> list[Estimate]`, which tells the memory that it needs.
"""

from launcher.config.fields import setting
from launcher.config.schema import Config, Data, JobSettings, Refit, Train
from launcher.config.units import format_bytes, parse_mib
from launcher.errors import JobError, MissingInput, RequestError, Stopped, suggest
from launcher.files import remove_drafts, whole_folder
from launcher.node.budget import Memory
from launcher.runtime.job import Job
from launcher.submission.estimates import Estimate, Place
from launcher.submission.preflight import Preflight
from launcher.text import detect_encoding

__all__ = [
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
    "Stopped",
    "Train",
    "detect_encoding",
    "format_bytes",
    "parse_mib",
    "remove_drafts",
    "setting",
    "suggest",
    "whole_folder",
]
