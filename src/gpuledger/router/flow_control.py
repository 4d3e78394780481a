"""Flow control: while the pool is saturated or empty, requests wait here, by priority and by tenant. No clock."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from gpuledger.router.decide import Denial, Routing
from gpuledger.router.flow_policies import GlobalOrder, QueuePlace
from gpuledger.router.flow_settings import BandSettings, FlowSettings
from gpuledger.router.plugins import InferenceRequest
from gpuledger.router.state import Router
from gpuledger.runtime.logs import log

# Deadlines are looked at this often, since that takes a look at every request.
_SWEEP_SECONDS = 0.05
# After an eviction that made no room, the servers get this long to show its effect.
_EVICTION_SECONDS = 0.25
# An answer's token costs a server about this many of a prompt's.
_OUTPUT_WEIGHT = 2
_PLACE = attrgetter("place")


@dataclass(eq=False, slots=True)
class Ticket:
    """A request that waits."""

    request: InferenceRequest
    size: int
    place: QueuePlace
    # Called once, with a pick or a refusal, unless the ticket is withdrawn.
    settle: Callable[[Routing], None]
    is_waiting: bool = True


class _BandQueue:
    def __init__(self, settings: BandSettings) -> None:
        self.settings = settings
        # Both by tenant, in the order of their turns.
        self.flows: dict[str, list[Ticket]] = {}
        self.heads: dict[str, QueuePlace] = {}
        self.requests = self.bytes = 0

    def add(self, ticket: Ticket) -> None:
        insort(queue := self.flows.setdefault(ticket.request.flow, []), ticket, key=_PLACE)
        self.heads[ticket.request.flow] = queue[0].place
        self.requests, self.bytes = self.requests + 1, self.bytes + ticket.size

    def remove(self, ticket: Ticket, *, had_turn: bool) -> None:
        queue = self.flows[flow := ticket.request.flow]
        del queue[bisect_left(queue, ticket.place, key=_PLACE)]
        self.requests, self.bytes = self.requests - 1, self.bytes - ticket.size
        if had_turn or not queue:
            del self.heads[flow]
        if queue:
            self.heads[flow] = queue[0].place
        else:
            del self.flows[flow]

    def least_deserving(self, newcomer: Ticket | None = None) -> Ticket:
        """The last request of the tenant that has the most. Of equals, the newcomer's own tenant gives way."""
        if isinstance(self.settings.fairness, GlobalOrder):
            return max((queue[-1] for queue in self.flows.values()), key=_PLACE)
        longest = max(self.flows.values(), key=len)
        own = self.flows.get(newcomer.request.flow, []) if newcomer else []
        return (own if len(own) == len(longest) else longest)[-1]


