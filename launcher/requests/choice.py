"""Choosing among a job's estimates: the least lossy method that fits, and the places where it does."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from launcher.config.overrides import format_setting
from launcher.config.units import format_bytes
from launcher.requests.hooks import Estimate, Place

Verdict = Literal["fits", "tight", "too large", "unknown"]

# How far an estimate may be too high, and so how far over the limit a run still gets its chance.
_TOLERANCE = {"cpu": 0.1, "cuda": 0.0}


@dataclasses.dataclass(frozen=True)
class Options:
    places: Sequence[Place]
    estimates: Sequence[Estimate]
    fixed: Mapping[str, Any]
    """The settings that are not the plan's to change, by config key."""
    reserve: float
    needs_every_place: bool
    """True where the user named the partitions, so that none can be left out."""

    def place_of(self, estimate: Estimate) -> Place:
        return next(place for place in self.places if place.name == estimate.place)

    def changes(self, estimate: Estimate) -> dict[str, Any]:
        return {key: value for key, value in estimate.settings.items() if self.fixed.get(key, value) != value}

    def verdict(self, estimate: Estimate) -> Verdict:
        place = self.place_of(estimate)
        if (memory := place.memory_bytes) is None:
            return "unknown"
        if estimate.peak_bytes <= memory * (1 - self.reserve):
            return "fits"
        return "tight" if estimate.peak_bytes <= memory * (1 + _TOLERANCE[place.device]) else "too large"

    def allowed(self) -> list[list[Estimate]]:
        """For each method that changes nothing which was set, its estimate at each place."""
        methods: dict[str, list[Estimate]] = {}
        for estimate in self.estimates:
            if not self.changes(estimate):
                methods.setdefault(estimate.method, []).append(estimate)
        return list(methods.values())


@dataclasses.dataclass(frozen=True)
class Choice:
    estimates: list[Estimate]
    """One for each place to ask for, the smallest place first. Its settings hold for all."""
    reasons: list[str]


def choose(options: Options) -> Choice | None:
    """None if nothing that is allowed can fit."""
    methods = options.allowed()
    for index, method in enumerate(methods):
        if kept := _where(options, method, ("fits",)):
            return _explained(options, kept, method, methods[:index])
    # Nothing leaves the reserve. Any method may then run out of memory, and the leanest is the least likely to.
    leanest = min(methods, key=lambda method: min(estimate.peak_bytes for estimate in method))
    kept = _where(options, leanest, ("fits", "tight"))
    if not kept and (leanest[0].is_guess or (not options.needs_every_place and _unknown(options, leanest))):
        kept = _unknown(options, leanest) or [max(leanest, key=lambda estimate: _size(options, estimate))]
        kept = leanest if options.needs_every_place else kept
    return _explained(options, kept, leanest, methods[: methods.index(leanest)]) if kept else None


def describe_need(options: Options, estimate: Estimate) -> str:
    place = options.place_of(estimate)
    has = format_bytes(place.memory_bytes) if place.memory_bytes is not None else "an unknown amount"
    sharded = ", sharded over the ranks" if estimate.is_sharded else ""
    return f"{format_bytes(estimate.peak_bytes)} of {has} on {describe_place(place)}{sharded}"


def describe_place(place: Place) -> str:
    return f"{place.name} ({place.gpu or ('GPU' if place.device == 'cuda' else 'CPU')})"


def describe_settings(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={format_setting(value)}" for key, value in settings.items())


def changes_that_fit(options: Options) -> list[str]:
    """Changes to what was set with which the run would fit: the least lossy for each set of keys."""
    ways: dict[tuple[str, ...], str] = {}
    for estimate in options.estimates:
        changes = options.changes(estimate)
        alike = [other for other in options.estimates if other.method == estimate.method]
        if changes and _where(options, alike, ("fits",)) and options.verdict(estimate) == "fits":
            ways.setdefault(tuple(changes), describe_settings(changes))
    return [way for keys, way in ways.items() if not any(set(fewer) < set(keys) for fewer in ways)]


def _unknown(options: Options, method: list[Estimate]) -> list[Estimate]:
    return [estimate for estimate in method if options.verdict(estimate) == "unknown"]


def _where(options: Options, method: list[Estimate], accepted: tuple[Verdict, ...]) -> list[Estimate]:
    """A place of unknown size is trusted only with what every known one can do."""
    good = [estimate for estimate in method if options.verdict(estimate) in accepted]
    if len(good) + len(_unknown(options, method)) == len(method):
        return method
    return [] if options.needs_every_place else good


def _size(options: Options, estimate: Estimate) -> int:
    return options.place_of(estimate).memory_bytes or 2**63


def _explained(options: Options, kept: list[Estimate], method: list[Estimate], passed: list[list[Estimate]]) -> Choice:
    kept = sorted(kept, key=lambda estimate: _size(options, estimate))
    first, reasons = kept[0], []
    for other in passed:
        known = [estimate for estimate in other if options.verdict(estimate) != "unknown"]
        deciding = (min if options.needs_every_place else max)(known, key=lambda estimate: _size(options, estimate))
        reasons.append(f"not {deciding.method}, which {_shortfall(options, deciding)}")
    for estimate in method:
        if estimate not in kept and options.verdict(estimate) == "unknown":
            reasons.append(f"not {estimate.place}, whose memory is not known")
        elif estimate not in kept:
            reasons.append(f"not {estimate.place}, where it {_shortfall(options, estimate)}")
    if options.verdict(first) in ("tight", "too large"):
        reasons.append(f"it may run out of memory, since it {_shortfall(options, first)}")
    if first.is_guess:
        reasons.append("these figures are a guess, as the plan does not know this architecture")
    for estimate in _unknown(options, kept):
        if options.place_of(estimate).device == "cuda":
            reasons.append(f"cluster.partitions.{estimate.place}.gpu_memory would tell whether it fits there")
    return Choice(kept, reasons)


def _shortfall(options: Options, estimate: Estimate) -> str:
    reserve = f", and leaves no {options.reserve:.0%} reserve" if options.verdict(estimate) == "tight" else ""
    return f"needs {describe_need(options, estimate)}{reserve}"
