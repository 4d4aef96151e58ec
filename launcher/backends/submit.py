"""Handing a run's script to Slurm, through submitit."""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from launcher.backends.slurm import without_inherited_allocation
from launcher.errors import RequestError


class _ScriptExecutor(submitit.SlurmExecutor):
    """Submits a script as it stands. submitit's own would run a pickle, and no public hook replaces it."""

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return ""

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        dropped = sorted(set(os.environ) - set(without_inherited_allocation(os.environ)))
        return ["env", *(word for name in dropped for word in ("-u", name)), "sbatch", str(self._script)]

    def submit_script(self, script: Path) -> str:
        self._script = script
        return str(self._submit_command("").job_id)


def submit(script: Path) -> str:
    """The new job's id."""
    # submitit keeps notes in its folder, where it would also expand a `%j` in the run's path.
    with tempfile.TemporaryDirectory() as notes, contextlib.redirect_stderr(io.StringIO()):
        try:
            return _ScriptExecutor(notes).submit_script(script)
        except (FailedJobError, FailedSubmissionError) as error:
            said = "; ".join(line.removeprefix("sbatch: error: ") for line in str(error).splitlines())
            raise RequestError(f"Slurm refused the job ({said}): --dry-run shows what was asked for.") from None
