"""`retorta export`: choose a result, and run the job that exports it."""

import argparse
import re
from pathlib import Path

from launcher.commands.arguments import add_ranking_argument, sound_runs, split_names_from_settings
from launcher.commands.launch import launch
from launcher.commands.output import conclude_run, messages_aside
from launcher.config.compose import compose
from launcher.config.overrides import format_setting
from launcher.errors import RequestError
from launcher.results.comparison import compare
from launcher.results.history import History, read_histories
from launcher.runs.sweeps import find_runs

EXAMPLES = """\
  retorta export teacher                        to exports/teacher, on this machine
  retorta export students --to best             the best run of a sweep
  retorta export students +cluster=carbono      as a job
  retorta export teacher job.precision=bf16     at half the size
  retorta export student --format gguf          to exports/student.gguf, for llama.cpp and Ollama
  retorta export student --to s.gguf job.quantize=q8_0
"""
_LONGEST_NAME = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="*", metavar="NAME | key=value", help="a run, or several or a sweep to take the best of"
    )
    parser.add_argument(
        "--to", metavar="PATH", help="a new or empty folder, or a new .gguf file; by default in exports/"
    )
    parser.add_argument("--format", choices=["hf", "gguf"], help="a Hugging Face folder (the default), or a GGUF file")
    add_ranking_argument(parser)
    parser.add_argument("--wait", action="store_true", help="follow a submitted export and exit with its result")
    parser.add_argument("--json", action="store_true", help="print the job's status as JSON, and the rest to stderr")


def main(args: argparse.Namespace) -> int:
    runs_dir, names, settings = split_names_from_settings(args.runs, "export")
    if own := next((word for word in settings if re.match(r"\+*(job|job\.name|job\.model|experiment)=", word)), None):
        raise RequestError(f"{own} does not apply to an export, which takes a run's name: drop it.")
    histories = read_histories(sound_runs([run for name in names for run in find_runs(runs_dir, name, whole=True)]))
    with messages_aside(as_json=args.json):
        source = histories[0] if len(histories) == 1 else _best_of(histories, args.by)
        if source.status.has_stopped:
            raise RequestError(f"{source.name} has no result, as it is {source.status.state}: resume it first.")
        if source.status.state == "completed" and not source.run.model_dir.is_dir():
            raise RequestError(f"{source.name} saved no model/, so there is nothing to export: name another run.")
        is_gguf = wants_gguf(args)
        target = place_of(args, source.name + ".gguf" * is_gguf)
        request = ["job=export", f"job.model=run:{source.run.path}", f"job.to={target}", f"runs_dir={runs_dir}"]
        request += [f"name=export-{source.name[:_LONGEST_NAME]}", *["job.format=gguf"] * is_gguf]
        run = launch([*request, *_inherited(source, settings), *settings])
    return conclude_run(run, wait=args.wait, as_json=args.json)


def wants_gguf(args: argparse.Namespace) -> bool:
    keyed = {word.partition("=")[2] for word in args.runs if re.match(r"\+*job\.format=", word)}
    if len(asked := keyed | set(filter(None, [args.format]))) > 1:
        raise RequestError("--format and job.format say different things: drop one of them.")
    places = [str(args.to), *(word for word in args.runs if re.match(r"\+*job\.to=", word))]
    return "gguf" in asked if asked else any(place.endswith(".gguf") for place in places)


def place_of(args: argparse.Namespace, name: str) -> Path:
    """A file goes into the folder that `--to` names, if it names one."""
    target = Path(args.to or Path("exports", name)).expanduser().absolute()
    return target / name if args.to and wants_gguf(args) and (target.is_dir() or args.to.endswith("/")) else target


def _best_of(histories: list[History], by: str | None) -> History:
    if live := [history.name for history in histories if history.status.is_live]:
        raise RequestError(
            f"The best is not known while {len(live)} of the runs are under way, such as {live[0]}: "
            "wait for them, or name one run."
        )
    comparison = compare(histories, by)
    best, figure = comparison.rows[0], comparison.by
    if figure and not figure.better:
        raise RequestError(comparison.describe_ranking())
    if not (best.rank and figure):
        raise RequestError("None of these runs has completed with a figure to rank it by: name one run.")
    ranked = sum(bool(row.rank) for row in comparison.rows)
    print(f"{best.name} is the best of {ranked}, with {figure.name} {figure.format(best.figures[figure.name])}.")
    for note in (*comparison.verdicts()[:1], *(caveat.text for caveat in comparison.caveats())):
        print(note)
    return best.history


def _inherited(source: History, settings: list[str]) -> list[str]:
    """The trust that the run was given; and on its own cluster, the account and environment that could train it."""
    stored = source.settings
    keys = ["job.trust_remote_code"]
    words = []
    if compose(["job=export", *settings]).config.cluster.name == stored["cluster.name"]:
        keys += ["cluster.account", "cluster.qos"]
        if not any(re.match(r"\+*env[.=]", word) for word in settings):
            words.append("env=current")
            keys += ["env.conda", "env.venv", "env.modules", "env.image"]
    return words + [f"{key}={format_setting(stored[key])}" for key in keys if stored.get(key)]
