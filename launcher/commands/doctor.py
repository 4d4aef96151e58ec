"""`retorta doctor`: check a cluster's login node, then send a short job to each partition with GPUs."""

import argparse
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from launcher.commands.output import print_json
from launcher.config.compose import compose_site
from launcher.config.schema import Config
from launcher.config.units import parse_seconds
from launcher.doctor import hub, login
from launcher.doctor.login import Finding
from launcher.doctor.probe_jobs import probe_nodes
from launcher.errors import RequestError
from launcher.requests.request import refuse_secrets, settle
from launcher.slurm.partitions import query_partitions

EXAMPLES = """\
  retorta doctor +cluster=carbono
  retorta doctor +cluster=carbono --login-only
  retorta doctor +cluster=carbono partition=etileno env=torch-cuda13 --wait-for 1h
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for a submission")
    parser.add_argument("--login-only", action="store_true", help="send no jobs")
    parser.add_argument("--wait-for", default="5m", metavar="TIME", help="how long to wait for the jobs; by default 5m")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each finding")


def main(args: argparse.Namespace) -> int:
    config, _ = settle(compose_site(args.settings), None)
    if config.cluster.scheduler != "slurm":
        raise RequestError(
            "doctor checks a cluster: name one, as in +cluster=carbono, or describe yours with `retorta init NAME`."
        )
    refuse_secrets(dataclasses.asdict(config))
    seconds = None if args.login_only else parse_seconds(args.wait_for, "--wait-for")
    findings, place = [], ""
    for finding in _examine(config, seconds):
        findings.append(finding)
        if args.json:
            print_json(finding)
            continue
        if place != (place := finding.partition or "login node"):
            print(place)
        print(f"  {finding.level:<8} {finding.check:<14} {finding.found}", flush=True)
        if finding.fix:
            print(f"  {'':<8} {'fix':<14} {finding.fix}")
    problems, warnings = (sum(finding.level == level for finding in findings) for level in ("problem", "warning"))
    if not args.json:
        print(f"{problems} problem(s), {warnings} warning(s)." if problems or warnings else "All is well.")
    return int(problems > 0)


def _examine(config: Config, seconds: int | None) -> Iterator[Finding]:
    live = query_partitions()
    yield login.check_slurm(live)
    yield from login.check_partitions(config, live) if live is not None else ()
    needed = [
        *login.check_software(config),
        login.check_folder("run folder", Path(config.runs_dir), "choose another with runs_dir="),
    ]
    yield from needed
    yield login.check_folder("model cache", hub.cache_folder(), "export HF_HOME=FOLDER, on a shared file system")
    yield login.check_hub()
    if seconds is None or live is None:
        return
    if any(finding.level == "problem" for finding in needed):
        yield Finding("warning", "job", "none was sent to the nodes", "mend the problems above, and repeat `doctor`")
    else:
        yield from probe_nodes(config, live, seconds)
