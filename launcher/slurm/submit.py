"""Handing a run's script to Slurm, through submitit."""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from launcher.config.schema import Config
from launcher.errors import RequestError
from launcher.slurm import bad_nodes
from launcher.slurm.tools import may_have_arrived, sbatch_command


class Unanswered(RequestError):
    """sbatch failed in a way that leaves open whether Slurm took the job."""


class _ScriptExecutor(submitit.SlurmExecutor):
    """Submits a script as it stands. submitit's own would run a pickle, and no public hook replaces it."""

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return ""

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return [*sbatch_command(), *self._arguments]

    def submit_script(self, script: Path, flags: list[str]) -> str:
        self._arguments = [*flags, str(script)]
        return str(self._submit_command("").job_id)


def submit(script: Path, config: Config, *flags: str) -> str:
    """The new job's id. `flags` go to sbatch."""
    all_flags = [*flags, *_exclusion(script, config)]
    # submitit keeps notes in its folder, where it would also expand a `%j` in the run's path.
    with tempfile.TemporaryDirectory() as notes, contextlib.redirect_stderr(io.StringIO()):
        try:
            return _ScriptExecutor(notes).submit_script(script, all_flags)
        except (FailedJobError, FailedSubmissionError) as error:
            said = "; ".join(line.removeprefix("sbatch: error: ") for line in str(error).splitlines())
            if may_have_arrived(said) or isinstance(error, FailedSubmissionError) or not said.strip():
                raise Unanswered(said or "sbatch said nothing") from None
            raise RequestError(
                f"Slurm refused the job ({said}): repeat the command with --dry-run to see what it asked for."
            ) from None


def _exclusion(script: Path, config: Config) -> list[str]:
    if not (avoided := bad_nodes.to_avoid(config)):
        return []
    # The flag replaces what the script excludes.
    own = re.findall(r"^#SBATCH +(?:--exclude[= ]|-x *)\"?([^\s\"]+)", script.read_text(encoding="utf-8"), re.M)
    print(f"Avoiding {', '.join(avoided)}, where a GPU check failed within the last day.", file=sys.stderr)
    return [f"--exclude={','.join([*own, *avoided])}"]
