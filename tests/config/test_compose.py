import dataclasses

import pytest
from hypothesis import example, given, settings, strategies as st

from launcher.config.compose import compose
from launcher.config.sources import options_of
from launcher.config.stored import dump_yaml, load_config
from launcher.errors import RequestError
from launcher.requests.request import with_job_defaults


@pytest.fixture
def in_folder(retorta, monkeypatch):
    monkeypatch.chdir(retorta.folder)
    return retorta


def config_of(*words):
    return compose(["job=distill", *words]).config


def test_the_default_is_this_machine_and_this_interpreter():
    composed = compose(["job=distill"])
    assert (composed.config.cluster.scheduler, composed.config.env.is_current) == ("local", True)
    assert not composed.cluster_was_named


@pytest.mark.parametrize("word", ["+cluster=carbono", "cluster=carbono"])
def test_carbono_has_its_partitions_and_environment(word):
    config = config_of(word)
    assert {name: p.gpu for name, p in config.cluster.partitions.items()} == {
        "metano": "A30",
        "etileno": "A40",
        "grafeno": None,
    }
    assert config.env.conda == "basetorch"


@pytest.mark.parametrize("group", ["cluster", "env", "job", "experiment"])
def test_every_shipped_file_composes(group):
    assert options_of(group)
    for option in options_of(group):
        assert with_job_defaults(config_of(f"{group}={option}")).job["name"]


def test_env_names_a_file_a_conda_environment_or_a_folder(in_folder):
    in_folder.write(".venv/pyvenv.cfg", "")
    in_folder.write("prefix/conda-meta/history", "")
    assert config_of("cluster=carbono", "env=current").env.is_current
    assert config_of("cluster=carbono", "env=mine").env.conda == "mine"
    assert config_of("cluster=carbono", "env=./prefix").env.conda == "./prefix"
    assert dataclasses.astuple(config_of("cluster=carbono", "env=.venv").env)[:2] == (None, ".venv")


def test_own_conf_adds_to_and_wins_over_the_shipped_files(in_folder):
    in_folder.write("conf/cluster/carbono.yaml", "partitions: {mine: {gpus_per_node: 8}}")
    in_folder.write("conf/job/big.yaml", "defaults: [distill, _self_]\ntemperature: 4")
    config = with_job_defaults(compose(["cluster=carbono", "job=big"]).config)
    assert list(config.cluster.partitions) == ["mine"]
    assert (config.job["name"], config.job["temperature"]) == ("distill", 4.0)
    assert config_of("env=basetorch").env.conda == "basetorch"


def test_yaml_values_mean_what_was_written(in_folder):
    in_folder.write(
        "conf/experiment/e.yaml",
        """\
        # @package _global_
        time: 12:00:00
        name: 1.10
        data: {prompt: no, response: 007}
        train: {lr: 1e-4, epochs: 010}
        runs_dir: runs-${seed}
        """,
    )
    config = config_of("experiment=e", "seed=7")
    assert (config.time, config.name, config.data.prompt, config.data.response) == (
        "12:00:00",
        "1.10",
        "no",
        "007",
    )
    assert (config.train.lr, config.train.epochs, config.runs_dir) == (1e-4, 10, "runs-7")


@settings(max_examples=25)
@given(st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]) | st.sampled_from("${}\\'\"#"), max_size=12))
@example("${seed}")
@example("\\${x}\\")
@example("ação, (1)=#2 ~/%j")
def test_text_stays_text_from_the_command_line_to_the_stored_config(text):
    config = config_of(f"name=a{text}z")
    assert config.name == f"a{text}z"
    assert load_config(dump_yaml(dataclasses.asdict(config))) == config


def test_hydras_quotes_and_lists_work():
    config = config_of("name='a, b'", "data.context=[cardápio, preço]", "data.normalize=lower", "gpus=auto")
    assert (config.name, config.data.context, config.data.normalize) == (
        "a, b",
        ["cardápio", "preço"],
        ["lower"],
    )


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("+lrr=1", "no key lrr"),
        ("lr=1", "did you mean train.lr?"),
        ("train.lrr=1", "did you mean train.lr?"),
        ("job.temprature=1", "did you mean job.temperature?"),
        ("cluster=carbon", "did you mean carbono?"),
        ("job=destil", "did you mean distill?"),
        ("train.lr=1,5e-4", "give a number"),
        ("train.lr=nan", "give a number"),
        ("train.lr=0", "more than 0"),
        ("train.epochs=1.000", "whole number"),
        ("train.optimizer=adamw8bit", "did you mean adamw_8bit?"),
        ("job.alpha=2", "at most 1"),
        ("debug=maybe", "true or false"),
        ("train=3", "is a section"),
        ("seed.x=3", "whole number"),
        ("time=24:00", "90m"),
        ("mem=32", "32G"),
        ("name=", "no value"),
        ("~seed", "key=value"),
    ],
)
def test_a_wrong_setting_is_named_with_its_fix(word, said):
    with pytest.raises(RequestError) as refusal:
        with_job_defaults(config_of(word))
    assert said in str(refusal.value)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", (1, None)),
        ("data.unlabeled=a.txt", (None, 0)),
        ("data.unlabeled=a.txt train.epochs=1 train.dropout=null", (1, None)),
    ],
)
def test_prompts_for_a_teacher_change_only_the_defaults(words, expected):
    train = compose(["job=distill", *words.split()]).config.train
    assert (train.epochs, train.dropout) == expected
