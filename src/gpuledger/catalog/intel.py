"""Intel's GPUs, and its Gaudi accelerators, which have a plugin and a driver of their own."""

import re
from collections.abc import Mapping

from gpuledger.catalog.clouds import cloud_labels
from gpuledger.catalog.vendor import (
    PCI_ATTRIBUTE,
    Accelerator,
    Vendor,
    model_name,
    pci_address,
    present,
    whole_number,
)
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pools import Offer

_COUNTING_LABEL = re.compile(r"gpu\.intel\.com/device-id\.\w+-(\w+)\.count")
_ADDRESS_IN_NAME = re.compile(r"(\w{4})-(\w{2})-(\w{2})-(\w)-0x\w+")
# Only some labels and slices give a product name, but both give the PCI id.
_PRODUCTS = {"56c0": "Flex 170", "56c1": "Flex 140", "0bd5": "Max 1550", "0bd6": "Max 1550", "0bda": "Max 1100"}


class Intel(Vendor):
    name = "intel"
    brand = "Intel"
    drivers = ("gpu.intel.com",)
    resources = ("gpu.intel.com/i915", "gpu.intel.com/xe", "gpu.intel.com/dxg", "intel.com/gpu")
    public_labels = ("gpu.intel.com/", "HealthIssues")
    public_attributes = ("type", "model", "family", "driver", "pciId", "pciAddress", "health", "healthy")

    def labelled_model(self, node: Node) -> str:
        if product := node.metadata.labels.get("gpu.intel.com/product"):
            return _model(product, "")
        return " + ".join(_model("", pci_id) for pci_id in sorted(_counts(node)))

    def labelled_count(self, node: Node) -> int:
        return sum(_counts(node).values()) or whole_number(node.metadata.labels.get("gpu.intel.com/device.count"))

    def describe(self, offer: Offer) -> Accelerator | None:
        return Accelerator(
            model=_model(offer.attribute("model"), offer.attribute("pciId")),
            card_ids=present(_address(offer)),
            illness=_illness(offer),
            exact=offer.attribute("type") != "vf",  # The parent of a virtual function is not published.
        )


class Gaudi(Vendor):
    name = "intel"
    brand = "Intel"
    drivers = ("gaudi.intel.com",)
    resources = ("habana.ai/gaudi", "intel.com/gaudi")
    fallback_model = "Gaudi"

    def labelled_model(self, node: Node) -> str:
        return "Intel Gaudi" if cloud_labels(node, ("habana",)).name else ""

    def labelled_count(self, node: Node) -> int:
        return cloud_labels(node, ("habana",)).cards

    def describe(self, offer: Offer) -> Accelerator | None:
        return Accelerator(
            model=model_name(self.brand, offer.attribute("model")),
            card_ids=present(_address(offer), offer.attribute("serial")),
            illness=_illness(offer),
        )


def _model(product: str, pci_id: str) -> str:
    pci_id = pci_id.lower().removeprefix("0x")
    if product in ("", "Unknown"):
        product = _PRODUCTS.get(pci_id) or (f"GPU 0x{pci_id}" if pci_id else "")
    return model_name("Intel", product.replace("Data Center GPU", ""))


def _counts(node: Node) -> Mapping[str, int]:
    if "gpu.intel.com/" not in "".join(node.metadata.labels):
        return {}
    return {
        match[1]: whole_number(value)
        for key, value in node.metadata.labels.items()
        if key.startswith("gpu.intel.com/") and (match := _COUNTING_LABEL.fullmatch(key))
    }


def _address(offer: Offer) -> str:
    in_name = _ADDRESS_IN_NAME.fullmatch(offer.id.device)
    return pci_address(
        offer.attribute(PCI_ATTRIBUTE, "pciAddress") or (in_name.expand(r"\1:\2:\3.\4") if in_name else "")
    )


def _illness(offer: Offer) -> str:
    if offer.attribute("health").lower() == "unhealthy" or offer.attribute("healthy") == "false":
        return "its health attribute says unhealthy"
    return ", ".join(f"taint {taint}" for taint in offer.device.taints if taint.blocks and "HealthIssues" in taint.key)
