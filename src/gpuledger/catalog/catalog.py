"""All vendors behind one door."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache, reduce

from msgspec.structs import replace

from gpuledger.catalog import compute_domains, kai
from gpuledger.catalog.amd import Amd
from gpuledger.catalog.cards import Card, make_cards
from gpuledger.catalog.clouds import PUBLIC_LABELS
from gpuledger.catalog.config import VERSION, CatalogConfig, ConfiguredVendor
from gpuledger.catalog.example import Example
from gpuledger.catalog.gpushare import Gpushare
from gpuledger.catalog.hami import Hami
from gpuledger.catalog.intel import Gaudi, Intel
from gpuledger.catalog.koordinator import VENDOR_LABEL, Koordinator
from gpuledger.catalog.neuron import Neuron
from gpuledger.catalog.nvidia import Nvidia
from gpuledger.catalog.scheme import Renamer, Scheme, SharedPool
from gpuledger.catalog.tpu import Tpu
from gpuledger.catalog.unknown import suggests_accelerator
from gpuledger.catalog.vendor import Accelerator, PluginCards, Vendor, model_name, side_by_side, spread
from gpuledger.catalog.volcano import Volcano
from gpuledger.cluster.devices import CLASS_RESOURCE_PREFIX
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pools import Offer, Pool
from gpuledger.cluster.quantity import ratio
from gpuledger.cluster.selectors import parse_selector
from gpuledger.errors import InputError

# Drivers whose devices are known not to be accelerators, so that they raise no `unknown-driver`.
_OTHER_DRIVERS = (
    compute_domains.DRIVER,
    "dra.net",
    "dra.cpu",
    "dra.memory",
    "qat.intel.com",
    "sriovnetwork.k8snetworkplumbingwg.io",
)
_SCHEMES = (Hami(), Volcano(), Koordinator(), Gpushare())
# The annotations of nodes and pods that schemes read, each with a way to rename the cards in it.
SHARING_ANNOTATIONS: dict[str, Renamer] = kai.ANNOTATIONS | {
    key: rename for scheme in _SCHEMES for key, rename in scheme.annotations.items()
}
_DEFAULTS = CatalogConfig(VERSION)


class Catalog:
    def __init__(self, config: CatalogConfig = _DEFAULTS, source: str = "") -> None:
        built_in = (Nvidia(), Amd(), Intel(), Gaudi(), Neuron(), Tpu(), Example())
        self.vendors: tuple[Vendor, ...] = (*map(ConfiguredVendor, config.vendors), *built_in)
        self._ignored_resources = frozenset(config.ignore.resources)
        taken = {*self._ignored_resources, *(name for vendor in config.vendors for name in vendor.resources)}
        self.schemes: tuple[Scheme, ...] = tuple(each for each in _SCHEMES if taken.isdisjoint(each.resources))
        self._by_resource = {name: scheme for scheme in self.schemes for name in scheme.resources}
        self.is_unexplained = lru_cache(maxsize=4096)(self._is_unexplained)
        self._other_drivers = frozenset(_OTHER_DRIVERS + config.ignore.drivers)
        self._by_driver = {
            driver: vendor
            for vendor in reversed(self.vendors)
            for driver in vendor.drivers
            if driver not in config.ignore.drivers
        }
        self.vendor_of_resource = lru_cache(maxsize=4096)(self._vendor_of_resource)
        self._rules = [(rule, parse_selector(rule.selector)) for rule in config.nodes]
        self._public_labels = (
            *PUBLIC_LABELS,
            VENDOR_LABEL,
            *(prefix for vendor in self.vendors for prefix in vendor.public_labels),
            *(each.key for _, picks in self._rules for each in picks.match_expressions),
        )
        for at, rule in enumerate(config.nodes):
            if self.vendor_of_resource(rule.resource) is None and rule.resource not in self._by_resource:
                raise InputError(f"{source}: nodes[{at}].resource: no vendor has {rule.resource}; add it under vendors")

    def is_public_label(self, key: str) -> bool:
        """Whether a label or taint describes hardware. Those that the catalog file selects nodes by have to count."""
        return key.startswith(self._public_labels)

    def is_public_attribute(self, name: str) -> bool:
        is_standard = name.startswith("resource.kubernetes.io/")
        return is_standard or any(name.rpartition("/")[2] in vendor.public_attributes for vendor in self.vendors)

    def _vendor_of_resource(self, resource: str) -> Vendor | None:
        if resource in self._ignored_resources:
            return None
        return next((vendor for vendor in self.vendors if vendor.share_by_name(resource)), None)

    def scheme_of_resource(self, resource: str) -> Scheme | None:
        return self._by_resource.get(resource)

    def _is_unexplained(self, resource: str) -> bool:
        """Whether it suggests an accelerator and is no vendor's. A scheme explains its own where it runs."""
        is_known = resource in self._ignored_resources or self.vendor_of_resource(resource)
        return not is_known and not resource.startswith(CLASS_RESOURCE_PREFIX) and suggests_accelerator(resource)

    def vendor_of_driver(self, driver: str) -> Vendor | None:
        return self._by_driver.get(driver)

    def knows_driver(self, driver: str) -> bool:
        return driver in self._by_driver or driver in self._other_drivers

    def promising(self, node: Node) -> list[Vendor]:
        """The vendors whose cards a node's labels promise, apart from those that the user chose to ignore."""
        return [
            vendor
            for vendor in self.vendors
            if vendor.promises_cards(node) and self._ignored_resources.isdisjoint(vendor.resources)
        ]

    def plugin_cards(self, node: Node) -> dict[Vendor, PluginCards]:
        units: dict[Vendor, dict[str, int]] = defaultdict(dict)
        for resource in sorted({*node.status.allocatable, *node.status.capacity}):
            if (vendor := self.vendor_of_resource(resource)) and (total := node.units(resource).installed):
                units[vendor][resource] = total
        found = {vendor: self._plugin_cards(vendor, node, offered) for vendor, offered in units.items()}
        for scheme in self.schemes:
            if shared := self._shared_cards(scheme, node):
                return found | {shared[0]: self._in_pool(shared[1], shared[0], node, units[shared[0]])}
        return found

    def _shared_cards(self, scheme: Scheme, node: Node) -> tuple[Vendor, SharedPool] | None:
        if not scheme.may_run_on(node):
            return None
        vendor = next((each for each in self.vendors if each.name == scheme.vendor(node)), None)
        if vendor is None:
            return None
        counts = (
            -(-node.units(rule.resource).installed // rule.units_per_card)
            for rule, picks in self._rules
            if rule.units_per_card and rule.resource in scheme.resources and picks.matches(node.metadata.labels)
        )
        pool = scheme.pool(node, next(counts, 0) or vendor.labelled_count(node))
        return (vendor, pool) if pool and pool.resource not in self._ignored_resources else None

    def _in_pool(self, pool: SharedPool, vendor: Vendor, node: Node, units: dict[str, int]) -> PluginCards:
        """The vendor's own plugin may offer the same cards beside the scheme."""
        count, names = len(pool.cards), [*units, pool.resource]
        shares = {name: min(1, ratio(count, node.units(name).installed)) for name in names}
        model = self._told_model(vendor, node, names) or pool.cards[0].model or vendor.labelled_model(node)
        return PluginCards(count=count, shares=shares, overlapping=True, shared=pool, model=model)

    def _told_model(self, vendor: Vendor, node: Node, resources: Collection[str]) -> str:
        rules = (
            rule for rule, picks in self._rules if rule.resource in resources and picks.matches(node.metadata.labels)
        )
        return next((model_name(vendor.brand, rule.model) for rule in rules if rule.model), "")

    def _plugin_cards(self, vendor: Vendor, node: Node, units: dict[str, int]) -> PluginCards:
        rules = [rule for rule, picks in self._rules if rule.resource in units and picks.matches(node.metadata.labels)]
        factors = {rule.resource: rule.units_per_card for rule in reversed(rules) if rule.units_per_card}
        parts = [spread({resource: units[resource]}, units_per_card=each) for resource, each in factors.items()]
        if rest := {resource: total for resource, total in units.items() if resource not in factors}:
            # The node's labels count all its cards, so they say nothing about the rest alone.
            parts.append(spread(rest) if factors else vendor.plugin_cards(node, rest))
        cards = reduce(side_by_side, parts)
        return replace(cards, model=self._told_model(vendor, node, units) or cards.model or vendor.labelled_model(node))

    def dra_cards(self, offers: Iterable[tuple[Offer, Pool]], node: Node | None) -> list[Card]:
        """The cards that the devices of one site are parts of."""
        described: dict[Vendor, list[tuple[Offer, Pool, Accelerator]]] = defaultdict(list)
        for offer, pool in offers:
            if (vendor := self._by_driver.get(offer.id.driver)) and (about := vendor.describe(offer)):
                described[vendor].append((offer, pool, about))
        return [
            card
            for vendor, devices in described.items()
            for card in make_cards(vendor, devices, vendor.labelled_model(node) if node else "")
        ]
