"""The command line: parse, and hand over to the verb's module."""

import argparse
import importlib
import os
import sys
from typing import NoReturn

from launcher import __version__
from launcher.errors import RequestError, suggest

_VERBS = {
    "script": "print an sbatch script that anybody can submit",
    "plan": "show the memory that a run needs, and what each partition can do",
    "data": "show how a data file will be read",
    "status": "show the runs, or tell the story of one",
    "logs": "print a run's log",
    "cancel": "stop runs; each can be continued later",
}
_EXAMPLES = """\
examples:
  retorta job=distill                         train here, on the built-in sample
  retorta job=distill debug=true              a few steps in this process
  retorta +cluster=carbono job=finetune data.train=menu.jsonl time=2h
  retorta plan +cluster=carbono job.model=Qwen/Qwen2.5-7B
  retorta data menu.csv data.context=cardapio
  retorta script +cluster=carbono job=distill > distill.sbatch

exit status: 0 success, 1 the run failed, 2 the request is wrong
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message[0].upper()}{message[1:]}: see `{self.prog} --help`.")


def main(argv: list[str]) -> int:
    try:
        return _dispatch(argv or ["--help"])
    except RequestError as error:
        print(f"retorta: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `retorta logs NAME | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _dispatch(argv: list[str]) -> int:
    first = argv[0]
    if first in _VERBS:
        module, argv = first, argv[1:]
        parser = _Parser(prog=f"retorta {first}", description=_VERBS[first], allow_abbrev=False)
    elif "=" not in first and not first.startswith("-"):
        raise RequestError(f"{first} is neither a key=value nor a verb: {suggest(first, _VERBS)}")
    else:
        module = "launch"
        verbs = "".join(f"  {verb:<9}{summary}\n" for verb, summary in _VERBS.items())
        parser = _Parser(
            prog="retorta",
            usage="retorta [+cluster=NAME] job=NAME [key=value ...] [flags]\n       retorta VERB ...",
            description="From a data file to a trained model, here or on Slurm.",
            epilog=f"verbs:\n{verbs}\n{_EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        parser.add_argument("--version", action="version", version=f"retorta {__version__}")
    command = importlib.import_module(f"launcher.commands.{module}")
    command.add_arguments(parser)
    exit_status: int = command.main(parser.parse_intermixed_args(argv))
    return exit_status
