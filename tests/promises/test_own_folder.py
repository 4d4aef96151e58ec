"""A run writes only to its own folder."""

import os

import pytest

pytestmark = pytest.mark.slow

SCRIPT = ("job=script", "device=cpu")
LARGE = 17 * 2**20


def contents_of(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.relative_to(folder).parts[0] not in ("runs", ".state")
    }


def test_each_point_has_its_own_of_what_it_writes(retorta):
    names = "results.json", "out/deep/log.txt", "lib/table.csv", ".hidden/state", "outputs/a.txt"
    for name in (*names, "out/untouched.txt", "gone.txt"):
        retorta.write(name, "mine\n")
    retorta.write("lib/m.py", "")
    before = contents_of(retorta.folder)
    line = 'for name; do echo $RETORTA_SEED >> "$name"; done; cd out; touch new; rm ../gone.txt'
    retorta(
        *SCRIPT, "name=s", "ranks=2", "-m", "seed=1,2", "--", "sh", "-c", f"[ $RANK = 0 ] || {{ {line}; }}", "-", *names
    )
    assert contents_of(retorta.folder) == before
    for point, seed in (("s-0", 1), ("s-1", 2)):
        work = retorta.folder / "runs" / point / "work"
        assert [(work / name).read_text() for name in names] == [f"mine\n{seed}\n"] * len(names)
        assert (work / "out/new").exists()
        assert (work / "out/untouched.txt").is_symlink()


def test_large_data_is_read_without_a_copy(retorta):
    (retorta.folder / "data").mkdir()
    (retorta.folder / "data/large.bin").write_bytes(bytes(LARGE))
    retorta(*SCRIPT, "--", "test", "-L", "data/large.bin")


@pytest.mark.parametrize(
    "command",
    [
        ("sh", "-c", "echo 1 >> model.pt"),
        ("python", "-c", "open('model.pt', 'wb').write(b'1')"),
        ("python", "-c", "import sys; open(sys.argv[2], 'w')", "--out", "model.pt"),
        ("python", "train.py"),
    ],
)
def test_a_large_file_that_is_named_as_an_output_is_the_runs_own(retorta, command):
    retorta.write("train.py", "save = lambda what, where: open(where, 'w')\nsave(None, 'model.pt')")
    (model := retorta.folder / "model.pt").write_bytes(bytes(LARGE))
    retorta(*SCRIPT, "name=a", "--", *command)
    assert model.stat().st_size == LARGE != (retorta.folder / "runs/a/work/model.pt").stat().st_size


def test_a_write_that_does_reach_a_large_file_is_told(retorta):
    (retorta.folder / "model.pt").write_bytes(bytes(LARGE))
    assert "wrote to your own" in retorta(*SCRIPT, "--", "sh", "-c", 'echo >> "$0"', "model.pt").stdout


def test_the_next_attempt_keeps_what_was_written_and_sees_fresh_data_even_after_a_kill(retorta):
    retorta.write("out/count", "a")
    retorta.write("in.txt", "old")
    line = "printf b >> out/count; cat out/count in.txt; grep -q new in.txt || kill -9 $PPID"
    retorta(*SCRIPT, "name=a", "--", "sh", "-c", line, expect=1)
    retorta.write("in.txt", "new")
    assert "abbnew" in retorta("resume", "a").stdout
    assert (retorta.folder / "out/count").read_text() == "a"


@pytest.mark.warm_workers
def test_a_model_follows_the_umask(retorta, models):
    words = "job=finetune", f"job.model={models['gpt2']}", "train.max_steps=1", "device=cpu", "refit.mode=never"
    retorta(*words, "name=a", "eval.examples=0", "train.samples=0")
    os.umask(umask := os.umask(0))
    assert {file.stat().st_mode & 0o777 for file in retorta.folder.glob("runs/a/model/*")} == {0o666 & ~umask}
