"""`retorta chat`: find what a name stands for, and hand it to the job that talks."""

import argparse
import dataclasses
import difflib
import re
import sys
from pathlib import Path

from launcher.commands.arguments import split_words
from launcher.config.compose import compose
from launcher.config.overrides import format_setting, is_override, split_override
from launcher.config.sources import chat_job
from launcher.config.units import parse_mib
from launcher.errors import JobError, MissingInput, RequestError
from launcher.node import budget
from launcher.node.libraries import set_library_defaults
from launcher.requests.hooks import Chat
from launcher.requests.job_code import BUILT_IN, JobCode
from launcher.requests.request import settle
from launcher.runs.folder import RunFolder, list_runs
from launcher.runs.status import read_statuses
from launcher.runs.sweeps import find_sweep
from launcher.slurm.tools import is_configured, on_compute_node

EXAMPLES = """\
  retorta chat aluno
  retorta chat Qwen/Qwen2.5-0.5B-Instruct generate.temperature=0.7 --system "Responda em uma frase."
  retorta chat aluno < perguntas.txt > respostas.txt
"""
_INHERITED = ("job.trust_remote_code", "data.normalize", "data.max_length")
_KEYS = ("generate.*", "seed", "device", "cpus", "mem", "job.quantize", *_INHERITED, "data.encoding", "runs_dir")
_CPUS_ON_A_LOGIN_NODE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", metavar="NAME | key=value", help="a run, a folder or a name on the hub")
    parser.add_argument("--system", metavar="TEXT", help="the system message of a chat model")
    parser.add_argument("--yes", action="store_true", help="load a large model on a login node without asking")


def main(args: argparse.Namespace) -> int:
    runs_dir, words = split_words(args.runs)
    given = [word for word in words if is_override(word) and not (runs_dir / word).is_dir()]
    if len(names := [word for word in words if word not in given]) != 1:
        raise RequestError("chat takes one run, folder or name on the hub: `retorta status` lists the runs.")
    _check_keys([split_override(word)[0] for word in given])
    run = _find_run(runs_dir, names[0])
    config = compose([f"job={chat_job()}", *(_inherited(run) if run else ()), *given]).config
    config = dataclasses.replace(config, job=config.job | {"model": str(_result_of(run)) if run else names[0]})
    module = JobCode(chat_job(), BUILT_IN).load()

    on_login_node, cpus = is_configured() and not on_compute_node(), budget.read_cpus()
    cpus = min(cpus, config.cpus or (_CPUS_ON_A_LOGIN_NODE if on_login_node else cpus))
    memory = budget.read_memory(None if config.mem == "auto" else parse_mib(config.mem) * 2**20)
    set_library_defaults()
    try:
        return int(module.chat(*settle(config, module), Chat(cpus, memory.free, on_login_node, args.yes, args.system)))
    except MissingInput as error:
        if run or "/" in names[0]:
            raise
        raise MissingInput(f"{error} Nor is it a run in {runs_dir}: if it is elsewhere, add runs_dir=FOLDER.") from None
    except JobError as error:
        print(f"retorta: {error}", file=sys.stderr)
        return 1


def _check_keys(keys: list[str]) -> None:
    for key in keys:
        if re.match(r"(cluster|env|partition|gpus)\b", key):
            raise RequestError(f"chat runs on this machine, so drop {key}=: for a compute node, use `srun --pty`.")
        if key not in _KEYS and not key.startswith("generate."):
            raise RequestError(f"{key} does not apply to a chat: it takes {', '.join(_KEYS)}.")


def _find_run(runs_dir: Path, word: str) -> RunFolder | None:
    """None for any other folder, and for what may be a name on the hub."""
    name = word.removeprefix("run:")
    try:
        path = Path(name).expanduser().resolve()
        for folder in (runs_dir / name, path, *[path.parent] * (path == RunFolder(path.parent).model_dir)):
            if (run := RunFolder(folder.resolve())).exists():
                return run
    except (OSError, RuntimeError) as error:
        raise RequestError(f"Cannot work out the path {name} ({error}): write it in full.") from None
    if sweep := find_sweep(runs_dir, name):
        raise RequestError(f"{sweep.name} is a sweep: name one of its runs, which `retorta compare {name}` ranks.")
    is_bare = "/" not in name and not path.exists()
    nearest = difflib.get_close_matches(name, [run.name for run in list_runs(runs_dir)], n=1, cutoff=0.7)
    if name != word or not name or (is_bare and nearest):
        fix = f"did you mean {nearest[0]}?" if nearest else "`retorta status` lists them."
        raise RequestError(f"There is no run {name} in {runs_dir}: {fix} A model on the hub is OWNER/NAME.")
    return None


def _result_of(run: RunFolder) -> Path:
    (status,) = read_statuses([run])
    if status.state != "completed":
        fix = "wait for it to end" if status.is_live else f"continue it with `retorta resume {run.name}`"
        raise RequestError(f"{run.name} has no model yet, as it is {status.state}: {fix}.")
    if not (result := next((path for path in (run.result(), run.model_dir) if path.is_dir()), None)):
        used = run.config().job.get("model")
        fix = f"it used {used}, so name that" if used else "name a run that has trained one"
        raise RequestError(f"{run.name} has no model/ to talk to: {fix}.")
    return result


def _inherited(run: RunFolder) -> list[str]:
    """The trust that the run was given, and how it read its prompts."""
    stored = run.stored_config()
    values = {key: stored.get(section, {}).get(name) for key in _INHERITED for section, name in [key.split(".")]}
    if context := stored.get("data", {}).get("context"):
        print(f"{run.name} learned with {', '.join(context)} before each prompt, so type that too.", file=sys.stderr)
    return [f"{key}={format_setting(value)}" for key, value in values.items() if value]
