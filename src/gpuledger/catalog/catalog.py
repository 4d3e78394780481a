"""All vendors behind one door."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from msgspec.structs import replace

from gpuledger.catalog.amd import Amd
from gpuledger.catalog.cards import Card, make_cards
from gpuledger.catalog.clouds import PUBLIC_LABELS
from gpuledger.catalog.config import VERSION, CatalogConfig, ConfiguredVendor
from gpuledger.catalog.example import Example
from gpuledger.catalog.intel import Gaudi, Intel
from gpuledger.catalog.neuron import Neuron
from gpuledger.catalog.nvidia import Nvidia
from gpuledger.catalog.tpu import Tpu
from gpuledger.catalog.vendor import Accelerator, PluginCards, Renamer, Vendor, model_name, spread
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pools import Offer, Pool
from gpuledger.cluster.selectors import parse_selector
from gpuledger.errors import InputError

# Drivers whose devices are known not to be accelerators, so that they raise no `unknown-driver`.
_OTHER_DRIVERS = (
    "compute-domain.nvidia.com",
    "dra.net",
    "dra.cpu",
    "dra.memory",
    "qat.intel.com",
    "sriovnetwork.k8snetworkplumbingwg.io",
)
_DEFAULTS = CatalogConfig(VERSION)


class Catalog:
    def __init__(self, config: CatalogConfig = _DEFAULTS, source: str = "") -> None:
        built_in = (Nvidia(), Amd(), Intel(), Gaudi(), Neuron(), Tpu(), Example())
        self.vendors: tuple[Vendor, ...] = (*map(ConfiguredVendor, config.vendors), *built_in)
        self._ignored_resources = frozenset(config.ignore.resources)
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
            *(prefix for vendor in self.vendors for prefix in vendor.public_labels),
            *(each.key for _, picks in self._rules for each in picks.match_expressions),
        )
        for at, rule in enumerate(config.nodes):
            if self.vendor_of_resource(rule.resource) is None:
                raise InputError(f"{source}: nodes[{at}].resource: no vendor has {rule.resource}; add it under vendors")

    @property
    def annotations(self) -> dict[str, Renamer]:
        return {key: rename for vendor in self.vendors for key, rename in vendor.annotations.items()}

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
        return {vendor: self._plugin_cards(vendor, node, offered) for vendor, offered in units.items()}

    def _plugin_cards(self, vendor: Vendor, node: Node, units: dict[str, int]) -> PluginCards:
        rules = [rule for rule, picks in self._rules if rule.resource in units and picks.matches(node.metadata.labels)]
        factors = {rule.resource: rule.units_per_card for rule in reversed(rules) if rule.units_per_card}
        parts = [spread({resource: units[resource]}, units_per_card=each) for resource, each in factors.items()]
        if rest := {resource: total for resource, total in units.items() if resource not in factors}:
            # The node's labels count all its cards, so they say nothing about the rest alone.
            parts.append(spread(rest) if factors else vendor.plugin_cards(node, rest))
        cards = parts[0]
        for part in parts[1:]:
            shares = {**cards.shares, **part.shares}
            cards = PluginCards(count=cards.count + part.count, shares=shares, exact=cards.exact and part.exact)
        told = next((model_name(vendor.brand, rule.model) for rule in rules if rule.model), "")
        return replace(cards, model=told or cards.model or vendor.labelled_model(node))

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
