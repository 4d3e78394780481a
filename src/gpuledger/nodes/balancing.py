"""Spread a purchase over similar groups, which are usually one group for each zone."""

from collections.abc import Sequence

from gpuledger.catalog.clouds import INCIDENTAL_LABELS
from gpuledger.catalog.vendor import names_model
from gpuledger.nodes.expanders import Expanders
from gpuledger.nodes.settings import NodeSettings
from gpuledger.nodes.situation import Situation
from gpuledger.policy.node_groups import NodeGroup
from gpuledger.policy.node_templates import Template
from gpuledger.simulation.estimator import Bundle, Estimator, Expansion
from gpuledger.simulation.requests import Placed


class Balancer:
    def __init__(
        self, situation: Situation, estimator: Estimator, growing: Sequence[NodeGroup], expanders: Expanders
    ) -> None:
        self._settings, self._simulation = situation.settings, situation.simulation
        self._estimator, self._supply = estimator, estimator.supply
        self._growing, self._expanders = growing, expanders

    def accept(self, offer: Expansion, *, places_all: bool) -> Expansion:
        """As `Estimator.accept`, but it may serve only some of the bundles, and leave the rest for the next offer."""
        if len(groups := self._similar_to(offer)) > 1:
            tied = [each for each in offer.helped if not self._may_spread(each, groups)]
            if not tied and (spread := self._spread(offer, groups)):
                return spread
            # Those that need this very group go first, so that the others can make up for them.
            if 0 < len(tied) < len(offer.helped) and (part := self._estimator.offer(offer.groups, tied)).nodes:
                offer = part
        return self._estimator.accept(offer, places_all=places_all)

    def _similar_to(self, offer: Expansion) -> list[NodeGroup]:
        if not self._settings.balance_similar_node_groups or len(offer.groups) > 1:
            return []
        chosen, standing = offer.groups[0], self._expanders.standing
        others = (each for each in self._growing if each is not chosen and standing(each) == standing(chosen))
        return [chosen, *(each for each in others if _are_similar(chosen.template, each.template, self._settings))]

    def _may_spread(self, bundle: Bundle, groups: Sequence[NodeGroup]) -> bool:
        if bundle.needs_one_zone or (bundle.request.has_topology and len(bundle.pods) > 1):
            return False
        return all(self._supply.suits(shape, group) for shape in set(bundle.shapes) for group in groups)

    def _spread(self, offer: Expansion, groups: Sequence[NodeGroup]) -> Expansion | None:
        """Each node goes to the group that is smallest by then. None if the pods would not all fit on those."""
        simulation, supply, mark = self._simulation, self._supply, self._simulation.mark()
        names, spread = list[str](), Expansion(groups, helped=offer.helped)
        for _ in range(offer.nodes.total()):
            with_room = (each for each in groups if supply.room_for(each)[0] > 0)
            smallest = min(with_room, key=lambda each: each.size + supply.bought[each], default=groups[0])
            names += filter(None, [supply.add(smallest)])
        used, new = set[str](), set(names)
        for bundle in offer.helped:
            found = simulation.place(bundle.request, avoid=self._estimator.avoid)
            if not isinstance(found, Placed):
                simulation.undo(mark)
                return None
            used.update(found.nodes.values())
            first = next((name for name in found.nodes.values() if name in new), names[0])
            for pod in bundle.pods:
                spread.pods[supply.group_of[node if (node := found.nodes[pod.ref]) in new else first]].append(pod)
        for name in (name for name in names if name not in used):
            simulation.remove_node(name)
            supply.charge(supply.group_of[name], -1)
        return spread


def _are_similar(one: Template | None, other: Template | None, settings: NodeSettings) -> bool:
    """A described node has fewer labels and resources than a live one, so only those that both have are compared."""
    if one is None or other is None:
        return False
    labels, theirs = one.node.metadata.labels, other.node.metadata.labels
    if settings.balancing_label:
        return all(key in labels and labels[key] == theirs.get(key) for key in settings.balancing_label)
    telling = (key for key in labels.keys() & theirs.keys() if not key.startswith(INCIDENTAL_LABELS))
    if any(labels[key] != theirs[key] and key not in settings.balancing_ignore_label for key in telling):
        return False
    for resource in ("cpu", "memory"):
        least, most = sorted(each.milli if (each := t.node.allocatable.get(resource)) else 0 for t in (one, other))
        if most - least > settings.max_allocatable_difference_ratio * most:
            return False
    if len(one.cards) != len(other.cards) or set(one.node.spec.taints) != set(other.node.spec.taints):
        return False
    return all(
        (a.vendor, a.gpus) == (b.vendor, b.gpus) and _may_be_same_model(a.model, b.model)
        for a, b in zip(sorted(one.cards), sorted(other.cards), strict=True)
    )


def _may_be_same_model(one: str, other: str) -> bool:
    return "(unknown" in one + other or names_model(one, other) or names_model(other, one)
