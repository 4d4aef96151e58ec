"""`retorta plan`: the memory that a run would need at each place, and what each place can do."""

import argparse
import dataclasses
import sys
from typing import Any

from launcher.commands.output import print_json
from launcher.config.compose import compose
from launcher.config.sources import default_job
from launcher.config.units import format_bytes
from launcher.errors import RequestError
from launcher.requests.choice import Options, choose, describe_place, describe_settings
from launcher.requests.hooks import Estimate, Place
from launcher.requests.planner import apply_choice, describe_refusal, gather_options
from launcher.requests.request import make_unchecked_request, method_of
from launcher.requests.resources import describe_resources, resolve_resources
from launcher.results.tables import format_table
from launcher.slurm import partitions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", help="the settings that you would give to start a run"
    )
    parser.add_argument("--json", action="store_true", help="print the plan as one object, with sizes in bytes")


def main(args: argparse.Namespace) -> int:
    asked = compose(args.settings, default_job=default_job()).config
    live = partitions.query_partitions_of(asked.cluster)
    request = make_unchecked_request(resolve_resources(asked, live), may_download=False)
    request = dataclasses.replace(request, asked=asked, live=live)
    if not (options := gather_options(request)):
        raise RequestError(
            f"The job {request.code.name} cannot tell what this run needs: submit it, and the node will measure."
        )
    choice = choose(options)
    refusal = None if choice else describe_refusal(request, options)
    if choice:
        request = apply_choice(request, options, choice)
    config = request.config
    if args.json:
        resources = {key: getattr(config, key) for key in ("partition", "mem")}
        places = [_place_as_json(options, place) for place in options.places]
        settings = method_of(config) | resources if choice else None
        print_json({"settings": settings, "refusal": refusal, "notes": request.notes, "places": places})
    else:
        print(*(_table(options, place) for place in options.places), sep="\n")
        print(*request.notes, sep="\n")
        if choice and config.world_size == 1 and (advice := choice.estimates[0].advice_on_gpus):
            print(f"  {advice}")
        if choice:
            print(f"It would run on {describe_resources(config)}")
    if refusal:
        print(f"retorta: {refusal}", file=sys.stderr)
    return 2 if refusal else 0


def _at(options: Options, place: Place) -> list[Estimate]:
    return [estimate for method in options.allowed() for estimate in method if estimate.place == place.name]


def _best_at(options: Options, place: Place) -> Estimate | None:
    """What would be chosen if this were the only place."""
    choice = choose(dataclasses.replace(options, places=[place], estimates=_at(options, place)))
    return choice.estimates[0] if choice else None


def _place_as_json(options: Options, place: Place) -> dict[str, Any]:
    def described(estimate: Estimate) -> dict[str, Any]:
        return dataclasses.asdict(estimate) | {"verdict": options.verdict(estimate)}

    best = _best_at(options, place)
    methods = [described(estimate) for estimate in _at(options, place)]
    return dataclasses.asdict(place) | {"planned": described(best) if best else None, "methods": methods}


def _table(options: Options, place: Place) -> str:
    estimates = _at(options, place)
    parts = [name for name in estimates[0].parts if any(estimate.parts.get(name) for estimate in estimates)]
    rows = [["", "GiB", *parts, "peak", "host", "disk", ""]]
    for e in estimates:
        sizes = [*(e.parts.get(name, 0) for name in parts), e.peak_bytes, e.host_bytes, e.disk_bytes]
        verdict = options.verdict(e) + ", sharded" * e.is_sharded
        rows.append(["", e.method, *(f"{size / 2**30:.1f}" for size in sizes), verdict])
    table = format_table(rows, right_aligned=range(2, len(rows[0]) - 1))
    memory = "unknown memory" if place.memory_bytes is None else format_bytes(place.memory_bytes)
    best = _best_at(options, place)
    can = f"{best.method} ({describe_settings(best.settings)}); {best.remark}" if best else "nothing fits"
    return "\n".join([f"{describe_place(place)}, {memory}: {can.removesuffix('; ')}", table, ""])
