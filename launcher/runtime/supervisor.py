"""The supervisor: it claims a run, starts its ranks, diagnoses each attempt's end, and acts on it.

    python -m launcher.runtime.supervisor RUN_FOLDER CREATED

It stays small and free of torch, so that it outlives whatever kills the ranks.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher import files
from launcher.config.schema import Config
from launcher.config.units import format_bytes, format_mib, parse_mib
from launcher.errors import RequestError
from launcher.node import allocation
from launcher.runs import cache
from launcher.runs.folder import Attempt, RunFolder
from launcher.runs.state import Ending
from launcher.runtime import recovery
from launcher.runtime.attempts import claim, measure_progress, record_end, since_started_by_hand, was_cancelled
from launcher.runtime.diagnosis import DISK_FULL, Evidence, diagnose, diagnose_error, is_disk_full
from launcher.runtime.log import log, start_log
from launcher.runtime.monitor import RunDeleted, Signals, run_attempt
from launcher.runtime.recovery import Decision, Situation
from launcher.slurm import bad_nodes, current_job
from launcher.slurm.tools import call, expand_nodes, on_compute_node


def supervise(run: RunFolder, birth: str | None) -> int:
    """The exit status: 0 only if nothing is left to do, so that Slurm never shows a failure as COMPLETED.

    `birth` is that of the run that submitted this job. The scripts of the first release give none.
    """
    birth = birth or (run.birth() if run.manifest()["format"] == 1 else "")
    if run.was_deleted(birth):
        raise RunDeleted
    config = run.config()
    on_slurm = config.cluster.scheduler == "slurm"
    if on_slurm and not on_compute_node():
        print("retorta: This script would train on the login node: give it to sbatch.", file=sys.stderr)
        return 2
    job_id, attempt = current_job.job_id() if on_slurm else None, None
    signals = Signals(run)  # before the claim, from which on `cancel` sends its signal here
    while attempt := claim(run, job_id, attempt):
        signals.is_owner = True
        if signals.terminated or signals.warned:
            run.stop_file.touch()
        if was_cancelled(run, attempt):
            record_end(run, attempt, Decision("cancelled", "It was asked to stop."))
            return 1
        if len(lost := recovery.without_progress(since_started_by_hand(run)[:-1])) >= config.recovery.retries:
            cause = f"{lost[-1].cause} {len(lost)} attempts in a row saved no progress."
            record_end(run, attempt, Decision("failed", cause))
            return 1

        evidence = run_attempt(run, birth, config, attempt, signals)
        ending = diagnose(evidence)
        attempt.fault = ending.fault
        measure_progress(run, attempt)
        situation = _assess(config, [*since_started_by_hand(run)[:-1], attempt], evidence, ending)
        decision = recovery.decide(ending, situation)
        if on_slurm:
            bad_nodes.remember(config.cluster.name, ending.nodes)
        record_end(run, attempt, decision)

        if decision.outcome == "requeued":
            signals.ignore()
            mib = situation.more_mib if decision.remedy == "more_memory" else None
            _requeue(run, attempt, current_job.Change(mib, _excluded(evidence, ending)))
        if decision.outcome != "retried":
            break
    status = 0 if run.has_completed() else 1
    if attempt and attempt.outcome != "requeued":
        _trim_cache(run, config)
    return status


def _trim_cache(run: RunFolder, config: Config) -> None:
    with contextlib.suppress(OSError, RequestError):  # the run's result does not depend on it
        if freed := cache.evict(run, parse_mib(config.cache_limit) * 2**20):
            log("cache", f"evicted {format_bytes(freed)}, to keep within cache_limit={config.cache_limit}")


def _assess(config: Config, attempts: Sequence[Attempt], evidence: Evidence, ending: Ending) -> Situation:
    job, on_slurm = evidence.job, evidence.on_slurm
    # On a GPU, the micro-batch hardly changes what the host holds.
    shrinking = [
        r for r in evidence.reports if r.offers_to_shrink and (r.device == "cpu" or ending.fault == "gpu_memory")
    ]
    return Situation(
        attempts=attempts,
        retries=config.recovery.retries,
        resumable=config.job["resumable"],
        on_slurm=on_slurm,
        slurm_has_it=job.was_requeued if job else on_slurm and evidence.terminated and ending.fault != "cancel",
        must_leave=on_slurm and (evidence.warned or evidence.terminated),
        can_shrink=bool(shrinking),
        more_mib=_more_memory(config, attempts) if on_slurm and ending.fault == "host_memory" else None,
        has_other_nodes=on_slurm and bool(ending.nodes) and bad_nodes.leave_room(config, _excluded(evidence, ending)),
    )


def _more_memory(config: Config, attempts: Sequence[Attempt]) -> int | None:
    if not config.cluster.mem_flag:
        return None
    mib = (allocation.memory_bytes(os.environ) or 0) // 2**20
    if config.recovery.max_mem != "auto":
        ceiling = parse_mib(config.recovery.max_mem)
    else:
        ceiling = mib * 2 ** (recovery.MEMORY_DOUBLINGS - recovery.count(attempts, "more_memory"))
    allowed = current_job.most_memory_mib(config)
    more = int(min(2 * mib, ceiling, ceiling if allowed is None else allowed))
    return more if more > mib else None


def _excluded(evidence: Evidence, ending: Ending) -> tuple[str, ...]:
    before = expand_nodes(evidence.job.excluded) if evidence.job else []
    return tuple(sorted({*before, *ending.nodes}))


def _requeue(run: RunFolder, attempt: Attempt, change: current_job.Change) -> None:
    """As the same job where the site allows it, or else as a successor."""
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


@contextlib.contextmanager
def attempt_in_process(run: RunFolder) -> Iterator[None]:
    """Keep the records of an attempt whose job runs in this very process."""
    start_log(also_to=run.log_file)
    attempt = claim(run, None)
    assert attempt, "a debug run has a new folder"
    decision = Decision("cancelled", "It was asked to stop.")
    try:
        yield
        decision = Decision("completed")
    except KeyboardInterrupt:
        pass
    except Exception as error:
        decision = Decision("failed", diagnose_error(error).cause)
        raise
    finally:
        measure_progress(run, attempt)
        record_end(run, attempt, decision)


if __name__ == "__main__":
    start_log()
    try:
        sys.exit(supervise(RunFolder(Path(sys.argv[1]).resolve()), next(iter(sys.argv[2:]), None)))
    except RunDeleted:
        sys.exit("The run that submitted this job has been deleted, so the job ends.")
    except RequestError as refusal:
        sys.exit(f"retorta: {refusal}")
    except OSError as failure:
        if not is_disk_full(failure):
            raise
        sys.exit(f"retorta: {DISK_FULL}")
