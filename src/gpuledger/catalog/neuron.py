"""AWS Inferentia and Trainium. The plugin offers the same chips twice: as devices and as cores."""

from collections.abc import Mapping

from gpuledger.catalog.clouds import cloud_labels
from gpuledger.catalog.vendor import Accelerator, PluginCards, Vendor, model_name, spread
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pools import Offer
from gpuledger.cluster.quantity import ratio

CORE = "aws.amazon.com/neuroncore"
_CHIPS = {"inf1": "Inferentia", "inf2": "Inferentia2", "trn1": "Trainium", "trn2": "Trainium2", "trn3": "Trainium3"}
# Later chips are left out because their number of logical cores is a setting.
_CORES_PER_CHIP = {"inf1": 4, "inf2": 2, "trn1": 2}


class Neuron(Vendor):
    name = "aws"
    brand = "AWS"
    drivers = ("neuron.aws.com",)
    resources = ("aws.amazon.com/neuron", "aws.amazon.com/neurondevice", CORE)
    public_labels = ("node.kubernetes.io/instance-type",)
    public_attributes = ("resourceType", "instanceType")
    fallback_model = "Neuron"

    def labelled_model(self, node: Node) -> str:
        return model_name(self.brand, _CHIPS.get(_family(node)) or cloud_labels(node, ("aws",)).name.capitalize())

    def labelled_count(self, node: Node) -> int:
        return cloud_labels(node, ("aws",)).cards

    def plugin_cards(self, node: Node, units: Mapping[str, int]) -> PluginCards:
        chips = max((total for resource, total in units.items() if resource != CORE), default=0)
        if not chips:
            return spread(units, count=self.labelled_count(node), units_per_card=_CORES_PER_CHIP.get(_family(node), 0))
        shares = {resource: min(1, ratio(chips, total)) for resource, total in units.items()}
        # Cores are only ever offered beside whole chips, which makes the count certain.
        exact = CORE in units or bool(self.labelled_count(node))
        return PluginCards(count=chips, shares=shares, overlapping=True, exact=exact)

    def describe(self, offer: Offer) -> Accelerator | None:
        if offer.attribute("resourceType") == "neuron_node":
            return None  # An UltraServer's entry, not a chip.
        return Accelerator(model=model_name(self.brand, _CHIPS.get(offer.attribute("instanceType")[:4], "")))


def _family(node: Node) -> str:
    return node.metadata.labels.get("node.kubernetes.io/instance-type", "").removeprefix("ml.")[:4]
