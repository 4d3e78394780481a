"""AMD: the device plugin with its node labeller, and the DRA driver. Both may offer partitions in place of cards."""

import math
import re
from collections.abc import Hashable, Mapping

from gpuledger.catalog.clouds import aks_vendor, cloud_labels
from gpuledger.catalog.vendor import (
    PCI_ATTRIBUTE,
    Accelerator,
    PluginCards,
    Vendor,
    counter_keys,
    model_name,
    numbered_card,
    pci_address,
    present,
    spread,
    whole_number,
)
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pools import Offer
from gpuledger.cluster.quantity import Exact, ratio

GPU = "amd.com/gpu"
_PARTITION_RESOURCE = re.compile(r"amd\.com/([sdtqc]px)_nps\d+")
_COUNTING_LABEL = re.compile(r"(?:beta\.)?amd\.com/gpu\.(device-id|product-name)\.(.+)")
_PARTITIONS = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
# CPX makes a partition of each compute die. Other cards are taken to have eight, unless a slice shows otherwise.
_DIES = {"MI300A": 6, "MI308X": 4, "MI300X": 8, "MI325X": 8}


class Amd(Vendor):
    name = "amd"
    brand = "AMD"
    drivers = ("gpu.amd.com",)
    resources = (GPU,)
    card_type = "amdgpu"
    public_labels = ("amd.com/gpu.", "beta.amd.com/gpu.", "feature.node.kubernetes.io/amd-gpu")
    public_attributes = ("type", "productName", "partitionProfile", "pciAddr", "parentPciAddr", "family", "isVF")

    def share_by_name(self, resource: str) -> Exact | None:
        match = _PARTITION_RESOURCE.fullmatch(resource)
        return ratio(1, _PARTITIONS[match[1]]) if match else super().share_by_name(resource)

    def labelled_model(self, node: Node) -> str:
        names = present(_label(node, "product-name")) or sorted(_counts(node, "product-name"))
        models = " + ".join(model_name(self.brand, name) for name in names)
        return models or model_name(self.brand, cloud_labels(node, ("amd",)).name.upper())

    def labelled_count(self, node: Node) -> int:
        counts = _counts(node, "device-id") or _counts(node, "product-name")
        return sum(counts.values()) or cloud_labels(node, ("amd",)).cards

    def promises_cards(self, node: Node) -> bool:
        detected = node.metadata.labels.get("feature.node.kubernetes.io/amd-gpu") == "true"
        return detected or aks_vendor(node) == "amd" or bool(_label(node, "device-id")) or super().promises_cards(node)

    def plugin_cards(self, node: Node, units: Mapping[str, int]) -> PluginCards:
        model = self.labelled_model(node)
        if set(units) == {GPU}:
            # Under the default naming, `gpu` counts partitions. The counting labels may then count them too.
            per_card = _partitions(_label(node, "compute-memory-partition"), model)
            count = self.labelled_count(node)
            if per_card > 1 and not (0 < count < units[GPU] and units[GPU] % count == 0):
                return spread(units, units_per_card=per_card)
            return spread(units, count=count, units_per_card=0 if count else per_card)
        sizes = {resource: _partitions(resource.removeprefix("amd.com/"), model) or 1 for resource in units}
        needed = sum(math.ceil(units[resource] / size) for resource, size in sizes.items())
        count = self.labelled_count(node)
        is_count_of_cards = needed <= count < sum(units.values())
        divides = GPU not in units and all(units[resource] % size == 0 for resource, size in sizes.items())
        return PluginCards(
            count=count if is_count_of_cards else needed,
            shares={resource: ratio(1, size) for resource, size in sizes.items()},
            exact=is_count_of_cards or count == needed or divides,
        )

    def card_in_name(self, device: str) -> str:
        """Only a partition mode's entry tells. In `gpu-1-128` the numbers are the partition's own."""
        return numbered_card(device) if "px-nps" in device else ""

    def describe(self, offer: Offer) -> Accelerator | None:
        model = model_name(self.brand, offer.attribute("productName"))
        role = offer.attribute("type")
        pci = pci_address(offer.attribute("parentPciAddr", PCI_ATTRIBUTE, "pciAddr"))
        # `deviceID` names the product in newer releases, so only `parentDeviceID` can tell cards apart.
        parents = [(name, value) for name in ("parentDeviceID", "gpuIndex") if (value := offer.attribute(name))]
        keys: tuple[Hashable, ...] = (*present(pci), *parents, *counter_keys(offer))
        share: Exact | None = 1
        is_virtual = offer.attribute("isVF") == "true"
        if "partitions" in offer.device.capacity or (offer.device.allow_multiple_allocations and offer.counters):
            role = offer.id.device  # One entry per partition mode, each for the whole card.
        elif role == "amdgpu-partition":
            profile = offer.attribute("partitionProfile")
            per_card = _partitions(profile, model)
            count_siblings = keys and profile.startswith("cpx") and not any(name in model for name in _DIES)
            share = ratio(1, per_card) if per_card and not count_siblings else None
        elif is_virtual and offer.counters:
            share, is_virtual = None, False
        exact = not is_virtual and (share == 1 or bool(keys))
        return Accelerator(model=model, share=share, card_keys=keys, role=role, card_ids=present(pci), exact=exact)


def _partitions(profile: str, model: str) -> int:
    """How many partitions a card has in a mode such as `cpx_nps4`; 0 for other text."""
    mode = profile[:3].lower()
    if mode == "cpx":
        return next((dies for name, dies in _DIES.items() if name in model), _PARTITIONS[mode])
    return _PARTITIONS.get(mode, 0)


def _label(node: Node, name: str) -> str:
    labels = node.metadata.labels
    return labels.get(f"amd.com/gpu.{name}") or labels.get(f"beta.amd.com/gpu.{name}", "")


def _counts(node: Node, name: str) -> dict[str, int]:
    """Labels such as `beta.amd.com/gpu.device-id.740f=2` hold a value in the key, and count the cards that have it."""
    if "amd.com/" not in "".join(node.metadata.labels):
        return {}
    return {
        match[2]: whole_number(value)
        for key, value in node.metadata.labels.items()
        if "amd.com/" in key and (match := _COUNTING_LABEL.fullmatch(key)) and match[1] == name
    }