class FlowController:
    def __init__(self, router: Router, settings: FlowSettings) -> None:
        self._router, self.settings = router, settings
        # Only those in which something waits.
        self._bands: dict[int, _BandQueue] = {}
        self._numbers = count()
        self._is_empty = False
        # When the pool last gained or lost all its endpoints.
        self._changed_at = self._swept_at = self._evicted_at = -math.inf
        # By priority, how to end each request that may be evicted, the newest last.
        self._evictable: dict[int, dict[Callable[[], None], None]] = {}
        self.requests = self.bytes = 0

    def tickets(self) -> Iterator[Ticket]:
        return (each for band in self._bands.values() for queue in band.flows.values() for each in queue)

    def submit(self, request: InferenceRequest, size: int, now: float, settle: Callable[[Routing], None]) -> Ticket:
        """The ticket may be settled before this returns."""
        settings = self.settings.band(request.priority)
        band = self._bands.setdefault(request.priority, _BandQueue(settings))
        place = QueuePlace(settings.ordering.rank(request, now, settings.ttl_seconds), next(self._numbers), now)
        band.add(ticket := Ticket(request, size, place, settle))
        self.requests, self.bytes = self.requests + 1, self.bytes + size
        self.dispatch(now)
        if ticket.is_waiting:
            if self._is_empty:
                self._router.unserved.count(request.model, now)
            self._make_room(ticket, band)
        return ticket

    def withdraw(self, ticket: Ticket) -> None:
        """Its client has left."""
        if ticket.is_waiting:
            self._remove(ticket)

    def dispatch(self, now: float) -> None:
        """Send on what the pool has room for, and refuse what has waited too long."""
        while self.requests and (saturation := self._saturation(now)) is not None:
            band = self._bands[priority := max(self._bands)]
            known = sorted({0, *self._bands, *self.settings.bands, *self._router.priorities.values()}, reverse=True)
            if saturation >= self.settings.usage_limit.ceiling(priority, known, saturation, self._router.context):
                if self._evict_for(priority, now):
                    continue
                break
            self._evicted_at = -math.inf
            ticket = band.flows[band.settings.fairness.next_flow(band.heads, self._router.context, now)][0]
            routing = self._route(ticket.request, now)
            self._remove(ticket, had_turn=True)
            self.charge(ticket.request, ticket.request.tokens if routing.picks else 0, 0, now)
            ticket.settle(routing)
        if self.requests and not 0 <= now - self._swept_at < _SWEEP_SECONDS:
            self._swept_at = now
            for ticket in [each for each in self.tickets() if now >= self._deadline(each)]:
                self._refuse(ticket, Denial.NO_ENDPOINT if self._is_empty else Denial.EXPIRED)

    def note_running(self, priority: int, evict: Callable[[], None]) -> None:
        """`evict` must release the request's pick at once, and must not dispatch."""
        if self.settings.evicts and priority < 0:
            self._evictable.setdefault(priority, {})[evict] = None

    def note_ended(self, priority: int, evict: Callable[[], None]) -> None:
        self._evictable.get(priority, {}).pop(evict, None)

    def charge(self, request: InferenceRequest, prompt_tokens: int, output_tokens: int, now: float) -> None:
        tokens = prompt_tokens + _OUTPUT_WEIGHT * output_tokens
        self.settings.band(request.priority).fairness.charge(request.flow, tokens, self._router.context, now)

    def refuse_all(self) -> None:
        for ticket in list(self.tickets()):
            self._refuse(ticket, Denial.SHUTTING_DOWN)

    def _evict_for(self, priority: int, now: float) -> bool:
        """End the newest request of the lowest priority, if that is lower and the pool is known to be saturated."""
        lowest = min((each for each, running in self._evictable.items() if running), default=priority)
        if lowest >= priority or 0 <= now - self._evicted_at < _EVICTION_SECONDS:
            return False
        if not all(map(self._router.config.detector.can_tell, self._router.ready(now))):
            return False
        self._evicted_at = now
        evict, _ = self._evictable[lowest].popitem()
        evict()
        return True

    def _route(self, request: InferenceRequest, now: float) -> Routing:
        """One request's fault must not hold up those behind it."""
        try:
            return self._router.route(request, now)
        except Exception:
            log.exception("a request could not be routed")
            return Routing(refusal=Denial.FAILED)

    def _saturation(self, now: float) -> float | None:
        """Of the fullest stage. None where nothing can serve."""
        saturation = max(self._router.saturation(now).values(), default=None)
        if self._is_empty != (saturation is None):
            self._is_empty, self._changed_at = saturation is None, now
        return saturation

    def _deadline(self, ticket: Ticket) -> float:
        """The wait starts afresh when the pool fills or empties, and in all is never past the longer limit."""
        busy, empty = self._bands[ticket.request.priority].settings.ttl_seconds, self.settings.no_endpoint_ttl_seconds
        since = ticket.place.since
        return min(max(since, self._changed_at) + (empty if self._is_empty else busy), since + max(busy, empty))

    def _make_room(self, ticket: Ticket, band: _BandQueue) -> None:
        """Past a limit, the request that is refused is of the lowest priority, and of its greediest tenant."""
        settings, limits, refusal = band.settings, self.settings, Denial.NO_ENDPOINT if self._is_empty else Denial.FULL
        own = band.flows[ticket.request.flow]
        is_past_bytes = settings.flow_bytes < math.inf and sum(each.size for each in own) > settings.flow_bytes
        if is_past_bytes or len(own) > settings.flow_requests or ticket.size > min(settings.bytes, limits.bytes):
            self._refuse(ticket, refusal)
        while band.requests > settings.requests or band.bytes > settings.bytes:
            self._refuse(band.least_deserving(ticket), refusal)
        while self.requests > limits.requests or self.bytes > limits.bytes:
            lowest = self._bands[min(self._bands)]
            self._refuse(lowest.least_deserving(ticket if lowest is band else None), refusal)

    def _refuse(self, ticket: Ticket, refusal: Denial) -> None:
        self._remove(ticket)
        ticket.settle(Routing(refusal=refusal))

    def _remove(self, ticket: Ticket, *, had_turn: bool = False) -> None:
        band, ticket.is_waiting = self._bands[ticket.request.priority], False
        band.remove(ticket, had_turn=had_turn)
        self.requests, self.bytes = self.requests - 1, self.bytes - ticket.size
        if not band.requests:
            del self._bands[ticket.request.priority]
