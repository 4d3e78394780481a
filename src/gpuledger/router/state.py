"""All that a running router remembers. Only its event loop touches it."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from random import Random

from gpuledger.router.config import Config
from gpuledger.router.decide import Denial, LoadShare, Routing, can_serve, candidate_of, decide, trouble_of
from gpuledger.router.endpoints import Endpoint, PoolMembers
from gpuledger.router.filters import stage_of
from gpuledger.router.plugins import (
    EndpointState,
    InferenceRequest,
    InFlightProducer,
    PluginContext,
    PrefixSource,
    RoutingCycle,
)
from gpuledger.telemetry.series import OTHER_MODELS

MAX_MODELS = 200
_MAX_NAME_CHARACTERS = 256
_UNUSED_SECONDS = 3600
# Measuring its plugins would add a fifth to every decision. A prime, so that it keeps step with no client.
_TIMED_EVERY = 31


class Unserved:
    """Requests that found no endpoint, by model. Clients choose the names, so only so many are kept.

    Names from the operator or from a model server have room of their own, which no client can fill.
    """

    def __init__(self, models: Iterable[str]) -> None:
        self.counts = dict.fromkeys((*models, OTHER_MODELS), 0)
        self._most_trusted = len(self.counts) + MAX_MODELS
        # Of the others, when each was last asked for, the earliest first.
        self._asked_at: dict[str, float] = {}

    @property
    def trusted(self) -> list[str]:
        return list(filter(self.is_trusted, self.counts))

    def is_trusted(self, model: str) -> bool:
        return model in self.counts and model not in self._asked_at and model != OTHER_MODELS

    def trust(self, models: Iterable[str]) -> None:
        for model in models:
            if len(self.counts) - len(self._asked_at) < self._most_trusted and _is_plain(model):
                self._asked_at.pop(model, None)
                self.counts.setdefault(model, 0)

    def count(self, model: str, now: float) -> None:
        while self._asked_at and self._asked_at[oldest := next(iter(self._asked_at))] < now - _UNUSED_SECONDS:
            del self._asked_at[oldest], self.counts[oldest]
        is_new = model not in self.counts
        if is_new and (len(self._asked_at) >= MAX_MODELS or not _is_plain(model)):
            model = OTHER_MODELS
        elif is_new or self._asked_at.pop(model, None) is not None:
            self._asked_at[model] = now
        self.counts[model] = self.counts.get(model, 0) + 1


def _is_plain(model: str) -> bool:
    return 0 < len(model) <= _MAX_NAME_CHARACTERS and model.isprintable()


def new_context(config: Config, chance: Random) -> PluginContext:
    """With empty indexes."""
    sources = {name: each for name, each in config.plugins.items() if isinstance(each, PrefixSource)}
    indexes = {id(each): each.new_index() for each in sources.values()}
    named = {name if isinstance(name, str) else "": indexes[id(each)] for name, each in sources.items()}
    return PluginContext(config.plugins, named, {}, chance)


class Router:
    def __init__(
        self, config: Config, *, models: Iterable[str] = (), priorities: Mapping[str, int] = {}, seed: int | None = None
    ) -> None:
        self.config = config
        self.roster = PoolMembers(())
        self.endpoints: list[Endpoint] = []
        self.has_pool = False
        self.priorities = self._given_priorities = dict(priorities)
        self.unserved = Unserved(models)
        self.refusals = Counter(dict.fromkeys(Denial, 0))
        self.routed = self.in_flight = 0
        self.context = new_context(config, Random(seed))
        self.indexes = list(dict.fromkeys(self.context.indexes.values()))
        self._counts_tokens = any(each.COUNTS_TOKENS for each in config.plugins.values())

    def follow(self, roster: PoolMembers | None) -> None:
        """An endpoint that stays keeps its readings and its count of requests."""
        self.has_pool, self.roster = roster is not None, roster or PoolMembers(())
        before = {(each.member.pod, each.member.uid, each.address): each for each in self.endpoints}
        self.endpoints, self.priorities = [], {**self.roster.priorities, **self._given_priorities}
        for member in self.roster.members:
            endpoint = before.pop((member.pod, member.uid, member.address), None) or Endpoint(member)
            endpoint.member = member
            self.endpoints.append(endpoint)
            if member.trouble:
                self.note_outage(endpoint)
        for endpoint in before.values():
            for index in self.indexes:
                index.forget(endpoint)
        for model, split in self.roster.splits.items():
            self.unserved.trust((model or "", *split.models))

    def note_outage(self, endpoint: Endpoint) -> None:
        for index in self.indexes:
            index.note_outage(endpoint)

    def ready(self, now: float) -> list[EndpointState]:
        return [candidate_of(each, now) for each in self.endpoints if not (each.refuses or trouble_of(each, now))]

    def saturation(self, now: float) -> dict[str, float]:
        """By stage, as flow control sees it. Empty where nothing could serve a request."""
        ready = self.ready(now)
        for screener in self.config.screeners:
            ready = screener.covered(ready)
        stages = defaultdict(list)
        for each in ready if can_serve(self.config, ready) else ():
            stages[stage_of(each)].append(each)
        return {stage: self.config.detector.saturation(own, counts_unseen=True) for stage, own in stages.items()}

    def route(self, request: InferenceRequest, now: float) -> Routing:
        """The caller must `finish` a routing that has a pick, when its request ends."""
        started = time.perf_counter()
        cycle = RoutingCycle(
            request, self.endpoints, now, self.context, timings=None if self.routed % _TIMED_EVERY else []
        )
        routing = decide(self.config, cycle)
        if routing.refusal is Denial.NO_ENDPOINT:
            self.unserved.count(request.model, now)
        if not routing.picks:
            return routing
        self.routed += 1
        self.in_flight += 1
        routing.shares = self._shares(cycle)
        for share in routing.shares:
            share.endpoint.picks += 1
            share.endpoint.given += 1
            _add(share, 1)
        for observer in self.config.observers:
            observer.after_pick(cycle)
        for index in self.indexes if request.prompt else ():
            for reader in {routing.picks[0], cycle.prefill or routing.picks[0]}:
                cycle.lookup(index).record(reader)
        routing.seconds = time.perf_counter() - started
        return routing

    def note_served(self, routing: Routing, address: str) -> None:
        """Envoy may have gone on to a fallback."""
        if served := next((each for each in routing.picks if each.address == address), None):
            _add(share := routing.shares[0], -1)
            share.endpoint = served
            _add(share, 1)

    def finish_stages(self, routing: Routing) -> None:
        """Only the destination still works on the request."""
        while len(routing.shares) > 1:
            _add(routing.shares.pop(), -1)

    def finish_prompt(self, routing: Routing) -> None:
        """The answer has begun."""
        self.finish_stages(routing)
        share = routing.shares[0]
        share.endpoint.in_flight_tokens -= share.prompt_tokens
        share.prompt_tokens = 0

    def finish(self, routing: Routing) -> None:
        self.in_flight -= 1
        while routing.shares:
            _add(routing.shares.pop(), -1)

    def _shares(self, cycle: RoutingCycle) -> list[LoadShare]:
        workers = list(dict.fromkeys(filter(None, (cycle.destinations[0], cycle.prefill, *cycle.encoders))))
        if not self._counts_tokens:
            return list(map(LoadShare, workers))
        shares = list(map(LoadShare, workers, cycle.uncached_tokens(workers)))
        shares[0].output_tokens = self.context.plugin("", InFlightProducer).output_tokens(cycle.request)
        return shares


def _add(share: LoadShare, sign: int) -> None:
    share.endpoint.in_flight += sign
    share.endpoint.in_flight_tokens += sign * (share.prompt_tokens + share.output_tokens)
