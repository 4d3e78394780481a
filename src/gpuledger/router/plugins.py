"""What a config's plugins have in common. A plugin is its own parameters, and keeps any state in a `RoutingCycle`."""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from time import perf_counter
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from msgspec import Meta, Struct

from gpuledger.cluster.meta import EMPTY, CheckedPart
from gpuledger.router.endpoints import Endpoint, Load

T = TypeVar("T")

# The bounds keep out NaN and infinity.
Number: TypeAlias = Annotated[float, Meta(ge=-1e100, le=1e100)]
Amount: TypeAlias = Annotated[float, Meta(ge=0, le=1e12)]
PositiveAmount: TypeAlias = Annotated[float, Meta(ge=1e-9, le=1e12)]
Share: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=10**12)]
Positive: TypeAlias = Annotated[int, Meta(ge=1, le=10**12)]
Name: TypeAlias = Annotated[str, Meta(min_length=1)]
HeaderName: TypeAlias = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]+\Z")]

LOAD_PRODUCER, GPU_PRODUCER = "core-metrics-extractor", "dcgm-extractor"
TOKEN_BYTES = 4
DEFAULT_FLOW = "default-flow"


class EndpointAttribute(NamedTuple):
    """With no name, whatever the producer always gives."""

    producer: str
    name: str = ""


SERVER_LOAD = EndpointAttribute(LOAD_PRODUCER)
GPU_UTILIZATION = EndpointAttribute(GPU_PRODUCER, "GPUUtilization")


class InferenceRequest(NamedTuple):
    model: str = ""
    # What the model reads: as it stands in the body or, once it is rendered, its tokens at four bytes each.
    prompt: bytes = b""
    cache_salt: bytes = b""
    priority: int = 0
    # The addresses that the gateway allows, each with a port or with none. None allows all.
    subset: frozenset[str] | None = None
    # Those that the router or a plugin reads, by their names in lower case.
    headers: Mapping[str, str] = EMPTY
    # The tenant.
    flow: str = DEFAULT_FLOW
    # A hash of each image, video or sound.
    media: frozenset[int] = frozenset()
    # As the client named it, where `model` is another.
    asked_model: str = ""

    @property
    def tokens(self) -> int:
        return len(self.prompt) // TOKEN_BYTES


class EndpointState(Struct, gc=False):
    """An endpoint as one decision sees it. Readings that have expired are not here."""

    endpoint: Endpoint
    load: Load
    load_age_seconds: float
    gpu_utilization: float | None

    @property
    def labels(self) -> Mapping[str, str]:
        return self.endpoint.member.labels

    def value_of(self, attribute: EndpointAttribute) -> float | None:
        return self.gpu_utilization if attribute.producer == GPU_PRODUCER else self.load.custom.get(attribute.name)


class PrefixMatch(Struct, frozen=True, gc=False):
    """How much of a prompt an endpoint is thought to have in its cache."""

    share: float = 0
    tokens: int = 0
    # Those that another server could fetch from it.
    offered_tokens: int = 0


NO_MATCH = PrefixMatch()


class Lookup(NamedTuple):
    """One prompt in one index."""

    # Only of the endpoints that have some of it.
    matches: Mapping[Endpoint, PrefixMatch]
    # Notes that an endpoint was sent the prompt.
    record: Callable[[Endpoint], None]


class CacheIndex:
    """What each endpoint has in a cache."""

    def look_up(self, request: InferenceRequest, endpoints: Sequence[Endpoint], now: float) -> Lookup:
        raise NotImplementedError

    def forget(self, endpoint: Endpoint) -> None:
        """The endpoint has left the pool."""
        raise NotImplementedError

    def note_outage(self, endpoint: Endpoint) -> None:
        """A server that turns unready or refuses connections is most often starting again, with an empty cache."""
        self.forget(endpoint)

    @property
    def blocks(self) -> int:
        raise NotImplementedError


class PluginReference(NamedTuple):
    """One plugin's use of another. An empty name stands for the default, if there is one."""

    name: str
    kind: "type[Plugin]"


class Plugin(CheckedPart, frozen=True):
    # For an error's words, where a plugin of this kind is called for.
    ROLE: ClassVar[str] = "a plugin"
    # Whether it needs the number of a request's tokens, or its media.
    COUNTS_TOKENS: ClassVar[bool] = False

    @property
    def needs(self) -> EndpointAttribute | None:
        return None

    @property
    def references(self) -> Sequence[PluginReference]:
        return ()

    @property
    def headers(self) -> Sequence[str]:
        """Those of a request that it reads."""
        return ()

    @property
    def profile_names(self) -> Sequence[str]:
        """The profiles that must exist."""
        return ()


class PrefixSource(Plugin, frozen=True):
    ROLE = "a producer of prefix matches"

    def new_index(self) -> CacheIndex:
        raise NotImplementedError


