"""What one pass leaves for the next. A new process starts every wait again, and reads back what was learned."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple, TypeVar

import msgspec

from gpuledger.cluster.meta import Ref
from gpuledger.cluster.settings import decode_stored
from gpuledger.replicas.forecast import LoadHistory

K = TypeVar("K")

FORMAT_VERSION = 1
_REMEMBERED_VALUES = 10
# Engines and their flags change, and a value is renewed only when a replica is overloaded again.
_FORGET_SECONDS = 7 * 86400
_FORGET_SPEED_SECONDS = 6 * 3600
# Until a replica of the variant has been seen to start.
_GUESSED_STARTUP_SECONDS = 120


class Traits(NamedTuple):
    """Replicas with the same traits are taken to have the same capacity."""

    model: str
    role: str
    hardware: str
    # For a limit, whether answers are short, middling or long. For a rate, how prompts compare with them.
    request_class: int


class Learned(NamedTuple):
    at: float
    values: tuple[float, ...]


class SpeedSample(NamedTuple):
    at: float
    # Tokens a second: those that one answer gained, and all that the replica served.
    speed: float
    served: float


class _StoredCapacities(msgspec.Struct, omit_defaults=True):
    version: int
    limits: list[tuple[Traits, Learned]]
    rates: list[tuple[Traits, Learned]]
    capacities: list[tuple[str, Learned]]
    estimates: list[tuple[Traits, Learned]] = []
    startups: list[tuple[str, Learned]] = []


@dataclass
class ReplicaMemory:
    # The tokens in use when a replica's queue was long.
    limits: dict[Traits, Learned] = field(default_factory=dict)
    # The tokens that it served in a second while its queue stayed long.
    rates: dict[Traits, Learned] = field(default_factory=dict)
    # The same, as its falling speed points to it; and the samples of that speed, by their step.
    estimates: dict[Traits, Learned] = field(default_factory=dict)
    speeds: dict[Traits, dict[int, SpeedSample]] = field(default_factory=dict)
    # By variant, the seconds that its last replicas took to become ready.
    startups: dict[str, Learned] = field(default_factory=dict)
    # By model and role.
    loads: dict[tuple[Ref, str], LoadHistory] = field(default_factory=dict)
    # By variant, one replica's capacity and the size of its cache, from when it last ran.
    capacities: dict[str, Learned] = field(default_factory=dict)
    learned_from: float | None = None
    last_pass_at: float | None = None
    # By variant: its last count; its targets, newest last; and since when each replica has not been ready.
    counts: dict[Ref, int] = field(default_factory=dict)
    targets: dict[Ref, deque[tuple[float, int]]] = field(default_factory=dict)
    unready_since: dict[Ref, dict[str, float]] = field(default_factory=dict)
    # By model: when it last had work, and each pod's count of requests.
    activity: dict[Ref, tuple[float, dict[str, float]]] = field(default_factory=dict)

    def start_waiting_again(self) -> None:
        """Nothing is known of a time that was not watched."""
        self.counts.clear()
        self.targets.clear()
        self.activity.clear()

    @staticmethod
    def learn(table: dict[K, Learned], key: K, value: float, now: float) -> None:
        earlier = table[key].values if key in table else ()
        table[key] = Learned(now, (*earlier, round(value))[-_REMEMBERED_VALUES:])

    @staticmethod
    def learn_slowly(table: dict[K, Learned], key: K, value: float, now: float) -> None:
        """Small changes are passed over, so that there is seldom anything new to store."""
        at, (known, *_) = table.get(key, Learned(now, (0,)))
        if abs(value - known) > known / 50 or now - at > _FORGET_SECONDS / 7:
            table[key] = Learned(now, (max(1, round(value)),))

    def startup_seconds(self, variant: Ref) -> float:
        learned = self.startups.get(str(variant))
        return median(learned.values) if learned else _GUESSED_STARTUP_SECONDS

    def learn_capacity(self, variant: Ref, capacity: float, kv_tokens: float, now: float) -> None:
        """Small changes are passed over, so that there is seldom anything new to store."""
        at, (known, size) = self.capacities.get(str(variant), Learned(now, (0, 0)))
        if abs(capacity - known) > known / 20 or size != kv_tokens or now - at > _FORGET_SECONDS / 7:
            self.capacities[str(variant)] = Learned(now, (capacity, kv_tokens))

    def forget_old(self, variants: Collection[Ref], models: Collection[Ref], now: float) -> None:
        """Of what is no longer there, only the capacity is kept for a while."""
        for table, kept in ((self.counts, variants), (self.targets, variants), (self.activity, models)):
            for key in [key for key in table if key not in kept]:
                del table[key]
        self.loads = {key: each for key, each in self.loads.items() if key[0] in models}
        self.limits, self.rates, self.estimates = (
            _recent(each, now) for each in (self.limits, self.rates, self.estimates)
        )
        self.capacities, self.startups = _recent(self.capacities, now), _recent(self.startups, now)
        for samples in self.speeds.values():
            for step in [step for step, each in samples.items() if now - each.at > _FORGET_SPEED_SECONDS]:
                del samples[step]
        self.speeds = {key: samples for key, samples in self.speeds.items() if samples}

    def stored(self) -> str:
        parts = _StoredCapacities(
            FORMAT_VERSION,
            sorted(self.limits.items()),
            sorted(self.rates.items()),
            sorted(self.capacities.items()),
            sorted(self.estimates.items()),
            sorted(self.startups.items()),
        )
        return msgspec.json.encode(parts).decode()

    def restore(self, text: str) -> None:
        """A ValueError says why the text cannot be read."""
        stored = decode_stored(text, _StoredCapacities, FORMAT_VERSION)
        tables = (*stored.limits, *stored.rates, *stored.capacities, *stored.estimates, *stored.startups)
        figures = [each.values for _, each in tables]
        is_whole = all(figures) and all(len(each.values) == 2 for _, each in stored.capacities)
        if not (is_whole and all(1 <= value < 2**63 for values in figures for value in values)):
            raise ValueError("it has a figure that is missing or out of range")
        self.limits, self.rates, self.capacities = dict(stored.limits), dict(stored.rates), dict(stored.capacities)
        self.estimates, self.startups = dict(stored.estimates), dict(stored.startups)


def _recent(table: dict[K, Learned], now: float) -> dict[K, Learned]:
    return {key: each for key, each in table.items() if now - each.at < _FORGET_SECONDS}
