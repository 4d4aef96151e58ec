"""`env.image`, with a real Apptainer. The image holds this machine's Python, and only what a job must have."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support import ON_CARBONO, conda_programs, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

PACKAGES = ("yaml", "psutil", "pynvml")


@pytest.fixture(scope="module")
def apptainer():
    """The variables with which it runs."""
    folder = "" if shutil.which("apptainer") else f":{conda_programs('apptainer')}"
    # Root, in a container, may lack capabilities that Apptainer would pass on.
    return {"PATH": f"{os.environ['PATH']}{folder}", "APPTAINER_NO_PRIVS": "1"}


@pytest.fixture(scope="module")
def image(tmp_path_factory, apptainer):
    root = tmp_path_factory.mktemp("image") / "root"
    library, python = root / f"usr/lib/python{sysconfig.get_python_version()}", Path(sys.executable).resolve()
    unneeded = shutil.ignore_patterns("site-packages", "test", "config-*", "idlelib", "ensurepip", "*.opt-?.pyc")
    shutil.copytree(sysconfig.get_path("stdlib"), library, ignore=unneeded)
    (library / "site-packages").mkdir()
    for name in PACKAGES:
        origin = Path(importlib.util.find_spec(name).origin)
        subprocess.run(["cp", "-r", origin.parent if origin.stem == "__init__" else origin, library / "site-packages"])
    programs = {"usr/bin/python3": python, "bin/sh": Path("/bin/sh"), "usr/bin/env": Path("/usr/bin/env")}
    linked = subprocess.run(["ldd", *programs.values(), *library.rglob("*.so")], capture_output=True, text=True).stdout
    programs |= {path[1:]: Path(path) for path in re.findall(r"(/\S+) \(0x", linked)}
    for name, source in programs.items():
        # A library beside the lent Python would be hidden by the home folder that Apptainer binds.
        target = root / (f"usr/lib/{source.name}" if source.is_relative_to(sys.base_prefix) and ".so" in name else name)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
    (root / "only-in-the-image").touch()
    build = "apptainer", "build", "--mksquashfs-args=-noD -noI -noF", root.with_name("a.sif"), root
    built = subprocess.run(build, env=os.environ | apptainer, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return root.with_name("a.sif")


@pytest.fixture
def site(cluster, apptainer):
    cluster.environment |= apptainer
    return cluster


def test_ranks_on_two_nodes_run_inside_it_with_the_run_the_data_and_the_cache(site, image, tmp_path):
    # Apptainer would bind /tmp and the home by itself.
    site.environment |= {"APPTAINER_NO_MOUNT": "tmp,home,cwd", "HF_HOME": str(tmp_path / "hub, a:b")}
    site.write("hub, a:b/hub/model", "cached")
    (data := tmp_path.parent / f"{tmp_path.name}-data.txt").write_text("data")
    site.write("look.py", """
        import os, pathlib, sys
        cached = pathlib.Path(os.environ["HF_HOME"], "hub/model").read_text()
        seen = [os.path.exists("/only-in-the-image"), open(sys.argv[1]).read(), cached]
        pathlib.Path("rank" + os.environ["RANK"]).write_text(repr([*seen, os.environ["SLURMD_NODENAME"]]))
    """)  # fmt: skip
    words = "job=script", f"env.image={image}", "partition=metano", "nodes=2", f"data.train={data}", "name=a", "--wait"
    site(*ON_CARBONO, *words, "--", "python3", "look.py", "{data.train}")
    for rank in (0, 1):
        assert (tmp_path / f"runs/a/work/rank{rank}").read_text() == repr([True, "data", "cached", f"metano{rank + 1}"])


def test_a_requeue_reaches_the_job_inside_which_saves_and_goes_on(site, image):
    site.add_job()
    words = "job=count", f"env.image={image}", "job.steps=500", "job.pause=0.5", "name=a", "--json"
    job_id = json.loads(site(*ON_CARBONO, *words).stdout)["slurm_job_id"]
    wait_until(lambda: site.events("a", "step"))
    site.call("scontrol", "requeue", job_id)
    wait_until(lambda: site.events("a", "checkpoint"))
    site.hurry("a")
    assert site.wait("a")["state"] == "completed"
    assert [event["step"] for event in site.events("a", "step")] == list(range(1, 501))


def test_the_image_is_checked_before_the_queue(site, image, models):
    words = *ON_CARBONO, "job=finetune", f"job.model={models['llama']}"
    assert re.search(r"a.sif lacks packages \(torch.*build it again", site.refuses(*words, f"env.image={image}"))
    assert "check the path" in site.refuses(*words, "env.image=none.sif")
    assert "apptainer pull" in site.refuses(*words, "env.image=docker://python")
    site.write("text.sif", "no image")
    assert "does not run python3" in site.refuses(*words, "env.image=text.sif")
    if not shutil.which("apptainer"):
        site.environment["PATH"] = os.environ["PATH"]
        assert "Apptainer is not found" in site.refuses(*words, f"env.image={image}")


def test_another_image_is_another_run(site, image, tmp_path):
    site.add_job()
    shutil.copy(image, own := tmp_path / "own.sif")
    words = *ON_CARBONO, "job=count", "env.image=own.sif", "cluster.directives=[--hold]", "--json"
    first = json.loads(site(*words).stdout)
    with own.open("ab") as file:
        file.write(bytes(8))
    assert json.loads(site(*words).stdout)["name"] != first["name"]
    site.call("scontrol", "release", first["slurm_job_id"])
    assert "own.sif has changed since" in site.wait(first["name"])["cause"]
    assert "env.image" in site.refuses("resume", first["name"])
