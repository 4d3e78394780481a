"""The cards behind NVIDIA's extended resources, where a unit may be a card, a replica or a MIG instance."""

import math
from collections import Counter
from collections.abc import Mapping

from gpuledger.catalog import gke
from gpuledger.catalog.clouds import GKE_COUNT_LABEL, cloud_labels
from gpuledger.catalog.mig import Profile, fewest_cards, find_profile
from gpuledger.catalog.vendor import PluginCards, whole_number
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.quantity import Exact, ratio

GPU = "nvidia.com/gpu"
MIG_PREFIX = "nvidia.com/mig-"
REPLICA_RESOURCES = ("nvidia.com/gpu.shared",)
PRODUCT_LABEL = "nvidia.com/gpu.product"


def card_count(node: Node) -> int:
    labels = node.metadata.labels
    # Under the MIG strategy `single`, gpu.count is the number of instances.
    own = 0 if "-MIG-" in labels.get(PRODUCT_LABEL, "") else whole_number(labels.get("nvidia.com/gpu.count"))
    on_gke = whole_number(labels.get(GKE_COUNT_LABEL)) if "cloud.google.com/gke-accelerator" in labels else 0
    return own or on_gke or cloud_labels(node, ("nvidia", "")).cards


def plugin_cards(node: Node, units: Mapping[str, int], model: str) -> PluginCards:
    count, units = card_count(node), _current_layout(node, units)
    cards = _side_by_side(units, count, node.metadata.labels, model)
    if not count or cards.count <= count or len(units) == 1:
        return cards
    # The resources cannot all be different cards. One with no healthy unit is a name that the plugin has given up,
    # which the kubelet keeps for a while. Otherwise two plugins offer the same cards.
    live = {resource: total for resource, total in units.items() if node.units(resource).healthy}
    if live and len(live) < len(units):
        return plugin_cards(node, live, model)
    alone = [_side_by_side({resource: total}, count, node.metadata.labels, model) for resource, total in units.items()]
    if any(each.count > count for each in alone):
        return cards
    shares = {resource: share for each in alone for resource, share in each.shares.items()}
    has_mig = any(resource.startswith(MIG_PREFIX) for resource in units)
    return PluginCards(count=count, shares=shares, overlapping=True, exact=not has_mig)


def _current_layout(node: Node, units: Mapping[str, int]) -> Mapping[str, int]:
    """Without what earlier MIG layouts have left in the node's status. The labeller describes only the present one."""
    labels = node.metadata.labels
    is_single = "-MIG-" in labels.get(PRODUCT_LABEL, "")
    if not (is_single or any(name.startswith(MIG_PREFIX) for name in units)):
        return units
    labelled = {name: whole_number(labels.get(f"{name.removesuffix('.shared')}.count")) for name in units}
    is_mixed = any(count for name, count in labelled.items() if name.startswith(MIG_PREFIX))
    any_healthy = any(node.units(name).healthy for name in units)
    current = {}
    for name, total in units.items():
        healthy, is_profile = node.units(name).healthy, name.startswith(MIG_PREFIX)
        if is_profile and (is_single or is_mixed):
            is_current = is_mixed and not is_single and bool(labelled[name])
        elif is_mixed and labels.get("nvidia.com/gpu.replicas") == "0":
            is_current = False  # Every card has MIG on.
        else:
            is_current = bool(healthy or is_single or not any_healthy)
        if is_current:
            # Instances that are gone stay for a while as unhealthy units of the same resource.
            replicas = whole_number(labels.get(f"{name.removesuffix('.shared')}.replicas"))
            is_exact = (is_profile or is_single) and replicas <= 1 and healthy == labelled[name]
            current[name] = healthy if is_exact and healthy else total
    return current or units


