"""Checking the points of a sweep, and finding the sweep's folder and theirs."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from launcher.config.compose import Merge, compose, merge_files
from launcher.config.overrides import expand
from launcher.config.sbatch_file import IsArray
from launcher.config.sources import default_job
from launcher.errors import RequestError
from launcher.requests.checker import Checker, check_machine, choose_run, describe_unapplied
from launcher.requests.identity import Finder, describe_difference, differing_keys, digest, free_names, identities_of
from launcher.requests.request import Request
from launcher.runs.folder import RunFolder
from launcher.runs.follow import wait_for_stops
from launcher.runs.status import needs_start, read_existing
from launcher.runs.sweeps import Points, Sweep, describe_point


@dataclasses.dataclass
class Point:
    values: dict[str, str]
    request: Request


@dataclasses.dataclass(frozen=True)
class CheckedSweep:
    sweep: Sweep
    points: dict[RunFolder, Point]
    to_start: list[RunFolder]
    notes: list[str]

    @property
    def values(self) -> Points:
        return {run.name: point.values for run, point in self.points.items()}


def expand_points(
    words: list[str], command: Sequence[str], *, is_swept: bool, merge: Merge | None = None
) -> tuple[list[str], list[dict[str, str]]]:
    """The words that all points share, and each one's own values. The tasks of a script's job array are points too."""
    shared, swept = expand(words) if is_swept else (words, [{}])
    merge = merge or functools.cache(merge_files)

    def tasks_of(values: dict[str, str]) -> list[dict[str, str]]:
        try:
            compose([*shared, *map("=".join, values.items())], default_job(), command, merge)
        except IsArray as array:
            return [values | {"job.array_task": str(task)} for task in array.tasks]
        except RequestError:  # the point's own check tells it, and names the point
            pass
        return [values]

    may_be_array = any("job.sbatch=" in word for word in words) or tasks_of(swept[0]) != swept[:1]
    return shared, [point for values in swept for point in tasks_of(values)] if may_be_array else swept


def check_sweep(words: list[str], command: Sequence[str], *, may_download: bool, is_swept: bool = True) -> CheckedSweep:
    """One wrong point refuses them all, before anything is written. Without `is_swept`, a comma is only a comma."""
    merge, checker, points = functools.cache(merge_files), Checker(may_download), []
    shared, swept = expand_points(words, command, is_swept=is_swept, merge=merge)
    for values in swept:
        with _naming(values):
            own = [f"{key}={text}" for key, text in values.items()]
            asked, cluster_was_named = compose(shared + own, command=command, merge=merge)
            if may_download:
                check_machine(asked, cluster_was_named=cluster_was_named)
            points.append(Point(values, checker.check(asked)))
    if len({(c.name, c.runs_dir, c.cluster.name) for c in (point.request.config for point in points)}) > 1:
        raise RequestError("The points differ in name, runs_dir or cluster: set these on the command line.")
    points = _distinct(points)
    sweep, runs = _locate(points)
    if may_download:
        wait_for_stops(runs)
    statuses = read_existing(runs)
    to_start = [run for run in runs if needs_start(statuses.get(run))]
    located = dict(zip(runs, points, strict=True))
    for run, point in located.items():
        with _naming(point.values):
            point.request = checker.as_begun(point.request, run)
    for run in to_start:
        with _naming((point := located[run]).values):
            point.request = checker.plan(point.request, run)
    notes = list(dict.fromkeys(note for point in points for note in point.request.notes))
    left = [run for run in runs if run not in to_start]
    notes += dict.fromkeys(
        f"Of the points that are completed or under way, {note}"
        for run in left
        for note in describe_unapplied(located[run].request, run, words)
    )
    if repeated := len(swept) - len(points):
        notes.append(f"{repeated} point(s) repeat others, and are left out.")
    return CheckedSweep(sweep, located, to_start, notes)


@contextmanager
def _naming(values: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"At the point {describe_point(values)}: {error}" if values else str(error)) from None


def _distinct(points: list[Point]) -> list[Point]:
    """Points that differ only in resources, as in `partition=a,b`, are asked for as separate runs."""
    alike: dict[str, dict[str, Point]] = collections.defaultdict(dict)
    for point in points:
        alike[digest(point.request.identity)].setdefault(repr(point.request.config), point)
    kept: set[int] = set()
    for group in (list(configs.values()) for configs in alike.values()):
        varied = [key for key in group[0].values if len({point.values[key] for point in group}) > 1]
        for point in group:
            point.request = dataclasses.replace(point.request, variant={key: point.values[key] for key in varied})
        kept.update(map(id, group))
    return [point for point in points if id(point) in kept]


def _locate(points: list[Point]) -> tuple[Sweep, list[RunFolder]]:
    requests = [point.request for point in points]
    first, finder = requests[0], Finder(Path(requests[0].config.runs_dir))
    runs = []
    if not first.config.name:
        found = zip(requests, _earlier(requests, finder, None), strict=True)
        runs = [run or finder.unused(free_names(request.default_name)) for request, run in found]
    name = first.config.name or _default_name(requests, runs)
    if any(request.is_fresh for request in requests):
        name = finder.unused(free_names(name, "-again")).name  # not NAME-2, which is a point of NAME
    sweep = Sweep(finder.runs_dir / name)
    if sweep.path.exists() and not sweep.exists():
        raise RequestError(f"{sweep.path} exists and is not a sweep: choose another name= or runs_dir=.")
    if runs:
        return sweep, runs

    earlier = _earlier(requests, finder, sweep)
    stored = identities_of(sweep.runs(), first.restating)
    missing = {describe_point(values): name for name, values in sweep.missing().items()}
    if stored and not any(finder.earlier(r.identity, r.restating, sweep) for r in requests):
        nearest = min(stored.values(), key=lambda identity: len(differing_keys(identity, first.identity)))
        raise RequestError(
            f"The sweep {name} exists and has none of these points ({describe_difference(nearest, first.identity)}): "
            "choose another name=, or include one of its points to extend it."
        )
    taken = set(missing.values())
    names = (f"{name}-{number}" for number in itertools.count() if f"{name}-{number}" not in taken)
    return sweep, [
        run or finder.unused(itertools.chain(filter(None, [missing.get(describe_point(point.values))]), names))
        for point, run in zip(points, earlier, strict=True)
    ]


def _earlier(requests: list[Request], finder: Finder, sweep: Sweep | None) -> list[RunFolder | None]:
    """No two get the same run."""
    chosen: list[RunFolder | None] = []
    for request in requests:
        alike = [] if request.is_fresh else finder.earlier(request.identity, request.restating, sweep)
        chosen.append(choose_run(request, [run for run in alike if run not in chosen]))
    return chosen


def _default_name(requests: list[Request], runs: list[RunFolder]) -> str:
    """By the identities as they were stored, so that a changed default renames no sweep."""
    pairs = zip(requests, runs, strict=True)
    identities = sorted(digest(run.manifest()["identity"] if run.exists() else one.identity) for one, run in pairs)
    return f"{requests[0].preflight.label or requests[0].code.name}-sweep-{digest(identities)[:8]}"
