"""`retorta data`: show how a job will read its data."""

import argparse
import inspect
import re

from launcher.config.compose import compose
from launcher.config.sources import default_job
from launcher.errors import RequestError
from launcher.requests.chains import link_parents, unfinished_results
from launcher.requests.job_code import find_job
from launcher.requests.request import settle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings", nargs="*", metavar="FILE | key=value", help="FILE or run:NAME is short for data.train=..."
    )
    parser.add_argument("--json", action="store_true", help="print each example of the file, an object a line")
    parser.add_argument("--tokens", action="store_true", help="with --json, the ids and labels that training will use")


def main(args: argparse.Namespace) -> int:
    words = [word if re.match(r"\+*[\w.]+=", word) else f"data.train={word}" for word in args.settings]
    if sum(word.startswith("data.train=") for word in words) > 1:
        raise RequestError("data shows one source: name a folder, or put the pattern in quotes.")
    config = compose(words, default_job=default_job()).config
    module = find_job(config.job["name"]).load_for_submission()
    if not (preview := getattr(module, "preview", None)):
        raise RequestError(f"The job {config.job['name']} does not say how it reads data: use job={default_job()}.")
    config, pins = link_parents(config)
    if unfinished := unfinished_results(config, pins):
        result, parent = next(iter(unfinished.items()))
        fix = "wait for it to end" if result in vars(config.data).values() else "name the model it starts from"
        raise RequestError(f"{parent.name} has no result yet: {fix}.")
    if args.tokens and "tokens" not in inspect.signature(preview).parameters:
        raise RequestError(f"The job {config.job['name']} shows no tokens: add `tokens=False` to its `preview`.")
    preview(*settle(config, module), args.json or args.tokens, **{"tokens": True} if args.tokens else {})
    return 0
