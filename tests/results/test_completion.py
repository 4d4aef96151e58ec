"""Tab, pressed in real shells."""

import shlex
import shutil
import sys

import pexpect
import pytest

from launcher.commands.completion import complete
from support import missing

ODD = "pão de $(ló) d'água!"
SHELLS = {"bash": ("--norc --noprofile", ""), "zsh": ("-f", "autoload -U compinit; compinit -u -D; ")}
# What is typed, with a tab at each |, and the words that the command then gets.
TYPED = {
    "compa|stu|": ["compare", "students"],
    "+cl|carb|job=disti|job.tempe|2 --dry|": ["+cluster=carbono", "job=distill", "job.temperature=2", "--dry-run"],
    "job=distill job.teacher=run:stu|job.loss=kl,rev|": [
        "job=distill",
        "job.teacher=run:students",
        "job.loss=kl,reverse_kl",
    ],
    "show pã|--js|": ["show", ODD, "--json"],
    "show 'pão d|": ["show", ODD],
    'show "pão d|': ["show", ODD],
    "show pão\\ d|": ["show", ODD],
    "job=finetune data.train=cardá|": ["job=finetune", "data.train=cardápio.csv"],
}


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes(retorta, score, shell):
    if not shutil.which(shell):
        missing(f"{shell} is not installed: on Debian, `apt-get install {shell}` gets it")
    score("students")
    score(ODD)
    retorta.write("cardápio.csv", "")
    # The real command answers the shell's questions. Any other line is written down instead of being run.
    real = shlex.join([sys.executable, "-m", "launcher"])
    script = f'#!/bin/sh\n[ "$1" = completion ] && exec {real} "$@"\nprintf "%s\\n" "$@" > got\necho recorded\n'
    retorta.write("bin/retorta", script).chmod(0o755)
    path = f"{retorta.folder}/bin:{retorta.environment['PATH']}"
    variables = retorta.environment | dict(PATH=path, HOME=str(retorta.folder), TERM="xterm", LC_ALL="C.UTF-8")
    flags, setup = SHELLS[shell]
    with pexpect.spawn(f"{shell} {flags}", cwd=retorta.folder, env=variables, timeout=60) as terminal:
        terminal.sendline(f'{setup}eval "$(retorta completion {shell})"; PS1=ready$((1+1))')
        for typed, words in TYPED.items():
            terminal.expect("ready2")
            terminal.sendline("retorta " + typed.replace("|", "\t"))
            terminal.expect("recorded")
            assert (retorta.folder / "got").read_text().splitlines() == words


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("re", ["refit.mode=", "report", "resume"]),
        ("completion ", ["bash", "zsh"]),
        ("job=finetune train.qu", ["train.quantize="]),
        ("job=finetune debug=", ["debug=false", "debug=true"]),
        ("+cluster=carbono partition=e", ["partition=etileno"]),
        ("job=s", ["job=score"]),
        ("job=score job.w", ["job.word="]),
        ("job=score --cfg ", ["job"]),
        ("job=score after=", ["after=grid"]),
        ("export grid job.precision=b", ["job.precision=bf16"]),
        ("env c", ["check", "create"]),
        ("status g", ["grid"]),
        ("compare grid --format l", ["latex"]),
        ("report grid --pl", ["--plots"]),
    ],
)
def test_what_is_offered(retorta, score, line, expected):
    retorta.write("runs/grid/sweep.json", "{}")
    offered = retorta("completion", "zsh", f"--line=retorta {line}").stdout.split()
    assert set(expected) <= set(offered)
    assert all(word.startswith(line.rpartition(" ")[2]) for word in offered)


def test_the_keys_figures_and_runs_at_hand_are_offered(retorta, judged, monkeypatch):
    judged("good")
    monkeypatch.chdir(retorta.folder)
    assert complete(["compare", "--over"], "se") == ["seed"]
    assert complete(["compare", "--columns"], "train.lr,test_ro") == ["train.lr,test_rouge_l"]
    assert complete(["report", "--plots"], "") == []
    assert complete(["chat"], "go") == ["good"]


@pytest.mark.parametrize("words", [["job=script", "--"], ["job=nothing"], ["status", "runs_dir="]])
def test_a_wrong_line_or_an_own_command_gets_no_offer(words):
    assert complete(words, "job.te") == []
