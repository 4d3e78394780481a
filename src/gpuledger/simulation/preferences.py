"""What a pod would rather have, and may go without."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod, PodSpec
from gpuledger.placement.census import pods_of_term
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.neighbours import pods_of_spread

# As much as the heaviest affinity.
_WEIGHT_OF_SPREAD = 100


def dislike(spec: PodSpec, node: Node) -> tuple[int, int]:
    """How many of its soft taints the pod does not tolerate, then minus the weights of the affinities that it meets."""
    unwelcome = sum(
        taint.effect == "PreferNoSchedule" and not any(each.tolerates(taint) for each in spec.tolerations)
        for taint in node.spec.taints
    )
    name, labels, preferences = node.metadata.name, node.metadata.labels, spec.affinity.node_affinity.preferred
    return unwelcome, -sum(each.weight for each in preferences if each.preference.matches(name, labels))


class SoftRules:
    """A pod's preferred affinities to other pods, and its spread constraints that say `ScheduleAnyway`."""

    def __init__(self, cluster: ClusterState, pod: Pod) -> None:
        self._nodes, self._spec, affinity = cluster.snapshot.nodes, pod.spec, pod.spec.affinity
        terms = [
            (sign * each.weight, pods_of_term(each.pod_affinity_term, pod), each.pod_affinity_term.topology_key)
            for sign, rules in ((-1, affinity.pod_affinity), (1, affinity.pod_anti_affinity))
            for each in rules.preferred
        ]
        # For each rule: what one matching pod costs, the topology key, the pods by domain, and what lacking it costs.
        self._rules = [(weight, key, cluster.census.count((pods,), key), 0.0) for weight, pods, key in terms]
        for each in pod.spec.topology_spread_constraints:
            if each.when_unsatisfiable == "ScheduleAnyway":
                counts = cluster.census.count((pods_of_spread(each, pod),), each.topology_key)
                self._rules.append((_WEIGHT_OF_SPREAD, each.topology_key, counts, _WEIGHT_OF_SPREAD * 1e6))
        self._least = 0
        for weight, key, counts, _ in self._rules:
            is_everywhere = len(counts) >= len(cluster.snapshot.nodes_by_label(key))
            best = (
                max(counts.values(), default=0)
                if weight < 0
                else min(counts.values(), default=0)
                if is_everywhere
                else 0
            )
            self._least += weight * best

    @staticmethod
    def apply_to(spec: PodSpec) -> bool:
        affinity = spec.affinity
        return bool(affinity.pod_affinity.preferred or affinity.pod_anti_affinity.preferred) or any(
            each.when_unsatisfiable == "ScheduleAnyway" for each in spec.topology_spread_constraints
        )

    def in_order(self, names: Iterable[str]) -> Iterator[str]:
        """The rules count after the pod's liking for nodes, and before packing. An unbeatable node comes at once."""
        for _, equally_liked in groupby(names, lambda name: dislike(self._spec, self._nodes[name])):
            later: list[tuple[float, int, str]] = []
            for name in equally_liked:
                labels = self._nodes[name].metadata.labels
                cost = sum([w * counts[labels[key]] if key in labels else no for w, key, counts, no in self._rules])
                if cost <= self._least:
                    yield name
                else:
                    later.append((cost, len(later), name))
            yield from (name for _, _, name in sorted(later))
