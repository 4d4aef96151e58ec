"""Where one node waits for, or races with, a file of another. `tools/nfs-guest` runs this, and each check is a line.

Each first looks from B, so that B's caches hold what then ceases to be true.
"""

import contextlib
import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launcher import files, shared_disk
from launcher.config.schema import Config
from launcher.runs import cache
from launcher.runs.folder import Attempt, RunFolder
from launcher.runs.lock import locked
from launcher.runs.state import has_heartbeat
from launcher.runtime.heartbeat import Heartbeat
from launcher.runtime.job import Job
from launcher.runtime.ranks import Rank, Report, read_reports, report_file

A, B = Path(os.environ["NFS_A"]), Path(os.environ["NFS_B"])
MANIFEST = {"format": 2, "retorta": "", "created": 1.0, "identity": {}, "inputs": {}}
CHECKS = []


def make_run(run, created=1.0):
    for folder in (run.state_dir, run.log_file.parent, run.checkpoints_dir):
        folder.mkdir(parents=True)
    files.write_json(run.manifest_file, MANIFEST | {"created": created})


def settled(look):
    """The first looks also bring the folders above up to date."""
    answers = [(look(), time.sleep(0.3))[0] for _ in range(3)]
    return answers[-1]


def job_in(run):
    return Job(run, Config(), Rank(), Heartbeat(Report(0, "node"), run.path / "report"), contextlib.ExitStack())


@CHECKS.append
def the_rig_hides_a_new_file_from_plain_code(a, b):
    assert not settled(b.stop_file.exists)
    a.stop_file.touch()
    assert not b.stop_file.exists()


@CHECKS.append
def a_stop_request_arrives_within_two_seconds(a, b):
    job = job_in(b)
    assert not settled(lambda: job.stop_requested)
    a.stop_file.touch()
    time.sleep(1.5)
    assert job.stop_requested
    a.stop_file.unlink()
    time.sleep(1.5)
    assert not job.stop_requested


@CHECKS.append
def a_request_of_the_own_node_is_seen_at_once(a, _b):
    job = job_in(a)
    assert not settled(lambda: job.stop_requested)
    a.stop_file.touch()
    assert job.stop_requested


@CHECKS.append
def new_and_replaced_records_are_read(a, b):
    assert settled(lambda: job_in(b).recall("x")) is None
    for value in range(3):
        job_in(a).remember("x", value)
        assert files.read_json(b.state_dir / "decision-x.json") == value


@CHECKS.append
def a_record_is_read_whole_while_it_is_replaced(a, b):
    files.write_json(a.metrics_file, {"n": 0})
    writer = threading.Thread(target=lambda: [files.write_json(a.metrics_file, {"n": n}) for n in range(1, 60)])
    writer.start()
    seen = [0]
    while writer.is_alive():
        seen.append(b.metrics()["n"])
    assert seen == sorted(seen)
    assert b.metrics() == {"n": 59}


@CHECKS.append
def an_attempt_and_its_end_are_seen(a, b):
    assert not settled(b.attempts)
    a.save_attempt(attempt := Attempt(1, "a", "1", 1, time.time()), exclusive=True)
    assert not settled(b.has_completed)
    os.utime(a.attempt_file(attempt), (0, 0))
    assert not has_heartbeat(b, attempt)
    a.attempt_file(attempt).touch()
    assert has_heartbeat(b, attempt)
    attempt.outcome = "completed"
    a.save_attempt(attempt)
    assert b.has_completed()


@CHECKS.append
def only_one_claim_wins(a, b):
    def claim(run, number):
        with contextlib.suppress(FileExistsError):
            run.save_attempt(Attempt(number, str(run.path), None, 1, 0.0), exclusive=True)
            return run.path

    with ThreadPoolExecutor(2) as pool:
        for number in range(1, 8):
            (winner,) = filter(None, pool.map(claim, (a, b), (number, number)))
            assert a.attempts()[-1].node == b.attempts()[-1].node == str(winner)


