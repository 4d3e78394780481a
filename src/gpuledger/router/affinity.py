"""Filters and scorers that go by what an endpoint has cached of the prompt."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Literal

from gpuledger.router.endpoints import Endpoint
from gpuledger.router.plugins import (
    NO_MATCH,
    Amount,
    EndpointState,
    Filter,
    InFlightProducer,
    PickObserver,
    Plugin,
    PluginReference,
    Positive,
    PositiveAmount,
    PrefixSource,
    RoutingCycle,
    Scorer,
    Share,
)
from gpuledger.router.profiles import KV_SOURCE_HEADER


class PrefixScorer(Scorer, frozen=True):
    match_length_weight: Share = 0
    match_length_scale_tokens: Positive = 8192
    prefix_match_info_producer_name: str = ""

    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference(self.prefix_match_info_producer_name, PrefixSource)]

    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        weight, scale = self.match_length_weight, self.match_length_scale_tokens
        matches = cycle.matches(self.prefix_match_info_producer_name)
        if not weight:
            return [matches.get(each.endpoint, NO_MATCH).share for each in candidates]
        return [
            (1 - weight) * match.share + weight * min(1, match.tokens / scale) ** 2 if match else 0
            for match in [matches.get(each.endpoint) for each in candidates]
        ]


class _ReadsPrefixAndLoad(Plugin, frozen=True):
    prefix_match_info_producer_name: str = ""
    in_flight_load_producer_name: str = ""

    @property
    def references(self) -> Sequence[PluginReference]:
        return [
            PluginReference(self.prefix_match_info_producer_name, PrefixSource),
            PluginReference(self.in_flight_load_producer_name, InFlightProducer),
        ]


class PrefixAffinityFilter(_ReadsPrefixAndLoad, Filter, frozen=True):
    """Keeps the endpoints that have most of the prompt, unless the wait there is much longer than elsewhere."""

    IS_PREFERENCE = COUNTS_TOKENS = True

    affinity_threshold: Share = 0.8
    exploration_probability: Share = 0
    maxTTFTPenaltyMs: Amount = 18000
    peak_prefill_throughput: PositiveAmount = 15928
    ttft_source: Literal["prefillThroughput"] = "prefillThroughput"

    def keep(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
        matches = cycle.matches(self.prefix_match_info_producer_name)
        warm, cold = list[EndpointState](), list[EndpointState]()
        for each in candidates:
            (warm if matches.get(each.endpoint, NO_MATCH).share >= self.affinity_threshold else cold).append(each)
        if not (warm and cold) or cycle.context.chance.random() < self.exploration_probability:
            return candidates
        least_warm, least_cold = (min(each.endpoint.in_flight_tokens for each in side) for side in (warm, cold))
        penalty_ms = 1000 * (least_warm - least_cold) / self.peak_prefill_throughput
        return candidates if 0 < self.maxTTFTPenaltyMs < penalty_ms else warm


class TokenLoadScorer(Scorer, frozen=True):
    COUNTS_TOKENS = True

    queue_threshold_tokens: Positive = 4194304
    in_flight_load_producer_name: str = ""

    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference(self.in_flight_load_producer_name, InFlightProducer)]

    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        endpoints = [each.endpoint for each in candidates]
        added = zip(endpoints, cycle.uncached_tokens(endpoints), strict=True)
        return [max(0, 1 - (each.in_flight_tokens + more) / self.queue_threshold_tokens) for each, more in added]


class CostProductScorer(_ReadsPrefixAndLoad, Scorer, frozen=True):
    """The cost of an endpoint is the uncached part of the prompt, times its requests with this one."""

    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        matches = cycle.matches(self.prefix_match_info_producer_name)
        costs = [(1 - matches.get(c.endpoint, NO_MATCH).share) * (c.endpoint.in_flight + 1) for c in candidates]
        least, most = min(costs), max(costs)
        return [(most - cost) / (most - least) if most > least else 1 for cost in costs]


class NoHitScorer(Scorer, PickObserver, frozen=True):
    """Spreads the prompts that nobody has cached, so that every cache grows alike."""

    lru_size: Positive = 1024
    prefix_match_info_producer_name: str = ""
    # They named the prefix scorer when that held the index. The producer is what counts now.
    prefix_plugin_type: str = ""
    prefix_plugin_name: str = ""

    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference(self.prefix_match_info_producer_name, PrefixSource)]

    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        matches = cycle.matches(self.prefix_match_info_producer_name)
        if any(each.endpoint in matches for each in candidates):
            return [0.5] * len(candidates)
        turns = {endpoint: at for at, endpoint in enumerate(self._recent(cycle))}
        order = sorted((each.endpoint for each in candidates), key=lambda endpoint: turns.get(endpoint, -1))
        scores = {endpoint: 1 - at / max(1, len(order) - 1) for at, endpoint in enumerate(order)}
        return [scores[each.endpoint] for each in candidates]

    def after_pick(self, cycle: RoutingCycle) -> None:
        recent, matches = self._recent(cycle), cycle.matches(self.prefix_match_info_producer_name)
        for pick in (picks[0] for picks in cycle.picks.values() if picks and picks[0] not in matches):
            recent[pick] = None
            recent.move_to_end(pick)
        while len(recent) > self.lru_size:
            recent.popitem(last=False)

    def _recent(self, cycle: RoutingCycle) -> OrderedDict[Endpoint, None]:
        """The endpoints that took such a prompt, the latest last."""
        return cycle.context.state_of(self, OrderedDict[Endpoint, None])


class PeerSourceProducer(PickObserver, frozen=True):
    """Names a server from which the picked one can fetch the prompt's cache, in place of computing it."""

    prefix_match_info_producer_name: str = ""
    min_cached_token_delta: Positive = 1
    prefill_profile_name: str = "prefill"

    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference(self.prefix_match_info_producer_name, PrefixSource)]

    def after_pick(self, cycle: RoutingCycle) -> None:
        reader = (cycle.picks.get(self.prefill_profile_name) or cycle.destinations)[0]
        matches = cycle.matches(self.prefix_match_info_producer_name)
        offers = {e: match.offered_tokens for e, match in matches.items() if not (e.member.trouble or e.refuses)}
        most = max(offers.values(), default=0)
        if most - matches.get(reader, NO_MATCH).tokens >= self.min_cached_token_delta:
            best = [each for each, tokens in offers.items() if tokens == most]
            (source,) = cycle.context.chance.choices(best, [1 / (1 + (each.load.waiting or 0)) for each in best])
            cycle.request_headers[KV_SOURCE_HEADER] = source.address
