"""The command as a user types it, on public models."""

import csv
import itertools
import json

import pytest
import transformers

pytestmark = [pytest.mark.hub, pytest.mark.slow]

DISHES = ["pão", "café", "feijão", "pudim", "açaí", "limão", "sopa", "suco", "bolo", "arroz"]
OPENINGS = ["Tem {}?", "Há {} hoje?", "Vocês têm {}?", "Servem {}?", "Quero {}.", "E {}, tem?", "Sai {} agora?"]


def menu_rows():
    """Model-written questions, half of them about a dish that is not on the menu."""
    for (served, other), opening in itertools.product(itertools.permutations(DISHES, 2), OPENINGS):
        menu = json.dumps({served: "R$ 1,50"}, ensure_ascii=False)
        if (len(opening) + len(other)) % 2:
            yield opening.format(served), "Sim, custa R$ 1,50.", menu
        else:
            yield opening.format(other), "Hoje não, peça informações.", menu


def test_t5_learns_portuguese_answers_from_a_brazilian_excels_csv(retorta):
    with (retorta.folder / "cardápio.csv").open("w", encoding="cp1252", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [("Pergunta", "Resposta", "Cardápio"), *itertools.islice(menu_rows(), 582)]
        )
    words = "job=finetune", "job.model=google-t5/t5-small", "data.train=cardápio.csv", "data.context=Cardápio"
    status = json.loads(retorta(*words, "cpus=1", "--json").stdout)
    assert status["metrics"]["valid_loss"] < status["metrics"]["valid_loss_before"] / 4

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(f"{status['path']}/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{status['path']}/model")
    asked = tokenizer('{"bolo": "R$ 1,50"}\n\nTem sopa?', return_tensors="pt")
    written = model.generate(**asked, max_new_tokens=24, num_beams=4, num_return_sequences=4)
    assert "Hoje não, peça informações." in tokenizer.batch_decode(written, skip_special_tokens=True)
