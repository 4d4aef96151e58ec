"""`job=script`, with real programs and signals."""

import json
import os
import signal

import psutil
import pytest

from support import wait_until

pytestmark = pytest.mark.slow

SCRIPT = ("job=script", "device=cpu")
SAVING_PROGRAM = """
    import os, pathlib, signal, sys, time

    saved = pathlib.Path(os.environ["RETORTA_CHECKPOINTS"], "saved")
    if saved.exists():
        sys.exit(print("resumed after", saved.read_text()))

    def save(number, frame):
        time.sleep(1)
        saved.write_text(signal.Signals(number).name)
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGUSR1, save)
    pathlib.Path("pid").write_text(str(os.getpid()))
    time.sleep(300)
"""


def work(retorta, name="a"):
    return retorta.folder / "runs" / name / "work"


def start_saving_program(retorta, *settings, command=("python", "train.py")):
    retorta.write("train.py", SAVING_PROGRAM)
    process = retorta.start(*SCRIPT, "name=a", *settings, "--", *command)
    pid = wait_until(lambda: (file := work(retorta) / "pid").exists() and file.read_text())
    return process, psutil.Process(int(pid))


def test_code_is_copied_and_data_is_linked(retorta):
    code = ["train.py", "lib/model.py", "conf/a.json", "settings.json", "notes/kept.txt", "lib/a.yaml"]
    data = ["data.csv", "lib/table.json", "images/1.png", "env/site.py", "env/pyvenv.cfg", "old/x.py", ".git/hook.sh"]
    data += ["results/args.yaml", "conf/cluster/mine.yaml", os.fsdecode(b"card\xe1pio.csv")]
    for name in code + data:
        retorta.write(name, "")
    retorta.write("train.py", "import lib.model\nopen('out.txt', 'w').write(open('data.csv').read())\n")
    retorta.write("data.csv", "olá")
    settings = "job.exclude=[old]", "job.include=[notes/*.txt]"
    retorta(*SCRIPT, "name=a", *settings, "--", "python", retorta.folder / "train.py", "--config=settings.json")
    for name in code:
        assert (work(retorta) / name).resolve() == work(retorta) / name
    for name in data:
        assert (work(retorta) / name).resolve() == retorta.folder / name
    assert (work(retorta) / "out.txt").read_text() == "olá"
    assert not (retorta.folder / "out.txt").exists()
    assert retorta.events("a", "command")[0]["command"][1] == "./train.py"
    assert "olá" in retorta(*SCRIPT, "name=b", "--", "cat", "runs/a/work/out.txt").stdout
    assert not (work(retorta, "b") / "runs").exists()


def test_a_script_outside_the_folder_is_frozen_with_its_neighbours(retorta):
    retorta.write("tools/go.py", "import sys, helper\nprint(helper.__file__, open(sys.argv[1]).read())\n")
    retorta.write("tools/helper.py", "")
    retorta.write("words.txt", "lidas")
    (inner := retorta.folder / "inner").mkdir()
    retorta.folder = inner
    printed = retorta(*SCRIPT, "name=a", "--", "python", "../tools/go.py", "../words.txt").stdout
    assert "runs/a/work/.outside/0/helper.py lidas" in printed


def test_the_same_command_is_the_same_run_until_its_code_changes(retorta):
    retorta.write("go.sh", "exit 3")
    words = (*SCRIPT, "name=a", "--", "sh", "go.sh")
    assert "status 3" in retorta(*words, expect=1).stdout
    (work(retorta) / "kept.txt").write_text("mine")
    retorta.write("go.sh", "cat kept.txt new.csv")
    retorta.write("new.csv", "-too")
    assert "your code has changed" in retorta.refuses(*words)
    assert "mine-too" in retorta("resume", "a", "--refreeze").stdout
    retorta.write("more.csv", "")
    assert "already completed" in retorta(*words).stdout


def test_data_that_comes_later_is_found_and_refreezing_never_writes_through_a_link(retorta):
    retorta.write("lib/a.py", "")
    retorta(*SCRIPT, "name=b", "--", "sh", "-c", "cat top.csv lib/low.csv late/b.py && false", expect=1)
    for name in ("top.csv", "lib/low.csv", "late/b.py"):
        retorta.write(name, f"<{name}>")
    assert "<top.csv><lib/low.csv><late/b.py>" in retorta("resume", "b", expect=1).stdout
    retorta("resume", "b", "--refreeze", expect=1)
    assert not (retorta.folder / "runs/b/work/late").is_symlink()
    assert (retorta.folder / "late/b.py").read_text() == "<late/b.py>"


