"""Starting checked runs: write their folders, then hand them to Slurm or reserve them for this machine."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from launcher import files
from launcher.errors import RequestError, refusing_os_errors
from launcher.requests.chains import describe_replaced_parent
from launcher.requests.identity import differing_keys, stored_identity
from launcher.runs.family import note_child
from launcher.runs.folder import RunFolder, Submission
from launcher.runs.lock import changing_runs
from launcher.runs.state import read_record
from launcher.runs.status import Status, needs_start, read_existing
from launcher.runs.sweeps import Listing, Points, Sweep
from launcher.slurm.tools import Queue, query_queue
from launcher.submission.freeze import Freezer, record_refreezing, update
from launcher.submission.queuing import (
    OutcomeUnknown,
    Start,
    await_running_sbatch,
    end_stray_jobs,
    group_for_slurm,
    queue_group,
)
from launcher.submission.undo import Undo
from launcher.text import printable


def start(
    starts: Sequence[Start], sweep: Sweep | None = None, points: Points | None = None, command: str | None = None
) -> dict[RunFolder, Submission]:
    """Return the runs that are for this machine, which the caller must run.

    `points` are added to the sweep, with the `command` that asks for them.
    """
    if not starts and not sweep:
        return {}
    with changing_runs((sweep or starts[0].run).path.parent) as keep_lock:
        await_running_sbatch(one.run for one in starts)
        # Read again: another command may have started them while these were checked.
        statuses = read_existing([run for one in starts for run in (one.run, *one.parents)])
        starts = [one for one in starts if needs_start(statuses.get(one.run))]
        for one in starts:
            one.awaited = _awaited(one, statuses)
        queue = Queue() if all(one.config.runs_here for one in starts) else query_queue((), ())
        end_stray_jobs([one.run for one in starts if one.run not in statuses], queue)
        changes = _Changes({one.run: Undo(one.run.path) for one in starts if one.run in statuses})
        listing = sweep.listing() if sweep else None
        try:
            if sweep and points:
                sweep.add(points, command)  # first, so that an interrupted command leaves no point outside it
            for one in starts:
                if (status := statuses.get(one.run)) and not sweep:
                    print(f"Continuing {one.run.name}, which stopped: {printable(status.cause or '')}")
                changes.write(one)
                keep_lock()
            return _hand_over(starts, sweep, queue, changes, keep_lock)
        except RequestError:
            changes.remove_created()
            if sweep and listing and points:
                _restore_listing(sweep, listing)
            raise
        finally:
            changes.undo_unsent()


@dataclasses.dataclass
class _Changes:
    """What a command has written for runs that neither Slurm nor this machine has taken yet."""

    undos: dict[RunFolder, Undo]
    created: list[RunFolder] = dataclasses.field(default_factory=list)
    freezer: Freezer = dataclasses.field(default_factory=Freezer)

    def write(self, one: Start) -> None:
        run, request = one.run, one.request
        if request and one.kind == "submit" and run not in self.undos:
            self.freezer.create(request, run)
            self.created.append(run)
        else:
            self._change(one, run)
        for parent in one.parents:
            note_child(parent, run)

    def _change(self, one: Start, run: RunFolder) -> None:
        request, inputs = one.request, run.manifest()["inputs"]
        if request and one.kind == "submit":
            stored = stored_identity(run, request.restating)
            if request.is_fresh or differing_keys(stored, request.identity):
                raise RequestError(f"{run.name} was just taken by another command: try again.")
        if one.kind != "refreeze" and not run.code_dir.is_dir():
            raise RequestError(f"The frozen code of {run.name} is gone: `retorta resume --refreeze` takes today's.")
        if replaced := describe_replaced_parent(one.config, inputs):
            raise RequestError(replaced)
        undo = self.undos[run]
        with refusing_os_errors(f"write in {run.path}", "mend that, and try again"):
            run.mend_state()
            for file in (run.config_file, run.script_file, run.submission_file):
                undo.keep(file)
        if request and one.kind == "refreeze":
            self.freezer.refreeze(request, run, undo)
        elif request:
            update(request.config, run)

    def commit(self, group: Sequence[Start]) -> None:
        for one in group:
            if one.run in self.created:
                self.created.remove(one.run)
            elif undo := self.undos.pop(one.run, None):
                undo.forget()
                if one.kind == "refreeze":
                    record_refreezing(one.run)

    def remove_created(self) -> None:
        """A request that is refused leaves nothing, except what Slurm has already taken."""
        for run in self.created:
            with contextlib.suppress(OSError):
                files.remove(run.path.rename(files.draft_beside(run.path)))

    def undo_unsent(self) -> None:
        while self.undos:
            self.undos.popitem()[1].restore()


def _hand_over(
    starts: Sequence[Start], sweep: Sweep | None, queue: Queue, changes: _Changes, keep_lock: Callable[[], None]
) -> dict[RunFolder, Submission]:
    for group in group_for_slurm(starts):
        try:
            queue_group(group, sweep, queue)
        except BaseException as error:
            if isinstance(error, OutcomeUnknown) or not isinstance(error, RequestError):  # Slurm may have them
                changes.commit(group)
            raise
        changes.commit(group)
        keep_lock()
    changes.commit(here := [one for one in starts if one.config.runs_here])
    return {one.run: one.reserve() for one in here}


def _restore_listing(sweep: Sweep, before: Listing) -> None:
    """If Slurm took some of the points, the others stay listed as missing."""
    with contextlib.suppress(OSError):
        if sweep.points().keys() <= before.points.keys():
            sweep.save(before) if before.points else files.remove(sweep.path)


def _awaited(child: Start, statuses: dict[RunFolder, Status]) -> dict[RunFolder, str | None]:
    awaited = {}
    for parent in child.parents:
        if parent == child.run:
            raise RequestError(f"{parent.name} cannot wait for itself: drop it from after=.")
        if not (status := statuses.get(parent)):
            raise RequestError(f"The run {parent.path}, whose result is needed, is gone: put it back.")
        if status.has_stopped:
            raise RequestError(f"It waits for {parent.name}, which has stopped ({status.cause}): resume it first.")
        if status.is_live and read_record(parent).is_being_queued and not status.slurm_job_id:
            raise RequestError(f"Slurm has not said whether it took {parent.name}: try again in a minute.")
        if status.is_live and not status.slurm_job_id and not child.config.runs_here:
            raise RequestError(f"Slurm cannot wait for {parent.name}, which runs outside it: submit when it has ended.")
        if status.is_live:
            awaited[parent] = status.slurm_job_id
    return awaited
