"""Building the harness's tasks, which fetches their data.

Submission runs this module as a process of its own, which keeps the harness and all that it imports out of its way.
"""

import contextlib
import dataclasses
import difflib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.api import MissingInput, RequestError
from retorta_ml.context import first_line
from retorta_ml.evaluation.harness.offline import noting_tables
from retorta_ml.evaluation.harness.own_tasks import is_group, is_own, members, members_in, name_in, task_files

_REFUSAL = "refusal: "


@dataclasses.dataclass
class Suite:
    """The harness's own objects, by name."""

    tasks: dict[str, Any] = dataclasses.field(default_factory=dict)
    groups: dict[str, Any] = dataclasses.field(default_factory=dict)


def load_suite(entries: Sequence[str], *, names_only: bool = False) -> Suite:
    """Entries are the harness's names, or the user's files and folders."""
    names = [entry for entry in entries if not is_own(entry)]
    own = [Path(entry) for entry in entries if is_own(entry)]
    files = sorted((file for path in own for file in task_files(path)), key=lambda file: not is_group(file))
    manager = _task_manager([*names, *members_in(files)], [path for path in own if path.is_dir()])
    if unknown := next((name for name in names if name not in manager.all_tasks), None):
        nearest = difflib.get_close_matches(unknown, manager.all_tasks, n=3, cutoff=0.7)
        hint = f"did you mean {' or '.join(nearest)}?" if nearest else "`lm-eval ls tasks` lists them."
        raise RequestError(f"job.lm_eval has {unknown}, which is no task of the harness and no file: {hint}")
    suite = Suite()
    if names_only:
        return suite
    # The harness finds a group only by its name. Groups come first, and spare their tasks a second loading.
    wanted = {name: name for name in names} | {
        name_in(file): name_in(file) if is_group(file) else str(file) for file in files
    }
    for known_as, entry in wanted.items():
        if known_as in suite.tasks or known_as in suite.groups:
            continue
        with _explained(entry):
            loaded = manager.load([entry])
        for name, task in loaded["tasks"].items():
            _check_task(name, task)
            suite.tasks.setdefault(name, task)
        suite.groups |= loaded["groups"]
    return suite


def _task_manager(names: list[str], folders: list[Path]) -> Any:
    """Most tasks lie in the folder that their name begins with, which spares 20 s of reading all 14,000 files."""
    import lm_eval.tasks

    shipped = sorted(Path(lm_eval.tasks.__file__).parent.glob("*/"))
    likely = [folder for folder in shipped if any(name.startswith(folder.name) for name in names)]
    manager = lm_eval.tasks.TaskManager(include_path=[*likely, *folders], include_defaults=False)
    needed = list(names)
    for name in needed:
        entry = manager.task_index.get(name)
        if not entry or (entry.cfg is None and name in names):  # a tag that the user names may have tasks anywhere
            return lm_eval.tasks.TaskManager(include_path=folders)
        needed += [member for member in members(entry.cfg or {}) if member not in needed]
    return manager


def _check_task(name: str, task: Any) -> None:
    if getattr(task, "UNSAFE_CODE", False):
        raise RequestError(f"The task {name} runs the code that a model writes, which Retorta does not: drop it.")
    if getattr(task, "MULTIMODAL", False):
        raise RequestError(f"The task {name} has images or sound, and the model reads only text: drop it.")


@contextlib.contextmanager
def _explained(entry: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise RequestError(f"The task {entry} needs another package ({first_line(error)}): install it.") from None
    except OSError as error:
        raise MissingInput(
            f"The data of the task {entry} is not on this machine and does not download ({_cause(error)}): "
            "run `retorta fetch` with the same settings where the hub can be reached, after `hf auth login` if the "
            "data set is gated."
        ) from None
    except Exception as error:  # a task's templates and functions may raise anything
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise RequestError(f"The harness cannot build the task {entry} ({cause}): check its YAML file.") from None


def _cause(error: OSError) -> str:
    """`datasets` first tells of the local folder that it looked for, which nobody meant."""
    return str(error).rpartition("Hugging Face Hub either: ")[2].strip().partition("\n")[0][:200]


def fetch_suite(entries: Sequence[str], folder: Path, *, names_only: bool) -> None:
    """Build the tasks in another process, which works in `folder`, and raise what it refuses."""
    done = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps([list(entries), str(folder), names_only])],
        cwd=Path(__file__).parents[__name__.count(".")],
        env={"HF_UPDATE_DOWNLOAD_COUNTS": "0"} | os.environ,  # or even a local file would be reported to the hub
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if _REFUSAL in done.stdout:
        is_missing, message = json.loads(done.stdout.rpartition(_REFUSAL)[2])
        raise (MissingInput if is_missing else RequestError)(message)
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise RequestError(f"lm-evaluation-harness does not start here ({said}): install it anew.")


def _main() -> None:
    entries, folder, names_only = json.loads(sys.argv[1])
    os.chdir(folder)
    try:
        with noting_tables():
            load_suite(entries, names_only=names_only)
    except RequestError as error:
        print(_REFUSAL + json.dumps([isinstance(error, MissingInput), str(error)]))


if __name__ == "__main__":
    _main()