@CHECKS.append
def a_lock_is_held_by_one_at_a_time(a, b):
    def count(run):
        for _ in range(5):
            with locked(run.path / "lock"):
                files.write_json(run.path / "count", (files.read_json(run.path / "count") or 0) + 1)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(count, (a, b)))
    assert files.read_json(a.path / "count") == 10


@CHECKS.append
def a_log_and_the_events_are_followed(a, b):
    assert settled(lambda: (b.log_size(), b.events())) == (0, [])
    for count in (1, 2):
        with a.log_file.open("a") as log:
            log.write("line\n")
        (a, b)[count - 1].append_event("step", step=count)
        assert (b.log_size(), files.read_tail(b.log_file, 99)) == (5 * count, "line\n" * count)
        assert len(a.events()) == len(b.events()) == count


@CHECKS.append
def the_reports_of_other_nodes_arrive(a, b):
    assert not settled(lambda: read_reports(b, 1))
    a.ranks_dir(1).mkdir()
    Heartbeat(Report(1, "a"), report_file(a, 1, 1)).update(end="completed")
    assert [report.end for report in read_reports(b, 1)] == ["completed"]


@CHECKS.append
def the_loser_of_a_race_for_the_cache_takes_the_winners_folder(a, b):
    ours, theirs = b.path / "tokens/key", a.path / "tokens/key"
    theirs.parent.mkdir()
    with files.whole_folder(ours, replace=False) as draft:
        (draft / "counts").write_text("B")
        assert not settled(ours.exists)
        with files.whole_folder(theirs, replace=False) as other:
            (other / "counts").write_text("A")
    assert (ours / "counts").read_text() == "A"


@CHECKS.append
def an_entry_of_the_cache_is_found_and_missed_in_time(a, b):
    ours, theirs = b.path / "tokens/key", a.path / "tokens/key"
    theirs.parent.mkdir()
    with cache.working_for(b):
        assert not settled(ours.exists)
        theirs.mkdir()
        assert cache.use_cached(ours).exists()
        theirs.rename(files.draft_beside(theirs))
        assert not cache.use_cached(ours).exists()


@CHECKS.append
def a_checkpoint_of_two_nodes_is_whole_and_replaces_the_old(a, b):
    ours, theirs = b.checkpoints_dir / "step-1", a.checkpoints_dir / "step-1"
    for content in ("old", "new"):
        with files.whole_folder(theirs) as draft:
            (b.checkpoints_dir / draft.name / "rank-1").write_text(content)
            assert not settled((b.checkpoints_dir / draft.name / "rank-0").exists)
            (draft / "rank-0").write_text(content)
        shared_disk.refresh_folder(ours)
        assert [(ours / name).read_text() for name in ("rank-0", "rank-1")] == [content] * 2


@CHECKS.append
def a_deleted_run_is_told_from_a_new_one_of_its_name(a, b):
    assert not settled(lambda: b.was_deleted("1.0"))
    shutil.rmtree(a.path)
    assert settled(lambda: b.was_deleted("1.0"))
    make_run(a, created=2.0)
    assert (b.exists(), b.was_deleted("1.0"), b.was_deleted("2.0")) == (True, True, False)


@CHECKS.append
def the_file_system_is_known(_a, b):
    assert shared_disk.mount_of(b.path)[1].startswith("nfs")


def main():
    for check in CHECKS:
        # Each in a folder of its own, whose changes refresh nothing for the others.
        a, b = (RunFolder(client / check.__name__ / "run") for client in (A, B))
        make_run(a)
        shared_disk.refresh_folder(B)
        try:
            check(a, b)
            failure = None
        except Exception as error:
            failure = f"line {error.__traceback__.tb_next.tb_lineno}: {error!r}"
        print(json.dumps({"check": check.__name__, "failure": failure}), flush=True)


if __name__ == "__main__":
    main()
