"""Making a run's folder, with copies of the code and config that no later edit or upgrade can reach."""

import dataclasses
import json
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher import __version__, files
from launcher.config.schema import Config
from launcher.config.sources import usual_packages
from launcher.config.stored import dump_yaml
from launcher.errors import RequestError, refusing_os_errors
from launcher.requests.job_code import JobCode
from launcher.requests.request import Request
from launcher.runs.folder import FORMAT_VERSION, RunFolder
from launcher.slurm.script import job_python, render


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
            "created": round(time.time(), 3),
            "source": str(Path.cwd()),
            "identity": request.identity,
            "inputs": request.inputs,
            **_declarations(request),
        }
        try:
            for folder in (draft.log_file.parent, draft.state_dir, draft.checkpoints_dir):
                folder.mkdir(parents=True)
            if not request.config.debug:
                self._copy_code(request.code, draft.code_dir, run.code_dir)
            _fill_work(request, draft)
            _write_request(request.config, run, draft)
            files.write_json(draft.manifest_file, manifest)
            draft.path.rename(run.path)
        except OSError as error:
            if run.exists():
                raise RequestError(f"{run.name} was just started by another command: `status` shows it.") from None
            raise RequestError(f"Cannot write {run.path} ({error.strerror}): choose another runs_dir=.") from None
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)

    def refreeze(self, request: Request, run: RunFolder) -> None:
        """Give a stopped run today's code, the user's and Retorta's, and record that."""
        manifest, after = run.manifest(), request.identity.get("code")
        record = {
            "code_before": manifest["identity"].get("code"),
            "code": after,
            "retorta_before": manifest["retorta"],
            "retorta": __version__,
            "after_attempt": len(run.attempts()),
        }
        with refusing_os_errors(f"write in {run.path}", "mend that, and try again"):
            with files.whole_folder(run.code_dir) as draft:
                self._copy_code(request.code, draft, run.code_dir)
            _fill_work(request, run)
            _write_request(request.config, run, run)
            added = {key: pin for key, pin in request.inputs.items() if key not in manifest["inputs"]}
            manifest["inputs"] |= added
            manifest["identity"] |= added | ({"code": after} if after else {})
            manifest |= _declarations(request)
            history = [*manifest.get("refrozen", []), {"time": round(time.time(), 3), **record}]
            files.write_json(run.manifest_file, manifest | {"retorta": __version__, "refrozen": history})
            run.append_event("refrozen", **record)

    def _copy_code(self, code: JobCode, draft: Path, final: Path) -> None:
        if code in self._first_copies:
            try:
                shutil.copytree(self._first_copies[code], draft, copy_function=os.link, dirs_exist_ok=True)
                return
            except OSError:  # not every file system has hard links
                shutil.rmtree(draft, ignore_errors=True)
        _copy(code.files_to_freeze(), draft)
        (draft / "jobs/__init__.py").touch()  # or an installed `jobs` would win over a folder without one
        self._first_copies[code] = final


def _declarations(request: Request) -> dict[str, Any]:
    """What the job's code says of itself, for those who do not import it."""
    packages = dict.fromkeys([*usual_packages(), *request.preflight.packages])
    return {"own_job": not request.code.is_built_in, "result": request.preflight.result, "packages": list(packages)}


def render_script(config: Config, run: RunFolder) -> str:
    """The script of a run whose folder is frozen."""
    return render("job.sbatch.j2", config, run=run, python=job_python(config))


def update(config: Config, run: RunFolder) -> None:
    """Give a stopped run its new resources. It keeps its code, so it gets only keys which that code knows."""
    stored = run.stored_config()
    values = _known_keys(dataclasses.asdict(config), stored)
    for section, name in (key.split(".") for key in stored["planned"]):  # its checkpoints are of that method
        values[section][name] = stored[section][name]
    if run.manifest()["format"] == 1 and config.train.compile is None:  # its code knows no `auto` there
        values["train"]["compile"] = stored["train"]["compile"]
    with refusing_os_errors(f"write in {run.path}", "mend that, and try again"):
        _write_request(config, run, run, values | {"planned": stored["planned"]})


def _known_keys(new: Any, stored: Any) -> Any:
    if not (isinstance(new, dict) and isinstance(stored, dict)):
        return new
    return {key: _known_keys(new[key], value) if key in new else value for key, value in stored.items()}


def _write_request(config: Config, run: RunFolder, target: RunFolder, values: dict[str, Any] | None = None) -> None:
    """`values` are stored in place of the config's own."""
    if not config.runs_here:
        files.write_text(target.script_file, render_script(config, run))
    files.write_text(target.config_file, dump_yaml((values or dataclasses.asdict(config)) | {"name": run.name}))


def _fill_work(request: Request, run: RunFolder) -> None:
    """Copies and not hard links, since a program may write to them. What it wrote itself is kept."""
    work, record = run.work_dir, run.state_dir / "work.json"
    copies, links = request.preflight.copies, request.preflight.links
    stale_modules = [name for name in files.read_json(record) or [] if name.endswith(".py")]
    if work.exists():
        for name in [*stale_modules, *copies]:
            _clear_way(work, name)
    if not copies and not links:
        return
    _copy(copies, work)
    _make_folders(work, list(links))
    for name, source in links.items():
        if not os.path.lexists(work / name):
            (work / name).symlink_to(source)
    files.write_text(record, json.dumps(list(copies)))  # escaped, as a name need not be UTF-8


def _clear_way(work: Path, name: str) -> None:
    """Remove a file of the run's, and never one of the user's through a link."""
    folders = (work / folder for folder in reversed(Path(name).parents[:-1]))
    next((folder for folder in folders if folder.is_symlink()), work / name).unlink(missing_ok=True)


def _copy(sources: Mapping[str, Path], target: Path) -> None:
    _make_folders(target, list(sources))
    for name, source in sources.items():
        shutil.copy2(source, target / name)


def _make_folders(target: Path, file_names: list[str]) -> None:
    for folder in sorted({name.rpartition("/")[0] for name in file_names}):
        (target / folder).mkdir(parents=True, exist_ok=True)
