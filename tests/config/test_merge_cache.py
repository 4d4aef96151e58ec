import pytest

from launcher.config.compose import compose


@pytest.fixture
def user(retorta, monkeypatch):
    monkeypatch.chdir(retorta.folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(retorta.folder / "cache"))
    retorta.environment["XDG_CACHE_HOME"] = str(retorta.folder / "cache")
    return retorta


def kept_files(user):
    return list(user.folder.glob("cache/retorta/merged/*"))


def seed_of(*words):
    return compose(["job=distill", *words]).config.seed


def test_a_repeated_command_gives_the_same_config_without_importing_hydra(user):
    user.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    first, second = (user("+cluster=carbono", "job=distill", "experiment=gpt2", "--cfg", "job") for _ in range(2))
    assert first.stdout == second.stdout
    assert "hydra" in first.stderr
    assert "hydra" not in second.stderr


def test_an_edit_counts_at_once_even_in_a_file_that_another_one_names(user):
    user.write("conf/experiment/mine.yaml", "defaults: [base, _self_]\n")
    for seed in (1, 2):
        user.write("conf/experiment/base.yaml", f"seed: {seed}\n")
        assert [seed_of("experiment=mine") for _ in range(2)] == [seed, seed]
    assert len(kept_files(user)) == 1


def test_a_file_that_appears_or_goes_counts_at_once(user):
    user.write("conf/experiment/mine.yaml", "defaults:\n  - optional /tuning: extra\n  - _self_\n")
    plain = seed_of("experiment=mine")
    extra = user.write("conf/tuning/extra.yaml", "# @package _global_\nseed: 77\n")
    assert seed_of("experiment=mine") == 77
    extra.unlink()
    assert seed_of("experiment=mine") == plain != 77


def test_a_users_file_wins_over_the_shipped_one_that_was_kept(user):
    assert seed_of("experiment=gpt2") != 5
    user.write("conf/experiment/gpt2.yaml", "seed: 5\n")
    assert seed_of("experiment=gpt2") == 5


def test_a_defaults_list_that_reads_the_environment_is_merged_each_time(user, monkeypatch):
    user.write("conf/experiment/mine.yaml", "defaults:\n  - /tuning: ${oc.env:TUNING}\n")
    for seed in (1, 2):
        user.write(f"conf/tuning/s{seed}.yaml", f"# @package _global_\nseed: {seed}\n")
        monkeypatch.setenv("TUNING", f"s{seed}")
        assert seed_of("experiment=mine") == seed


def test_a_token_is_not_copied_to_the_cache(user):
    user.write("conf/experiment/mine.yaml", f"cluster:\n  setup: [export HF_TOKEN=hf_{'a' * 34}]\n")
    assert "access token" in user.refuses("job=distill", "experiment=mine")
    assert not kept_files(user)


@pytest.mark.parametrize("damage", ["", "[]", '{"fingerprints": 3}', '{"fingerprints": []}'])
def test_a_damaged_cache_is_replaced(user, damage):
    seed = seed_of()
    (kept,) = kept_files(user)
    whole = kept.read_text()
    kept.write_text(damage)
    assert seed_of() == seed
    assert kept.read_text() == whole


def test_a_cache_that_cannot_be_written_is_done_without(user):
    user.write("cache", "a file, where the folder would be")
    assert seed_of("seed=3") == 3
