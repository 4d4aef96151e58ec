"""The members that the launcher needs of its libraries, and that these do not promise to keep."""

import inspect
import re
import tomllib

import pytest
import submitit
from hydra.conf import HydraConf
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Transformer
from hydra.plugins.config_source import ConfigSource

from launcher.config.compose import _UNUSED_GROUPS, compose
from support import ROOT


@pytest.mark.parametrize("package", ["submitit", "hydra-core", "omegaconf"])
def test_each_has_an_upper_bound(package):
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (requirement,) = (line for line in required if re.match(rf"{package}[<=>]", line))
    assert re.search("<|==", requirement)
    for file in ROOT.glob("envs/*.yml"):
        assert f"- {requirement}\n" in file.read_text(), file


def test_submitits_executor_submits_through_the_hooks_that_we_override(tmp_path):
    class Executor(submitit.SlurmExecutor):
        def _make_submission_file_text(self, command, uid):
            return "our script"

        def _make_submission_command(self, submission_file_path):
            assert submission_file_path.read_text() == "our script"
            return ["echo", "Submitted batch job 42"]

        @classmethod
        def affinity(cls):
            return 1  # with or without Slurm on this machine

    assert Executor(tmp_path)._submit_command("").job_id == "42"
    for name in ("_make_submission_file_text", "_make_submission_command"):
        ours, theirs = (inspect.signature(getattr(kind, name)) for kind in (Executor, submitit.SlurmExecutor))
        assert list(ours.parameters) == list(theirs.parameters)


def test_hydra_reads_a_files_package_header():
    assert ConfigSource._get_header_dict("# @package _global_\nseed: 1\n") == {"package": "_global_"}
    assert ConfigSource._get_header_dict("seed: 1\n") == {"package": None}


def test_hydras_grammar_gives_values_sweeps_and_globs():
    parse = OverridesParser.create().parse_override
    assert parse("key={a:[1]}").value() == {"a": [1]}
    assert [Transformer.str(value) for value in parse("key=range(2)").sweep_iterator()] == ["0", "1"]
    assert isinstance(parse("key=glob(*)").value(), Glob)


def test_hydra_has_the_groups_that_we_leave_out_and_no_others():
    loaded = {group for entry in HydraConf().defaults for group, option in entry.items() if option}
    assert loaded == set(_UNUSED_GROUPS)


def test_a_users_file_may_still_set_those_groups(retorta, monkeypatch):
    monkeypatch.chdir(retorta.folder)
    text = "defaults:\n  - override /hydra/job_logging: stdout\nseed: 7\nhydra:\n  run: {dir: elsewhere}\n"
    retorta.write("conf/experiment/mine.yaml", text)
    assert compose(["job=gpucheck", "experiment=mine"]).config.seed == 7
