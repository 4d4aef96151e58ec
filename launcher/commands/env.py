"""`retorta env`: build, list and check the conda environments of `envs/`. `./retorta env` needs no Python."""

import argparse
import dataclasses
import os
import sys
from pathlib import Path
from typing import NoReturn

from launcher.config.compose import compose_site
from launcher.config.schema import Config
from launcher.config.sources import conda_names, environment_files, file_of, find_file
from launcher.environments import ACTIONS, BUILD_SCRIPT
from launcher.environments.inspection import conda_environments, inspect_usual_packages, judge_environment, load_modules
from launcher.errors import RequestError, suggest
from launcher.results.tables import format_table
from launcher.slurm.script import render_activation, shell_word

EXAMPLES = """\
  retorta env +cluster=carbono                   create the cluster's default environment, or update it from envs/
  retorta env create torch-cuda13 +cluster=mine
  retorta env update basetorch --in-place        install into a basetorch of your own
  retorta env list +cluster=carbono
  retorta env check basetorch +cluster=carbono
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings", nargs="*", metavar="ACTION | NAME | key=value", help=f"one of {', '.join(ACTIONS)}; an environment"
    )
    parser.add_argument("--in-place", action="store_true", help="change an environment that Retorta did not create")


def main(args: argparse.Namespace) -> int:
    settings, names = [word for word in args.settings if "=" in word], [w for w in args.settings if "=" not in w]
    action = names.pop(0) if names and names[0] in ACTIONS else "create"
    if len(names) > 1:
        raise RequestError(
            f"env takes an action and one name, but {names[0]} is no action: {suggest(names[0], ACTIONS)}"
        )
    settings += [f"env={name}" for name in names]
    if names and names[0] in environment_files() and not find_file(f"env/{names[0]}"):
        settings.insert(0, f"env.file={names[0]}.yml")  # it holds even where env.conda names another place
    config = compose_site(settings)
    if action == "check":
        return _check(config)
    if config.env.is_current and not any(word.lstrip("+").startswith("env=") for word in settings):
        config = compose_site([*settings, "env=basetorch"])
    load_modules(config)
    return _list(config) if action == "list" else _build(config, action, in_place=args.in_place)


def _build(config: Config, action: str, *, in_place: bool) -> NoReturn:
    env = config.env
    if not env.conda or not (file := file_of(env)):
        name = env.file or env.conda or env.venv or "current"
        raise RequestError(f"No file in envs/ describes {name}: {suggest(name, environment_files())}")
    target = str(Path(env.conda).expanduser().absolute()) if "/" in env.conda else env.conda
    words = " ".join(map(shell_word, [target, str(file), action, *["--in-place"] * in_place]))
    script = f"{render_activation(config, activate=False)}\nsource {shell_word(str(BUILD_SCRIPT))}"
    sys.stdout.flush()
    # No Python stays behind, since it may be running from the very environment that changes.
    os.execvp("bash", ["bash", "-c", f"{script}\nbuild_environment {words}"])


def _list(config: Config) -> int:
    prefixes = {Path(prefix).name: Path(prefix) for prefix in reversed(conda_environments(config))}
    rows = [("NAME", "STATE", "FOLDER")]
    for name, file in sorted(environment_files().items()):
        names = conda_names(dataclasses.replace(config.env, conda=name, file=None))
        prefix = next((prefixes.pop(name) for name in names if name in prefixes), None)
        rows.append((name, _state(prefix, file) if prefix else "not created", str(prefix or "")))
    hidden = {name for name, *_ in rows}
    rows += [(n, "set aside" if n in hidden else _state(p, None), str(p)) for n, p in sorted(prefixes.items())]
    print(format_table(rows))
    return 0


def _state(prefix: Path, file: Path | None) -> str:
    built = prefix / "conda-meta/retorta-built.yml"
    if built.with_name("retorta-unfinished").exists():
        return "unfinished"
    if not built.exists():
        return "not Retorta's"
    return "ready" if not file or file.read_bytes() == built.read_bytes() else "older than its file"


def _check(config: Config) -> int:
    contents = inspect_usual_packages(config)
    print(f"{contents.prefix}: Python {'.'.join(map(str, contents.python))}")
    for package, version in contents.packages.items():
        print(f"  {package:<14}{'missing' if version is None else version}")
    sys.stdout.flush()
    judge_environment(config, contents, contents.packages)
    return 0
