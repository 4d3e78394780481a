"""Scorers that go by an endpoint's labels and load, and pickers."""

import math
import re
from collections.abc import Sequence
from random import Random
from typing import Literal

from gpuledger.cluster.meta import CheckedPart
from gpuledger.router.endpoints import Load
from gpuledger.router.plugins import (
    SERVER_LOAD,
    Count,
    EndpointAttribute,
    EndpointState,
    Filter,
    InFlightProducer,
    Name,
    Number,
    Picker,
    PluginReference,
    Positive,
    RoutingCycle,
    Scorer,
    Share,
    attribute_of,
)

_RANGE = re.compile(r"(\d{1,12})-(\d{1,12})", re.A)
_OUT_OF_RANGE_SCORE = 0.3


def _spread(values: Sequence[float | None], *, lower_is_better: bool = True) -> list[float]:
    """From 0 for the worst that is known to 1 for the best."""
    known = [value for value in values if value is not None] or [0]
    low, high = min(known), max(known)
    worst, width = high if lower_is_better else low, high - low
    return [0 if value is None else abs(value - worst) / width if width else 1 for value in values]


class FixedRange(CheckedPart, frozen=True):
    min: Number = 0
    max: Number = 0

    def __post_init__(self) -> None:
        if self.min >= self.max:
            raise ValueError("min must be less than max")


class AdaptiveRange(CheckedPart, frozen=True):
    pass


class Normalization(CheckedPart, frozen=True):
    fixed_range: FixedRange | None = None
    adaptive_range: AdaptiveRange | None = None

    def __post_init__(self) -> None:
        if self.fixed_range and self.adaptive_range:
            raise ValueError("give fixedRange or adaptiveRange, not both")


class LinearAlgorithm(CheckedPart, frozen=True):
    type: Literal["linear_lower_is_better", "linear_higher_is_better"]
    normalization: Normalization = Normalization()


class AttributeScorer(Scorer, frozen=True):
    attribute_key: Name
    algorithm: LinearAlgorithm
    producer: str = ""

    @property
    def needs(self) -> EndpointAttribute:
        return attribute_of(self.attribute_key, self.producer)

    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        attribute, lower_is_better = self.needs, self.algorithm.type == "linear_lower_is_better"
        values = [each.value_of(attribute) for each in candidates]
        if (fixed := self.algorithm.normalization.fixed_range) is None:
            return _spread(values, lower_is_better=lower_is_better)
        worst, best = (fixed.max, fixed.min) if lower_is_better else (fixed.min, fixed.max)
        shares = [0 if value is None else (value - worst) / (best - worst) for value in values]
        return shares if min(shares) >= 0 and max(shares) <= 1 else [min(1, max(0, each)) for each in shares]


class _LoadScorer(Scorer, frozen=True):
    @property
    def needs(self) -> EndpointAttribute:
        return SERVER_LOAD


class QueueScorer(_LoadScorer, frozen=True):
    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        return _spread([each.load.waiting for each in candidates])


class RunningScorer(_LoadScorer, frozen=True):
    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        return _spread([each.load.running for each in candidates])


class KvCacheScorer(_LoadScorer, frozen=True):
    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        return [0 if (used := each.load.kv_usage) is None else 1 - used for each in candidates]


class LoadAwareScorer(_LoadScorer, frozen=True):
    threshold: Positive = 128

    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        return [0 if (n := c.load.waiting) is None else max(0, 1 - n / self.threshold) / 2 for c in candidates]


class LoraScorer(_LoadScorer, frozen=True):
    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        return [self._score(each.load, cycle.request.model) for each in candidates]

    @staticmethod
    def _score(load: Load, model: str) -> float:
        if model in load.running_adapters:
            return 1
        if len(load.running_adapters) + len(load.waiting_adapters) < load.max_adapters:
            return 0.8
        return 0.6 if model in load.waiting_adapters else 0


class ActiveRequestScorer(Scorer, frozen=True):
    idle_threshold: Count = 0
    max_busy_score: Share = 1
    in_flight_load_producer_name: str = ""
    # Accepted and not needed: a request is counted for exactly as long as its stream is open.
    request_timeout: str = ""

    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference(self.in_flight_load_producer_name, InFlightProducer)]

    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        counts = [each.endpoint.in_flight for each in candidates]
        most = max(counts)
        return [1 if n <= self.idle_threshold else self.max_busy_score * (most - n) / most for n in counts]


class ContextLengthScorer(Scorer, Filter, frozen=True):
    """Goes by a pod's label, such as `0-2048`, for the lengths of prompt that it is meant for."""

    COUNTS_TOKENS = True

    label: Name = "llm-d.ai/context-length-range"
    enable_filtering: bool = False

    def keep(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
        if not self.enable_filtering:
            return candidates
        scores = self.scores(candidates, cycle)
        return [each for each, score in zip(candidates, scores, strict=True) if score > _OUT_OF_RANGE_SCORE]

    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        return [self._score(each.labels.get(self.label), cycle.request.tokens) for each in candidates]

    @staticmethod
    def _score(label: str | None, tokens: int) -> float:
        """llm-d's figures: a narrow range with much room left is best, and outside a range the nearest."""
        if label is None:
            return 0.5
        if not (bounds := _RANGE.fullmatch(label)) or (low := int(bounds[1])) > (high := int(bounds[2])):
            return 0
        if (distance := max(low - tokens, tokens - high)) > 0:
            return _OUT_OF_RANGE_SCORE / (1 + distance / 1000)
        fit = 0.7 / (1 + (high - low) / 10_000) + 0.3 * (high - tokens) / (high - low) if high > low else 1
        return _OUT_OF_RANGE_SCORE + (1 - _OUT_OF_RANGE_SCORE) * fit


class MaxScorePicker(Picker, frozen=True):
    def rank(self, score: float, candidate: EndpointState, chance: Random) -> tuple[float, float]:
        # Of equals, one with the fewest requests, since a server's own readings come late while it is busy.
        return score, chance.random() - candidate.endpoint.in_flight

    def first(self, scores: list[float], candidates: Sequence[EndpointState], chance: Random) -> int:
        if scores.count(best := max(scores)) == 1:
            return scores.index(best)
        tied = [at for at, score in enumerate(scores) if score == best]
        return max(tied, key=lambda at: self.rank(best, candidates[at], chance))


class RandomPicker(Picker, frozen=True):
    def rank(self, score: float, candidate: EndpointState, chance: Random) -> tuple[float, float]:
        return 0, chance.random()


class WeightedRandomPicker(Picker, frozen=True):
    def rank(self, score: float, candidate: EndpointState, chance: Random) -> tuple[float, float]:
        # The logarithm of U ** (1 / score), which for small scores would itself round to 0.
        draw = 1 - chance.random()
        return math.log(draw) / score if score > 0 else -math.inf, draw
