"""`retorta completion`: the lines that teach a shell to complete, and the answers to its questions."""

import argparse
import contextlib
import dataclasses
import re
import shlex
import typing
from collections.abc import Iterator
from typing import Any

from launcher.commands.arguments import split_words
from launcher.commands.parser import VERBS, make_parser
from launcher.config.fields import flatten, rules_of, settings_in
from launcher.config.schema import Config
from launcher.config.sources import GROUP_DEFAULTS, default_job, options_of
from launcher.environments import ACTIONS
from launcher.errors import RequestError
from launcher.requests.job_code import build_settings, find_job
from launcher.runs.folder import list_runs
from launcher.runs.sweeps import list_sweeps

EXAMPLES = """\
  eval "$(retorta completion bash)"      in ~/.bashrc
  eval "$(retorta completion zsh)"       in ~/.zshrc, after compinit
"""

# Bash breaks words at = and :, and replaces only the last piece, $2, so the rest is cut from each answer.
_BASH = """\
_retorta() {
  local word
  COMPREPLY=()
  while IFS= read -r word; do
    COMPREPLY+=("$word")
    [[ $word == *= ]] && compopt -o nospace
  done < <("${1/#\\~/$HOME}" completion bash --line="${COMP_LINE:0:COMP_POINT}" --piece="$2" 2>/dev/null)
  return 0
}
complete -o default -F _retorta retorta
"""
_ZSH = """\
_retorta() {
  local -a found
  found=(${(f)"$(${(Q)~words[1]} completion zsh --line="${words[1,CURRENT-1]} $QIPREFIX$PREFIX" 2>/dev/null)"})
  if (( $#found )); then
    compadd -S '' -- ${(M)found:#*=}
    compadd -- ${found:#*=}
  else
    compset -P 1 '*='
    _files
  fi
}
compdef _retorta retorta
"""
_WITH_RUNS = (
    *("status", "logs", "cancel", "resume", "clean", "rm"),
    *("show", "compare", "report", "chat", "export", "sync"),
)
_WITH_KEYS = (None, "plan", "data", "script", "fetch", "env", "doctor", "resume", "export")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh"])
    parser.add_argument("--line", help=argparse.SUPPRESS)
    parser.add_argument("--piece", default="", help=argparse.SUPPRESS)


def main(args: argparse.Namespace) -> int:
    if args.line is None:
        print(_BASH if args.shell == "bash" else _ZSH, end="")
        return 0
    words, quote = _split(args.line)
    begun = words.pop()
    for word in complete(words[1:], begun):
        print(_for_bash(word, begun, args.piece, quote) if args.shell == "bash" else word)
    return 0


def _split(line: str) -> tuple[list[str], str]:
    """The words, of which the last is unfinished and may be empty; and the quote that is still open, if any."""
    for quote in ("", "'", '"'):
        with contextlib.suppress(ValueError):
            *words, last = shlex.split(f"{line}_{quote}")  # the _ keeps an empty last word from vanishing
            return [*words, last[:-1]], quote
    return [""], ""


def _for_bash(word: str, begun: str, piece: str, quote: str) -> str:
    """What replaces `piece`. Bash quotes nothing by itself, and a run's name may hold anything."""
    rest = word[len(begun) :]
    if not quote:
        return piece + re.sub(r"[^\w+=:,./@%-]", r"\\\g<0>", rest)
    text = re.sub("'" if quote == "'" else r'[$`"\\!]', rf"{quote}\\\g<0>{quote}", rest)
    return piece + text + quote * text.endswith(quote)  # which bash would take for the closing one


def complete(words: list[str], begun: str) -> list[str]:
    """`words` are those before the one that is begun. With no answer, the shell offers files."""
    if "--" in words:
        return []
    verb = words[0] if words and words[0] in VERBS else None
    found: list[str] = []
    with contextlib.suppress(RequestError, OSError):  # a line that is still being typed may well be wrong
        found.extend(_candidates(verb, words, begun))
    return sorted({word for word in found if word.startswith(begun) and word.isprintable()})


