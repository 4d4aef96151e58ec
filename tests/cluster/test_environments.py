"""`env` with a real micromamba, in a home of its own. test_carbono_page.py does the same with conda."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support import ROOT, Retorta, missing, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def user(tmp_path):
    if not (micromamba := shutil.which("micromamba")):
        missing("micromamba is not installed")
    home = tmp_path / "minha casa"
    (home / "bin").mkdir(parents=True)
    (home / "bin/micromamba").symlink_to(micromamba)
    variables = {"HOME": str(home), "PATH": f"{home}/bin:/usr/bin:/bin", "MAMBA_ROOT_PREFIX": str(home / "mamba")}
    # One package cache for all these tests, as filling it is what takes the time.
    user = Retorta(tmp_path, variables | {"CONDA_PKGS_DIRS": str(tmp_path.parent / "conda-packages")})
    for name in ("CONDA_EXE", "CONDA_PREFIX", "CONDA_SHLVL", "MAMBA_EXE"):
        user.environment.pop(name, None)
    user.envs = home / "mamba/envs"
    user.write("envs/small.yml", "channels: [conda-forge]\ndependencies:\n  - tzdata  # a comment\n")
    return user


def state_of(user, name):
    return next(line for line in user("env", "list").stdout.splitlines() if line.startswith(name))


def test_an_environment_follows_its_file(user):
    assert "not created" in state_of(user, "small")
    assert "retorta env small" in user.refuses("env", "check", "small")
    user("env", "small")
    assert (user.envs / "small/share/zoneinfo").is_dir()
    assert "up to date" in user("env", "small").stdout
    user.write("envs/small.yml", "dependencies: [tzdata, ca-certificates]\n")
    assert "older than its file" in state_of(user, "small")
    user("env", "update", "small")
    assert (user.envs / "small/ssl/cacert.pem").is_file()
    assert "ready" in state_of(user, "small")
    assert not (user.folder / "minha casa/.bashrc").exists()


def test_an_environment_of_the_users_is_changed_only_when_asked(user):
    theirs = user.envs / "small"
    create = "micromamba", "create", "-qy", "-n", "small", "--override-channels", "-c", "conda-forge", "ca-certificates"
    assert user.call(*create).returncode == 0
    before = {path: path.lstat().st_mtime_ns for path in theirs.rglob("*")}
    assert "--in-place" in user("env", "small", f"env.conda={theirs}", expect=2).stderr
    assert "retorta-small" in user("env", "small").stdout
    assert {path: path.lstat().st_mtime_ns for path in theirs.rglob("*")} == before
    shutil.rmtree(user.envs / "retorta-small")
    user("env", "small", "--in-place")
    assert (theirs / "share/zoneinfo").is_dir()
    user.write("envs/small.yml", "dependencies: [tzdata, zlib]\n")
    assert "stays as it is" in user("env", "small").stdout


def test_an_interrupted_build_is_not_taken_for_finished(user):
    os.mkfifo(user.folder / "envs/slow.txt")  # pip waits for ever to read it
    text = "dependencies:\n  - python={}.{}\n  - pip:\n      - -r slow.txt\n".format(*sys.version_info)
    user.write("envs/small.yml", text)
    build = user.start("env", "small", stdout=subprocess.DEVNULL)
    wait_until((user.envs / "small/bin/pip").exists, 600)
    assert "right now" in user("env", "small", expect=2).stderr
    os.killpg(build.pid, signal.SIGKILL)
    build.wait()
    assert "unfinished" in state_of(user, "small")
    assert "is not finished" in user.refuses("env", "check", "small")

    (user.folder / "envs/slow.txt").unlink()
    user.write("envs/slow.txt", "pyyaml\n")
    assert "starts again" in user("env", "small").stdout
    checked = user("env", "check", "small", expect=2)
    assert str(user.envs / "small") in checked.stdout
    assert "lacks packages (psutil," in checked.stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("channels: [pytorch]\ndependencies: [tzdata]", "only conda-forge"),
        ("dependencies: ['pytorch::pytorch']", "not a package of conda-forge"),
        ("name: small", "lists no packages"),
    ],
)
def test_a_wrong_file_builds_nothing(user, text, said):
    user.write("envs/small.yml", text)
    assert said in user.refuses("env", "small")
    assert not user.envs.exists()


@pytest.mark.slurm
def test_the_bootstrap_names_the_nearest_module(user, sandbox):
    for folder in ("conf", "envs", "slurm_templates", "launcher/environments"):
        shutil.copytree(ROOT / folder, user.folder / "clone" / folder)
    bootstrap = shutil.copy(ROOT / "retorta", user.folder / "clone")
    user.environment |= {"MODULEPATH": sandbox["MODULEPATH"], "XDG_STATE_HOME": str(user.folder / "state")}
    assert "env +cluster=NAME` first" in user.call(bootstrap, "status").stderr
    user.write("conf/cluster/old.yaml", "modules:\n  - miniconda3/4.9-abc\n")
    user.write("conf/cluster/mine.yaml", "defaults: [old, _self_]\n")
    result = user.call(bootstrap, "env", "+cluster=mine")
    assert (result.returncode, "miniconda3/22.11.1-gcc-12.2.0-qnqpe5k" in result.stderr) == (2, True)


def test_an_environment_from_before_an_upgrade_says_what_it_lacks_and_can_still_be_mended(user):
    remembered = user.folder / "state/retorta/environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", user.folder / "old"], check=True)
    remembered.parent.mkdir(parents=True)
    remembered.symlink_to(user.folder / "old")
    (site,) = remembered.glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith("chardet"):
            (site / package.name).symlink_to(package)
    user.environment["XDG_STATE_HOME"] = str(user.folder / "state")
    refused = user.call(ROOT / "retorta", "job=gpucheck")
    assert (refused.returncode, "lacks the package chardet: run `./retorta env" in refused.stderr) == (2, True)
    assert "is ready" in user.call(ROOT / "retorta", "env", "small").stdout
