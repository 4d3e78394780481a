"""Plugins that go by who sent a request: its session, and the labels that it asks for."""

import base64
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Literal

from gpuledger.cluster.meta import CheckedPart
from gpuledger.router.endpoints import Endpoint
from gpuledger.router.plugins import (
    EndpointState,
    Filter,
    HeaderName,
    Name,
    PickObserver,
    Plugin,
    PluginReference,
    PositiveAmount,
    RoutingCycle,
    Scorer,
)

# Clients choose the IDs. This many take about 40 MB.
_MAX_SESSIONS = 200_000
_AGENT_HEADERS = ("x-claude-code-session-id", "x-session-affinity", "session-id", "session_id")


class AgentIdentity(Plugin, frozen=True):
    """Takes a coding tool's session for the tenant, where a request names none."""

    ROLE = "an agent-identity"

    additional_session_headers: tuple[HeaderName, ...] = ()

    @property
    def headers(self) -> Sequence[str]:
        return (*self.additional_session_headers, *_AGENT_HEADERS)

    def identity(self, headers: Mapping[str, str]) -> str:
        return next(filter(None, (headers.get(name.lower()) for name in self.headers)), "")


class SessionSource(CheckedPart, frozen=True):
    header: HeaderName | None = None
    attribute: Literal["agent-identity"] | None = None

    def __post_init__(self) -> None:
        if bool(self.header) == bool(self.attribute):
            raise ValueError("give a header or an attribute")


class SessionIds(CheckedPart, frozen=True):
    sources: tuple[SessionSource, ...] = (SessionSource("x-session-id"),)
    eviction_ttl_seconds: PositiveAmount = 300
    # Sessions are forgotten as requests come, so no sweep is needed.
    eviction_sweep_seconds: PositiveAmount = 10


class SessionTokens(CheckedPart, frozen=True):
    header: HeaderName = "x-session-token"


class _SessionAffinity(PickObserver, frozen=True):
    """A session is a token that names its endpoint, which the client sends back; or an ID that the router remembers."""

    strategy: Literal["encoded_endpoint_header", "session_id"] = "encoded_endpoint_header"
    profile_name: str = ""
    encoded_endpoint_header_config: SessionTokens = SessionTokens()
    session_id_config: SessionIds = SessionIds()

    @property
    def headers(self) -> Sequence[str]:
        if self.strategy == "session_id":
            return [each.header for each in self.session_id_config.sources if each.header]
        return [self.encoded_endpoint_header_config.header]

    @property
    def references(self) -> Sequence[PluginReference]:
        return [PluginReference("", AgentIdentity) for each in self.session_id_config.sources if each.attribute]

    @property
    def profile_names(self) -> Sequence[str]:
        return [self.profile_name] if self.profile_name else []

    def after_pick(self, cycle: RoutingCycle) -> None:
        if not (picks := cycle.picks.get(self.profile_name) if self.profile_name else cycle.destinations):
            return
        if self.strategy != "session_id":
            cycle.response_headers[self.encoded_endpoint_header_config.header.lower()] = _token(picks[0])
        elif (session := self._session(cycle)) is not None:
            sessions = self._sessions(cycle)
            sessions[session] = picks[0], cycle.now + self.session_id_config.eviction_ttl_seconds
            sessions.move_to_end(session)
            while len(sessions) > _MAX_SESSIONS or next(iter(sessions.values()))[1] < cycle.now:
                sessions.popitem(last=False)

    def _holders(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[bool]:
        if self.strategy != "session_id":
            token = cycle.request.headers.get(self.encoded_endpoint_header_config.header.lower())
            return [token is not None and token == _token(each.endpoint) for each in candidates]
        holder, good_until = self._sessions(cycle).get(self._session(cycle), (None, -math.inf))
        return [each.endpoint is holder and cycle.now <= good_until for each in candidates]

    def _session(self, cycle: RoutingCycle) -> int | None:
        """A hash of the ID, which may be of any length."""
        headers = cycle.request.headers
        for source in self.session_id_config.sources:
            name = source.header
            if (
                found := headers.get(name.lower())
                if name
                else cycle.context.plugin("", AgentIdentity).identity(headers)
            ):
                return hash(found)
        return None

    def _sessions(self, cycle: RoutingCycle) -> OrderedDict[int | None, tuple[Endpoint, float]]:
        return cycle.context.state_of(self, OrderedDict[int | None, tuple[Endpoint, float]])


class SessionScorer(_SessionAffinity, Scorer, frozen=True):
    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        return list(map(float, self._holders(candidates, cycle)))


class SessionFilter(_SessionAffinity, Filter, frozen=True):
    IS_PREFERENCE = True

    def keep(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
        return [c for c, holds in zip(candidates, self._holders(candidates, cycle), strict=True) if holds] or candidates


class HeaderLabelScorer(Scorer, frozen=True):
    header_name: HeaderName
    label_key: Name

    @property
    def headers(self) -> Sequence[str]:
        return [self.header_name]

    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        wanted = cycle.request.headers.get(self.header_name.lower())
        return [1 if wanted and each.labels.get(self.label_key) == wanted else 0 for each in candidates]


def _token(endpoint: Endpoint) -> str:
    return base64.b64encode(f"{endpoint.member.pod.namespace}/{endpoint.member.name}".encode()).decode()
