"""When an endpoint or a pool is saturated, and which requests are then turned away."""

from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from gpuledger.cluster.times import parse_duration
from gpuledger.router.endpoints import NO_LOAD
from gpuledger.router.plugins import (
    SERVER_LOAD,
    EndpointAttribute,
    EndpointState,
    Filter,
    InFlightProducer,
    Plugin,
    PluginReference,
    Positive,
    PositiveAmount,
    RoutingCycle,
)

_Usage: TypeAlias = Annotated[float, Meta(gt=0, le=1)]


class SaturationDetector(Filter, frozen=True):
    ROLE = "a utilization-detector or a concurrency-detector"

    # How far past the thresholds an endpoint may go before it is passed over.
    headroom: Annotated[float, Meta(ge=0, le=1000)] = 0

    def saturation(self, candidates: Sequence[EndpointState], *, counts_unseen: bool = False) -> float:
        """From 1 up, the pool is saturated. With `counts_unseen`, requests that no reading shows yet are waiting."""
        raise NotImplementedError

    def is_saturated(self, candidate: EndpointState) -> bool:
        raise NotImplementedError

    def can_tell(self, candidate: EndpointState) -> bool:
        """Otherwise the endpoint is only taken to be saturated."""
        return True

    def keep(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
        return [each for each in candidates if not self.is_saturated(each)] or candidates


class UtilizationDetector(SaturationDetector, frozen=True):
    queue_depth_threshold: Positive = 5
    kv_cache_util_threshold: _Usage = 0.8
    metrics_staleness_threshold: str = "200ms"
    staleness_policy: Literal["saturated", "ignore"] = "saturated"

    def __post_init__(self) -> None:
        parse_duration(self.metrics_staleness_threshold)

    @property
    def needs(self) -> EndpointAttribute:
        return SERVER_LOAD

    def saturation(self, candidates: Sequence[EndpointState], *, counts_unseen: bool = False) -> float:
        """An endpoint with no fresh reading counts as just saturated, or is left out, as the policy says."""
        found = (self._fullness(each, each.endpoint.unseen if counts_unseen else 0) for each in candidates)
        if self.staleness_policy == "ignore":
            return fmean([each for each in found if each is not None] or [0])
        return fmean(1 if each is None else each for each in found)

    def is_saturated(self, candidate: EndpointState) -> bool:
        """A server whose page has stopped coming may well be too busy to serve it."""
        load, limit = candidate.load, 1 + self.headroom
        if load is NO_LOAD:
            return candidate.endpoint.is_silent
        is_queueing = (load.waiting or 0) >= self.queue_depth_threshold * limit
        return is_queueing or (load.kv_usage or 0) >= self.kv_cache_util_threshold * limit

    def keep(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
        limit = 1 + self.headroom
        return [c for c in candidates if (full := self._fullness(c)) is not None and full < limit] or candidates

    def can_tell(self, candidate: EndpointState) -> bool:
        return self._fullness(candidate) is not None

    def _fullness(self, candidate: EndpointState, unseen: int = 0) -> float | None:
        load = candidate.load
        is_stale = candidate.load_age_seconds > parse_duration(self.metrics_staleness_threshold)
        if is_stale or (load.waiting is None and load.kv_usage is None):
            return None
        waiting = (load.waiting or 0) + unseen
        return max(waiting / self.queue_depth_threshold, (load.kv_usage or 0) / self.kv_cache_util_threshold)


class ConcurrencyDetector(SaturationDetector, frozen=True):
    """Goes by this router's own requests, so it needs no metrics and is never late."""

    COUNTS_TOKENS = True

    max_concurrency: Positive = 100
    max_token_concurrency: Positive = 1_000_000
    concurrency_mode: Literal["requests", "tokens", "hybrid"] = "requests"
    in_flight_load_producer_name: str = ""

    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference(self.in_flight_load_producer_name, InFlightProducer)]

    def saturation(self, candidates: Sequence[EndpointState], *, counts_unseen: bool = False) -> float:
        # A full pool's shares may add up to a hair under 1.
        return round(fmean(map(self._fullness, candidates)), 9)

    def is_saturated(self, candidate: EndpointState) -> bool:
        return self._fullness(candidate) >= 1 + self.headroom

    def _fullness(self, candidate: EndpointState) -> float:
        endpoint, mode = candidate.endpoint, self.concurrency_mode
        requests = 0 if mode == "tokens" else endpoint.in_flight / self.max_concurrency
        return max(requests, 0 if mode == "requests" else endpoint.in_flight_tokens / self.max_token_concurrency)


class ProbabilisticAdmitter(Plugin, frozen=True):
    """Sheds requests of a priority below 0 more and more often as the pool fills."""

    queue_depth_threshold: Positive = 5
    kv_cache_util_threshold: _Usage = 0.8
    power: Annotated[float, Meta(gt=0, le=20)] = 5
    k: PositiveAmount = 300

    @property
    def needs(self) -> EndpointAttribute:
        return SERVER_LOAD

    def sheds(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> bool:
        detector = UtilizationDetector(0, self.queue_depth_threshold, self.kv_cache_util_threshold, "1h")
        return bool(cycle.context.chance.random() < self.k * min(1e9, detector.saturation(candidates)) ** self.power)
