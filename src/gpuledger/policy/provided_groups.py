"""What any provider says of a node group and its instances, before the cluster's own nodes are looked at."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuledger.cluster.cloud_groups import CloudGroup, CloudInstance
from gpuledger.cluster.machines import Machine, Scalable
from gpuledger.cluster.meta import EMPTY
from gpuledger.cluster.nodes import Node
from gpuledger.policy.node_capacity import Description


class Instance(NamedTuple):
    """A machine that has been asked for: a Machine of Cluster API, or a cloud's instance."""

    object: Machine | CloudInstance
    name: str
    # As a timestamp. A cloud does not tell, so there it is when the instance was first seen.
    created: str = ""
    failure: str = ""
    deleting: bool = False
    # The Node that it is said to have, whether or not we see that Node.
    node_name: str = ""
    # The value of Cluster API's `delete-machine`.
    mark: str | None = None

    @property
    def key(self) -> str:
        """What the autoscaler's record calls it."""
        return self.object.key if isinstance(self.object, CloudInstance) else str(self.object.ref)

    @property
    def full_name(self) -> str:
        return self.name if isinstance(self.object, CloudInstance) else str(self.object.ref)


class Host(NamedTuple):
    """An instance that has no Node yet, a Node of a pool that keeps no Machines, or both."""

    instance: Instance | None
    node: Node | None
    # Made from an earlier revision of the group, so it says nothing of new nodes.
    outdated: bool = False
    # It has all that its group promises, and more than the next node may have.
    is_larger: bool = False

    @property
    def name(self) -> str:
        return self.node.metadata.name if self.node else self.instance.name if self.instance else ""


@dataclass(kw_only=True)
class ProvidedGroup:
    object: Scalable | CloudGroup
    size: int
    hosts: list[Host] = field(default_factory=list)
    # None where it is not ours to manage.
    bounds: tuple[int, int] | None = None
    # Those that it sets itself, by Cluster Autoscaler's names, and what to put before a name in an error.
    options: Mapping[str, str] = field(default_factory=lambda: EMPTY)
    options_prefix: str = ""
    is_rolling_out: bool = False
    # It raises a ValueError that names what is wrong.
    describe: Callable[[], Description]
    # Changes with whatever may change the group's nodes.
    made_from: str
    # The extended resource and the DRA driver that it names, which the catalog need not know.
    gpu_type: str = ""
    dra_driver: str = ""
    gpu_label: str
    # The zones that the cloud chooses among, the likeliest first.
    zones: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return str(self.object.ref)


class NodesById:
    """A match that is in any doubt is no match, because a node's instance is what gets deleted."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._by_id: dict[str, list[Node]] = defaultdict(list)
        for node in nodes.values():
            self._by_id[short_id(node.spec.provider_id)].append(node)

    def similar(self, provider_id: str) -> list[Node]:
        return self._by_id.get(short_id(provider_id), []) if provider_id else []

    def get(self, provider_id: str) -> Node | None:
        similar = self.similar(provider_id)
        found = similar if len(similar) < 2 else [node for node in similar if node.spec.provider_id == provider_id]
        return found[0] if len(found) == 1 else None


def short_id(provider_id: str) -> str:
    """Providers and their cloud controllers agree only on the last part, unless that is a number within a site."""
    site, _, last = provider_id.partition("://")[2].rpartition("/")
    is_index = "virtualmachinescalesets" in provider_id.lower() or (last.isdigit() and site.strip("/"))
    return provider_id.lower() if is_index else provider_id.rpartition("/")[2]
