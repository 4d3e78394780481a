"""Disruption budgets."""

from collections.abc import Mapping
from typing import ClassVar

from gpuledger.cluster.meta import EMPTY, Object, Part
from gpuledger.cluster.selectors import LabelSelector


class BudgetSpec(Part, frozen=True):
    # None selects no pod, and an empty one every pod of the namespace.
    selector: LabelSelector | None = None
    unhealthy_pod_eviction_policy: str = ""


class BudgetStatus(Part, frozen=True):
    observed_generation: int | None = None
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0
    disrupted_pods: Mapping[str, str] = EMPTY


class PodDisruptionBudget(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("policy/v1",)

    spec: BudgetSpec = BudgetSpec()
    status: BudgetStatus = BudgetStatus()
