"""The #SBATCH lines of scripts in the styles that computing centres publish. The scripts are model-written."""

import contextlib

import pytest
from hypothesis import given, strategies as st

from launcher.config.compose import compose
from launcher.config.sbatch_file import IsArray, read_settings
from launcher.config.units import parse_seconds
from launcher.errors import RequestError
from launcher.requests.request import with_job_defaults
from launcher.requests.resources import resolve_resources
from launcher.slurm.script import render

BODY = "\nmodule purge\nsrun python train.py\n"


def config_of(tmp_path, lines, *words):
    (file := tmp_path / "job.sh").write_text("#!/bin/bash -l\n" + "".join(f"#SBATCH {one}\n" for one in lines) + BODY)
    return compose(["cluster=carbono", "job=script", f"job.sbatch={file}", *words]).config


def directives_of(tmp_path, lines, *words):
    text = render("resources.sbatch.j2", resolve_resources(with_job_defaults(config_of(tmp_path, lines, *words)), None))
    return {line.removeprefix("#SBATCH ") for line in text.splitlines()}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([], "--nodes=1 --ntasks-per-node=1 --cpus-per-task=1 --partition=grafeno --no-requeue"),
        (
            ["--ntasks=1     # one task", "--cpus-per-task=4", "--mem-per-cpu=2G", "--gres=gpu:1", "--time=00:05:00"],
            "--cpus-per-task=4 --mem=8G --gres=gpu:1 --time=00:05:00",
        ),
        (
            ["-A m1", "-C gpu", "-q regular", "-t 1:00", "-N 2", "-n4", "-c 8", "--gpus-per-task=1"],
            "--account=m1 --constraint=gpu --qos=regular --time=00:01:00 --ntasks-per-node=2 --gres=gpu:2",
        ),
        (
            ["-p metano -N2 --tasks-per-node 2", "--gpus-per-node=a30:2", "--mem 64000", "--time=1-12"],
            "--partition=metano --nodes=2 --gpus-per-node=a30:2 --mem=64000M --time=1-12:00:00",
        ),
        (
            ["--gpus=2", "--cpus-per-gpu=3", "--mem-per-gpu=10gb", "--exclusive", "--hint=nomultithread", "-t 90"],
            "--gpus=2 --cpus-per-task=6 --mem=20G --exclusive --hint=nomultithread --time=01:30:00",
        ),
        (["--gres=gpu:a40:1,lscratch:50", "--export=NONE"], "--gres=gpu:a40:1,lscratch:50 --export=NONE"),
        (["--part=etileno", "--gres=gpu", "--mem=0"], "--partition=etileno --gres=gpu:1 --mem=0"),
        (["--mail-type=end,fail", "--mail-user=a@example.org"], "--mail-type=END,FAIL --mail-user=a@example.org"),
        (["--signal=B:SIGUSR1@90"], "--signal=B:USR1@90 --requeue"),
        (["--ntasks=8", "--ntasks-per-node=4"], "--nodes=2 --ntasks-per-node=4"),
    ],
)
def test_the_lines_become_the_request(tmp_path, lines, expected):
    found = directives_of(tmp_path, lines)
    assert set(expected.split()) <= found
    assert sum(line.startswith("--mem") for line in found) == 1


def test_the_command_line_wins_and_totals_follow_it(tmp_path):
    lines = ["--mem-per-cpu=1G", "-c 2", "--gres=gpu:2", "-t 10", "--exclusive"]
    found = directives_of(tmp_path, lines, "cpus=6", "gpus=1", "time=2h", "cluster.directives=[--tmp=1G]")
    assert {"--mem=6G", "--gres=gpu:1", "--time=02:00:00", "--exclusive", "--tmp=1G"} <= found


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--dependency=afterok:12", "after=NAME"),
        ("-M other", "that cluster's login node"),
        ("hetjob", "heterogeneous"),
        ("-N 2 -n 3", "equal shares"),
        ("--time=2h", "HOURS:MM:SS"),
        ("--mem=1.5G", "32G"),
        ("--array=1-100000", "1,000 points"),
        ("--job-name='open", "line 2, has a quote"),
        ("\N{EN DASH}\N{EN DASH}nodes=1", "no option of sbatch"),
        ("--signal=HUP@5", "USR1"),
    ],
)
def test_a_line_that_cannot_be_honoured_is_named(tmp_path, line, said):
    with pytest.raises(RequestError, match=f"job.sh.*{said}"):
        config_of(tmp_path, [line])


def test_lines_that_are_not_used_are_named(tmp_path):
    (file := tmp_path / "a").write_text("#SBATCH -o a.out -e a.err\n##SBATCH -N 3\n #SBATCH -N 4\ndate\n#SBATCH -N 5\n")
    settings = read_settings(str(file), {}, on_slurm=True)
    assert settings["nodes"] == 1
    for said in ("--output, --error", "line 3, is not used", "line 5, is not used", "no time limit"):
        assert said in settings["job.batch"]["notes"]


def test_an_array_has_its_tasks(tmp_path):
    with pytest.raises(IsArray) as raised:
        config_of(tmp_path, ["--array=1,4-10:3%2"])
    assert raised.value.tasks == [1, 4, 7, 10]
    assert config_of(tmp_path, ["--array=1,4-10:3%2"], "job.array_task=7").throttle == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_script_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = "#!/bin/bash\n#SBATCH -J avaliação  # não muda\n#SBATCH --mem=2G\necho concluído\n"
    (file := tmp_path / "a").write_text(text)
    clean = read_settings(str(file), {}, on_slurm=True)
    file.write_text(text, encoding=encoding, newline="\r\n")
    assert read_settings(str(file), {}, on_slurm=True) == clean


@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(1, 59))
def test_each_form_of_a_time_is_read_as_slurm_reads_it(tmp_path_factory, days, hours, minutes, seconds):
    forms = {
        f"{seconds}": 60 * seconds,
        f"{minutes}:{seconds}": 60 * minutes + seconds,
        f"{hours}:{minutes}:{seconds}": 3600 * hours + 60 * minutes + seconds,
        f"{days}-{seconds}": 86400 * days + 3600 * seconds,
        f"{days}-{hours}:{seconds}": 86400 * days + 3600 * hours + 60 * seconds,
    }
    for text, expected in forms.items():
        (file := tmp_path_factory.getbasetemp() / "time.sh").write_text(f"#SBATCH -t {text}\n")
        assert parse_seconds(read_settings(str(file), {}, on_slurm=True)["time"], "time") == expected


OPTIONS = (
    "-N",
    "-n",
    "-c",
    "-t",
    "-a",
    "-G",
    "--mem",
    "--gres",
    "--signal",
    "--gpus-per-task",
    "--mem-per-gpu",
    "--mail-type",
)


@given(st.lists(st.tuples(st.sampled_from(OPTIONS), st.text("0129:-,%@Ggpu² '#", max_size=7)), max_size=4))
def test_no_line_gives_a_traceback(tmp_path_factory, pairs):
    (file := tmp_path_factory.getbasetemp() / "any.sh").write_text("".join(f"#SBATCH {a} {b}\n" for a, b in pairs))
    with contextlib.suppress(RequestError):
        settings = read_settings(str(file), {}, on_slurm=True)
        assert min(settings[key] for key in ("nodes", "ranks", "cpus")) >= 1
