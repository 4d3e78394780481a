"""How many pods of some kind each node has, kept current while pods are placed and removed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from gpuledger.cluster.affinity import AffinityTerm
from gpuledger.cluster.nodes import Namespace
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.selectors import LabelSelector, Requirement
from gpuledger.cluster.snapshot import Snapshot

T = TypeVar("T")

_NOTHING = (Requirement("", "In"),)


class PodSet(NamedTuple):
    """The pods that an affinity term or a spread constraint selects."""

    labels: tuple[Requirement, ...]
    namespaces: frozenset[str]
    # Namespaces that match these are in the set too.
    namespace_labels: tuple[Requirement, ...] | None = None
    with_terminating: bool = True

    def __str__(self) -> str:
        return ",".join(map(str, dict.fromkeys(self.labels))) or "any labels"


# An anti-affinity term with its topology key, and by domain the bound pods that have it.
Repeller: TypeAlias = tuple[tuple[PodSet, str], Counter[str]]


def selected_labels(
    selector: LabelSelector | None, own: Mapping[str, str], same: Iterable[str], different: Iterable[str] = ()
) -> tuple[Requirement, ...]:
    """The API server adds `matchLabelKeys` to the selector of a pod but not of a template. Twice does no harm."""
    if selector is None:
        return _NOTHING
    keys = [(key, "In") for key in same] + [(key, "NotIn") for key in different]
    return selector.requirements + tuple(
        Requirement(key, operator, (own[key],)) for key, operator in keys if key in own
    )


def pods_of_term(term: AffinityTerm, pod: Pod) -> PodSet:
    labels = selected_labels(term.label_selector, pod.metadata.labels, term.match_label_keys, term.mismatch_label_keys)
    if term.namespace_selector is None:
        return PodSet(labels, frozenset(term.namespaces or [pod.metadata.namespace]))
    return PodSet(labels, frozenset(term.namespaces), term.namespace_selector.requirements)


class _ByLabel(Generic[T]):
    """Items, each filed under a label that its set's pods must have, so that a pod is not tried against them all."""

    def __init__(self) -> None:
        self._items: dict[tuple[str, str] | None, list[T]] = defaultdict(list)

    def add(self, pods: PodSet, item: T) -> None:
        needed = _needed_label(pods)
        for label in {(needed.key, value) for value in needed.values} if needed else [None]:
            self._items[label].append(item)

    def that_may_include(self, pod: Pod) -> list[T]:
        return [item for label in (None, *pod.metadata.labels.items()) for item in self._items.get(label, ())]


def _needed_label(pods: PodSet) -> Requirement | None:
    return next((each for each in pods.labels if each.operator == "In"), None)


class Census:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        # By the sets that a pod is in all of, and a topology key ("" for the node's name).
        self._counts: dict[tuple[tuple[PodSet, ...], str], Counter[str]] = {}
        self._repelled: dict[tuple[PodSet, str], Counter[str]] | None = None
        self._counts_by_label = _ByLabel[tuple[tuple[PodSet, ...], str]]()
        self._repellers_by_label = _ByLabel[Repeller]()
        # Bound pods by namespace, by each label that a set has needed, by its value, and by name.
        self._bound: dict[str, dict[str, dict[str, dict[str, Pod]]]] = defaultdict(dict)

    def includes(self, pods: PodSet, pod: Pod) -> bool:
        metadata = pod.metadata
        for requirement in pods.labels:
            if not requirement.matches(metadata.labels):
                return False
        return self._covers(pods, metadata.namespace) and (pods.with_terminating or not metadata.deletion_timestamp)

    def count(self, sets: tuple[PodSet, ...], topology_key: str = "") -> Counter[str]:
        """The bound pods that are in all of `sets`, by the value that their node has for the key. It stays current."""
        if (sets, topology_key) not in self._counts:
            counts = self._counts[sets, topology_key] = Counter()
            self._counts_by_label.add(sets[0], (sets, topology_key))
            for pod in self._candidates(sets[0]):
                if all(self.includes(each, pod) for each in sets):
                    self._add(counts, pod, topology_key, 1)
        return self._counts[sets, topology_key]

    def _candidates(self, pods: PodSet) -> Iterable[Pod]:
        by_namespace, needed = self._snapshot.pods_by_namespace, _needed_label(pods)
        namespaces = pods.namespaces if pods.namespace_labels is None else list(by_namespace)
        for namespace in (name for name in namespaces if self._covers(pods, name)):
            if needed is None:
                yield from by_namespace[namespace]
                continue
            if needed.key not in self._bound[namespace]:
                by_value = self._bound[namespace][needed.key] = defaultdict(dict)
                for pod in by_namespace[namespace]:
                    if pod.spec.node_name and needed.key in pod.metadata.labels:
                        by_value[pod.metadata.labels[needed.key]][pod.metadata.name] = pod
            for value in set(needed.values):
                yield from self._bound[namespace][needed.key][value].values()

    def repelled(self) -> Mapping[tuple[PodSet, str], Counter[str]]:
        """For each anti-affinity term of a bound pod, how many such pods each domain has."""
        if self._repelled is None:
            self._repelled = {}
            for pod in self._snapshot.pods_with_anti_affinity[True]:
                self._add_repeller(pod, 1)
        return self._repelled

    def repellers_of(self, pod: Pod) -> list[Repeller]:
        """Those of `repelled` whose term selects it."""
        self.repelled()
        return [each for each in self._repellers_by_label.that_may_include(pod) if self.includes(each[0][0], pod)]

    def record(self, pod: Pod, change: int) -> None:
        metadata = pod.metadata
        for key, by_value in self._bound[metadata.namespace].items():
            if key in metadata.labels and change > 0:
                by_value[metadata.labels[key]][metadata.name] = pod
            elif key in metadata.labels:
                by_value[metadata.labels[key]].pop(metadata.name, None)
        for sets, topology_key in self._counts_by_label.that_may_include(pod):
            if all(self.includes(each, pod) for each in sets):
                self._add(self._counts[sets, topology_key], pod, topology_key, change)
        self._add_repeller(pod, change)

    def _add_repeller(self, pod: Pod, change: int) -> None:
        if self._repelled is not None:
            for term in pod.spec.affinity.pod_anti_affinity.required:
                key = pods_of_term(term, pod), term.topology_key
                counts = self._repelled.get(key)
                if counts is None:
                    counts = self._repelled[key] = Counter()
                    self._repellers_by_label.add(key[0], (key, counts))
                self._add(counts, pod, term.topology_key, change)

    def _add(self, counts: Counter[str], pod: Pod, topology_key: str, change: int) -> None:
        node = self._snapshot.nodes.get(pod.spec.node_name)
        if node and (value := node.metadata.labels.get(topology_key) if topology_key else node.ref.name) is not None:
            counts[value] += change
            if not counts[value]:
                del counts[value]

    def _covers(self, pods: PodSet, namespace: str) -> bool:
        if namespace in pods.namespaces or pods.namespace_labels is None:
            return namespace in pods.namespaces
        found = self._snapshot.table(Namespace).get(namespace)
        labels = {**(found.metadata.labels if found else {}), "kubernetes.io/metadata.name": namespace}
        return all(requirement.matches(labels) for requirement in pods.namespace_labels)
