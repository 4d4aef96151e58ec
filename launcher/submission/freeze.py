"""Making a run's folder, with copies of the code and config that no later edit or upgrade can reach."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from launcher import __version__, files
from launcher.config.schema import Config
from launcher.config.sources import usual_packages
from launcher.config.stored import dump_yaml
from launcher.credentials import holds_secret
from launcher.errors import RequestError, refusing_os_errors
from launcher.requests.identity import digest_files
from launcher.requests.job_code import JobCode
from launcher.requests.request import Request
from launcher.runs.folder import FORMAT_VERSION, RunFolder
from launcher.slurm.script import job_python, render
from launcher.submission.undo import Undo

_FROZEN_NAMES = "work.json"


@dataclasses.dataclass
class Freezer:
    """The runs of one command share the files of `code/` by hard links, which spares a sweep time and quota."""

    _first_copies: dict[JobCode, Path] = dataclasses.field(default_factory=dict)

    def create(self, request: Request, run: RunFolder) -> None:
        """The folder appears whole or not at all."""
        draft = RunFolder(files.draft_beside(run.path))
        manifest = {
            "format": FORMAT_VERSION,
            "retorta": __version__,
            "created": (created := round(time.time(), 3)),
            "source": str(Path.cwd()),
            "identity": request.identity,
            "inputs": request.inputs,
            "watched": request.watched,
            "variant": request.variant,
            **_declarations(request),
        }
        try:
            for folder in (draft.log_file.parent, draft.state_dir, draft.checkpoints_dir):
                folder.mkdir(parents=True)
            if not request.config.debug:
                self._copy_code(request.code, draft.code_dir, run.code_dir)
            _fill_work(request, draft)
            if not request.config.debug:
                _check_copies(request, draft.code_dir, draft.work_dir)
            _write_request(request.config, run, str(created), draft)
            files.write_json(draft.manifest_file, manifest)
            draft.path.rename(run.path)
        except OSError as error:
            if run.exists():
                raise RequestError(f"{run.name} was just started by another command: `status` shows it.") from None
            raise RequestError(f"Cannot write {run.path} ({error.strerror}): choose another runs_dir=.") from None
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)

    def refreeze(self, request: Request, run: RunFolder, undo: Undo) -> None:
        """Give a stopped run today's code, the user's and Retorta's, and record that.

        Meanwhile it has no `code/`, so a run that a crash leaves half refrozen cannot start.
        """
        manifest, after = run.manifest(), request.identity.get("code")
        record = {
            "code_before": manifest["identity"].get("code"),
            "code": after,
            "retorta_before": manifest["retorta"],
            "retorta": __version__,
            "after_attempt": len(run.attempts()),
        }
        # Resuming has made sure that a local input which the run pinned otherwise is still the same.
        watched = request.watched
        pins = {
            key: pin for key, pin in request.inputs.items() if key not in manifest["inputs"] or watched.get(key) == pin
        }
        manifest["inputs"] |= pins
        manifest["identity"] |= pins | ({"code": after} if after else {})
        manifest |= _declarations(request) | {"retorta": __version__, "watched": watched}
        manifest["refrozen"] = [*manifest.get("refrozen", []), {"time": round(time.time(), 3), **record}]
        with refusing_os_errors(f"write in {run.path}", "mend that, and try again"):
            undo.take_away(run.code_dir)
            with files.whole_folder(run.code_dir) as draft:
                self._copy_code(request.code, draft, run.code_dir)
                _clear_work(request, run, undo)
                _fill_work(request, run)
                _check_copies(request, draft, run.work_dir)
                _write_request(request.config, run, run.birth(), run)
                undo.keep(run.manifest_file)
                files.write_json(run.manifest_file, manifest)

    def _copy_code(self, code: JobCode, draft: Path, final: Path) -> None:
        if code in self._first_copies:
            try:
                shutil.copytree(self._first_copies[code], draft, copy_function=os.link, dirs_exist_ok=True)
                return
            except OSError:  # not every file system has hard links
                shutil.rmtree(draft, ignore_errors=True)
        _copy(code.files_to_freeze(), draft)
        _close_secrets(draft / name for name in code.own_files())
        (draft / "jobs/__init__.py").touch()  # or an installed `jobs` would win over a folder without one
        self._first_copies[code] = final


def record_refreezing(run: RunFolder) -> None:
    """Once it can no longer be undone."""
    run.append_event(
        "refrozen", **{key: value for key, value in run.manifest()["refrozen"][-1].items() if key != "time"}
    )


def _check_copies(request: Request, code: Path, work: Path) -> None:
    """An editor may have saved a file between the check and the copying."""
    copies = {name: code / name for name in request.code.own_files()}
    copies |= {name: work / name for name in request.preflight.copies}
    if copies and digest_files(copies) != request.identity.get("code"):
        raise RequestError("Your code changed while it was being frozen: repeat the command.")


def _declarations(request: Request) -> dict[str, Any]:
    """What the job's code says of itself, for those who do not import it."""
    packages = dict.fromkeys([*usual_packages(), *request.preflight.packages])
    return {
        "own_job": not request.code.is_built_in,
        "result": request.preflight.result,
        "packages": list(packages),
        "starts_own_ranks": request.preflight.starts_own_ranks,
    }


