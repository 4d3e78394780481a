"""The `flowControl` section of a config, as it is written and with its defaults filled in."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec import field

from gpuledger.cluster.meta import CheckedPart
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.times import parse_duration
from gpuledger.router.flow_policies import FairnessPolicy, GlobalOrder, OrderingPolicy, StaticLimit, UsageLimitPolicy
from gpuledger.router.plugins import Name, Plugin

_DEFAULT_BYTES, _DEFAULT_BAND_REQUESTS = 10**9, 5000


class PluginRef(CheckedPart, frozen=True):
    plugin_ref: Name


class BandSection(CheckedPart, frozen=True):
    priority: int = 0
    max_bytes: str = "0"
    max_requests: str = "0"
    max_bytes_per_flow: str = "0"
    max_requests_per_flow: str = "0"
    ttl: str = field(default="", name="defaultRequestTTL")
    fairness_policy_ref: str = ""
    ordering_policy_ref: str = ""


class FlowSection(CheckedPart, frozen=True):
    saturation_detector: PluginRef | None = None
    max_bytes: str = str(_DEFAULT_BYTES)
    max_requests: str = "0"
    ttl: str = field(default="60s", name="defaultRequestTTL")
    no_endpoint_ttl: str = field(default="", name="noEndpointRequestTTL")
    priority_bands: tuple[BandSection, ...] = ()
    default_priority_band: BandSection = BandSection()
    default_negative_priority_band: BandSection | None = None
    usage_limit_policy_plugin_ref: str = ""
    enable_eviction: bool = False


class BandSettings(NamedTuple):
    """The limits are on what waits. Infinity is none."""

    requests: float
    bytes: float
    flow_requests: float
    flow_bytes: float
    ttl_seconds: float
    fairness: FairnessPolicy
    ordering: OrderingPolicy


class FlowSettings(NamedTuple):
    requests: float
    bytes: float
    no_endpoint_ttl_seconds: float
    # By priority. The other two are for those that are not listed.
    bands: Mapping[int, BandSettings]
    default_band: BandSettings
    negative_band: BandSettings
    usage_limit: UsageLimitPolicy
    evicts: bool

    def band(self, priority: int) -> BandSettings:
        return self.bands.get(priority) or (self.negative_band if priority < 0 else self.default_band)


def flow_settings(section: FlowSection, named: Callable[[str, type[Plugin]], Any]) -> FlowSettings:
    """Raises ValueError. `named` finds a plugin of a kind."""

    def band(written: BandSection) -> BandSettings:
        fairness, ordering = written.fairness_policy_ref, written.ordering_policy_ref
        return BandSettings(
            _limit(written.max_requests, _DEFAULT_BAND_REQUESTS),
            _limit(written.max_bytes, _DEFAULT_BYTES),
            _limit(written.max_requests_per_flow),
            _limit(written.max_bytes_per_flow),
            parse_duration(written.ttl or section.ttl) or math.inf,
            # Whoever names only an order means it to hold across tenants.
            named(fairness, FairnessPolicy) if fairness else GlobalOrder() if ordering else FairnessPolicy(),
            named(ordering, OrderingPolicy) if ordering else OrderingPolicy(),
        )

    bands = {each.priority: band(each) for each in section.priority_bands}
    if len(bands) < len(section.priority_bands):
        raise ValueError("two bands have the same priority")
    limit = section.usage_limit_policy_plugin_ref
    return FlowSettings(
        _limit(section.max_requests),
        _limit(section.max_bytes),
        parse_duration(section.no_endpoint_ttl or section.ttl) or math.inf,
        bands,
        band(section.default_priority_band),
        band(section.default_negative_priority_band or section.default_priority_band),
        named(limit, UsageLimitPolicy) if limit else StaticLimit(),
        section.enable_eviction,
    )


def _limit(text: str, unset: float = math.inf) -> float:
    return math.ceil(Quantity(text).value) or unset
