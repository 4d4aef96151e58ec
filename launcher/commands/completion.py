"""`retorta completion`: the lines that teach a shell to complete, and the answers to its questions."""

import argparse
import contextlib
import re
import shlex

from launcher.completion import complete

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
