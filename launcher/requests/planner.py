"""Asking a job what it needs on the hardware where it may land, and settling its method, partitions and memory."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path

from launcher.config.fields import settings_in
from launcher.config.schema import Config
from launcher.config.site import Partition
from launcher.config.units import format_bytes, format_mib, parse_mib
from launcher.errors import RequestError
from launcher.node import allocation
from launcher.node.budget import read_memory
from launcher.node.gpu_check import ask_driver
from launcher.node.probe import Probe
from launcher.node.readings import Card, resolve_visible
from launcher.quotas import room_in
from launcher.requests.choice import Choice, Options, changes_that_fit, choose, describe_need, describe_settings
from launcher.requests.hooks import Place
from launcher.requests.request import Request, method_of, with_method
from launcher.requests.resources import known_partitions, resolve_resources, settle_partitions
from launcher.runs.folder import RunFolder
from launcher.slurm.partitions import Live

_COUNTS = (1, 2, 4, 8)  # of nodes, and of GPUs on each, that a refusal may suggest
_HERE = "this machine"
_DRIVER_LIMIT_S = 10


def plan_request(request: Request, run: RunFolder | None = None) -> Request:
    """A `run` that exists keeps its method."""
    if run and run.exists() and request.preflight.open_keys:
        request = _with_method_of(request, run)
    if options := gather_options(request):
        if not (choice := choose(options)):
            raise RequestError(describe_refusal(request, options))
        request = apply_choice(request, options, choice)
    config, notes = settle_partitions(request.config, request.asked, request.live)
    preflight = dataclasses.replace(request.preflight, config=config, notes=[*request.notes, *notes])
    return dataclasses.replace(request, preflight=preflight)


def gather_options(request: Request, places: list[Place] | None = None) -> Options | None:
    """None for a job that cannot tell what it needs."""
    if not (plan := getattr(request.code.load_for_submission(), "plan", None)):
        return None
    config = request.config
    places = places or _find_places(config, request.asked.mem, request.live)
    estimates = plan(request.preflight, places)
    values = {key: getattr(owner, field.name) for key, owner, field in settings_in(config)}
    values |= {f"job.{key}": value for key, value in config.job.items()}
    fixed = {key: value for key, value in values.items() if key not in request.preflight.open_keys}
    options = Options(places, estimates, fixed, config.train.memory_reserve, request.asked.partition != "auto")
    return options if options.allowed() else None


def apply_choice(request: Request, options: Options, choice: Choice) -> Request:
    first = choice.estimates[0]
    config = with_method(request.config, first.settings, request.preflight.open_keys)
    decided = (key for key in request.preflight.open_keys if key in first.settings)
    chosen = describe_settings({key: method_of(config)[key] for key in decided})
    heading = f"Plan: {first.method}{f' ({chosen})' if chosen else ''}, which needs {describe_need(options, first)}"
    reasons = list(choice.reasons)
    if first.advice_on_gpus and config.world_size > 1:
        reasons.append(first.advice_on_gpus)
    host = max(estimate.host_bytes for estimate in choice.estimates)
    if not config.runs_here:
        config = _with_resources(config, request.asked, request.live, choice, host)
        if options.place_of(first).device == "cuda" and host > parse_mib(config.mem) * 2**20:
            reasons.append(f"loading and checkpoints may take {format_bytes(host)} of the host, over mem={config.mem}")
    room = request.preflight.once(room_in, Path(config.runs_dir)) if request.preflight.may_download else None
    if room and first.disk_bytes > room.free_bytes:
        reasons.append(
            f"checkpoints and the result take {format_bytes(first.disk_bytes)}, but {room.limited_by} has "
            f"{format_bytes(room.free_bytes)} free: make room, or choose another runs_dir="
        )
    packages = [package for estimate in choice.estimates for package in estimate.packages]
    return _settled(request, config, "\n  ".join([heading, *reasons]), packages)


def describe_refusal(request: Request, options: Options) -> str:
    too_large = (e for method in options.allowed() for e in method if options.verdict(e) == "too large")
    nearest = min(too_large, key=lambda e: e.peak_bytes / (options.place_of(e).memory_bytes or 1))
    place, ways = options.place_of(nearest), changes_that_fit(options)
    if place.device == "cpu" and request.asked.mem != "auto":
        enough = math.ceil(nearest.peak_bytes / (1 - options.reserve) / 2**30)
        most = _find_places(request.config, "auto", request.live)
        if all((other.memory_bytes or math.inf) >= enough * 2**30 for other in most):
            ways.insert(0, f"mem={enough}G")
    if place.device == "cuda" and not request.config.runs_here:
        ways[:0] = _partitions_that_fit(request) + _more_gpus_that_fit(request)
    fix = f"it would fit with {', or with '.join(ways)}" if ways else "choose a smaller model, or a larger machine"
    return f"The run does not fit, since {nearest.method} needs {describe_need(options, nearest)}: {fix}."


def _partitions_that_fit(request: Request) -> list[str]:
    partitions = known_partitions(request.asked, request.live).items()
    places = [_partition_place(request.config, name, p, None) for name, p in partitions if p.gpu_memory]
    anywhere = dataclasses.replace(request, asked=dataclasses.replace(request.asked, partition="auto"))
    if places and (choice := _choice_that_fits(anywhere, places)):
        return ["partition=" + ",".join(estimate.place for estimate in choice.estimates)]
    return []


def _more_gpus_that_fit(request: Request) -> list[str]:
    """The fewest that the cluster can give, on the fewest nodes."""
    asked = request.asked
    for nodes, gpus in sorted(itertools.product(_COUNTS, _COUNTS), key=lambda counts: (math.prod(counts), counts)):
        if nodes * gpus <= request.config.world_size or asked.ranks:
            continue
        larger = dataclasses.replace(asked, gpus=gpus, nodes=nodes)
        try:
            partition = resolve_resources(larger, request.live).partition
        except RequestError:
            continue
        config = dataclasses.replace(request.config, gpus=gpus, nodes=nodes, partition=partition)
        preflight = dataclasses.replace(request.preflight, config=config)
        if _choice_that_fits(dataclasses.replace(request, preflight=preflight, asked=larger)):
            return [f"gpus={gpus}" + f" nodes={nodes}" * (nodes != asked.nodes)]
    return []


def _choice_that_fits(request: Request, places: list[Place] | None = None) -> Choice | None:
    options = gather_options(request, places)
    choice = options and choose(options)
    return choice if options and choice and options.verdict(choice.estimates[0]) == "fits" else None


def _with_method_of(request: Request, run: RunFolder) -> Request:
    """Its checkpoints are of that method, whatever would fit now."""
    began = method_of(run.config())
    note = f"The run keeps {describe_settings({key: began[key] for key in request.preflight.open_keys})}, as it began."
    config = with_method(request.config, began, request.preflight.open_keys)
    return _settled(request, config, note)


def _settled(request: Request, config: Config, note: str, packages: Sequence[str] = ()) -> Request:
    preflight = dataclasses.replace(request.preflight, config=config, open_keys=[], notes=[*request.notes, note])
    preflight.packages = [*preflight.packages, *packages]
    return dataclasses.replace(request, preflight=preflight)


def _with_resources(config: Config, asked: Config, live: Live, choice: Choice, host_bytes: int) -> Config:
    """Resolved anew, since a partition that is left out no longer limits the time or the CPUs."""
    kept = {estimate.place for estimate in choice.estimates}
    partition = ",".join(name for name in config.partition.split(",") if name in kept) or "auto"
    needed_mib = math.ceil(host_bytes / 2**30) * 1024
    if choice.estimates[0].is_guess:
        needed_mib = max(needed_mib, parse_mib(config.cluster.default_mem))
    unresolved = dataclasses.replace(config, partition=partition, cpus=asked.cpus, mem=asked.mem, time=asked.time)
    return resolve_resources(unresolved, live, needed_mem=format_mib(needed_mib))


def _find_places(config: Config, mem: str, live: Live) -> list[Place]:
    """`config` has its resources resolved, and `mem` is as it was asked."""
    requested = None if mem == "auto" else parse_mib(mem) * 2**20
    if config.runs_here:
        return [_gpu_here(config) or Place(_HERE, "cpu", read_memory(requested).limit)]
    known = known_partitions(config, live)
    names = ["the default partition"] if config.partition == "auto" else config.partition.split(",")
    return [_partition_place(config, name, known.get(name, Partition()), requested) for name in names]


def _partition_place(config: Config, name: str, partition: Partition, requested: int | None) -> Place:
    def in_bytes(size: str | None) -> int | None:
        return parse_mib(size) * 2**20 if size else None

    if config.wants_gpu:
        whole, share = in_bytes(partition.gpu_memory), config.cluster.gpu_share
        gpu = partition.gpu if share == 1 else f"{share:.0%} of {partition.gpu or 'a GPU'}"
        return Place(name, "cuda", whole and int(whole * share), gpu)
    return Place(name, "cpu", requested or in_bytes(partition.mem_per_node))


def _gpu_here(config: Config) -> Place | None:
    """The GPU check gives the ranks the visible GPUs with the most free memory. This is the last of those."""
    if config.device == "cpu" or config.gpus == 0:
        return None
    cards: list[Card] = []
    if (allocated := allocation.gpus(os.environ)) is None or allocated.count:
        with contextlib.closing(Probe()) as probe:
            driver = ask_driver(probe, _DRIVER_LIMIT_S)
            cards, _ = resolve_visible(os.environ.get("CUDA_VISIBLE_DEVICES"), driver.cards)
    freest = sorted((card for card in cards if not card.error), key=lambda card: -(card.free_bytes or 0))
    if taken := freest[: 1 if config.debug else config.ranks_per_node]:
        return Place(_HERE, "cuda", taken[-1].free_bytes, taken[-1].name)
    return Place(_HERE, "cuda", None) if config.device == "cuda" or config.gpus else None