def _side_by_side(units: Mapping[str, int], count: int, labels: Mapping[str, str], model: str) -> PluginCards:
    shares: dict[str, Exact] = {}
    instances: Counter[Profile] = Counter()
    for resource, total in units.items():
        if profile := _profile(resource, labels):
            replicas = _replicas_per_instance(resource, units, labels)
            instances[profile] += math.ceil(total / replicas)
            shares[resource] = ratio(profile.share(model), replicas)
    mig_cards = fewest_cards(instances, model)
    whole_units = {resource: total for resource, total in units.items() if resource not in shares}
    whole_cards, exact = 0, True
    if whole_units:
        room = max(1, count - mig_cards) if count else 0
        replicas, exact = _replicas_per_card(whole_units, room, labels, beside_mig=bool(mig_cards))
        for resource, total in whole_units.items():
            # Beside a renamed resource, what is left of `gpu` is the cards that are not shared.
            each = 1 if resource == GPU and len(whole_units) > 1 else replicas
            shares[resource] = ratio(1, each)
            whole_cards += math.ceil(total / each)
    needed = whole_cards + mig_cards
    exact = exact and (needed <= count if count else not mig_cards)
    return PluginCards(count=max(count, needed), shares=shares, exact=exact)


def _profile(resource: str, labels: Mapping[str, str]) -> Profile | None:
    if resource.startswith(MIG_PREFIX):
        return find_profile(resource)
    single = labels.get(PRODUCT_LABEL, "").partition("-MIG-")[2]
    return find_profile(single or labels.get("cloud.google.com/gke-gpu-partition-size", ""))


def _labelled_replicas(labels: Mapping[str, str]) -> int:
    """0 where no label says. `gpu.replicas` is itself 0 when every card has MIG on."""
    return max(
        whole_number(labels.get("nvidia.com/gpu.replicas")),
        whole_number(labels.get(gke.CLIENTS_LABEL)),
    )


def _replicas_per_instance(resource: str, units: Mapping[str, int], labels: Mapping[str, str]) -> int:
    base, total = resource.removesuffix(".shared"), units[resource]
    is_split = base in units and f"{base}.shared" in units
    if is_split and resource == base:
        return 1
    instances = whole_number(labels.get(f"{base}.count")) - (units[base] if is_split else 0)
    counts_instances = base != GPU or "-MIG-" in labels.get(PRODUCT_LABEL, "")
    if counts_instances and instances > 0 and total % instances == 0:
        return total // instances
    if base.startswith(MIG_PREFIX):
        return whole_number(labels.get(f"{base}.replicas")) or 1
    return _labelled_replicas(labels) or 1


def _replicas_per_card(
    units: Mapping[str, int], cards: int, labels: Mapping[str, str], *, beside_mig: bool
) -> tuple[int, bool]:
    """The replicas of a card, and whether that is certain. `cards` is the most there can be, or 0 if unknown.

    `gpu.replicas` is sometimes wrong in either direction, so it has to agree with the units on offer.
    """
    unshared = units.get(GPU, 0) if len(units) > 1 else 0
    total, cards = sum(units.values()) - unshared, max(0, cards - unshared)
    replicas = _labelled_replicas(labels)
    strategy = labels.get("nvidia.com/gpu.sharing-strategy") or labels.get(gke.STRATEGY_LABEL)
    is_shared = (
        replicas > 1
        or set(units) != {GPU}
        or strategy not in (None, "none")
        or labels.get(PRODUCT_LABEL, "").endswith("-SHARED")
    )
    if not cards:
        return (replicas, total % replicas == 0) if replicas > 1 else (1, False)
    if total == cards and not beside_mig:
        return 1, True
    if replicas > 1 and total % replicas == 0 and total // replicas <= cards:
        return replicas, True
    if total <= cards:
        return 1, True
    if is_shared:
        return math.ceil(total / cards), total % cards == 0
    # More units than cards and no word of sharing. Either the labels missed the sharing, or the node has cards of
    # several types and the labels describe one. Taking a small excess for the latter is a guess.
    says_unshared = replicas == 1 or strategy == "none"
    if total % cards or (says_unshared and total <= 2 * cards):
        return 1, False
    return total // cards, not says_unshared
