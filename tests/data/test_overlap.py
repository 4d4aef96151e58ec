from hypothesis import given, strategies as st

from launcher.api import Config, Data
from retorta_ml.data.examples import Example
from retorta_ml.data.overlap import count_seen_in_training
from retorta_ml.data.splits import survey, training_examples

LETTERS = st.lists(st.sampled_from("abcdefgh"), max_size=12)


def chat(*texts):
    return Example(messages=[{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)])


@given(LETTERS, LETTERS)
def test_the_count_is_that_of_a_set(held_out, trained):
    count = count_seen_in_training(map(Example, held_out), (Example(prompt, "x") for prompt in trained))
    assert count == sum(prompt in trained for prompt in held_out)


def test_a_question_is_all_that_comes_before_the_answer():
    trained = [Example("menu\n\nTem pão?", "sim"), chat("Oi", "Olá", "ok", "Até"), Example(text="spam", label="1")]
    seen = [Example("Menu\n\ntem pão? ", "não"), chat("menu\n\nTem pão?"), Example("Oi"), chat("Oi", "Olá", "ok", "?")]
    unseen = [Example("outro\n\nTem pão?", "sim"), Example("ok"), chat("Tchau", "Olá", "ok", "Até"), Example("sim")]
    assert count_seen_in_training([*seen, Example("spam")], trained) == 5
    assert count_seen_in_training(unseen, trained) == 0


def test_a_survey_counts_against_what_is_trained_and_not_what_is_held_out(save, read):
    train = save("a.jsonl", [{"prompt": f"p{row % 30}", "response": f"r{row}"} for row in range(40)])
    test = save("b.jsonl", [{"prompt": f"p{row}", "response": "other"} for row in range(35)])
    data = Data(train=str(train), test=str(test), valid_share=0.5)
    splits = survey(Config(data=data, seed=3), sample_size=5)
    prompts = {example.prompt for example in splits.train}
    expected = {name: sum(e.prompt in prompts for e in getattr(splits, name)) for name in ("valid", "test")}
    assert splits.seen_in_training == expected
    assert 0 < expected["valid"] < 20
    assert len(splits.warnings) == 2
    assert list(training_examples(read(train), data, seed=3)) == list(splits.train)
