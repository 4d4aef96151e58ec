"""Print what the Retorta on PYTHONPATH offers its users, a fact a line. A later one must print each of them too."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import sys
from pathlib import Path

from launcher import api
from launcher.__main__ import main

CHECKOUT = Path(api.__file__).parent.parent


def arguments(name, function):
    parameters = inspect.signature(function).parameters.values()
    required = [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
    yield f"{name} requires {required}"
    for position, each in enumerate(parameters):
        place = "by name" if each.kind == each.KEYWORD_ONLY else f"at {position}"
        yield f"{name} takes {each.replace(annotation=each.empty)} {place}"


def members(name, kind):
    yield from (f"{name} is a {base.__name__}" for base in kind.__mro__ if issubclass(base, BaseException))
    for member in {*dir(kind), *inspect.get_annotations(kind)}:
        if not member.startswith("_"):
            yield f"{name} has {member}"
            if inspect.isfunction(method := getattr(kind, member, None)):
                yield from arguments(f"{name}.{member}", method)


def keys(prefix, schema):
    for field in dataclasses.fields(schema):
        yield f"key {prefix}{field.name}"
        choices = getattr(field.metadata.get("rules"), "choices", ())
        yield from (f"key {prefix}{field.name}={choice}" for choice in choices)
        for section in filter(dataclasses.is_dataclass, (field.type, *getattr(field.type, "__args__", ()))):
            yield from keys(f"{prefix}{field.name}.", section)


def help_of(*verb):
    sys.argv[1:] = [*verb, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main()
    return printed.getvalue()


def promises():
    for name in api.__all__:
        yield from (members if inspect.isclass(value := getattr(api, name)) else arguments)(name, value)
    yield from arguments("Estimate", api.Estimate)  # the one class that a job's own code builds

    yield from keys("", api.Config)
    for file in CHECKOUT.glob("conf/*/*.yaml"):
        yield f"choice {file.parent.name}={file.stem}"
        if file.parent.name == "job":
            module = importlib.import_module(f"jobs.{file.stem}")
            yield from keys(f"job={file.stem} job.", getattr(module, "Settings", api.JobSettings))

    verbs = re.findall(r"^  (\w+)", help_of().split("\nverbs:\n")[1].split("\n\n")[0], re.MULTILINE)
    for verb in [(), *zip(verbs)]:
        options = help_of(*verb).split("\noptions:\n")[1].split("\n\n")[0]
        for spellings in re.findall(r"^  (-.*?)(?:  |$)", options, re.MULTILINE):
            yield from (" ".join(["retorta", *verb, flag]) for flag in re.findall(r"(?:^| )(-[\w-]+)", spellings))


if __name__ == "__main__":
    print(*sorted(promises()), sep="\n")
