"""Rendering sbatch scripts from `slurm_templates/`. Users' text is quoted for whoever reads it next."""

import dataclasses
import re
import sys
from typing import Any

import jinja2

from launcher import __version__
from launcher.config.schema import Config
from launcher.config.stored import dump_yaml
from launcher.config.units import format_slurm_time, parse_minutes
from launcher.errors import RequestError
from launcher.locations import shipped
from launcher.runs.folder import RunFolder

_PLAIN = re.compile(r"[\w@%+=:,./-]+")


def shell_word(text: str) -> str:
    """Double quotes, as shellcheck takes a `$` in single ones for a mistake. A leading `~/` still expands."""
    if _PLAIN.fullmatch(text) and text.isascii():
        return text
    escaped = re.sub(r'([$`"\\])', r"\\\1", text)
    # shellcheck takes a curly quote for a typing slip, unless it stands inside the other kind of quotes.
    escaped = re.sub("[\u201c\u201d\u2033\u2036]", lambda quote: f"\"'{quote[0]}'\"", escaped)
    return f'"$HOME{escaped[1:]}"' if text.startswith("~/") else f'"{escaped}"'


def directive_word(text: str) -> str:
    """For an #SBATCH line, which knows quotes, backslashes and `#`, and expands nothing."""
    if re.search(r"[\x00-\x1f\x7f]", text):
        raise RequestError(f"Slurm cannot carry the control character in {text!r}: remove it.")
    return text if _PLAIN.fullmatch(text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def log_pattern(path: str) -> str:
    if "\\" in path:
        raise RequestError(f"Slurm cannot write a log under {path}: choose a runs_dir without a backslash.")
    return path.replace("%", "%%")


def warning_seconds(minutes: int) -> int:
    """How long before the time limit the job is told to save. Slurm checks its limits only every 30 s."""
    return min(max(minutes * 10, 30), 600)


def render_script(config: Config, run: RunFolder) -> str:
    """The script of a run whose folder is frozen."""
    return render("job.sbatch.j2", config, run=run, python=_python(config))


def render_portable_script(config: Config) -> str:
    """A script that needs nothing of this machine, and makes its own run folder."""
    return render("portable.sbatch.j2", config, embedded=dump_yaml(dataclasses.asdict(config)).rstrip())


def render_activation(config: Config) -> str:
    return render("activate.sh.j2", config)


def _python(config: Config) -> str:
    return sys.executable if config.env.is_current else "python"


def render(template: str, config: Config, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("slurm_templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"sh": shell_word, "directive": directive_word, "log_pattern": log_pattern}
    minutes = parse_minutes(config.time)
    return templates.get_template(template).render(
        config=config,
        version=__version__,
        time_limit=format_slurm_time(minutes),
        warning_seconds=warning_seconds(minutes),
        **values,
    )
