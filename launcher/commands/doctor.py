"""`retorta doctor`: check a cluster's login node, then send a short job to each partition with GPUs."""

import argparse
import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from launcher import files
from launcher.commands.output import print_json
from launcher.config.compose import compose, compose_site
from launcher.config.overrides import split_override
from launcher.config.schema import Config
from launcher.config.sources import trial_settings
from launcher.config.units import parse_seconds
from launcher.doctor import login, report
from launcher.doctor.login import Finding
from launcher.doctor.probe_jobs import partitions_to_probe, probe_nodes
from launcher.errors import RequestError, refusing_os_errors
from launcher.locations import hub_cache
from launcher.requests.checker import Checker
from launcher.requests.request import refuse_secrets, settle
from launcher.runs.folder import RunFolder
from launcher.runs.follow import watch
from launcher.runs.status import Status, read_existing
from launcher.slurm.partitions import LivePartition, query_partitions
from launcher.submission.queuing import Start
from launcher.submission.starting import start

EXAMPLES = """\
  retorta doctor +cluster=carbono
  retorta doctor +cluster=carbono --login-only
  retorta doctor +cluster=carbono --report carbono.txt
  retorta doctor +cluster=carbono partition=etileno env=torch-cuda13 --wait-for 1h
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", help="the settings that you would give to start a run"
    )
    parser.add_argument("--login-only", action="store_true", help="send no jobs")
    parser.add_argument(
        "--wait-for", metavar="TIME", help="how long to wait for jobs; by default 5m, or 20m for --report"
    )
    parser.add_argument(
        "--report", metavar="FILE", help="also train for a few steps, and write a page that you can send"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, for each finding")


def main(args: argparse.Namespace) -> int:
    config, _ = settle(compose_site(args.settings), None)
    if config.cluster.scheduler != "slurm":
        raise RequestError(
            "doctor checks a cluster: name one, as in +cluster=carbono, or describe yours with `retorta init NAME`."
        )
    refuse_secrets(dataclasses.asdict(config))
    wait_for = args.wait_for or ("20m" if args.report else "5m")
    seconds = None if args.login_only else parse_seconds(wait_for, "--wait-for")
    if file := args.report and Path(args.report).expanduser():
        report.check_replaceable(file)
    findings, place, live = [], "", query_partitions()
    for finding in _examine(config, live, seconds, args.settings if file else None):
        findings.append(finding)
        if args.json:
            print_json(finding)
            continue
        if place != (place := finding.partition or "login node"):
            print(place)
        print(finding.describe(), flush=True)
    if file:
        with refusing_os_errors(f"write {file}", "name another file"):
            files.write_text(file, report.render_report(config, live or {}, findings))
        print(f"Wrote {file.absolute()}", file=sys.stderr)
    problems, warnings = (sum(finding.level == level for finding in findings) for level in ("problem", "warning"))
    if not args.json:
        print(f"{problems} problem(s), {warnings} warning(s)." if problems or warnings else "All is well.")
    return int(problems > 0)


def _examine(
    config: Config, live: dict[str, LivePartition] | None, seconds: int | None, trial_words: list[str] | None
) -> Iterator[Finding]:
    yield login.check_slurm(live)
    yield from login.check_partitions(config, live) if live is not None else ()
    needed = [
        *login.check_software(config),
        login.check_folder("run folder", Path(config.runs_dir), "choose another with runs_dir="),
    ]
    yield from needed
    yield login.check_folder("model cache", hub_cache(), "export HF_HOME=FOLDER, on a shared file system")
    yield login.check_hub()
    if seconds is None or live is None:
        return
    if any(finding.level == "problem" for finding in needed):
        yield Finding("warning", "job", "none was sent to the nodes", "mend the problems above, and repeat `doctor`")
        return
    deadline, broken = time.monotonic() + seconds, set()
    for finding in probe_nodes(config, live, seconds):
        broken |= {finding.partition} if finding.level == "problem" else set()
        yield finding
    if trial_words is not None:
        sound = [partition for partition in partitions_to_probe(config, live) if partition not in broken]
        yield from _train_briefly(config, sound, trial_words, deadline)


def _train_briefly(config: Config, partitions: list[str], words: list[str], deadline: float) -> Iterator[Finding]:
    """As any run is submitted. One that completes is deleted, and one that is still queued is found the next time."""
    trials = []
    for partition in partitions:
        own = {"partition": partition, "name": partition, "runs_dir": f"{config.runs_dir}/.doctor-runs"}
        settings = dict(map(split_override, [*trial_settings(), *words])) | own
        try:
            trials.append(_submit_trial(partition, list(map("=".join, settings.items()))))
        except RequestError as error:
            yield login.from_refusal("training", str(error), partition)
    statuses: list[Status] = []
    for statuses in watch([trial.run for trial in trials]) if trials else ():  # noqa: B007
        if time.monotonic() >= deadline:
            break
    for trial, status in zip(trials, statuses, strict=True):
        yield from report.judge_trial(trial, status)
        if status.state == "completed":
            files.remove(trial.run.path)


def _submit_trial(partition: str, words: list[str]) -> report.Trial:
    asked, checker = compose(words).config, Checker(may_download=True)
    run = RunFolder(Path(asked.runs_dir, partition))
    if (status := read_existing([run]).get(run)) and status.has_stopped:
        files.remove(run.path)
    request = checker.plan(checker.check(asked), None)
    if not run.exists():
        with contextlib.redirect_stdout(sys.stderr):
            start([Start.of(request, run)])
    plans = (note.partition("\n")[0] for note in request.notes if note.startswith("Plan: "))
    return report.Trial(partition, run, next(plans, None))
