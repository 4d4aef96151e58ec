"""Checking the points of a sweep, and finding the sweep's folder and theirs."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from launcher.config.compose import compose, merge_files
from launcher.config.overrides import expand
from launcher.errors import RequestError
from launcher.requests.checker import Checker, check_machine, locate
from launcher.requests.identity import Finder, describe_difference, differing_keys, digest, free_names, identities_of
from launcher.requests.request import Request
from launcher.runs.folder import Points, RunFolder, Sweep, describe_point
from launcher.runs.status import needs_start, read_existing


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


def check_sweep(words: list[str], command: Sequence[str], *, may_download: bool) -> CheckedSweep:
    """One wrong point refuses them all, before anything is written."""
    shared, swept = expand(words)
    merge, checker, points = functools.cache(merge_files), Checker(may_download), []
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
            point.request.identity.update({f"swept {key}": point.values[key] for key in varied})
        kept.update(map(id, group))
    return [point for point in points if id(point) in kept]


def _locate(points: list[Point]) -> tuple[Sweep, list[RunFolder]]:
    requests = [point.request for point in points]
    first, finder = requests[0], Finder(Path(requests[0].config.runs_dir))
    runs = [] if first.config.name else [locate(request, finder) for request in requests]
    name = first.config.name or _default_name(requests, runs)
    if any(request.is_fresh for request in requests):
        name = finder.unused(free_names(name, "-again")).name  # not NAME-2, which is a point of NAME
    sweep = Sweep(finder.runs_dir / name)
    if sweep.path.exists() and not sweep.exists():
        raise RequestError(f"{sweep.path} exists and is not a sweep: choose another name= or runs_dir=.")
    if runs:
        return sweep, runs

    earlier = [finder.earlier(request.identity, request.given, sweep) for request in requests]
    if not any(earlier) and (stored := identities_of(sweep.runs(), first.given)):
        nearest = min(stored.values(), key=lambda identity: len(differing_keys(identity, first.identity)))
        raise RequestError(
            f"The sweep {name} exists and has none of these points ({describe_difference(nearest, first.identity)}): "
            "choose another name=, or include one of its points to extend it."
        )
    names = (f"{name}-{number}" for number in itertools.count())
    return sweep, [run or finder.unused(names) for run in earlier]


def _default_name(requests: list[Request], runs: list[RunFolder]) -> str:
    """By the identities as they were stored, so that a changed default renames no sweep."""
    stored = identities_of(runs, ())
    identities = sorted(digest(stored.get(run, request.identity)) for request, run in zip(requests, runs, strict=True))
    return f"{requests[0].code.name}-sweep-{digest(identities)[:8]}"
