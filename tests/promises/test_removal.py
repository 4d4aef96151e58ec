"""Nothing that is still needed is removed, and all else can be."""

import json

import pytest

from support import wait_until

pytestmark = pytest.mark.slow

SCRIPT = ("job=script", "device=cpu")
CACHING_JOB = """
    import time

    from launcher.api import use_cached, whole_folder

    def run(job):
        if not (entry := use_cached(job.cache_dir / "tokens" / job.settings.word)).exists():
            with whole_folder(entry, replace=False) as draft:
                (draft / "rows").write_bytes(bytes(2**20))
        job.event("cached")
        while job.settings.pause and not job.stop_requested:
            time.sleep(0.05)
"""


def names(retorta, folder="runs"):
    return sorted(path.name for path in (retorta.folder / folder).glob("[!.]*"))


def test_rm_shows_then_deletes_and_follows_no_link(retorta):
    precious = retorta.write("data/precious.txt", "mine")
    retorta(*SCRIPT, "name=a", "--", "sh", "-c", "head -c 50M /dev/zero > large")
    assert "add --yes to free 5" in retorta("rm", "a").stdout
    assert names(retorta) == ["a"]
    (shown,) = map(json.loads, retorta("rm", "a", "--yes", "--json").stdout.splitlines())
    assert (shown["removed"], shown["bytes"] // 10**7) == (True, 5)
    assert (list((retorta.folder / "runs").iterdir()), precious.read_text()) == ([], "mine")
    assert "no run" in retorta.refuses("rm", "data", "--yes")
    assert "Name the run" in retorta.refuses("rm", "--yes")


def test_a_deleted_point_is_not_missing_and_a_shared_one_stays(retorta):
    one, other = (
        json.loads(retorta(*SCRIPT, "-m", seeds, "--json", "--", "true").stdout) for seeds in ("seed=0,1,2", "seed=2,3")
    )
    retorta("rm", one["points"][0]["name"], "--yes")
    assert retorta("status", one["name"]).stderr == ""
    assert "stays" in retorta("rm", one["name"], "--yes").stdout
    assert names(retorta) == sorted([other["name"], *(point["name"] for point in other["points"])])


def test_what_a_stopped_child_or_an_adapter_needs_stays(retorta):
    retorta(*SCRIPT, "name=p", "--", "sh", "-c", "cd $RETORTA_RUN_DIR; mkdir model; touch model/w")
    retorta(*SCRIPT, "name=p2", "--", "true")
    retorta(*SCRIPT, "name=reader", "--", "cat", "runs/p2/logs/run.log", "absent", expect=1)
    retorta(*SCRIPT, "name=adapter", "--", "true")
    base = {"base_model_name_or_path": str(retorta.folder / "runs/p/model")}
    retorta.write("runs/adapter/model/adapter_config.json", json.dumps(base))
    assert "the completed run adapter" in retorta.refuses("rm", "p", "--yes")
    assert "the failed run reader" in retorta.refuses("rm", "p2", "--yes")
    retorta("rm", "p", "adapter", "--yes")
    assert names(retorta) == ["p2", "reader"]


def test_clean_finds_abandoned_drafts(retorta):
    retorta(*SCRIPT, "name=export", "--", "false", expect=1)
    drafts = "runs/.draft-1", "exports/.draft-2", "runs/export/checkpoints/.draft-3", "runs/.retorta-cache/t/.draft-4"
    for draft in (*drafts, "runs/export/checkpoints/step-1"):
        retorta.write(f"{draft}/half", "x")
    retorta.write("runs/export/state/decision-draft.json", json.dumps({"path": str(retorta.folder / drafts[1])}))
    retorta("clean", "--yes")
    assert list(retorta.folder.rglob(".draft-*")) == []
    assert names(retorta, "runs/export/checkpoints") == ["step-1"]


def test_the_cache_evicts_what_was_used_longest_ago_and_never_what_a_live_run_reads(retorta):
    retorta.add_job(code=CACHING_JOB)
    words = "job=count", "device=cpu", "cache_limit=3M"
    live = retorta.start(*words, "name=live", "job.word=oldest", "job.pause=1")
    wait_until(lambda: retorta.events("live", "cached"))
    for seed, word in enumerate(["a", "b", "a", "c"]):
        retorta(*words, f"job.word={word}", f"seed={seed}")
    assert names(retorta, "runs/.retorta-cache/tokens") == ["a", "c", "oldest"]
    live.terminate()
    live.wait(60)
    retorta(*words, "job.word=d")
    assert names(retorta, "runs/.retorta-cache/tokens") == ["a", "c", "d"]
