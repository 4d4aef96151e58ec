"""`retorta fetch`: download what a run needs, as its submission would, and submit nothing."""

import argparse
import re

from launcher.config.compose import compose
from launcher.config.sources import default_job
from launcher.errors import RequestError
from launcher.requests.job_code import BUILT_IN, JobCode
from launcher.requests.request import make_request

EXAMPLES = """\
  retorta fetch job=distill data.train=hf://datasets/openai/gsm8k/main
  retorta fetch Qwen/Qwen2.5-0.5B hf://datasets/openai/gsm8k/main
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings", nargs="*", metavar="NAME | key=value", help="a model or a data set, or a submission's settings"
    )


def main(args: argparse.Namespace) -> int:
    settings = [word for word in args.settings if re.match(r"\+*[\w.]+=", word)]
    names = [word for word in args.settings if word not in settings]
    describes_run = any(not word.lstrip("+").startswith("cluster") for word in settings)
    if not names and not describes_run:
        raise RequestError("Nothing was named to fetch: give a model, hf://datasets/OWNER/NAME, or job=NAME.")
    for name in names:
        print(JobCode(default_job(), BUILT_IN).load().fetch(name))
    if describes_run:
        request = make_request(compose(settings, default_job=default_job()).config, may_download=True)
        pins = {key: pin for key, pin in request.inputs.items() if "@" in pin}
        pins |= {f"data.{key}": value for key, value in vars(request.config.data).items() if "hf://" in str(value)}
        print("\n".join(f"{key}={pin}" for key, pin in pins.items()) or "This run takes nothing from the hub.")
    return 0
