"""NVIDIA: the device plugin with the labels of the GPU operator and of the clouds, and the DRA driver."""

import re
from collections.abc import Hashable, Mapping

from msgspec.structs import replace

from gpuledger.catalog import gke, kubevirt, nvidia_plugin
from gpuledger.catalog.clouds import aks_vendor, cloud_labels
from gpuledger.catalog.mig import find_profile
from gpuledger.catalog.nvidia_plugin import GPU, MIG_PREFIX, PRODUCT_LABEL, REPLICA_RESOURCES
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
    side_by_side,
)
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pools import Offer
from gpuledger.cluster.quantity import Exact

_HEALTH_TAINTS = ("gpu.nvidia.com/xid", "gpu.nvidia.com/gpu-lost")
_VGPU_MODEL = re.compile(r"\bGRID\b| \d+[ABCQ]$")
# The driver's names for cards that clouds call by a short one.
_FULL_NAMES = {"t4": "Tesla T4", "p4": "Tesla P4", "k80": "Tesla K80", "m60": "Tesla M60"}
_GKE_NAMES = {
    "a100": "A100 SXM4 40GB",
    "a100-80gb": "A100 SXM4 80GB",
    "h100-80gb": "H100 80GB HBM3",
    "h100-mega-80gb": "H100 80GB HBM3",
    "h200-141gb": "H200",
    "p100": "Tesla P100 PCIE 16GB",
    "v100": "Tesla V100 SXM2 16GB",
}
_AWS_NAMES = {"a100": "A100 SXM4 {}GB", "h100": "H100 80GB HBM3", "v100": "Tesla V100 SXM2 {}GB"}


class Nvidia(Vendor):
    name = "nvidia"
    brand = "NVIDIA"
    drivers = ("gpu.nvidia.com",)
    resources = (GPU, *REPLICA_RESOURCES)
    public_labels = (
        *("nvidia.com/gpu.count", "nvidia.com/gpu.family", "nvidia.com/gpu.memory", "nvidia.com/gpu.present"),
        *("nvidia.com/gpu.replicas", "nvidia.com/gpu.sharing-strategy", PRODUCT_LABEL, "nvidia.com/vgpu.present"),
        *(MIG_PREFIX, "nvidia.com/mig.strategy", "gpu.nvidia.com/"),
    )
    public_attributes = ("type", "productName", "brand", "architecture", "profile", "pcieBusID", "addressingMode")

    def share_by_name(self, resource: str) -> Exact | None:
        if resource.startswith(MIG_PREFIX) and (profile := find_profile(resource)):
            return profile.share("")
        return 1 if kubevirt.is_passed_through(resource) else super().share_by_name(resource)

    def share_in_name(self, name: str) -> Exact:
        profile = find_profile(name)
        return profile.share("") if profile else 1

    def labelled_model(self, node: Node) -> str:
        labels = node.metadata.labels
        if product := labels.get(PRODUCT_LABEL):
            return _model(product)
        if gke := _short_name(labels.get("cloud.google.com/gke-accelerator", "")):
            return _model(_GKE_NAMES.get(gke) or _FULL_NAMES.get(gke) or gke.upper())
        cloud = cloud_labels(node, ("nvidia", ""))
        eks = labels.get("k8s.amazonaws.com/accelerator", "")
        name = _short_name(cloud.name or (eks if eks.startswith("nvidia") else ""))
        template = _AWS_NAMES.get(name) if cloud.on_aws or eks else None
        if template and (cloud.memory_mib or "{}" not in template):
            return _model(template.format(round(cloud.memory_mib / 1024)))
        return _model(_FULL_NAMES.get(name) or name.upper())

    def labelled_count(self, node: Node) -> int:
        return nvidia_plugin.card_count(node)

    def promises_cards(self, node: Node) -> bool:
        present_label = node.metadata.labels.get("nvidia.com/gpu.present") == "true"
        return present_label or aks_vendor(node).startswith("nvidia") or super().promises_cards(node)

    def plugin_cards(self, node: Node, units: Mapping[str, int]) -> PluginCards:
        model = self.labelled_model(node)
        in_machines = {name: total for name, total in units.items() if kubevirt.is_passed_through(name)}
        if in_machines:
            return self._beside_machines(node, units, in_machines)
        cards = nvidia_plugin.plugin_cards(node, units, model)
        is_vgpu = node.metadata.labels.get("nvidia.com/vgpu.present") == "true" or _VGPU_MODEL.search(model)
        return replace(cards, exact=cards.exact and not is_vgpu, one_unit_each=gke.gives_one_unit(node, cards.count))

    def _beside_machines(self, node: Node, units: Mapping[str, int], in_machines: Mapping[str, int]) -> PluginCards:
        """A node that has changed between containers and machines keeps the old resources, with no healthy unit."""
        others = {name: total for name, total in units.items() if name not in in_machines and node.units(name).healthy}
        live = {name: total for name, total in in_machines.items() if node.units(name).healthy}
        if not others:
            return kubevirt.plugin_cards(live or in_machines, self.labelled_count(node))
        cards = self.plugin_cards(node, others)
        return side_by_side(cards, kubevirt.plugin_cards(live, 0)) if live else cards

    def describe(self, offer: Offer) -> Accelerator | None:
        name = offer.id.device
        role = offer.attribute("type") or ("mig" if "-mig-" in name else "gpu")
        if role not in ("gpu", "mig", "vfio"):
            return None  # Early releases published IMEX channels under this driver.
        model = _model(offer.attribute("productName"))
        uuid = offer.attribute("uuid")
        pci = pci_address(offer.attribute(PCI_ATTRIBUTE, "pcieBusID"))
        # The UUID of a vfio twin is made up from its address, so it is the address that joins it to its card.
        card_ids = present(offer.attribute("parentUUID") if role == "mig" else uuid, pci)
        keys: tuple[Hashable, ...] = card_ids + counter_keys(offer)
        card_name = name.partition("-mig-")[0] if role == "gpu" or "-mig-" in name else ""
        if card_name and (role == "gpu" or not keys):
            keys += ((offer.id.pool, card_name),)
        share = self.share_on(offer, model) if role == "mig" else 1
        is_vgpu = offer.attribute("brand") in ("NvidiaVCS", "NvidiaVWS", "GRID") or bool(_VGPU_MODEL.search(model))
        return Accelerator(
            model=model,
            share=share,
            card_keys=keys,
            role=role,
            own_ids=present(uuid) if role == "mig" else (),
            card_ids=card_ids,
            card_name=card_name,
            illness=", ".join([f"taint {t}" for t in offer.device.taints if t.blocks and t.key in _HEALTH_TAINTS]),
            exact=not is_vgpu and share is not None,
        )

    def share_on(self, offer: Offer, model: str) -> Exact | None:
        profile = find_profile(offer.attribute("profile") or offer.id.device)
        return profile.share(model) if profile else None

    def card_in_name(self, device: str) -> str:
        return numbered_card(device)


def _model(product: str) -> str:
    """How a card is shared or split is no part of its name."""
    return model_name("NVIDIA", product.removesuffix("-SHARED").partition("-MIG-")[0].partition(" MIG ")[0])


def _short_name(label: str) -> str:
    return label.lower().removeprefix("nvidia-").removeprefix("tesla-")
