"""The sbatch scripts as text. tests/slurm runs them."""

import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings, strategies as st

from launcher.slurm.script import shell_word
from support import ROOT, missing

AWKWARD = "ação \"1\" 'b' $HOME `id` #2 %j “c”"


def shellcheck(script):
    if not (program := shutil.which("shellcheck")):
        missing("shellcheck is not installed: `sudo apt-get install shellcheck` gets it")
    result = subprocess.run([program, "-"], input=script, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("env", ["basetorch", "current", f"./{AWKWARD}", "~/venv", AWKWARD])
def test_both_scripts_are_clean_under_shellcheck(retorta, env):
    words = "+cluster=carbono", "job=gpucheck", f"env={env}", f"name={AWKWARD}", f"runs_dir={AWKWARD}"
    shellcheck(json.loads(retorta(*words, "--dry-run", "--json").stdout)["script"])
    shellcheck(retorta("script", *words).stdout)


@settings(max_examples=50)
@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from("$`\"'\\ !*~#“"), min_size=1))
def test_bash_reads_a_quoted_word_as_its_text(text):
    printed = subprocess.check_output(["bash", "-c", f"printf %s {shell_word('x' + text)}"])
    assert printed.decode() == "x" + text


def test_dry_run_shows_config_resources_and_script_and_writes_nothing(retorta):
    shown = retorta("+cluster=carbono", "job=gpucheck", "partition=etileno", "gpus=2", "time=90m", "--dry-run").stdout
    for line in (
        "seed: 0",
        "etileno on carbono",
        "--gres=gpu:2",
        "--time=01:30:00",
        "conda activate basetorch",
    ):
        assert line in shown
    assert not list(retorta.folder.iterdir())


@pytest.mark.parametrize("env", ["basetorch", "current"])
def test_a_portable_script_has_no_path_of_this_machine(retorta, env):
    retorta.write("here.jsonl", '{"text": "a"}\n{"text": "b"}\n')
    retorta.environment |= {"HF_HUB_OFFLINE": "1"}
    words = "+cluster=carbono", "job=finetune", f"env={env}", "data.train=here.jsonl", "data.test=there.jsonl"
    result = retorta("script", *words)
    assert "train: here.jsonl" in result.stdout
    assert "there.jsonl" in result.stderr
    for path in (retorta.folder, ROOT, sys.prefix):
        assert str(path) not in result.stdout


def test_a_script_refuses_to_run_outside_slurm(retorta):
    script = retorta.write("s.sbatch", retorta("script", "+cluster=carbono", "job=gpucheck", "env=current").stdout)
    retorta.environment["PATH"] = f"{sys.prefix}/bin:{retorta.environment['PATH']}"
    result = retorta.call("bash", script)
    assert (result.returncode, "give it to sbatch" in result.stderr) == (2, True)
