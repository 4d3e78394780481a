"""All that a running router remembers. Only its event loop touches it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from random import Random

from gpuledger.router.config import Config
from gpuledger.router.decide import Denial, Routing, decide
from gpuledger.router.endpoints import Endpoint, PoolMembers
from gpuledger.router.plugins import InferenceRequest
from gpuledger.router.prefix import PrefixIndex
from gpuledger.telemetry.series import OTHER_MODELS

MAX_MODELS = 200
_MAX_NAME_CHARACTERS = 256
_UNUSED_SECONDS = 3600


class Unserved:
    """Requests that found no endpoint, by model. Clients choose the names, so only so many are kept.

    Names from the operator or from a model server have room of their own, which no client can fill.
    """

    def __init__(self, models: Iterable[str]) -> None:
        self.counts = dict.fromkeys((*models, OTHER_MODELS), 0)
        self._most_trusted = len(self.counts) + MAX_MODELS
        # Of the others, when each was last asked for, the earliest first.
        self._asked_at: dict[str, float] = {}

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


class Router:
    def __init__(
        self, config: Config, *, models: Iterable[str] = (), priorities: Mapping[str, int] = {}, seed: int | None = None
    ) -> None:
        self.config = config
        self.endpoints: list[Endpoint] = []
        self.has_pool = False
        self.priorities = self._given_priorities = dict(priorities)
        self.unserved = Unserved(models)
        self.refusals = Counter(dict.fromkeys(Denial, 0))
        self.routed = self.in_flight = 0
        self._index = PrefixIndex(config.prefix) if config.prefix else None
        self._chance = Random(seed)

    def follow(self, roster: PoolMembers | None) -> None:
        """An endpoint that stays keeps its readings and its count of requests."""
        self.has_pool, roster = roster is not None, roster or PoolMembers(())
        before = {(each.member.pod, each.member.uid, each.address): each for each in self.endpoints}
        self.endpoints, self.priorities = [], {**roster.priorities, **self._given_priorities}
        for member in roster.members:
            endpoint = before.pop((member.pod, member.uid, member.address), None) or Endpoint(member)
            endpoint.member = member
            self.endpoints.append(endpoint)
        # A server that turns unready is most often starting again, with an empty cache.
        for endpoint in (*before.values(), *(each for each in self.endpoints if each.member.trouble)):
            if self._index:
                self._index.forget(endpoint)

    def route(self, request: InferenceRequest, now: float) -> Routing:
        """The caller must `release` the pick when its request ends."""
        decision = decide(self.config, self.endpoints, request, self._index, now, self._chance)
        if decision.refusal is Denial.NO_ENDPOINT:
            self.unserved.count(request.model, now)
        elif decision.picks:
            pick = decision.picks[0]
            pick.picks += 1
            self.routed += 1
            self.hold(pick)
            if self._index and decision.blocks:
                self._index.record(decision.blocks, pick)
        return decision

    def hold(self, endpoint: Endpoint) -> None:
        endpoint.in_flight += 1
        self.in_flight += 1

    def release(self, endpoint: Endpoint) -> None:
        endpoint.in_flight -= 1
        self.in_flight -= 1
