"""What an hour of a GPU, or of a node, costs: the file that `usage` and the `price` expander read."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

from msgspec import Meta

from gpuledger.catalog.vendor import names_model
from gpuledger.cluster.coerce import read_settings
from gpuledger.cluster.meta import EMPTY, CheckedPart

VERSION = 1
ANY_MODEL = "*"
_Price: TypeAlias = Annotated[float, Meta(ge=0, le=1e12)]


class Prices(CheckedPart, frozen=True):
    version: int = VERSION
    # Only printed.
    currency: str = ""
    # By model, or by words that a model's name has.
    gpus: Mapping[str, _Price] = EMPTY
    # By instance type, for the whole machine.
    nodes: Mapping[str, _Price] = EMPTY

    def of_gpu(self, model: str) -> float | None:
        """Its own name wins, then the name with the most words, then `*`. None also where two names tie and differ."""
        exact = [price for name, price in self.gpus.items() if name.lower() == model.lower()]
        fitting = [name for name in self.gpus if names_model(name, model)]
        closest = {
            self.gpus[name]
            for name in fitting
            if not any(names_model(name, other) and not names_model(other, name) for other in fitting)
        }
        if exact or len(closest) == 1:
            return exact[-1] if exact else closest.pop()
        return None if closest else self.gpus.get(ANY_MODEL)

    def of_node(self, instance_type: str) -> float | None:
        return self.nodes.get(instance_type)


def parse_prices(data: Any, source: str) -> Prices:
    return read_settings(data, Prices, source, name="a prices file", version=VERSION)
