"""Google's TPUs. A chip counts as a card."""

from gpuledger.catalog.clouds import GKE_COUNT_LABEL
from gpuledger.catalog.vendor import Accelerator, Vendor, model_name, whole_number
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pools import Offer

_TYPE_LABEL = "cloud.google.com/gke-tpu-accelerator"
_GENERATIONS = {"v5-lite": "v5e", "v5lite": "v5e", "v5litepod": "v5e"}


class Tpu(Vendor):
    name = "google"
    brand = "Google"
    drivers = ("tpu.google.com",)
    resources = ("google.com/tpu",)
    public_labels = (_TYPE_LABEL,)
    public_attributes = ("accelerator", "tpuGen", "topology")
    fallback_model = "TPU"

    def labelled_model(self, node: Node) -> str:
        return _model(node.metadata.labels.get(_TYPE_LABEL, ""))

    def labelled_count(self, node: Node) -> int:
        labels = node.metadata.labels
        return whole_number(labels.get(GKE_COUNT_LABEL)) if _TYPE_LABEL in labels else 0

    def describe(self, offer: Offer) -> Accelerator | None:
        # All chips of a node have one `uuid`, so it identifies nothing.
        return Accelerator(model=_model(offer.attribute("accelerator", "tpuGen")))


def _model(text: str) -> str:
    generation = text.removeprefix("tpu").removeprefix("-")
    for suffix in ("-podslice", "-slice", "-device"):
        generation = generation.removesuffix(suffix)
    return model_name("Google", f"TPU {_GENERATIONS.get(generation, generation)}") if generation else ""
