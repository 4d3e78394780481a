"""Which evictions the disruption budgets allow, taken together.

The API server judges one eviction at a time, so a plan that needs three of them could be stopped after the first.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from gpuledger.cluster.disruption import PodDisruptionBudget
from gpuledger.cluster.meta import Ref, condition
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot


class Budgets:
    """Made for one plan."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._by_namespace: dict[str, list[PodDisruptionBudget]] = defaultdict(list)
        for ref, budget in sorted(snapshot.table(PodDisruptionBudget).items()):
            self._by_namespace[ref.namespace].append(budget)
        self._covering: dict[Ref, list[PodDisruptionBudget]] = {}
        self._spent: Counter[Ref] = Counter()

    def covering(self, pod: Pod) -> list[PodDisruptionBudget]:
        ref, labels = pod.ref, pod.metadata.labels
        if ref not in self._covering:
            budgets = self._by_namespace.get(ref.namespace, ())
            self._covering[ref] = [
                each for each in budgets if each.spec.selector and each.spec.selector.matches(labels)
            ]
        return self._covering[ref]

    def refusal(self, pods: Iterable[Pod]) -> str:
        """Why these pods cannot all be evicted on top of those already spent, or ""."""
        wanted: Counter[Ref] = Counter()
        for pod in filter(_is_protected, pods):
            if self._snapshot.lacks("PodDisruptionBudget", namespace=pod.metadata.namespace):
                return f"the disruption budgets in {pod.metadata.namespace} could not be read"
            budgets = self.covering(pod)
            if len(budgets) > 1:
                return f"{pod.ref} is under more than one disruption budget, so Kubernetes evicts it under none"
            for budget in budgets:
                wanted[budget.ref] += _costs(pod, budget)
                if wanted[budget.ref] > (left := max(0, _allowed(budget) - self._spent[budget.ref])):
                    return (
                        f"the disruption budget {budget.ref} allows {f'only {left}' if left else 'no'} more evictions"
                    )
        return ""

    def spend(self, pods: Iterable[Pod]) -> None:
        for pod in filter(_is_protected, pods):
            for budget in self.covering(pod):
                self._spent[budget.ref] += _costs(pod, budget)


def _is_protected(pod: Pod) -> bool:
    return not (pod.finished or pod.metadata.deletion_timestamp or pod.status.phase == "Pending")


def _costs(pod: Pod, budget: PodDisruptionBudget) -> bool:
    """A pod that is known not to be Ready may be free to evict."""
    ready, status = condition(pod.status.conditions, "Ready"), budget.status
    if ready is None or ready.is_true:
        return True
    policy = budget.spec.unhealthy_pod_eviction_policy
    return not (policy == "AlwaysAllow" or status.current_healthy >= status.desired_healthy > 0)


def _allowed(budget: PodDisruptionBudget) -> int:
    observed = budget.status.observed_generation
    return 0 if observed is not None and observed < budget.metadata.generation else budget.status.disruptions_allowed