def birth_of(run: RunFolder) -> str:
    """For a script that is only shown, the run may not exist yet."""
    return run.birth() if run.exists() else "CREATED"


def render_script(config: Config, run: RunFolder, birth: str) -> str:
    """The script of a run whose folder is frozen."""
    return render("job.sbatch.j2", config, run=run, birth=birth, python=job_python(config))


def update(config: Config, run: RunFolder) -> None:
    """Give a stopped run its new resources. It keeps its code, so it gets only keys which that code knows."""
    stored = run.stored_config()
    values = _known_keys(dataclasses.asdict(config), stored)
    for section, name in (key.split(".") for key in stored["planned"]):  # its checkpoints are of that method
        values[section][name] = stored[section][name]
    if run.manifest()["format"] == 1 and config.train.compile is None:  # its code knows no `auto` there
        values["train"]["compile"] = stored["train"]["compile"]
    with refusing_os_errors(f"write in {run.path}", "mend that, and try again"):
        _write_request(config, run, run.birth(), run, values | {"planned": stored["planned"]})


def _known_keys(new: Any, stored: Any) -> Any:
    if not (isinstance(new, dict) and isinstance(stored, dict)):
        return new
    return {key: _known_keys(new[key], value) if key in new else value for key, value in stored.items()}


def _write_request(
    config: Config, run: RunFolder, birth: str, target: RunFolder, values: dict[str, Any] | None = None
) -> None:
    """`values` are stored in place of the config's own."""
    if not config.runs_here:
        files.write_text(target.script_file, render_script(config, run, birth))
    files.write_text(target.config_file, dump_yaml((values or dataclasses.asdict(config)) | {"name": run.name}))


def _clear_work(request: Request, run: RunFolder, undo: Undo) -> None:
    """Take away the old code, and never a file of the user's through a link. What the program wrote is kept."""
    frozen: list[Any] = []
    with contextlib.suppress(ValueError, TypeError):
        frozen = list(files.read_json(run.state_dir / _FROZEN_NAMES))
    stale_modules = [name for name in map(str, frozen) if name.endswith(".py") and ".." not in name and name[0] != "/"]
    undo.keep(run.state_dir / _FROZEN_NAMES)
    for name in [*stale_modules, *request.preflight.copies]:
        folders = (run.work_dir / folder for folder in reversed(Path(name).parents[:-1]))
        is_in_way = (folder for folder in folders if folder.is_symlink() or not folder.exists())
        undo.take_away(next(is_in_way, run.work_dir / name))


def _fill_work(request: Request, run: RunFolder) -> None:
    """Copies and not hard links, since a program may write to them."""
    work, copies, links = run.work_dir, request.preflight.copies, request.preflight.links
    if not copies and not links:
        return
    _copy(copies, work)
    _close_secrets(work / name for name in copies)
    _make_folders(work, list(links))
    for name, source in links.items():
        if not os.path.lexists(work / name):
            (work / name).symlink_to(source)
    files.write_text(run.state_dir / _FROZEN_NAMES, json.dumps(list(copies)))  # escaped: a name need not be UTF-8


def _copy(sources: Mapping[str, Path], target: Path) -> None:
    _make_folders(target, list(sources))
    for name, source in sources.items():
        shutil.copy2(source, target / name)


def _close_secrets(copies: Iterable[Path]) -> None:
    """The original may lie in a closed home, and the run in a shared scratch."""
    for copy in copies:
        if (mode := copy.stat().st_mode) & 0o077 and _holds_secret(copy.read_bytes()):
            copy.chmod(mode & 0o700)


@functools.cache  # for the points of a sweep
def _holds_secret(content: bytes) -> bool:
    return holds_secret(content.decode(errors="replace"))


def _make_folders(target: Path, file_names: list[str]) -> None:
    for folder in sorted({name.rpartition("/")[0] for name in file_names}):
        (target / folder).mkdir(parents=True, exist_ok=True)
