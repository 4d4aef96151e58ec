"""Rendering sbatch scripts from `slurm_templates/`. Users' text is quoted for whoever reads it next."""

import dataclasses
import functools
import re
import sys
from pathlib import Path
from typing import Any

import jinja2

from launcher import __version__
from launcher.config.schema import Config
from launcher.config.site import Cluster
from launcher.config.sources import conda_names
from launcher.config.stored import dump_yaml
from launcher.config.units import format_slurm_time, parse_minutes, parse_seconds
from launcher.errors import RequestError
from launcher.locations import shipped
from launcher.text import detect_encoding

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


def render_portable_script(config: Config) -> str:
    """A script that needs nothing of this machine, and makes its own run folder."""
    values = dataclasses.asdict(config)
    values["cluster"]["template"] = None  # whoever submits the script may not have that file
    return render("portable.sbatch.j2", config, embedded=dump_yaml(values).rstrip())


def render_activation(config: Config, *, activate: bool = True) -> str:
    """Without `activate`, the lines stop once the modules are loaded and `conda` is defined."""
    return render("activate.sh.j2" if activate else "prepare.sh.j2", config)


def job_python(config: Config) -> str:
    return sys.executable if config.env.is_current else "python"


def render(template: str, config: Config, **values: Any) -> str:
    """A file of `slurm_templates/`. One that is a whole sbatch script is fitted into the cluster's own template."""
    templates = _templates(shipped("slurm_templates"))
    if config.time != "auto":
        minutes = parse_minutes(config.time)
        asked = 0 if config.recovery.warning == "auto" else parse_seconds(config.recovery.warning, "recovery.warning")
        values |= {"time_limit": format_slurm_time(minutes), "warning_seconds": asked or warning_seconds(minutes)}
    text = templates.get_template(template).render(
        config=config,
        version=__version__,
        site_options=_site_options(config),
        conda_names=conda_names(config.env),
        **values,
    )
    own = config.cluster.template
    return _fit_into(Path(own).expanduser(), text, config) if own and text.startswith("#!") else text


@functools.cache
def _templates(folder: Path) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"sh": shell_word, "directive": directive_word, "log_pattern": log_pattern}
    return templates


def _site_options(config: Config) -> list[tuple[str, str]]:
    """The options for GPUs and mail, and the cluster file's own."""
    cluster, options = config.cluster, []
    if config.gpus:
        options += _gpu_options(cluster, config.gpus, config.nodes)
    if cluster.mail_user and cluster.mail_type:
        options += [("--mail-user", cluster.mail_user), ("--mail-type", ",".join(cluster.mail_type))]
    options += [directive.partition("=")[::2] for directive in cluster.directives]
    # Of two --gres, Slurm would keep only the last.
    gres = ",".join(value for option, value in options if option == "--gres")
    return [("--gres", gres)] * bool(gres) + [pair for pair in options if pair[0] != "--gres"]


def _gpu_options(cluster: Cluster, gpus: int, nodes: int) -> list[tuple[str, str]]:
    typed = f"{cluster.gpu_type}:" if cluster.gpu_type else ""
    per_node = "--gpus-per-node", f"{typed}{gpus}"
    return {
        "gres": [("--gres", f"gpu:{typed}{gpus}")],
        "shard": [("--gres", f"shard:{typed}{cluster.shards}")],
        "gpus-per-node": [per_node],
        # By itself the total may be spread as three and one.
        "gpus": [("--gpus", f"{typed}{gpus * nodes}"), *[per_node] * (nodes > 1)],
    }[cluster.gpu_flag]


def _fit_into(template: Path, script: str, config: Config) -> str:
    head = re.match(r"#!.*\n((?:#.*\n)*)", script)
    assert head, "a script begins with its interpreter"
    parts = {"directives": head[1].rstrip("\n"), "commands": script[head.end() :].strip("\n")}
    try:
        content = template.read_bytes()
        text = _templates(template.parent).from_string(content.decode(detect_encoding(content)))
        fitted = text.render(config=config, **parts).rstrip("\n") + "\n"
    except OSError as error:
        raise RequestError(f"Cannot read cluster.template={template} ({error}): check the path.") from None
    except (jinja2.TemplateError, UnicodeDecodeError, TypeError, ArithmeticError) as error:
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise RequestError(f"{template}{line}: {error}; mend the template.") from None
    before, found, after = fitted.partition(parts["directives"] + "\n")
    # sbatch reads directives only as far as the first command.
    if not (found and parts["commands"] in after and re.fullmatch(r"#!.*bash.*\n(#.*\n|\s*\n)*", before)):
        raise RequestError(
            f"{template} must begin with #!/bin/bash, have {{{{ directives }}}} before any command, "
            "and have {{ commands }} after that."
        )
    return fitted
