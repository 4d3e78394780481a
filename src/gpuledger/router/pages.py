"""The data sources of a config: where an endpoint's pages are, and how often to read them."""

import re
from typing import Annotated, Literal, NamedTuple, TypeAlias

from msgspec import Meta

from gpuledger.cluster.times import parse_duration
from gpuledger.router.endpoints import PoolMember, joined
from gpuledger.router.plugins import Plugin

_Port: TypeAlias = Annotated[int, Meta(ge=1, le=65535)]


class Location(NamedTuple):
    scheme: str
    ip: str
    port: int
    path: str

    @property
    def address(self) -> str:
        return joined(self.ip, self.port)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}{self.path}"


class EndpointChanges(Plugin, frozen=True):
    """The source that tells plugins of endpoints that come and go. Here every plugin is told."""


class GpuExtractor(Plugin, frozen=True):
    ROLE = "a dcgm-extractor, which a dcgm-data-source needs"


class Source(Plugin, frozen=True):
    ROLE = "a data source"

    scheme: Literal["http", "https"] = "http"
    path: str = "/metrics"
    insecure_skip_verify: bool = True
    ca_cert_path: str = ""
    client_cert_path: str = ""
    client_key_path: str = ""
    interval: str = "0"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"/[!\"$-~]*", self.path):
            raise ValueError(f"path {self.path!r} must start with a slash, and have no space or # in it")
        try:
            parse_duration(self.interval)
        except ValueError as error:
            raise ValueError(f"interval {error}") from error


class MetricsSource(Source, frozen=True):
    port: _Port | None = None

    def location_of(self, member: PoolMember) -> Location:
        return Location(self.scheme, member.ip, self.port or member.port, self.path)


class GpuSource(Source, frozen=True):
    port: _Port = 9400
    use_node_address: bool = False

    def location_of(self, member: PoolMember) -> Location:
        """It has no `ip` for a pod whose node's address is not known. A listed address is its own node."""
        ip = member.node_ip if self.use_node_address and member.pod.namespace else member.ip
        return Location(self.scheme, ip, self.port, self.path)

    def is_sidecar_of(self, member: PoolMember) -> bool:
        """A pod on the host's network has its node's address, where the exporter shows everyone's GPUs."""
        return not member.pod.namespace or not (self.use_node_address or member.ip == member.node_ip)


class Timing(NamedTuple):
    tick_seconds: float = 0.05
    # How long a reading outlasts the scrape that should have replaced it.
    stale_seconds: float = 2

    def period_seconds(self, source: Source) -> float:
        return max(1, round(parse_duration(source.interval) / self.tick_seconds)) * self.tick_seconds

    def lifetime_seconds(self, source: Source) -> float:
        return self.period_seconds(source) + self.stale_seconds
