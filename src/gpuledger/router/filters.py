"""Filters that go by an endpoint's labels and readings."""

import operator
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from gpuledger.cluster.meta import EMPTY, CheckedPart
from gpuledger.cluster.selectors import Requirement
from gpuledger.router.plugins import (
    SERVER_LOAD,
    Amount,
    EndpointAttribute,
    EndpointState,
    Filter,
    InFlightProducer,
    Name,
    Number,
    PluginReference,
    RoutingCycle,
    attribute_of,
)

_ROLE_LABEL = "llm-d.ai/role"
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

    def keep(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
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

    def keep(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
        wanted = self._requirements
        return [c for c in candidates if all(each.matches(c.labels) for each in wanted)]

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(each.matches(labels) for each in self._requirements)

    @property
    def _requirements(self) -> list[Requirement]:
        wanted = [Requirement(key, "In", (value,)) for key, value in self.match_labels.items()]
        return wanted + [Requirement(each.key, each.operator, each.values) for each in self.match_expressions]


class LabelFilter(Filter, frozen=True):
    label: Name
    valid_values: tuple[str, ...] = ()
    allows_no_label: bool = False

    def __post_init__(self) -> None:
        if not (self.valid_values or self.allows_no_label):
            raise ValueError("with neither validValues nor allowsNoLabel, it would keep no endpoint")

    def keep(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
        wanted = (*self.valid_values, *([None] if self.allows_no_label else []))
        return [each for each in candidates if each.labels.get(self.label) in wanted]


class _RoleFilter(Filter, frozen=True):
    # None stands for a pod with no role.
    ROLES: ClassVar[tuple[str | None, ...]]

    def keep(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
        return [each for each in candidates if each.labels.get(_ROLE_LABEL) in self.ROLES]


class DecodeFilter(_RoleFilter, frozen=True):
    ROLES = (None, "decode", "both", "prefill-decode", "encode-prefill-decode")


class PrefillFilter(_RoleFilter, frozen=True):
    ROLES = ("prefill", "both", "encode-prefill", "prefill-decode", "encode-prefill-decode")


class EncodeFilter(_RoleFilter, frozen=True):
    ROLES = ("encode", "encode-prefill", "encode-prefill-decode")


def stage_of(candidate: EndpointState) -> str:
    """The last stage of a request that it can do."""
    role = candidate.labels.get(_ROLE_LABEL)
    return "prefill" if role in ("prefill", "encode-prefill") else "encode" if role == "encode" else "decode"


class LoadCap(CheckedPart, frozen=True):
    metric: Literal["active-requests", "running-requests", "waiting-queue", "kv-cache-utilization"]
    max_value: Amount

    def holds(self, candidate: EndpointState) -> bool:
        """It does not for a figure that is unknown."""
        load = candidate.load
        figures = {
            "running-requests": load.running,
            "waiting-queue": load.waiting,
            "kv-cache-utilization": load.kv_usage,
        }
        value = figures.get(self.metric, candidate.endpoint.in_flight)
        return value is not None and value <= self.max_value


class UtilizationFilter(Filter, frozen=True):
    conditions: Annotated[tuple[LoadCap, ...], Meta(min_length=1)]
    fallback_on_empty: bool = False
    in_flight_load_producer_name: str = ""

    @property
    def needs(self) -> EndpointAttribute | None:
        return SERVER_LOAD if any(each.metric != "active-requests" for each in self.conditions) else None

    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference(self.in_flight_load_producer_name, InFlightProducer)]

    def keep(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
        kept = [each for each in candidates if all(cap.holds(each) for cap in self.conditions)]
        return kept or (candidates if self.fallback_on_empty else [])
