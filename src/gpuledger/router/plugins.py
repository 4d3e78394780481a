"""What the plugins of a config have in common. A plugin is its own parameters, and has no state."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Annotated, NamedTuple, TypeAlias

from msgspec import Meta, Struct

from gpuledger.cluster.meta import CheckedPart
from gpuledger.router.endpoints import Endpoint, Load

# The bounds keep out NaN and infinity.
Number: TypeAlias = Annotated[float, Meta(ge=-1e100, le=1e100)]
Share: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=10**9)]
Positive: TypeAlias = Annotated[int, Meta(ge=1, le=10**9)]
Name: TypeAlias = Annotated[str, Meta(min_length=1)]

LOAD_PRODUCER, GPU_PRODUCER = "core-metrics-extractor", "dcgm-extractor"


class EndpointAttribute(NamedTuple):
    """With no name, whatever the producer always gives."""

    producer: str
    name: str = ""


SERVER_LOAD = EndpointAttribute(LOAD_PRODUCER)
GPU_UTILIZATION = EndpointAttribute(GPU_PRODUCER, "GPUUtilization")


class InferenceRequest(NamedTuple):
    model: str = ""
    # What the model reads, as it stands in the body.
    prompt: bytes = b""
    cache_salt: bytes = b""
    priority: int = 0
    # The addresses that the gateway allows, each with a port or with none. None allows all.
    subset: frozenset[str] | None = None


class EndpointState(Struct, gc=False):
    """An endpoint as one decision sees it. Readings that have expired are not here."""

    endpoint: Endpoint
    load: Load
    load_age_seconds: float
    gpu_utilization: float | None
    # How much of the prompt it is thought to have in its cache.
    matched_share: float = 0
    matched_tokens: int = 0

    @property
    def labels(self) -> Mapping[str, str]:
        return self.endpoint.member.labels

    def value_of(self, attribute: EndpointAttribute) -> float | None:
        return self.gpu_utilization if attribute.producer == GPU_PRODUCER else self.load.custom.get(attribute.name)


class Plugin(CheckedPart, frozen=True):
    @property
    def needs(self) -> EndpointAttribute | None:
        return None


class Filter(Plugin, frozen=True):
    def keep(self, candidates: list[EndpointState]) -> list[EndpointState]:
        raise NotImplementedError


class Scorer(Plugin, frozen=True):
    def scores(self, candidates: Sequence[EndpointState], request: InferenceRequest) -> list[float]:
        """Each from 0 to 1. A candidate that lacks the reading gets 0."""
        raise NotImplementedError


class Picker(Plugin, frozen=True):
    max_num_of_endpoints: Count = 1

    def rank(self, score: float, chance: Random) -> tuple[float, float]:
        """The highest is picked."""
        raise NotImplementedError


def attribute_of(name: str, producer: str) -> EndpointAttribute:
    if "/" in name and not producer:
        raise ValueError(f"the attribute {name} has a slash; give its producer in `producer`")
    return EndpointAttribute(producer or LOAD_PRODUCER, name)
