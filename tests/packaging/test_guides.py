"""The guides' own commands, on a real Slurm, with tiny models on the CPU."""

import csv
import json
import re
import shlex

import gguf
import openpyxl
import pytest

import tiny
from support import ON_CARBONO, ROOT, write_jsonl

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.warm_workers]
TINY = {
    "openai-community/gpt2": "gpt2-teacher",
    "distilbert/distilgpt2": "gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "bert",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
}
SHORT = "train.max_steps=2", "train.samples=0", "generate.max_new_tokens=4"
PAIRS = [(row["prompt"], row["response"]) for row in tiny.sample_rows()]


@pytest.fixture
def follow(cluster, models):
    def run_commands(page):
        blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
        for line in "".join(blocks).replace("\\\n", "").splitlines():
            command, _, file = line.partition(" > ")
            program, *words = shlex.split(re.sub("|".join(TINY), lambda name: str(models[TINY[name[0]]]), command))
            assert program == "retorta"
            words += ON_CARBONO[1:] if ON_CARBONO[0] in words else ()
            printed = cluster(*words, *SHORT * bool(re.search("job=(distill|finetune|dpo)", line))).stdout
            if file:
                cluster.write(file, printed)

    return run_commands


def test_from_a_spreadsheet_to_a_small_model(cluster, follow):
    for name, rows in {"perguntas": PAIRS[:24], "validacao": PAIRS[24:32], "prova": PAIRS[32:40]}.items():
        book = openpyxl.Workbook()
        for row in [("Pergunta", "Resposta"), *rows]:
            book.active.append(row)
        book.save(cluster.folder / f"{name}.xlsx")
    cluster.write("sem-resposta.txt", "".join(f"{prompt}\n" for prompt, _ in PAIRS[40:48]))
    follow("small-model.md")
    table = (cluster.folder / "tabela.tex").read_text()
    assert re.findall(r"^(\w+) & .* \$\\pm\$ ", table, re.MULTILINE) == ["teacher", "student", "baseline"]
    assert gguf.GGUFReader(cluster.folder / "aluno.gguf").fields["general.architecture"].contents() == "gpt2"


def test_documents_conversations_and_preferences_as_one_chain(cluster, follow):
    for number in range(3):
        cluster.write(f"livros/{number}.txt", " ".join(answer for _, answer in PAIRS[number::3]))
    turns = [[dict(role="user", content=q), dict(role="assistant", content=a)] for q, a in PAIRS[:24]]
    write_jsonl(cluster.folder / "conversas.jsonl", [{"messages": messages} for messages in turns])
    write_jsonl(
        cluster.folder / "pares.jsonl", [dict(prompt=q, chosen=a, rejected="Não sei.") for q, a in PAIRS[24:48]]
    )
    follow("long-documents.md")
    assert "valid_preference_accuracy" in cluster.status("final")["metrics"]
    model = cluster.folder / "runs/final/model"
    assert (model / "chat_template.jinja").read_text() == tiny.CHAT_TEMPLATE
    assert json.loads((model / "config.json").read_text())["vocab_size"] > 400


def test_a_classifier_and_its_mistakes(cluster, follow):
    rows = [(row["text"], row["label"]) for i, row in enumerate(tiny.labelled_rows()) if i % 2 or i % 8 == 0]
    for name, part in {"assuntos.csv": rows[:35], "assuntos-prova.csv": rows[35:]}.items():
        with (cluster.folder / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("texto", "classe"), *part])
    cluster.write("textos.txt", "".join(f"{prompt}\n" for prompt, _ in PAIRS[:16]))
    follow("classifier.md")
    mistakes = list(csv.DictReader((cluster.folder / "erros.csv").read_text().splitlines()))
    assert len(mistakes) == round(25 * (1 - cluster.status("assuntos")["metrics"]["test_accuracy"])) > 0
    assert all(row["reference"] != row["prediction"] for row in mistakes)


def test_an_sbatch_file(cluster, follow):
    cluster.write(
        "treino.sh", "#!/bin/bash\n#SBATCH --job-name=treino\n#SBATCH --time=10\nsrun echo feito > saida.txt\n"
    )
    follow("sbatch-files.md")
    (run,) = cluster.folder.glob("runs/treino*")
    assert cluster.wait(run.name)["state"] == "completed"
    assert (run / "work/saida.txt").read_text() == "feito\n"
