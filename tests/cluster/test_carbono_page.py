"""The commands of docs/carbono.md, typed by an ordinary user with an empty home, on real Slurm, Lmod, conda and ssh.

Two things are made small: the environment borrows the packages of this Python, and the hub serves tiny models.
"""

import json
import os
import pwd
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import pytest
import yaml

from hub_server import serve_hub
from support import ROOT, Retorta, missing, slurm_sandbox
from two_hops import two_hops

USER = pwd.getpwnam("nobody")
AS_USER = ["setpriv", f"--reuid={USER.pw_uid}", f"--regid={USER.pw_gid}", "--clear-groups"]
QUESTIONS = "pergunta,resposta\n" + "".join(f"Quanto é {n} mais um?,{n + 1}\n" for n in range(24))
FOR_DOWNLOADS = re.compile("SSL_CERT_|REQUESTS_CA_|CURL_CA_|PIP_CERT|(https?|no)_proxy", re.IGNORECASE)


def commands_of(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    return [shlex.split(line) for block in blocks for line in block.splitlines()]


def on_the_cpu(command):
    """The sandbox's GPUs are placeholders, and its CPUs are this machine's few."""
    return command + ["device=cpu", "cpus=1"] * bool({"doctor", "job=distill", "gguf"} & set(command))


def test_both_languages_give_the_same_commands():
    assert commands_of("carbono.md") == commands_of("carbono.pt.md") != []


def make_clone(clone, packages):
    for name in ("conf", "envs", "jobs", "launcher", "retorta_ml", "slurm_templates"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "retorta", clone)
    with zipfile.ZipFile(clone / "envs/borrowed-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("borrowed.pth", f"{packages}\n")
        wheel.writestr("borrowed-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: borrowed\nVersion: 1\n")
        wheel.writestr("borrowed-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("borrowed-1.dist-info/RECORD", "")
    dependencies = ["python={}.{}".format(*sys.version_info), {"pip": ["./borrowed-1-py3-none-any.whl"]}]
    (clone / "envs/basetorch.yml").write_text(yaml.safe_dump({"dependencies": dependencies}))


@pytest.fixture
def folder():
    """One that the user can reach, as pytest's are private."""
    if os.geteuid() or not shutil.which("micromamba") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        missing("Playing a newcomer takes root, mount namespaces and micromamba")
    with tempfile.TemporaryDirectory(prefix="newcomer-", dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def newcomer(folder, models):
    home, packages = folder / "home", Path(sysconfig.get_path("purelib")).resolve()
    if subprocess.run([*AS_USER, "test", "-r", packages]).returncode:
        if subprocess.run(["cp", "-al", packages, folder / "packages"], capture_output=True).returncode:
            shutil.copytree(packages, folder / "packages", dirs_exist_ok=True)
        packages = folder / "packages"
    make_clone(home / "retorta", packages)
    subprocess.run(["chown", "-R", f"{USER.pw_uid}:{USER.pw_gid}", home], check=True)
    job = yaml.safe_load((ROOT / "conf/job/distill.yaml").read_text())
    repos = {job["teacher"]: models["gpt2-teacher"], job["student"]: models["gpt2"]}
    with slurm_sandbox("--conda", "--no-accounting") as slurm, serve_hub(repos) as hub:
        newcomer = Retorta(home / "retorta")
        # Without BASH_ENV, no shell of this user has `module`, and none has `conda`.
        newcomer.environment = {name: value for name, value in os.environ.items() if FOR_DOWNLOADS.match(name)}
        newcomer.environment |= {name: slurm[name] for name in ("SLURM_CONF", "MODULEPATH")} | hub.variables
        newcomer.environment |= {"HOME": str(home), "PATH": "/usr/bin:/bin", "OMP_NUM_THREADS": "1"}
        newcomer.command = AS_USER
        yield newcomer


@pytest.mark.slurm
@pytest.mark.slow
def test_from_an_empty_home_to_a_model_directly_and_through_two_hops(newcomer, folder, retorta):
    home, commands = folder / "home", commands_of("carbono.md")
    sites_own = Path(newcomer.environment["SLURM_CONF"]).parents[1] / "conda/envs/basetorch"
    newcomer.write("perguntas.csv", QUESTIONS)
    for command in (command for command in commands if "--remote" not in command):
        newcomer(*on_the_cpu(command))
    statuses = [json.loads(line) for line in newcomer("./retorta", "status", "--json").stdout.splitlines()]
    assert [status["state"] for status in statuses] == ["completed"] * 3
    assert (home / "retorta/primeiro.gguf").read_bytes().startswith(b"GGUF")
    status = statuses[0]
    assert Path(status["path"], "model/model.safetensors").owner() == USER.pw_name
    assert "up to date" in newcomer(*commands[0]).stdout
    assert not list(home.glob(".*rc")) + list(home.glob(".*profile")) + list(sites_own.glob("conda-meta/retorta*"))
    said = newcomer(*on_the_cpu(commands[2]), f"env.conda={sites_own}", "name=other", expect=2)
    assert "lacks packages" in said.stderr

    # sshd needs an account with a shell and a home, so the servers see a password file of their own.
    (folder / "passwd").write_text(f"root:x:0:0:::\nnewcomer:x:{USER.pw_uid}:{USER.pw_gid}::{home}:/bin/bash\n")
    wrapper = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/passwd && exec "$@"', folder / "passwd"]
    carbono = yaml.safe_load((ROOT / "conf/cluster/carbono.yaml").read_text())
    names = carbono["gate"], carbono["login"]
    with two_hops(
        folder / "ssh", *names, newcomer.environment, ("newcomer", USER.pw_uid), [*wrapper, *AS_USER]
    ) as hops:
        retorta.environment["PATH"] = hops.path_with_ssh()
        retorta.write("perguntas.csv", QUESTIONS)
        remote = [command for command in commands if "--remote" in command]
        for command in remote:
            retorta(*on_the_cpu(command[1:]))
        assert hops.logins("gate") == hops.logins("login") == 1
    assert "aluno" in (retorta.folder / "aluno.html").read_text()
    (trained,) = home.glob("retorta-work/*/runs/aluno/model/model.safetensors")
    assert (retorta.folder / "exports/aluno/model.safetensors").read_bytes() == trained.read_bytes()
    assert not list(home.glob("retorta-work/*/exports/*"))
