"""What we do not know is not free: resources and records that may stand for a node's cards, and that we cannot read."""

from collections.abc import Collection, Iterable

from gpuledger.catalog.scheme import SharedPool
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.ledger.inventory import Inventory


def unexplained(inventory: Inventory, site: str, resources: Iterable[str]) -> list[str]:
    """Those that suggest an accelerator, and that no vendor and no scheme of this node accounts for."""
    names = list(filter(inventory.catalog.is_unexplained, resources))
    pool = inventory.shared_pool(site) if names else None
    return [name for name in names if not (pool and (name == pool.resource or name in pool.scheme.resources))]


def offered_unexplained(inventory: Inventory, node: Node) -> list[str]:
    names = unexplained(inventory, node.metadata.name, node.status.capacity or node.allocatable)
    return sorted(name for name in names if node.units(name).installed)


def held_unexplained(inventory: Inventory, pod: Pod, resources: Collection[str]) -> str:
    """Words for what a bound pod holds through these, its extended resources, and we cannot count; else ""."""
    site = pod.spec.node_name
    node, pool = inventory.snapshot.nodes.get(site), inventory.shared_pool(site)
    for name in unexplained(inventory, site, resources):
        # A scheme's record says what the pod was given, whatever it called the amounts that it asked for.
        if (node and node.units(name).installed) or not (pool and pool.scheme.grants(pod)):
            return name
    if pod.metadata.annotations and not _has_whole_cards(inventory, site, pool, resources):
        for scheme in inventory.catalog.schemes:
            is_other = pool is None or pool.scheme is not scheme
            if is_other and scheme.grants_annotation in pod.metadata.annotations and scheme.names_a_card(pod):
                return f"a share from {scheme.name}"
    return ""


def _has_whole_cards(inventory: Inventory, site: str, pool: SharedPool | None, resources: Iterable[str]) -> bool:
    """Then no record could say that it holds more."""
    plugins = inventory.plugin_cards(site).values()
    return pool is None and any(cards.shares.get(name) == 1 for cards in plugins for name in resources)
