"""The filters that look at pods on other nodes: affinity, anti-affinity and topology spread."""

from collections import Counter
from typing import cast

from msgspec.structs import replace

from gpuledger.cluster.affinity import Spread
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.taints import first_untolerated
from gpuledger.placement.census import PodSet, Repeller, pods_of_term, selected_labels
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.node_filters import check_selection
from gpuledger.placement.verdicts import Code, Refusal


class Neighbours:
    """The rules of one pod. They follow the cluster as pods are placed, but not as nodes are added."""

    def __init__(self, cluster: ClusterState, pod: Pod) -> None:
        self._cluster = cluster
        self._census = cluster.census
        self._pod = pod
        affinity = pod.spec.affinity
        self.near = [(pods_of_term(term, pod), term.topology_key) for term in affinity.pod_affinity.required]
        self.apart = [(pods_of_term(term, pod), term.topology_key) for term in affinity.pod_anti_affinity.required]
        hard = [each for each in pod.spec.topology_spread_constraints if each.when_unsatisfiable == "DoNotSchedule"]
        self.spreads = [_SpreadRule(cluster, pod, each, [other.topology_key for other in hard]) for each in hard]
        self._repellers: list[Repeller] = []
        self._terms_seen = 0

    @property
    def selects_namespaces(self) -> bool:
        return any(pods.namespace_labels for pods, _ in (*self.near, *self.apart))

    def is_stale(self, nodes_have_changed: bool) -> bool:
        return self._census is not self._cluster.census or (nodes_have_changed and bool(self.spreads))

    def check(self, node: Node) -> Refusal | None:
        for rule in self.spreads:
            if refusal := rule.check(node):
                return refusal
        if self.near and (refusal := self._check_affinity(node)):
            return refusal
        return self._check_anti_affinity(node)

    def repelling_terms(self) -> tuple[tuple[tuple[PodSet, str], ...], ...]:
        """Its own anti-affinity terms, and those of bound pods that select it."""
        return tuple(self.apart), tuple([term for term, _ in self._current_repellers()])

    def repelling_key(self, node: Node) -> str:
        """The topology key of an anti-affinity term that keeps it off the node, or ""."""
        refusal = self._check_anti_affinity(node)
        return cast(tuple[PodSet, str], refusal.subject)[1] if refusal else ""

    def _check_anti_affinity(self, node: Node) -> Refusal | None:
        census, labels = self._cluster.census, node.metadata.labels
        for pods, key in self.apart:
            if key in labels and labels[key] in census.count((pods,), key):
                return Refusal(Code.POD_ANTI_AFFINITY, (pods, key))
        for term, counts in self._current_repellers():
            if term[1] in labels and labels[term[1]] in counts:
                return Refusal(Code.REPELLED, term)
        return None

    def _current_repellers(self) -> list[Repeller]:
        census = self._cluster.census
        if len(terms := census.repelled()) != self._terms_seen:
            self._terms_seen, self._repellers = len(terms), census.repellers_of(self._pod)
        return self._repellers

    def _check_affinity(self, node: Node) -> Refusal | None:
        """Only a pod that matches every term counts towards any."""
        census, labels = self._cluster.census, node.metadata.labels
        sets = tuple(pods for pods, _ in self.near)
        counts = {key: census.count(sets, key) for _, key in self.near}
        # The first of a group of pods that want each other may go wherever the keys exist.
        is_first = not any(counts.values()) and all(census.includes(pods, self._pod) for pods in sets)
        for _, key in self.near:
            if key not in labels or not (is_first or labels[key] in counts[key]):
                return Refusal(Code.POD_AFFINITY, (" and ".join(dict.fromkeys(map(str, sets))), key))
        return None


def pods_read_by(pod: Pod) -> list[PodSet]:
    """The pods that each of its rules selects."""
    terms = (*pod.spec.affinity.pod_affinity.required, *pod.spec.affinity.pod_anti_affinity.required)
    spreads = [pods_of_spread(each, pod) for each in pod.spec.topology_spread_constraints]
    return [pods_of_term(term, pod) for term in terms] + spreads


def pods_of_spread(spread: Spread, pod: Pod) -> PodSet:
    labels = selected_labels(spread.label_selector, pod.metadata.labels, spread.match_label_keys)
    return PodSet(labels, frozenset([pod.metadata.namespace]), with_terminating=False)


class _SpreadRule:
    def __init__(self, cluster: ClusterState, pod: Pod, spread: Spread, keys: list[str]) -> None:
        self._cluster = cluster
        self._spread = spread
        self._pods = pods_of_spread(spread, pod)
        self._adds_itself = all(each.matches(pod.metadata.labels) for each in self._pods.labels)
        spec = replace(pod.spec, node_name="")
        # The domain of every node that counts.
        self._domains = {
            name: node.metadata.labels[spread.topology_key]
            for name, node in cluster.snapshot.nodes.items()
            if all(key in node.metadata.labels for key in keys)
            and (spread.node_affinity_policy == "Ignore" or not check_selection(spec, node))
            and (spread.node_taints_policy != "Honor" or not first_untolerated(node.spec.taints, spec.tolerations))
        }
        self._domain_count = len(set(self._domains.values()))
        self._counted_at = -1
        self._counts: Counter[str] = Counter()
        self._least = 0

    def check(self, node: Node) -> Refusal | None:
        key = self._spread.topology_key
        if key not in node.metadata.labels:
            return Refusal(Code.TOPOLOGY_KEY, key)
        if self._counted_at != self._cluster.changes:
            self._count()
        skew = self._counts[node.metadata.labels[key]] + self._adds_itself - self._least
        if skew > self._spread.max_skew:
            return Refusal(Code.TOPOLOGY_SPREAD, (self._pods, key), self._spread.max_skew, skew)
        return None

    def _count(self) -> None:
        self._counted_at, self._counts = self._cluster.changes, Counter()
        # kube-scheduler counts no pod for an empty selector.
        for name, count in self._cluster.census.count((self._pods,)).items() if self._pods.labels else ():
            if name in self._domains:
                self._counts[self._domains[name]] += count
        is_everywhere = len(self._counts) == self._domain_count >= self._spread.min_domains
        self._least = min(self._counts.values(), default=0) if is_everywhere else 0
