"""`retorta chat`. Only one test starts the command afresh, as importing torch is most of its time."""

import io
import json
import os
import shutil
import sys

import pexpect
import pytest
import torch
import transformers
from hypothesis import given, strategies as st

import tiny
from launcher import cli
from launcher.commands import chat as verb
from retorta_ml.generation.answering import Answerer
from retorta_ml.generation.conversation import spell
from support import ROOT, python_path

SHORT = ("device=cpu", "generate.max_new_tokens=6")
TOKENIZER = tiny.make_tokenizer()


class Input(io.TextIOWrapper):
    is_terminal = False

    def isatty(self):
        return self.is_terminal


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    """Run the verb in this process. Return its status, its output and its remarks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(verb, "is_configured", lambda: False)
    threads = torch.get_num_threads()

    def run(*words, typed=b"", is_terminal=False):
        monkeypatch.setattr(sys, "stdin", stdin := Input(io.BufferedReader(io.BytesIO(typed)), encoding="utf-8"))
        stdin.is_terminal = is_terminal
        monkeypatch.setattr(sys.stdout, "isatty", stdin.isatty)
        capsys.readouterr()
        return cli.main(["chat", *map(str, words)]), *capsys.readouterr()

    yield run
    torch.set_num_threads(threads)


@pytest.fixture
def prompts(monkeypatch):
    """The texts that the model is given."""
    given, stream = [], Answerer.stream

    def noting(answerer, prompt):
        given.append(answerer.model.tokenizer.decode(prompt.tokens))
        return stream(answerer, prompt)

    monkeypatch.setattr(Answerer, "stream", noting)
    return given


def resized(source, folder, **changes):
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))
    return folder


@given(st.text(st.sampled_from("aã 😀語\n"), max_size=12), st.integers(0, 40))
def test_no_piece_is_half_of_a_character(text, kept):
    tokens = TOKENIZER.encode(text)
    assert "".join(spell(tokens, TOKENIZER.decode)) == text.strip()
    assert text.strip().startswith("".join(spell(tokens[:kept], TOKENIZER.decode)))


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_each_piped_line_gets_the_answer_of_transformers(chat, models, kind):
    lines = ["O que é um nó?", "", "Tem pão?"]
    status, out, _ = chat(models[kind], *SHORT, typed="\r\n".join(lines).encode("utf-16"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(models[kind])
    classes = {"llama": transformers.AutoModelForCausalLM, "t5": transformers.AutoModelForSeq2SeqLM}
    model, expected = classes[kind].from_pretrained(models[kind]), []
    for line in filter(None, lines):
        text = f"<start>user\n{line}<end>\n<start>assistant\n" if kind == "llama" else line
        inputs = tokenizer(text, return_tensors="pt").input_ids
        written = model.generate(inputs, max_new_tokens=6, do_sample=False)[0, inputs.shape[1] * (kind == "llama") :]
        expected.append(tokenizer.decode(written, skip_special_tokens=True))

    def printable(text):
        return "".join(filter(str.isalnum, text))

    assert (status, list(map(printable, out.split("\n")))) == (
        0,
        [printable(expected[0]), "", printable(expected[1]), ""],
    )


def test_an_answer_is_one_harmless_line_and_a_long_prompt_keeps_its_place(chat, models, monkeypatch):
    written = TOKENIZER.encode("\nSim,\r\n\n\x1b[2Jnão\u2028 é")[:-1]
    monkeypatch.setattr(Answerer, "stream", lambda *_: iter(written))
    status, out, err = chat(models["gpt2"], "device=cpu", typed=b"a\n" + b"z " * 2000 + b"\nb")
    assert (status, out.split("\n")[1], out.count("\n"), "line 2: it has " in err) == (1, "", 3, True)
    assert out.startswith("Sim, \ufffd[2Jnão")


def test_a_classifier_answers_with_the_class(chat, models):
    found = transformers.pipeline("text-classification", str(models["bert-teacher"]))("Tem pão?")[0]
    assert chat(models["bert-teacher"], "device=cpu", typed="Tem pão?\n".encode())[:2] == (0, found["label"] + "\n")
    shown = chat(models["bert-teacher"], "device=cpu", typed="Tem pão?\n".encode(), is_terminal=True)[1]
    assert f"{found['label']} ({found['score']:.0%})" in shown


def test_a_conversation_is_kept_as_far_as_it_fits(chat, models, tmp_path, prompts, monkeypatch):
    small = resized(models["llama"], tmp_path / "small", max_position_embeddings=80)
    monkeypatch.setattr("retorta_ml.generation.conversation.Conversation._decode", lambda _, tokens: "ok")
    typed = b"one\ntwo\nthree\nfour\nfive\n/clear\nsix\n"
    status, _, err = chat(small, *SHORT, "--system", "Hi", typed=typed, is_terminal=True)
    assert (status, "were forgotten" in err) == (0, True)
    assert all(prompt.startswith("<start>system\nHi<end>\n<start>user\n") for prompt in prompts)
    assert "one<end>\n<start>assistant\nok<end>\n<start>user\ntwo" in prompts[1]
    assert ("one" in prompts[4], "four" in prompts[4], "five" in prompts[5]) == (False, True, False)


def test_a_run_is_asked_as_it_was_trained(chat, models, prompts):
    words = ["job=finetune", f"job.model={models['gpt2']}", "debug=true", "name=a", "data.normalize=[lower]"]
    assert cli.main([*words, "device=cpu", "cluster=local", "train.lora_rank=2", "refit.mode=never"]) == 0
    assert chat("a", *SHORT, typed="Tem PA\u0303O? \n".encode())[0] == 0
    assert prompts == ["tem pão?\n"]


def test_a_login_node_tells_the_cost_and_asks(chat, models, tmp_path, monkeypatch):
    monkeypatch.setattr(verb, "is_configured", lambda: True)
    monkeypatch.setattr(verb.budget, "read_cpus", lambda: 64)
    assert "login node" not in chat(models["gpt2"])[2]
    assert torch.get_num_threads() == 2
    monkeypatch.setattr("retorta_ml.stages.chat.cost._LARGE_BYTES", 1000)
    status, out, err = chat(models["gpt2"], typed=b"\n", is_terminal=True)
    assert (status, out, "Loading" in err) == (1, "", False)
    assert all(part in err for part in ("of memory and 2 core(s)", "an estimated", "srun --pty", "[y/N]"))
    assert chat(models["gpt2"], typed=b"y\n", is_terminal=True)[0] == 0
    for words, is_terminal in ((["--yes"], True), ([], False)):
        status, _, err = chat(models["gpt2"], *words, is_terminal=is_terminal)
        assert (status, "login node" in err, "[y/N]" in err) == (0, True, False)


def test_what_cannot_work_is_refused(chat, models, tmp_path, monkeypatch, retorta):
    retorta.add_job()
    retorta("job=count", "name=counted", "device=cpu")
    retorta("job=script", "name=failed", "device=cpu", "--", "false", expect=1)
    huge = resized(models["llama"], tmp_path / "huge", hidden_size=4096, intermediate_size=14336, num_hidden_layers=32)
    refusals = {
        "has no model/": ["counted"],
        "as it is failed: continue it": ["failed"],
        "did you mean counted?": ["count"],
        "takes one run": [],
        "drop --remote": ["counted", "--remote", "+cluster=carbono"],
        "srun --pty": ["counted", "+cluster=carbono"],
        "train.lr does not apply": [models["gpt2"], "train.lr=1"],
        "drop --system": [models["gpt2"], "--system", "Hi"],
        "no classes yet": [models["bert"]],
        "needs about 11": [huge, "device=cpu", "mem=4G"],
    }
    for message, words in refusals.items():
        status, out, err = chat(*words)
        assert (status, out, err.count("\n"), message in err) == (2, "", 1, True), err
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "has no torch: activate" in chat(models["gpt2"])[2]


def test_a_real_terminal_edits_stops_and_leaves(models, tmp_path):
    endless = resized(models["llama"], tmp_path / "endless", max_position_embeddings=10**6)
    suppressed = sorted(set(range(400)) - set(TOKENIZER.encode("a")))  # so it never ends
    (endless / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    words = ["-m", "launcher", "chat", str(endless), "device=cpu", "generate.max_new_tokens=100000"]
    variables = os.environ | {"PYTHONPATH": python_path(ROOT), "TERM": "xterm"}
    child = pexpect.spawn(sys.executable, words, cwd=tmp_path, env=variables, encoding="utf-8", timeout=300)
    try:
        child.expect("> ")
        child.sendline("Olá")
        child.expect("aaaaa")
        child.sendintr()
        child.expect("> ")
        child.send("\x1b[A")
        child.expect("Olá")
        child.send("\x15")
        child.sendeof()
        child.expect(pexpect.EOF)
        assert (child.wait(), "Traceback" in child.before) == (0, False)
    finally:
        child.close(force=True)
