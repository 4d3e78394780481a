"""The policies of flow control: whose request goes next, in what order a tenant's go, and when a band may send."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from gpuledger.router.plugins import Amount, InferenceRequest, Plugin, PluginContext, PositiveAmount, Share

_MAX_PROGRAMS = 50_000


class QueuePlace(NamedTuple):
    """The lowest goes first."""

    rank: float
    number: int
    since: float


class OrderingPolicy(Plugin, frozen=True):
    """First come, first served."""

    ROLE = "an ordering policy"

    def rank(self, request: InferenceRequest, now: float, ttl_seconds: float) -> float:
        return 0


class DeadlineOrdering(OrderingPolicy, frozen=True):
    def rank(self, request: InferenceRequest, now: float, ttl_seconds: float) -> float:
        return now + ttl_seconds


class SloOrdering(OrderingPolicy, frozen=True):
    """By when the client wants its first token. A request that does not say goes last."""

    @property
    def headers(self) -> Sequence[str]:
        return "x-llm-d-slo-ttft-ms", "x-slo-ttft-ms"

    def rank(self, request: InferenceRequest, now: float, ttl_seconds: float) -> float:
        with suppress(ValueError):
            if (milliseconds := float(next(filter(None, map(request.headers.get, self.headers)), ""))) >= 0:
                return now + milliseconds / 1000
        return math.inf


class FairnessPolicy(Plugin, frozen=True):
    """The tenants take turns."""

    ROLE = "a fairness policy"

    def next_flow(self, heads: Mapping[str, QueuePlace], context: PluginContext, now: float) -> str:
        """`heads` has each tenant's first request, starting with the tenant that has waited longest for a turn."""
        return next(iter(heads))

    def charge(self, flow: str, tokens: float, context: PluginContext, now: float) -> None:
        """The tenant was served this much."""


class GlobalOrder(FairnessPolicy, frozen=True):
    """One queue for all tenants."""

    def next_flow(self, heads: Mapping[str, QueuePlace], context: PluginContext, now: float) -> str:
        return min(heads, key=heads.__getitem__)


class LeastServiceFairness(FairnessPolicy, frozen=True):
    """The tenant that has lately been served the fewest tokens goes first."""

    COUNTS_TOKENS = True

    strategy: Literal["las"] = "las"
    las_weight_service: Amount = 0.8
    las_weight_head_wait: Amount = 0.2
    las_half_life_seconds: Amount = 60
    eviction_ttl_seconds: PositiveAmount = 3600
    # Tenants are forgotten as requests come, so no sweep is needed.
    eviction_sweep_seconds: PositiveAmount = 300

    def next_flow(self, heads: Mapping[str, QueuePlace], context: PluginContext, now: float) -> str:
        accounts = self._accounts(context)
        served = {flow: self._decayed(accounts.get(flow), now) for flow in heads}
        most, longest = max(served.values()) or 1, now - min(each.since for each in heads.values()) or 1
        return max(
            heads,
            key=lambda flow: (
                self.las_weight_head_wait * (now - heads[flow].since) / longest
                - self.las_weight_service * served[flow] / most
            ),
        )

    def charge(self, flow: str, tokens: float, context: PluginContext, now: float) -> None:
        accounts = self._accounts(context)
        accounts[flow] = self._decayed(accounts.pop(flow, None), now) + tokens, now
        while len(accounts) > _MAX_PROGRAMS or next(iter(accounts.values()))[1] < now - self.eviction_ttl_seconds:
            accounts.popitem(last=False)

    def _accounts(self, context: PluginContext) -> OrderedDict[str, tuple[float, float]]:
        """By tenant, its tokens and when they were counted, the earliest first."""
        return context.state_of(self, OrderedDict[str, tuple[float, float]])

    def _decayed(self, account: tuple[float, float] | None, now: float) -> float:
        tokens, at = account or (0, now)
        return tokens * math.pow(0.5, max(0, now - at) / (self.las_half_life_seconds or math.inf))


class UsageLimitPolicy(Plugin, frozen=True):
    ROLE = "a usage limit policy"

    def ceiling(self, priority: int, priorities: Sequence[int], saturation: float, context: PluginContext) -> float:
        """The saturation at which this priority must wait. `priorities` are all that are known, the highest first."""
        raise NotImplementedError


class StaticLimit(UsageLimitPolicy, frozen=True):
    threshold: PositiveAmount = 1

    def ceiling(self, priority: int, priorities: Sequence[int], saturation: float, context: PluginContext) -> float:
        return self.threshold


class PriorityHoldback(UsageLimitPolicy, frozen=True):
    """Keeps room for the higher priorities."""

    min_ceiling: Share
    max_ceiling: Annotated[float, Meta(gt=0, le=1)] = 1
    shape: Literal["linear"] = "linear"
    domain: Literal["rank", "value"] = "rank"

    def __post_init__(self) -> None:
        if self.min_ceiling >= self.max_ceiling:
            raise ValueError("minCeiling must be less than maxCeiling")

    def ceiling(self, priority: int, priorities: Sequence[int], saturation: float, context: PluginContext) -> float:
        if self.domain == "rank":
            below = priorities.index(priority) / max(1, len(priorities) - 1)
        else:
            below = (priorities[0] - priority) / max(1, priorities[0] - priorities[-1])
        return self.max_ceiling - below * (self.max_ceiling - self.min_ceiling)


class ReflectiveCeiling(UsageLimitPolicy, frozen=True):
    """The fuller the pool, the fewer of their turns the lower priorities may use."""

    def ceiling(self, priority: int, priorities: Sequence[int], saturation: float, context: PluginContext) -> float:
        if saturation >= 1 or saturation < 1 - priorities.index(priority) * saturation / max(1, len(priorities) - 1):
            return 1
        turn = next(context.state_of(self, count))
        return 0 if turn % max(1, round(saturation / (1 - saturation))) else 1
