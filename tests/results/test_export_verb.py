import json

import pytest


def test_what_cannot_be_exported_is_refused(retorta, score):
    score("own")
    score("broken", "job.end=badly")
    score("quiet", "job.end=quietly")
    assert "saved no model/" in retorta.refuses("export", "quiet")
    assert "Name the run" in retorta.refuses("export")
    assert "resume it first" in retorta.refuses("export", "broken")
    assert "Hugging Face's format" in retorta.refuses("export", "own")
    assert "does not apply" in retorta.refuses("export", "own", "job=distill")
    assert "no Slurm" in retorta.refuses("export", "own", "+cluster=carbono")
    assert not (retorta.folder / "exports").exists()


@pytest.mark.slow
@pytest.mark.warm_workers
def test_the_best_of_several_is_exported(retorta, score, models):
    for name, loss in (("worse", 2), ("lr=a b", 1)):
        model = score(name, f"job.score={loss}") / "model"
        for file in models["gpt2"].iterdir():
            (model / file.name).write_bytes(file.read_bytes())
    done = retorta("export", "worse", "lr=a b", "--json")
    assert "lr=a b is the best of 2, with valid_loss 2" in done.stderr
    folder = retorta.folder / "exports/lr=a b"
    assert json.loads(done.stdout)["metrics"] == {"exported": str(folder)}
    assert (folder / "model.safetensors").read_bytes() == (models["gpt2"] / "model.safetensors").read_bytes()
    assert len(retorta("compare", "--json").stdout.splitlines()) == 2
