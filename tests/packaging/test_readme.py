"""The README's own commands, on a real Slurm, with tiny models on the CPU."""

import re
import shlex
import shutil

import pytest

from support import ON_CARBONO, ROOT, write_sample_csv

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


@pytest.mark.warm_workers
def test_the_readmes_commands(cluster, models):
    write_sample_csv(cluster.folder / "perguntas.csv")
    cluster.write("conf/job/finetune.yaml", f"model: {models['gpt2']}")
    cluster.write("conf/job/distill.yaml", f"teacher: {models['gpt2-teacher']}\nstudent: {models['gpt2']}")
    (demo,) = re.findall(r"^demo:.*\n\t\S+/(.*)", (ROOT / "Makefile").read_text().replace("\\\n", ""), re.MULTILINE)
    demo += f" job.teacher={models['t5-teacher']} job.student={models['t5']} train.max_steps=2"
    shutil.copytree(ROOT / "examples/demo", cluster.folder / "examples/demo")
    (block,) = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    for line in [demo, *block.splitlines()]:
        program, *words = shlex.split(line.replace("python -m launcher", "retorta"), comments=True)
        assert program == "retorta"
        if ON_CARBONO[0] in words:
            words += ON_CARBONO[1:]
        elif words[0].startswith("job="):
            words += ["cluster=local", "cpus=1"]  # the test is on a login node, and a laptop is not
        cluster(*words)
    assert [row.split()[1] for row in cluster("status").stdout.splitlines()[1:]] == ["completed"] * 3
    assert len(list(cluster.folder.glob("distill-*.html"))) == 1
