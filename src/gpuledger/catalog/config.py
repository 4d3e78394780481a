"""The catalog file: vendors that are not built in, and facts that a cluster does not publish."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

import msgspec

from gpuledger.catalog.vendor import (
    PCI_ATTRIBUTE,
    Accelerator,
    Vendor,
    counter_keys,
    model_name,
    pci_address,
    present,
    whole_number,
)
from gpuledger.cluster.coerce import read_settings
from gpuledger.cluster.meta import EMPTY, CheckedPart
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pools import Offer
from gpuledger.cluster.selectors import parse_selector
from gpuledger.errors import InputError

VERSION = 1
Positive: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
Name: TypeAlias = Annotated[str, msgspec.Meta(min_length=1)]


class DriverConfig(CheckedPart, frozen=True):
    name: Name
    match: Mapping[str, str] = EMPTY
    model_attribute: str = ""
    card_attribute: str = ""


class VendorConfig(CheckedPart, frozen=True):
    name: Name
    model: str = ""
    model_label: str = ""
    count_label: str = ""
    resources: tuple[Name, ...] = ()
    drivers: tuple[DriverConfig, ...] = ()


class NodeRule(CheckedPart, frozen=True):
    resource: Name
    selector: str = ""
    units_per_card: Positive | None = None
    model: str = ""


class IgnoreConfig(CheckedPart, frozen=True):
    drivers: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()


class CatalogConfig(CheckedPart, frozen=True):
    version: int
    vendors: tuple[VendorConfig, ...] = ()
    nodes: tuple[NodeRule, ...] = ()
    ignore: IgnoreConfig = IgnoreConfig()


def parse_config(data: Any, source: str) -> CatalogConfig:
    config = read_settings(data, CatalogConfig, source, name="a catalog file", version=VERSION)
    try:
        for rule in config.nodes:
            parse_selector(rule.selector)
        for at, vendor in enumerate(config.vendors):
            if not (vendor.resources or vendor.drivers):
                raise InputError(f"vendors[{at}] needs resources or drivers")
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    return config


class ConfiguredVendor(Vendor):
    def __init__(self, config: VendorConfig) -> None:
        self._config = config
        self._drivers = {driver.name: driver for driver in config.drivers}
        self.name = config.name.lower()
        self.brand = config.name
        self.drivers = tuple(self._drivers)
        self.resources = config.resources
        self.public_labels = present(config.model_label, config.count_label)
        self.public_attributes = tuple(name for each in config.drivers for name in (each.model_attribute, *each.match))
        self.fallback_model = config.model or Vendor.fallback_model

    def labelled_model(self, node: Node) -> str:
        return model_name(self.brand, node.metadata.labels.get(self._config.model_label, ""))

    def labelled_count(self, node: Node) -> int:
        return whole_number(node.metadata.labels.get(self._config.count_label))

    def describe(self, offer: Offer) -> Accelerator | None:
        driver = self._drivers[offer.id.driver]
        if any(offer.attribute(name) != value for name, value in driver.match.items()):
            return None
        card = present(offer.attribute(driver.card_attribute))
        return Accelerator(
            model=model_name(self.brand, offer.attribute(driver.model_attribute)),
            share=None,
            card_keys=card or counter_keys(offer),
            own_ids=present(offer.attribute("uuid")),
            card_ids=card + present(pci_address(offer.attribute(PCI_ATTRIBUTE))),
        )