class InFlightProducer(Plugin, frozen=True):
    ROLE = "an inflight-load-producer"

    add_estimated_output_tokens: bool = False
    output_ratio: Amount = 1.5
    max_estimated_output_tokens: Count | None = None
    prefix_match_info_producer_name: str = ""
    # It has no effect without a syncer, and there is none.
    sync_cross_replica_state: bool = False

    @property
    def references(self) -> Sequence[PluginReference]:
        name = self.prefix_match_info_producer_name
        return [PluginReference(name, PrefixSource)] if name else []

    def output_tokens(self, request: InferenceRequest) -> int:
        if not self.add_estimated_output_tokens:
            return 0
        estimate, most = round(request.tokens * self.output_ratio), self.max_estimated_output_tokens
        return estimate if most is None else min(estimate, most)


class PluginContext(NamedTuple):
    """What plugins share from one request to the next."""

    # By name, and the default of each kind by that kind.
    plugins: Mapping[str | type[Plugin], Plugin]
    # By the name of a producer of prefix matches. The default is also under "".
    indexes: Mapping[str, CacheIndex]
    states: dict[int, Any]
    chance: Random

    def plugin(self, name: str, kind: type[T]) -> T:
        found = self.plugins[name or kind]  # type: ignore[index]
        assert isinstance(found, kind)
        return found

    def state_of(self, plugin: Plugin, new: Callable[[], T]) -> T:
        # Two plugins with the same parameters are equal, and still have a state each.
        if id(plugin) not in self.states:
            self.states[id(plugin)] = new()
        state: T = self.states[id(plugin)]
        return state


class RoutingCycle(Struct):
    """The scheduling of one request, through one or more profiles."""

    request: InferenceRequest
    endpoints: Sequence[Endpoint]
    now: float
    context: PluginContext
    # By the profiles that have run. The first of each is the pick, and the rest are its fallbacks.
    picks: dict[str, list[Endpoint]] = {}
    # What the profile handler makes of them: where the request goes, who reads its prompt, and who its media.
    destinations: list[Endpoint] = []
    prefill: Endpoint | None = None
    encoders: list[Endpoint] = []
    # The pick of the stage before, which the next should be near.
    peer: Endpoint | None = None
    request_headers: dict[str, str] = {}
    response_headers: dict[str, str] = {}
    lookups: dict[CacheIndex, Lookup] = {}
    # Where the request is one of those that are timed: each plugin's step, name and seconds.
    timings: list[tuple[str, str, float]] | None = None

    def timed(
        self, step: str, name: str, call: Callable[[Any, "RoutingCycle"], T], candidates: list[EndpointState]
    ) -> T:
        if self.timings is None:
            return call(candidates, self)
        started = perf_counter()
        found = call(candidates, self)
        self.timings.append((step, name, perf_counter() - started))
        return found

    def lookup(self, index: CacheIndex) -> Lookup:
        if (found := self.lookups.get(index)) is None:
            found = self.lookups[index] = index.look_up(self.request, self.endpoints, self.now)
        return found

    def matches(self, producer: str) -> Mapping[Endpoint, PrefixMatch]:
        index = self.context.indexes.get(producer)
        return self.lookup(index).matches if index and self.request.prompt else {}

    def uncached_tokens(self, endpoints: Sequence[Endpoint]) -> list[int]:
        """Of the prompt, those that each would have to read."""
        matches = self.matches(self.context.plugin("", InFlightProducer).prefix_match_info_producer_name)
        return [max(0, self.request.tokens - matches.get(each, NO_MATCH).tokens) for each in endpoints]


class Filter(Plugin, frozen=True):
    # A preference gives way where it would leave only saturated endpoints.
    IS_PREFERENCE: ClassVar[bool] = False

    def keep(self, candidates: list[EndpointState], cycle: RoutingCycle) -> list[EndpointState]:
        raise NotImplementedError


class Scorer(Plugin, frozen=True):
    def scores(self, candidates: Sequence[EndpointState], cycle: RoutingCycle) -> list[float]:
        """Each from 0 to 1. A candidate that lacks the reading gets 0."""
        raise NotImplementedError


class Picker(Plugin, frozen=True):
    max_num_of_endpoints: Count = 1

    def rank(self, score: float, candidate: EndpointState, chance: Random) -> tuple[float, float]:
        """The highest is picked."""
        raise NotImplementedError

    def first(self, scores: list[float], candidates: Sequence[EndpointState], chance: Random) -> int:
        """The place of the pick, where no fallback is wanted."""
        return max(range(len(scores)), key=lambda at: self.rank(scores[at], candidates[at], chance))


class PickObserver(Plugin, frozen=True):
    def after_pick(self, cycle: RoutingCycle) -> None:
        """Called once a request is really sent on. It may note the picks, and add headers."""
        raise NotImplementedError


def attribute_of(name: str, producer: str) -> EndpointAttribute:
    if "/" in name and not producer:
        raise ValueError(f"the attribute {name} has a slash; give its producer in `producer`")
    return EndpointAttribute(producer or LOAD_PRODUCER, name)
