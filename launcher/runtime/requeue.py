"""Sending a run back to the queue: as the same job where the site allows it, or else as a successor."""

import re

from launcher import files
from launcher.config.units import format_mib
from launcher.runs.folder import Attempt, RunFolder
from launcher.runtime.attempts import record_end, was_cancelled
from launcher.runtime.log import log
from launcher.runtime.recovery import Decision
from launcher.slurm import current_job
from launcher.slurm.tools import call


def requeue(run: RunFolder, attempt: Attempt, change: current_job.Change) -> None:
    job_id = attempt.slurm_job_id
    assert job_id
    if change.mib:
        _store_memory(run, format_mib(change.mib))
    try:
        current_job.requeue(job_id, change if attempt.remedy in ("more_memory", "avoid_node") else current_job.Change())
        if was_cancelled(run, attempt):  # meanwhile, and a requeue brings even a cancelled job back
            call("scancel", job_id)
        return
    except current_job.Refused as refusal:
        job = current_job.describe(job_id)
        if (job and job.was_requeued and not job.is_held) or was_cancelled(run, attempt):
            return  # Slurm, or the user, was quicker
        log("requeue", f"Slurm refused ({refusal}), so a new job takes over")
    try:
        attempt.successor = current_job.submit_successor(run.script_file, change)
    except current_job.Refused as refusal:
        cause = f"{attempt.cause} Slurm would neither requeue the job nor take a new one ({refusal})."
        record_end(run, attempt, Decision("failed", cause))
    else:
        run.save_attempt(attempt)
        run.append_event("successor", attempt=attempt.number, slurm_job_id=attempt.successor)
        for stranded in current_job.hand_over_dependents(job_id, attempt.successor):
            log("warning", f"Slurm would not let job {stranded} wait for the new job: submit it again")
    current_job.drop_if_held(job_id)


def _store_memory(run: RunFolder, mem: str) -> None:
    """So that `resume` and `sbatch job.sbatch` do not meet the same limit again."""
    for file, key in ((run.config_file, "mem: "), (run.script_file, "#SBATCH --mem=")):
        text = file.read_text(encoding="utf-8")
        files.write_text(file, re.sub(f"^{key}.*$", key + mem, text, count=1, flags=re.MULTILINE))
