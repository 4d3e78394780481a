"""Kueue's queues, flavors and Workloads."""

from collections.abc import Mapping
from typing import ClassVar

from gpuledger.cluster.controllers import Count, DetailedCondition
from gpuledger.cluster.meta import EMPTY, Object, Part, holds
from gpuledger.cluster.pods import PodTemplate
from gpuledger.cluster.quantity import Quantity
from gpuledger.cluster.scheduling import TopologySpec
from gpuledger.cluster.selectors import LabelSelector
from gpuledger.cluster.taints import Taint, Toleration

PREFIX = "kueue.x-k8s.io/"
QUEUE_NAME = f"{PREFIX}queue-name"
POD_GROUP_NAME, POD_GROUP_SIZE = f"{PREFIX}pod-group-name", f"{PREFIX}pod-group-total-count"
ADMISSION_GATE = f"{PREFIX}admission"
_VERSIONS = (f"{PREFIX}v1beta2", f"{PREFIX}v1beta1")


class KueueObject(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = _VERSIONS
    NAMESPACED: ClassVar[bool] = False


class FlavorSpec(Part, frozen=True):
    node_labels: Mapping[str, str] = EMPTY
    node_taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    topology_name: str = ""


class ResourceFlavor(KueueObject, frozen=True, kw_only=True):
    spec: FlavorSpec = FlavorSpec()


class KueueTopology(KueueObject, frozen=True, kw_only=True, tag="Topology"):
    VERSIONS: ClassVar[tuple[str, ...]] = (*_VERSIONS, f"{PREFIX}v1alpha1")

    spec: TopologySpec = TopologySpec()


class WorkloadPriorityClass(KueueObject, frozen=True, kw_only=True):
    value: int = 0


class FlavorResource(Part, frozen=True):
    """A quota in a spec, or in a status the `total` that is reserved."""

    name: str = ""
    nominal_quota: Quantity | None = None
    borrowing_limit: Quantity | None = None
    lending_limit: Quantity | None = None
    total: Quantity | None = None


class FlavorFigures(Part, frozen=True):
    name: str = ""
    resources: tuple[FlavorResource, ...] = ()


class ResourceGroup(Part, frozen=True):
    covered_resources: tuple[str, ...] = ()
    flavors: tuple[FlavorFigures, ...] = ()


class CheckRule(Part, frozen=True):
    name: str = ""
    on_flavors: tuple[str, ...] = ()


class CheckStrategy(Part, frozen=True):
    admission_checks: tuple[CheckRule, ...] = ()


class Fungibility(Part, frozen=True):
    when_can_borrow: str = ""


class QueuePreemption(Part, frozen=True):
    reclaim_within_cohort: str = "Never"
    within_cluster_queue: str = "Never"


class ClusterQueueSpec(Part, frozen=True):
    resource_groups: tuple[ResourceGroup, ...] = ()
    # The first is v1beta1's name for the second.
    cohort: str = ""
    cohort_name: str = ""
    queueing_strategy: str = ""
    # An absent selector admits no namespace, an empty one all.
    namespace_selector: LabelSelector | None = None
    flavor_fungibility: Fungibility = Fungibility()
    preemption: QueuePreemption = QueuePreemption()
    admission_checks: tuple[str, ...] = ()
    admission_checks_strategy: CheckStrategy = CheckStrategy()
    stop_policy: str = "None"


class ClusterQueueStatus(Part, frozen=True):
    flavors_reservation: tuple[FlavorFigures, ...] = ()


class ClusterQueue(KueueObject, frozen=True, kw_only=True):
    spec: ClusterQueueSpec = ClusterQueueSpec()
    status: ClusterQueueStatus = ClusterQueueStatus()


class CohortSpec(Part, frozen=True):
    resource_groups: tuple[ResourceGroup, ...] = ()
    # The first is v1alpha1's name for the second.
    parent: str = ""
    parent_name: str = ""


class Cohort(KueueObject, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = KueueTopology.VERSIONS

    spec: CohortSpec = CohortSpec()


class LocalQueueSpec(Part, frozen=True):
    cluster_queue: str = ""
    stop_policy: str = "None"


class LocalQueue(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = _VERSIONS

    spec: LocalQueueSpec = LocalQueueSpec()


class TopologyRequest(Part, frozen=True):
    required: str = ""
    preferred: str = ""
    unconstrained: bool = False
    pod_set_group_name: str = ""
    pod_set_slice_required_topology: str = ""


class PodSet(Part, frozen=True):
    name: str = "main"
    count: Count = 1
    template: PodTemplate | None = None
    topology_request: TopologyRequest = TopologyRequest()


class KueueWorkloadSpec(Part, frozen=True):
    pod_sets: tuple[PodSet, ...] = ()
    queue_name: str = ""
    priority: int = 0
    active: bool = True


class AssignedDomain(Part, frozen=True):
    values: tuple[str, ...] = ()
    count: Count = 0


class IndividualValues(Part, frozen=True):
    prefix: str = ""
    suffix: str = ""
    roots: tuple[str, ...] = ()


class LevelValues(Part, frozen=True):
    universal: str = ""
    individual: IndividualValues = IndividualValues()

    def at(self, index: int) -> str:
        own = self.individual
        return own.prefix + own.roots[index] + own.suffix if index < len(own.roots) else self.universal


class SlicePodCounts(Part, frozen=True):
    universal: Count = 0
    individual: tuple[Count, ...] = ()


class AssignmentSlice(Part, frozen=True):
    values_per_level: tuple[LevelValues, ...] = ()
    pod_counts: SlicePodCounts = SlicePodCounts()


class TopologyAssignment(Part, frozen=True):
    """v1beta1 lists `domains`, and v1beta2 packs them into `slices`."""

    levels: tuple[str, ...] = ()
    domains: tuple[AssignedDomain, ...] = ()
    slices: tuple[AssignmentSlice, ...] = ()

    def pods_by_domain(self) -> dict[tuple[str, ...], int]:
        """A domain is given by its value for each of the levels."""
        found = {each.values: each.count for each in self.domains}
        for part in self.slices:
            counts = part.pod_counts
            for at in range(max([1, *(len(level.individual.roots) for level in part.values_per_level)])):
                count = counts.individual[at] if at < len(counts.individual) else counts.universal
                found[tuple(level.at(at) for level in part.values_per_level)] = count
        return found


class PodSetFigures(Part, frozen=True):
    """An entry of any of the lists that a Workload's status has for its pod sets. The amounts are for all its pods."""

    name: str = "main"
    count: Count = 0
    flavors: Mapping[str, str] = EMPTY
    resource_usage: Mapping[str, Quantity] = EMPTY
    resources: Mapping[str, Quantity] = EMPTY
    topology_assignment: TopologyAssignment | None = None


class QuotaReservation(Part, frozen=True):
    cluster_queue: str = ""
    pod_set_assignments: tuple[PodSetFigures, ...] = ()


class CheckState(Part, frozen=True):
    name: str = ""
    state: str = ""


class KueueWorkloadStatus(Part, frozen=True):
    conditions: tuple[DetailedCondition, ...] = ()
    admission: QuotaReservation | None = None
    admission_checks: tuple[CheckState, ...] = ()
    reclaimable_pods: tuple[PodSetFigures, ...] = ()
    # What a waiting one will be charged, after Kueue's own exclusions and mappings.
    resource_requests: tuple[PodSetFigures, ...] = ()


class KueueWorkload(Object, frozen=True, kw_only=True, tag="Workload"):
    VERSIONS: ClassVar[tuple[str, ...]] = _VERSIONS

    spec: KueueWorkloadSpec = KueueWorkloadSpec()
    status: KueueWorkloadStatus = KueueWorkloadStatus()

    @property
    def finished(self) -> bool:
        return holds(self.status.conditions, "Finished")

    @property
    def is_waiting(self) -> bool:
        """One that has its quota waits on while an admission check has not passed."""
        status = self.status
        is_checked = status.admission and all(each.state == "Ready" for each in status.admission_checks)
        return not (self.finished or is_checked or holds(status.conditions, "Admitted"))


QUEUE_KINDS: tuple[type[Object], ...] = (
    *(ClusterQueue, LocalQueue, Cohort),
    *(ResourceFlavor, KueueTopology, WorkloadPriorityClass),
)
