"""The verbs, and the parser of each, which its module fills."""

import argparse
import importlib
from typing import Any, NoReturn

from launcher import __version__
from launcher.errors import RequestError, suggest

VERBS = {
    "status": "show the runs, or tell the story of one",
    "logs": "print a run's log",
    "cancel": "stop runs or sweeps; each can be continued later",
    "resume": "continue a stopped run, or what failed of a sweep",
    "show": "show a run's config, versions, inputs and use of resources",
    "compare": "rank runs by their held-out figures",
    "report": "write a run or a sweep as one HTML file",
    "chat": "talk to a model, or have it answer line by line",
    "export": "write a model as a Hugging Face folder, or as a GGUF file for llama.cpp",
    "sync": "send settings, curves and results to MLflow or Weights & Biases",
    "clean": "free checkpoints and caches",
    "rm": "delete runs and sweeps that nothing needs",
    "plan": "show the memory that a run needs, and what each partition can do",
    "data": "show how a data file will be read",
    "script": "print an sbatch script that anybody can submit",
    "fetch": "download a run's models and data, for nodes without a network",
    "env": "create, update, list and check conda environments",
    "doctor": "check a cluster, from its login node to its GPUs",
    "init": "describe this cluster in conf/cluster/NAME.yaml",
    "completion": "print the shell completion for bash or zsh",
}
_EXAMPLES = """\
examples:
  retorta job=distill                         train here, on the built-in sample
  retorta job=distill debug=true              a few steps in this process
  retorta +cluster=carbono job=finetune data.train=menu.jsonl time=2h
  retorta +cluster=carbono job=finetune -m train.lr=1e-4,3e-4
  retorta +cluster=carbono job=script -- python train.py --lr 1e-4
  retorta plan +cluster=carbono job.model=Qwen/Qwen2.5-7B
  retorta data menu.csv data.context=cardapio
  retorta script +cluster=carbono job=distill > distill.sbatch

exit status: 0 success, 1 the run failed, 2 the request is wrong
"""


class Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        self.arguments: list[argparse.Action] = []
        super().__init__("retorta", formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        """argparse keeps its own list private, and completion needs one."""
        self.arguments.append(argument := super().add_argument(*names, **options))
        return argument

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message[0].upper()}{message[1:]}: see `{self.prog} --help`.")


def split_verb(words: list[str]) -> tuple[str | None, list[str]]:
    """A submission has none."""
    if words and words[0] in VERBS:
        return words[0], words[1:]
    if words and "=" not in words[0] and not words[0].startswith("-"):
        raise RequestError(f"{words[0]} is neither a key=value nor a verb: {suggest(words[0], VERBS)}")
    return None, words


def make_parser(verb: str | None) -> Parser:
    """Without a verb, the parser of a submission."""
    command, parser = importlib.import_module(f"launcher.commands.{verb or 'launch'}"), Parser()
    if verb:
        examples = getattr(command, "EXAMPLES", "")
        parser.prog, parser.description = f"retorta {verb}", VERBS[verb]
        parser.epilog = examples and f"examples:\n{examples}"
    else:
        verbs = "".join(f"  {verb:<12}{summary}\n" for verb, summary in VERBS.items())
        parser.usage = "retorta [+cluster=NAME] job=NAME [key=value ...] [flags]\n       retorta VERB ..."
        parser.description = "From a data file to a trained model, here or on Slurm."
        parser.epilog = f"verbs:\n{verbs}\n{_EXAMPLES}"
        parser.add_argument("--version", action="version", version=f"retorta {__version__}")
    command.add_arguments(parser)
    parser.set_defaults(main=command.main)
    parser.add_argument("--remote", action="store_true", help="do this on the cluster of +cluster=NAME, over ssh")
    return parser
