"""Filters, and the detector of a saturated pool."""

import operator
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from gpuledger.cluster.meta import EMPTY, CheckedPart
from gpuledger.cluster.selectors import Requirement
from gpuledger.cluster.times import parse_duration
from gpuledger.router.endpoints import NO_LOAD
from gpuledger.router.plugins import (
    SERVER_LOAD,
    EndpointAttribute,
    EndpointState,
    Filter,
    Name,
    Number,
    Positive,
    attribute_of,
)

_COMPARISONS = {
    "LessThan": operator.lt,
    "LessThanOrEqual": operator.le,
    "GreaterThan": operator.gt,
    "GreaterThanOrEqual": operator.ge,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
}


class Threshold(CheckedPart, frozen=True):
    operator: str
    value: Number = 0

    def __post_init__(self) -> None:
        if self.operator not in _COMPARISONS:
            raise ValueError(f"the operator {self.operator} is none of {', '.join(_COMPARISONS)}")


class ThresholdAlgorithm(CheckedPart, frozen=True):
    type: Literal["threshold"]
    threshold: Threshold


class AttributeFilter(Filter, frozen=True):
    attribute: Name
    algorithm: ThresholdAlgorithm
    producer: str = ""
    on_missing: Literal["Pass", "Fail"] = "Pass"
    fallback_on_empty: bool = False

    @property
    def needs(self) -> EndpointAttribute:
        return attribute_of(self.attribute, self.producer)

    def keep(self, candidates: list[EndpointState]) -> list[EndpointState]:
        attribute, threshold = self.needs, self.algorithm.threshold
        holds, passes = _COMPARISONS[threshold.operator], self.on_missing == "Pass"
        kept = [
            c for c in candidates if (passes if (v := c.value_of(attribute)) is None else holds(v, threshold.value))
        ]
        return kept or (candidates if self.fallback_on_empty else [])


class Expression(CheckedPart, frozen=True):
    key: Name
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if bool(self.values) != (self.operator in ("In", "NotIn")):
            raise ValueError(f"the operator {self.operator} {'takes no' if self.values else 'needs'} values")


class SelectorFilter(Filter, frozen=True):
    match_labels: Mapping[str, str] = EMPTY
    match_expressions: tuple[Expression, ...] = ()

    def keep(self, candidates: list[EndpointState]) -> list[EndpointState]:
        wanted = [Requirement(key, "In", (value,)) for key, value in self.match_labels.items()]
        wanted += [Requirement(each.key, each.operator, each.values) for each in self.match_expressions]
        return [c for c in candidates if all(each.matches(c.labels) for each in wanted)]


class LabelFilter(Filter, frozen=True):
    label: Name
    valid_values: tuple[str, ...] = ()
    allows_no_label: bool = False

    def __post_init__(self) -> None:
        if not (self.valid_values or self.allows_no_label):
            raise ValueError("with neither validValues nor allowsNoLabel, it would keep no endpoint")

    def keep(self, candidates: list[EndpointState]) -> list[EndpointState]:
        wanted = (*self.valid_values, *([None] if self.allows_no_label else []))
        return [each for each in candidates if each.labels.get(self.label) in wanted]


class _RoleFilter(Filter, frozen=True):
    # None stands for a pod with no role.
    ROLES: ClassVar[tuple[str | None, ...]]

    def keep(self, candidates: list[EndpointState]) -> list[EndpointState]:
        return [each for each in candidates if each.labels.get("llm-d.ai/role") in self.ROLES]


class DecodeFilter(_RoleFilter, frozen=True):
    ROLES = (None, "decode", "both", "prefill-decode", "encode-prefill-decode")


class PrefillFilter(_RoleFilter, frozen=True):
    ROLES = ("prefill", "both", "encode-prefill", "prefill-decode", "encode-prefill-decode")


class EncodeFilter(_RoleFilter, frozen=True):
    ROLES = ("encode", "encode-prefill", "encode-prefill-decode")


class SaturationDetector(Filter, frozen=True):
    queue_depth_threshold: Positive = 5
    kv_cache_util_threshold: Annotated[float, Meta(gt=0, le=1)] = 0.8
    metrics_staleness_threshold: str = "200ms"
    # How far past the thresholds an endpoint may go before this, as a filter, drops it.
    headroom: Annotated[float, Meta(ge=0, le=1000)] = 0

    def __post_init__(self) -> None:
        parse_duration(self.metrics_staleness_threshold)

    @property
    def needs(self) -> EndpointAttribute:
        return SERVER_LOAD

    def saturation(self, candidates: Sequence[EndpointState]) -> float:
        """From 1 up, the pool is saturated. An endpoint with no fresh reading counts as just that."""
        return fmean(1 if (fullness := self._fullness(each)) is None else fullness for each in candidates)

    def keep(self, candidates: list[EndpointState]) -> list[EndpointState]:
        limit = 1 + self.headroom
        return [c for c in candidates if (full := self._fullness(c)) is not None and full < limit] or candidates

    def is_saturated(self, candidate: EndpointState) -> bool:
        """A server whose page has stopped coming may well be too busy to serve it."""
        load, limit = candidate.load, 1 + self.headroom
        if load is NO_LOAD:
            return candidate.endpoint.is_silent
        is_queueing = (load.waiting or 0) >= self.queue_depth_threshold * limit
        return is_queueing or (load.kv_usage or 0) >= self.kv_cache_util_threshold * limit

    def _fullness(self, candidate: EndpointState) -> float | None:
        load = candidate.load
        is_stale = candidate.load_age_seconds > parse_duration(self.metrics_staleness_threshold)
        if is_stale or (load.waiting is None and load.kv_usage is None):
            return None
        return max(
            (load.waiting or 0) / self.queue_depth_threshold, (load.kv_usage or 0) / self.kv_cache_util_threshold
        )