def _candidates(verb: str | None, words: list[str], begun: str) -> Iterator[str]:
    if not words:
        yield from VERBS
    if verb or begun.startswith("-") or (words and words[-1].startswith("-")):
        actions = [action for action in make_parser(verb).arguments if action.help != argparse.SUPPRESS]
        if taking := next((a for a in actions if words and words[-1] in a.option_strings and a.nargs != 0), None):
            yield from taking.choices or _flag_values(words[-1], words[:-1], begun)
            return
        if begun.startswith("-"):
            yield from (flag for action in actions for flag in action.option_strings)
            return
        if len(words) == 1:
            yield from (choice for action in actions if not action.option_strings for choice in action.choices or ())
    if words == ["env"] and "=" not in begun and not begun.startswith("+"):
        yield from ACTIONS
        return
    if verb in _WITH_RUNS:
        yield from _names(words)
        if begun:
            yield "runs_dir="
    # Where names are the usual thing, a hundred keys would hide them.
    if verb in _WITH_KEYS and (begun or (words and verb not in (*_WITH_RUNS, "env", "data"))):
        plus = begun[: len(begun) - len(begun.lstrip("+"))]
        groups = [word for word in words if word.lstrip("+").partition("=")[0] in GROUP_DEFAULTS and "=" in word]
        groups = [*groups, "job=export"] if verb == "export" else groups
        if plus and (
            named := [f"{plus}{group}=" for group in GROUP_DEFAULTS if group.startswith(begun.removeprefix(plus))]
        ):
            yield from named  # a plus is written for a group, and its keys would be in the way
            return
        yield from (plus + word for word in _settings(begun.removeprefix(plus), groups, words))


def _names(words: list[str], *, with_sweeps: bool = True) -> list[str]:
    runs_dir = split_words(words)[0]
    sweeps = list_sweeps(runs_dir) if with_sweeps else []
    return [*(run.name for run in list_runs(runs_dir)), *(sweep.name for sweep in sweeps)]


def _flag_values(flag: str, words: list[str], begun: str) -> Iterator[str]:
    chosen = "" if flag == "--by" else begun[: begun.rfind(",") + 1]
    for run in list_runs(split_words(words)[0]):
        if flag in ("--by", "--columns"):
            yield from (chosen + name for name in run.metrics())
        if flag in ("--over", "--columns"):
            yield from (chosen + key for key, _ in flatten(run.stored_config()) if not key.startswith("cluster."))


def _settings(begun: str, groups: list[str], words: list[str]) -> Iterator[str]:
    key, is_value, value = begun.partition("=")
    if not is_value:
        yield from (f"{group}=" for group in GROUP_DEFAULTS)
        yield from (f"{key}=" for key in _fields(groups, with_job=begun.startswith("job.")))
        return
    chosen = value[: value.rfind(",") + 1]  # a sweep's earlier values
    yield from (f"{key}={chosen}{option}" for option in _values(key, value.removeprefix(chosen), groups, words))


def _values(key: str, begun: str, groups: list[str], words: list[str]) -> Iterator[str]:
    if key in GROUP_DEFAULTS:
        yield from options_of(key)
    elif key == "after":
        yield from _names(words)
    elif key == "partition":
        yield from _composed(groups).cluster.partitions
    elif key.startswith(("job.", "data.train", "data.valid", "data.test", "data.unlabeled")) and begun.startswith("ru"):
        yield from (f"run:{name}" for name in _names(words, with_sweeps=False))
    if found := _fields(groups, with_job=key.startswith("job.")).get(key):
        owner, field = found
        hint = typing.get_type_hints(type(owner))[field.name]
        yield from ("true", "false") if bool in (hint, *typing.get_args(hint)) else rules_of(field).choices


def _fields(groups: list[str], *, with_job: bool) -> dict[str, tuple[Any, dataclasses.Field[Any]]]:
    found = list(settings_in(Config()))
    if with_job:
        job = _composed(groups).job
        found += settings_in(build_settings(find_job(job["name"]).load_for_submission(), job), "job.")
    return {key: (owner, field) for key, owner, field in found if key not in ("job", "planned")}


def _composed(groups: list[str]) -> Config:
    from launcher.config.compose import compose  # Hydra, which most completions do without

    return compose(groups, default_job=default_job()).config
