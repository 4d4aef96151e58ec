"""Retorta installed outside the checkout, used from a folder that has its own conf/ and jobs/."""

import shutil
import subprocess
import sys
import tomllib
import venv

import pytest
import yaml

from support import ROOT, python_path


def copy_of_the_checkout(folder):
    ignored = shutil.ignore_patterns("__pycache__")
    for name in ("launcher", "retorta_ml", "jobs", "conf", "envs", "slurm_templates"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def from_wheel(source):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source, check=True)
    return next(source.glob("dist/*.whl"))


def from_git(source):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "Test")):
        subprocess.run(["git", *words], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize(("origin", "trainer"), [(from_wheel, "script"), (from_git, "module")])
def test_both_commands_run_jobs_and_one_the_main_job(origin, trainer, tmp_path_factory, retorta, models):
    source, environment = copy_of_the_checkout(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("venv")
    venv.create(environment)
    # The dependencies are borrowed. A path in a .pth file does not bring its own .pth files, nor so the checkout.
    (site,) = environment.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    python = environment / "bin/python"
    install = "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--ignore-installed"
    retorta.environment["PYTHONPATH"] = python_path()
    subprocess.run([python, *install, origin(source)], check=True, env=retorta.environment)
    shutil.rmtree(source)
    assert retorta.call(python, "-c", "import launcher; print(launcher.__file__)").stdout.startswith(str(site))

    retorta.add_job()
    for shadow in ("jobs/__init__.py", "jobs/training.py"):
        retorta.write(shadow, "MINE = True\n")
    retorta.write("conf/job/distill.yaml", f"teacher: {models['gpt2-teacher']}\nstudent: {models['gpt2']}\n")
    commands = {"script": [environment / "bin/retorta"], "module": [python, "-m", "launcher"]}
    retorta.command = commands[trainer]
    retorta(
        "job=distill", "train.max_steps=2", "train.samples=0", "eval.examples=0", "device=cpu", "cpus=1", "name=main"
    )
    assert (retorta.folder / "runs/main/model/model.safetensors").exists()
    for seed, retorta.command in enumerate(commands.values()):
        assert "counted 2" in retorta("job=count", "device=cpu", f"seed={seed}").stdout
        assert "conda activate basetorch" in retorta("script", "+cluster=carbono", "job=gpucheck").stdout


@pytest.mark.parametrize(
    ("name", "torch"), [("basetorch", {"torch==2.10.*"}), ("torch-cuda13", {"torch==2.13.*"}), ("torch-cpu", set())]
)
def test_each_environment_has_every_dependency(name, torch):
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = yaml.safe_load((ROOT / f"envs/{name}.yml").read_text())["dependencies"][-1]["pip"]
    (any_torch,) = (name for name in required if name.startswith("torch>="))
    assert set(required) ^ set(listed) == {any_torch, *torch}
