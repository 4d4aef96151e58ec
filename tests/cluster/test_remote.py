"""`--remote`, through two real sshds to a real Slurm."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from support import ROOT, Retorta, wait_until
from two_hops import two_hops

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

THERE = ("+cluster=far", "--remote")
AWKWARD = "ação 'a' \"b\" $HOME `id` !x.txt"
READING_JOB = """
    import dataclasses, time
    from pathlib import Path

    from launcher.api import JobSettings, setting

    @dataclasses.dataclass
    class Settings(JobSettings):
        source: str = setting("", "", path="if_exists")
        latch: str = setting("", "")

    def check(preflight):
        if latch := preflight.settings.latch:
            Path(latch + ".reached").touch()
            while not Path(latch).exists():
                time.sleep(0.1)

    def run(job):
        path = Path(job.settings.source)
        job.report(read="+".join(file.read_text() for file in (sorted(path.iterdir()) if path.is_dir() else [path])))
"""
COPYING_JOB = """
    import shutil, time
    from pathlib import Path

    def check(preflight):
        preflight.result = "copy.txt"

    def run(job):
        while job.settings.gate and not Path(job.settings.gate).exists():
            time.sleep(0.1)
        shutil.copy(job.config.data.unlabeled, job.path / "copy.txt")
"""


@pytest.fixture
def laptop(tmp_path, cluster):
    home = tmp_path / "home"
    command = cluster.write(
        "home/.local/bin/retorta", f'#!/bin/sh\nPYTHONPATH={ROOT} exec {sys.executable} -m launcher "$@"\n'
    )
    command.chmod(0o755)
    cluster.write("home/.profile", "echo Welcome to the cluster\n")
    variables = {"HOME": home, "SLURM_CONF": cluster.environment["SLURM_CONF"], "HF_HUB_OFFLINE": 1}
    with two_hops(tmp_path / "ssh", "gate.test", "login.test", variables) as hops:
        laptop = Retorta(tmp_path / "meu projeto", {"PATH": hops.path_with_ssh()})
        laptop.hops, laptop.there = hops, home / "retorta-work/meu projeto"
        laptop.write(
            "conf/cluster/far.yaml",
            "{partitions: {grafeno: {}}, default_cpus: 1, default_mem: 1G, login: login.test, gate: gate.test}",
        )
        laptop.write("conf/job/read.yaml", "fresh: true\n")
        laptop.write("jobs/read.py", READING_JOB)
        yield laptop


def read_by(laptop, *words):
    return json.loads(laptop(*THERE, "job=read", "device=cpu", "--wait", "--json", *words).stdout)["metrics"]["read"]


def test_code_config_and_data_travel_with_one_login_and_a_report_comes_back(laptop):
    laptop.write(AWKWARD, "olá")
    laptop.write("private.txt", "not named")
    assert read_by(laptop, f"job.source={AWKWARD}", "name=a") == "olá"
    assert (laptop.hops.logins("gate"), laptop.hops.logins("login")) == (1, 1)
    assert not (laptop.there / "private.txt").exists()
    assert laptop.status("a", *THERE)["state"] == "completed"
    assert "no run b" in laptop("logs", "b", *THERE, expect=2).stderr

    laptop("report", "a", *THERE, "--to", "out/week.html", "--plots", "out")
    assert (laptop.folder / "out/a-attempts.pdf").read_bytes().startswith(b"%PDF")
    assert not list(laptop.there.glob(".plots*"))
    assert (laptop.folder / "out/week.html").read_text() == (laptop.there / "a.html").read_text()
    assert "not a report" in laptop.refuses("report", "a", *THERE, "--to", "private.txt")
    assert not (laptop.folder / "runs").exists()


def test_a_folder_outside_the_project_is_mirrored_and_only_changes_travel(laptop):
    first, second = laptop.write("../dados/1.txt", "um"), laptop.write("../dados/2.txt", "dois")
    laptop.write("conf/experiment/out.yaml", f"job: {{source: {first.parent}}}")
    assert read_by(laptop, "experiment=out") == "um+dois"
    assert "Sending" not in laptop(*THERE, "job=read", "experiment=out", "--dry-run").stderr
    second.unlink()
    stamp = first.stat().st_mtime_ns
    first.write_text("UM")
    os.utime(first, ns=(stamp, stamp + 1))  # the same size, in the same second
    assert read_by(laptop, "job.source=../dados") == "UM"


def test_the_clusters_copy_of_data_outlives_the_laptops_and_no_other_project_overwrites_it(laptop):
    data = laptop.write("a.txt", "meu")
    assert read_by(laptop, "job.source=a.txt") == "meu"
    own, laptop.folder = laptop.folder, laptop.folder.parent / "other" / laptop.folder.name
    shutil.copytree(own, laptop.folder)
    laptop.write("a.txt", "do outro")
    assert "remote_dir= of its own" in laptop.refuses(*THERE, "job=read", "job.source=a.txt", "--dry-run")
    laptop.folder = own
    data.unlink()
    assert read_by(laptop, "job.source=a.txt") == "meu"


def test_each_point_of_a_sweep_and_a_script_get_their_files(laptop):
    laptop.write("a.txt", "a")
    laptop.write("../b.txt", "b")
    laptop(*THERE, "job=read", "job.fresh=false", "device=cpu", "-m", "job.source=a.txt,../b.txt", "name=s", "--wait")
    statuses = map(json.loads, laptop("status", "s", "--json", *THERE).stdout.splitlines())
    assert sorted(status["metrics"]["read"] for status in statuses if "metrics" in status) == ["a", "b"]

    laptop.write("lib/words.py", "WORD = 'lido'")
    laptop.write(
        "main.py", "import sys, lib.words\nprint(lib.words.WORD, open('a.txt').read(), open(sys.argv[1]).read())"
    )
    assert (
        "lido a b" in laptop(*THERE, "job=script", "device=cpu", "--wait", "--", "python", "main.py", "../b.txt").stdout
    )


def test_init_describes_the_cluster_in_a_file_here(laptop):
    laptop("init", "new", "--remote", "cluster.login=login.test", "cluster.gate=gate.test")
    assert "metano,etileno on new" in laptop("+cluster=new", "job=gpucheck", "--dry-run", "--remote").stdout


def test_an_edit_on_the_cluster_is_not_overwritten(laptop):
    laptop(*THERE, "job=read", "--dry-run")
    (laptop.there / "jobs/read.py").write_text("# mended there")
    assert "would overwrite" in laptop.refuses(*THERE, "job=read", "--dry-run")
    assert (laptop.there / "jobs/read.py").read_text() == "# mended there"


@pytest.mark.parametrize("ends_first", [True, False])
def test_a_dropped_connection_neither_loses_nor_doubles_a_run(laptop, tmp_path, ends_first):
    latch = tmp_path / "latch"
    words = *THERE, "job=read", "device=cpu", "job.source=jobs/read.py", f"job.latch={latch}"
    client = laptop.start(*words, stderr=subprocess.PIPE, text=True)
    wait_until(latch.with_suffix(".reached").exists)
    laptop.hops.drop_connections()
    assert "repeat the command" in client.communicate()[1]
    assert client.returncode == 1
    if ends_first:
        latch.touch()
        wait_until(lambda: list(laptop.there.glob(".retorta-remote/*/status")))
    client = laptop.start(*words, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert "started before" in client.stderr.readline()
    latch.touch()
    assert "Submitted" in client.communicate()[0]
    assert [run.name for run in laptop.there.glob("runs/[!.]*")] == ["read"]
    laptop(*words)  # now that its end has been seen, the same words are a new command
    assert len(list(laptop.there.glob("runs/[!.]*"))) == 2


def test_ctrl_c_reaches_the_command_there(laptop, tmp_path):
    client = laptop.start(*THERE, "job=read", "device=cpu", f"job.latch={tmp_path}/latch")
    wait_until((tmp_path / "latch.reached").exists)
    pid = next(laptop.there.glob(".retorta-remote/*/pid")).read_text().split()[1]
    os.killpg(client.pid, signal.SIGINT)
    assert client.wait() == 130
    wait_until(lambda: not subprocess.run(["ps", "-o", "stat=", pid], capture_output=True).stdout.strip(b"Z \n"))
    assert not list(laptop.there.glob(".retorta-remote/command.*")) + list(laptop.there.glob("runs/*"))


def test_ssh_config_and_host_keys_are_honoured(laptop):
    config, known = laptop.hops.folder / "config", laptop.hops.folder / "known_hosts"
    laptop("status", *THERE, "cluster.gate=null")
    assert laptop.hops.logins("gate") == 0
    config.write_text("Host login.test\n  ProxyJump gate.test\n" + config.read_text())
    laptop("status", *THERE, "cluster.gate=stranger@gate.test")
    assert laptop.hops.logins("gate") == 1

    laptop.hops.drop_connections()
    known.write_text(known.read_text().splitlines()[0] + "\n")
    said = laptop("status", *THERE, expect=2).stderr
    assert "Host key verification failed" in said
    assert "did not log in to login.test" in said


def test_nothing_connects_unless_asked_and_able(laptop):
    assert "no Slurm" in laptop.refuses("+cluster=far", "job=read")
    assert "name a cluster" in laptop.refuses("status", "--remote")
    assert "not a host" in laptop.refuses("status", *THERE, "cluster.login=-oProxyCommand=true")
    assert "access token" in laptop.refuses(*THERE, "job=read", "job.source=hf_" + "a" * 34)
    assert laptop.hops.logins("gate") == 0
    shutil.rmtree(laptop.there.parents[1] / ".local")
    assert "not set up" in laptop("status", *THERE, expect=2).stderr


def test_prompts_travel_and_a_data_key_waits_for_a_run_there(laptop, tmp_path):
    laptop.write("conf/job/copy.yaml", "gate: null\n")
    laptop.write("jobs/copy.py", COPYING_JOB)
    laptop.write("perguntas.txt", "olá\n")
    words, gate = (*THERE, "job=copy", "device=cpu"), tmp_path / "gate"
    laptop(*words, "name=a", "data.unlabeled=perguntas.txt", f"job.gate={gate}")
    assert "waits in the queue for a" in laptop(*words, "name=b", "data.unlabeled=run:a").stdout
    gate.touch()
    laptop(*words, "name=b", "data.unlabeled=run:a", "--wait")
    assert '{"text": "olá"}' in laptop("data", "run:b", "--json", *THERE).stdout


def test_one_login_serves_the_commands_of_a_stated_time(laptop):
    def is_logged_in():
        return psutil.Process(laptop.hops.servers["login"].pid).children()

    for _ in range(2):
        laptop("status", *THERE)
    assert (laptop.hops.logins("gate"), laptop.hops.logins("login")) == (1, 1)
    laptop.hops.drop_connections()
    wait_until(lambda: not is_logged_in())
    laptop("status", *THERE, "cluster.keep_login=2s")
    wait_until(lambda: not is_logged_in())
    assert laptop.hops.logins("login") == 2


def test_the_gates_refusal_is_shown(laptop):
    (laptop.hops.folder / "known_hosts").write_text("")
    assert "Host key verification failed" in laptop("status", *THERE, expect=2).stderr


@pytest.mark.parametrize("direction", ["-x", "-c"])
def test_a_cut_transfer_leaves_nothing_and_is_repeated(laptop, tmp_path, direction):
    reached, tar = tmp_path / "reached", tmp_path / "home/slow/tar"
    tar.parent.mkdir()
    waits = f'[ "$1" = {direction} ] && ! [ -e {reached} ] && touch {reached}'
    tar.write_text(f'#!/bin/sh\n{waits} && {{ cat >/dev/null; exit 1; }}\nexec {shutil.which("tar")} "$@"\n')
    tar.chmod(0o755)
    (tmp_path / "home/.profile").write_text(f"PATH={tar.parent}:$PATH\n")
    words = "doctor", *THERE, "--login-only", "--report", "site.txt"
    client = laptop.start(*words)
    wait_until(reached.exists)
    laptop.hops.drop_connections()
    assert client.wait()
    wait_until(lambda: not list(laptop.there.glob(".retorta-remote/draft.*")))
    assert not [*laptop.folder.glob(".draft*"), *laptop.folder.glob("site.txt"), *laptop.there.glob(".doctor-report")]
    laptop(*words)
    assert "grafeno" in (laptop.folder / "site.txt").read_text()


def test_an_sbatch_file_travels_with_its_folder(laptop):
    laptop.write("job.sh", "#SBATCH --array=0-1 --mem=500M\ncat words/$SLURM_ARRAY_TASK_ID.txt\n")
    for task in (0, 1):
        laptop.write(f"words/{task}.txt", f"word {task}\n")
    laptop(*THERE, "job=script", "job.sbatch=job.sh", "name=s", "--wait")
    assert "word 1" in laptop("logs", "s-1", *THERE).stdout


def test_a_gguf_file_comes_back_with_its_card_and_a_refused_one_blocks_no_other(laptop, models):
    quick = "train.max_steps=1", "train.samples=0", "eval.examples=0", "refit.mode=never", "device=cpu", "mem=3G"
    laptop(*THERE, "job=finetune", f"job.model={models['gpt2']}", "name=a", *quick, "--wait")
    assert "ends in .gguf" in laptop("export", "a", *THERE, "--format", "gguf", "--to", "m.bin", expect=2).stderr
    laptop.write("exports/a.gguf.md", "mine")
    assert "a.gguf.md exists" in laptop("export", "a", *THERE, "--format", "gguf", expect=2).stderr
    laptop("export", "a", *THERE, "--to", "meu.gguf")
    assert (laptop.folder / "meu.gguf").read_bytes().startswith(b"GGUF")
    assert "llama-cli -m ./meu.gguf" in (laptop.folder / "meu.gguf.md").read_text()
    assert not list(laptop.there.glob("exports/*"))


def test_resume_takes_a_clusters_keys_along(laptop):
    laptop(*THERE, "job=script", "name=a", "--wait", "--", "false", expect=1)
    laptop("resume", "a", *THERE, "cluster.mail_user=ana@example.org")
    assert "--mail-user=ana@example.org" in (laptop.there / "runs/a/job.sbatch").read_text()
