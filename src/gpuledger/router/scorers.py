"""Scorers and pickers."""

import math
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
    InferenceRequest,
    Name,
    Number,
    Picker,
    Positive,
    Scorer,
    Share,
    attribute_of,
)


def _spread(values: Sequence[float | None], *, lower_is_better: bool = True) -> list[float]:
    """From 0 for the worst that is known to 1 for the best."""
    known = [value for value in values if value is not None]
    low, high = min(known, default=0), max(known, default=0)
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

    def scores(self, candidates: Sequence[EndpointState], request: InferenceRequest) -> list[float]:
        attribute, lower_is_better = self.needs, self.algorithm.type == "linear_lower_is_better"
        values = [each.value_of(attribute) for each in candidates]
        if (fixed := self.algorithm.normalization.fixed_range) is None:
            return _spread(values, lower_is_better=lower_is_better)
        worst, best = (fixed.max, fixed.min) if lower_is_better else (fixed.min, fixed.max)
        return [0 if value is None else min(1, max(0, (value - worst) / (best - worst))) for value in values]


class _LoadScorer(Scorer, frozen=True):
    @property
    def needs(self) -> EndpointAttribute:
        return SERVER_LOAD


class QueueScorer(_LoadScorer, frozen=True):
    def scores(self, candidates: Sequence[EndpointState], request: InferenceRequest) -> list[float]:
        return _spread([each.load.waiting for each in candidates])


class RunningScorer(_LoadScorer, frozen=True):
    def scores(self, candidates: Sequence[EndpointState], request: InferenceRequest) -> list[float]:
        return _spread([each.load.running for each in candidates])


class KvCacheScorer(_LoadScorer, frozen=True):
    def scores(self, candidates: Sequence[EndpointState], request: InferenceRequest) -> list[float]:
        return [0 if (used := each.load.kv_usage) is None else 1 - used for each in candidates]


class LoadAwareScorer(_LoadScorer, frozen=True):
    threshold: Positive = 128

    def scores(self, candidates: Sequence[EndpointState], request: InferenceRequest) -> list[float]:
        return [0 if (n := c.load.waiting) is None else max(0, 1 - n / self.threshold) / 2 for c in candidates]


class LoraScorer(_LoadScorer, frozen=True):
    def scores(self, candidates: Sequence[EndpointState], request: InferenceRequest) -> list[float]:
        return [self._score(each.load, request.model) for each in candidates]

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

    def scores(self, candidates: Sequence[EndpointState], request: InferenceRequest) -> list[float]:
        counts = [each.endpoint.in_flight for each in candidates]
        most = max(counts)
        return [1 if n <= self.idle_threshold else self.max_busy_score * (most - n) / most for n in counts]


class PrefixScorer(Scorer, frozen=True):
    match_length_weight: Share = 0
    match_length_scale_tokens: Positive = 8192
    prefix_match_info_producer_name: str = ""

    def scores(self, candidates: Sequence[EndpointState], request: InferenceRequest) -> list[float]:
        weight, scale = self.match_length_weight, self.match_length_scale_tokens
        return [(1 - weight) * c.matched_share + weight * min(1, c.matched_tokens / scale) ** 2 for c in candidates]


class MaxScorePicker(Picker, frozen=True):
    def rank(self, score: float, chance: Random) -> tuple[float, float]:
        return score, chance.random()


class RandomPicker(Picker, frozen=True):
    def rank(self, score: float, chance: Random) -> tuple[float, float]:
        return 0, chance.random()


class WeightedRandomPicker(Picker, frozen=True):
    def rank(self, score: float, chance: Random) -> tuple[float, float]:
        # The logarithm of U ** (1 / score), which for small scores would itself round to 0.
        draw = 1 - chance.random()
        return math.log(draw) / score if score > 0 else -math.inf, draw