def test_arguments_stay_text_and_placeholders_take_settings(retorta):
    words = ["a b", "$HOME", "${seed}", 'f"{seed}"', "1.10", "", "ç=*", "--", "-m", "--json", "null", "???", "\\${x}"]
    program = ("python", "-c", "import json, sys; json.dump(sys.argv[1:], open('argv', 'w'))")
    retorta(*SCRIPT, "name=a", "seed=7", "job.lr=1.10", "--", *program, *words, "--lr={job.lr}", "{run_dir}/{seed}")
    assert json.loads((work(retorta) / "argv").read_text()) == [*words, "--lr=1.10", f"{retorta.folder}/runs/a/7"]


def test_every_rank_gets_its_variables(retorta):
    line = 'echo "$LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $RETORTA_DEVICE" > "rank-$RANK"'
    retorta(*SCRIPT, "name=a", "ranks=2", "--", "sh", "-c", line)
    assert [(work(retorta) / f"rank-{rank}").read_text() for rank in (0, 1)] == [
        f"{rank} 2 127.0.0.1 cpu\n" for rank in (0, 1)
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [("exit 3", "status 3"), ("exit 74", "status 74"), ("kill -9 $$", "SIGKILL"), ("kill -SEGV $$", "SIGSEGV")],
)
def test_how_it_ends_is_told_and_it_is_not_restarted(retorta, line, cause):
    status = json.loads(retorta(*SCRIPT, "--json", "--", "sh", "-c", line, expect=1).stdout)
    assert cause in status["cause"]
    assert len(status["attempts"]) == 1


def test_a_killed_program_is_restarted_as_long_as_it_saves_if_it_can_resume(retorta):
    line = 'echo >> "$RETORTA_CHECKPOINTS/n"; [ "$(wc -l < "$RETORTA_CHECKPOINTS/n")" = 4 ] || kill -9 $$'
    settings = *SCRIPT, "job.resumable=true", "recovery.retries=2"
    retorta(*settings, "name=a", "--", "sh", "-c", line)
    assert len(retorta.status("a")["attempts"]) == 4
    retorta(*settings, "name=b", "--", "sh", "-c", "date >> train.log; kill -9 $$", expect=1)
    assert len(retorta.status("b")["attempts"]) == 2


@pytest.mark.parametrize(
    ("name", "command"), [("TERM", ("sh", "-c", "python train.py; true")), ("USR1", ("python", "train.py"))]
)
def test_a_stop_reaches_the_program_which_has_time_to_save(retorta, name, command):
    process, _ = start_saving_program(retorta, f"job.stop_signal={name}", command=command)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 1
    assert retorta.status("a")["state"] == "cancelled"
    assert f"resumed after SIG{name}" in retorta("resume", "a").stdout


@pytest.mark.parametrize("generations", [1, 2])
def test_a_killed_worker_or_supervisor_leaves_no_program_behind(retorta, generations):
    process, program = start_saving_program(retorta)
    program.parents()[generations - 1].kill()
    assert process.wait(60) == 1
    wait_until(lambda: not program.is_running() or program.status() == psutil.STATUS_ZOMBIE, 20)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "add it after --"),
        (["--", "python", "absent.py"], "absent.py does not exist"),
        (["--", "python", "broken.py"], "broken.py, line 1"),
        (["--", "./broken.py"], "chmod +x"),
        (["--", "python broken.py"], "each word separately"),
        (["--", "echo", "{job.lr}"], "add job.lr=VALUE"),
        (["--", "echo", "{train.lrr}"], "did you mean train.lr?"),
        (["job.resumeable=true", "--", "true"], "did you mean job.resumable?"),
        (["ranks=2", "--", "torchrun", "x.py"], "ranks=1"),
        (["job.max_code=1M", "--", "true"], "most of it in big"),
        (["job=gpucheck", "--", "true"], "use job=script"),
    ],
)
def test_what_can_fail_fails_before_the_run(retorta, words, said):
    retorta.write("broken.py", "def (")
    retorta.write("big/table.py", "#" * 2**21)
    assert said in retorta.refuses(*SCRIPT, *words)


def test_a_large_folder_of_data_is_one_link_and_a_crowded_one_is_refused(retorta):
    (images := retorta.folder / "images").mkdir()
    for number in range(5100):
        (images / f"{number}.png").touch()
    retorta(*SCRIPT, "name=a", "--", "true")
    assert [path.name for path in work(retorta).iterdir()] == ["images"]
    retorta.folder = images
    assert "your project's own folder" in retorta.refuses(*SCRIPT, "--", "true")


def test_a_program_without_gpus_loads_no_torch_anywhere(retorta):
    retorta.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    result = retorta("job=script", "--", "true")
    imported = {line.rpartition("|")[2].strip() for line in (result.stdout + result.stderr).splitlines()}
    assert "retorta_ml.stages.program.folder" in result.stdout  # the worker's imports are seen too
    assert not {"torch", "transformers", "numpy"} & imported
