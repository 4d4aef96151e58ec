import json

import pytest

import tiny
from launcher.api import Config, Data, RequestError
from retorta_ml.data.splits import survey
from retorta_ml.data.token_cache import tokenize
from retorta_ml.data.tokenizing import Encoder
from support import write_jsonl

ROWS = [{"prompt": f"Quanto é {n}?", "response": "É muito." * (n % 7 + 1)} for n in range(1200)]


@pytest.fixture
def file(tmp_path):
    return write_jsonl(tmp_path / "d.jsonl", ROWS)


def splits_of(file, seed=0, **data):
    return survey(Config(data=Data(train=str(file), **data), seed=seed), sample_size=50)


def prompts(examples):
    return [example.prompt for example in examples]


def test_a_seeded_share_is_held_out_of_training_and_of_the_sample(file):
    splits = splits_of(file)
    assert (len(prompts(splits.valid)), splits.train_count, splits.warnings) == (120, 1080, [])
    assert sorted(prompts(splits.train) + prompts(splits.valid)) == sorted(row["prompt"] for row in ROWS)
    assert set(prompts(splits.sample)) < set(prompts(splits.train))
    assert prompts(splits_of(file).valid) == prompts(splits.valid) != prompts(splits_of(file, seed=1).valid)


def test_held_out_examples_that_are_also_trained_on_are_warned_of(file, tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", [*ROWS[:3], {"prompt": "novo", "response": "sim"}])
    assert [warning[:30] for warning in splits_of(file, valid=str(held)).warnings] == ["3 of the 4 valid examples are "]


def test_the_cache_holds_what_the_encoder_gives_and_counts_what_it_cuts(file, tmp_path):
    split, encoder = splits_of(file).train, Encoder(tiny.make_tokenizer(), "causal", 11)
    tokens, direct = tokenize(split, encoder, tmp_path), encoder.encode(list(split))
    kept = [example for example in direct if example.target_count]
    assert tokens.dropped == [index for index, example in enumerate(direct) if not example.target_count]
    assert 0 < tokens.counts.dropped == 1080 - len(tokens) < 1080
    assert (tokens.counts.truncated, tokens.counts.longest) == (sum(example.truncated for example in kept), 10)
    assert tokens.counts.target_tokens == sum(example.target_count for example in kept)
    for index, example in enumerate(kept):
        assert (tokens[index].inputs.tolist(), tokens[index].targets.tolist()) == (
            example.inputs.tolist(),
            example.targets.tolist(),
        )


def test_the_cache_is_keyed_by_content_tokenizer_and_settings(file, tmp_path, monkeypatch):
    def key(file=file, size=400, max_length=64, **settings):
        encoder = Encoder(tiny.make_tokenizer(size=size), "causal", max_length)
        return tokenize(splits_of(file, **settings).train, encoder, tmp_path).key

    edited, copy = write_jsonl(tmp_path / "e.jsonl", ROWS[1:]), write_jsonl(tmp_path / "c.jsonl", ROWS)
    keys = [key(), key(edited), key(size=390), key(max_length=63), key(seed=1), key(normalize=["lower"])]
    keys += [key(encoding="utf-8"), key(encoding="mac-roman")]
    assert len(set(keys)) == len(keys)
    monkeypatch.setattr(Encoder, "encode", lambda *_: pytest.fail("tokenised twice"))
    assert key(copy) == keys[0]


def test_a_file_that_changes_after_it_was_hashed_never_enters_the_cache(file, tmp_path):
    split = splits_of(file).train
    write_jsonl(file, ROWS[1:])
    with pytest.raises(RequestError, match="changed"):
        tokenize(split, Encoder(tiny.make_tokenizer(), "causal", 64), tmp_path)
    assert not list(tmp_path.glob("tokens/*"))


def test_the_data_verb_shows_columns_counts_lengths_and_the_trained_part(retorta, models):
    rows = ["Pergunta;Resposta;Menu", *(f"Quanto custa {n}?;R$ 1,50;[red]café" for n in range(30)), "Sem resposta?;;x"]
    (retorta.folder / "cardápio.csv").write_bytes("\r\n".join(rows).encode("cp1252"))
    shown = retorta("data", "cardápio.csv", "data.context=menu", f"job.model={models['gpt2']}").stdout
    for part in (
        "response=Resposta",
        "encoding cp1252",
        "train: 27 examples",
        "no response: 1, first at cardápio.csv:32",
        "█",
        "0 truncated",
    ):
        assert part in shown
    assert "[red]café\n\nQuanto custa" in shown
    assert "?\n⟦R$ 1,50<end>⟧" in shown
    result = retorta("data", "data.train=cardápio.csv", "data.encoding=latin-1", "--json")
    assert "encoding latin-1" in result.stderr
    printed = result.stdout.splitlines()
    assert (len(printed), json.loads(printed[0])) == (30, {"prompt": "Quanto custa 0?", "response": "R$ 1,50"})


def test_submission_reports_rows_without_an_answer(retorta, models):
    data = write_jsonl(retorta.folder / "d.jsonl", [*ROWS[:5], {"prompt": "só", "response": ""}])
    shown = retorta("job=finetune", f"job.model={models['gpt2']}", f"data.train={data}", "--dry-run").stdout
    assert "no response: 1, first at d.jsonl:6" in shown
