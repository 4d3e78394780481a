"""A pool as it is now: the slices of its newest generation, put together."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from gpuledger.cluster.devices import Device, DeviceId, PoolId, ResourceSlice, qualify
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.selectors import NodeSelector


class CounterId(NamedTuple):
    slice: str
    counter_set: str
    counter: str


def site_of(slice_: ResourceSlice, device: Device) -> str:
    """Where a device is counted: its node or, if several nodes reach it, its pool in brackets."""
    where = device if slice_.spec.per_device_node_selection else slice_.spec
    return where.node_name or (where.node_selector and where.node_selector.only_node) or f"({slice_.pool_id})"


def is_node(site: str) -> bool:
    return not site.startswith("(")


class Offer(Struct, frozen=True, gc=False):
    """A device together with what its slice and pool say about it."""

    id: DeviceId
    device: Device
    slice: ResourceSlice
    site: str
    counters: tuple[tuple[CounterId, Exact], ...]

    def attribute(self, *names: str) -> str:
        """The first of these attributes that has a value, as text, under either spelling of its name."""
        attributes = self.device.attributes
        for name in names:
            found = attributes.get(name) or attributes.get(f"{self.id.driver}/{name}")
            if found and (text := found.text):
                return text
        return ""

    def capacities(self) -> dict[str, Exact]:
        return {qualify(name, self.id.driver): each.value.value for name, each in self.device.capacity.items()}

    @property
    def node_selector(self) -> NodeSelector | None:
        """For a device that belongs to no single node, those that reach it. None means all."""
        return (self.device if self.slice.spec.per_device_node_selection else self.slice.spec).node_selector


class Pool(Struct, frozen=True, gc=False):
    id: PoolId
    generation: int
    slices_seen: int
    slices_expected: int
    offers: Mapping[str, Offer]
    counters: Mapping[CounterId, Exact]
    # Why the scheduler would refuse the whole pool; "" if it is valid.
    fault: str
    sites: frozenset[str]

    @property
    def complete(self) -> bool:
        return self.slices_seen == self.slices_expected


def build_pool(pool_id: PoolId, slices: Iterable[ResourceSlice]) -> Pool:
    ordered = sorted(slices, key=lambda slice_: slice_.metadata.name)
    generation = max(slice_.spec.pool.generation for slice_ in ordered)
    newest = [slice_ for slice_ in ordered if slice_.spec.pool.generation == generation]
    counters = {
        CounterId(slice_.metadata.name, counter_set.name, name): counter.value.value
        for slice_ in newest
        for counter_set in slice_.spec.shared_counters
        for name, counter in counter_set.counters.items()
    }
    # Up to Kubernetes 1.34 a set's name is unique only in its slice; later, sets have slices of their own.
    in_pool = {(key.counter_set, key.counter): key for key in counters}
    offers: dict[str, Offer] = {}
    fault = ""
    apart = [each.name for slice_ in newest if not slice_.spec.devices for each in slice_.spec.shared_counters]
    if len(set(apart)) < len(apart):
        fault = f"it defines the counter set {max(apart, key=apart.count)} twice"
    for slice_ in newest:
        for device in slice_.spec.devices:
            if device.name in offers:
                fault = f"it lists device {device.name} twice"
                continue
            uses = []
            for use in device.consumes_counters:
                if not (use.counters or any(key.counter_set == use.counter_set for key in counters)):
                    fault = f"device {device.name} draws on {use.counter_set}, which no slice defines"
                for name, counter in use.counters.items():
                    key = CounterId(slice_.metadata.name, use.counter_set, name)
                    if key not in counters:
                        key = in_pool.get((use.counter_set, name), key._replace(slice=""))
                    if key not in counters:
                        fault = f"device {device.name} draws on {use.counter_set}/{name}, which no slice defines"
                    uses.append((key, counter.value.value))
            offers[device.name] = Offer(
                DeviceId(*pool_id, device.name), device, slice_, site_of(slice_, device), tuple(uses)
            )
    expected = max(slice_.spec.pool.resource_slice_count for slice_ in newest) or len(newest)
    return Pool(
        pool_id,
        generation,
        len(newest),
        expected,
        offers,
        counters,
        fault,
        frozenset(offer.site for offer in offers.values()),
    )
