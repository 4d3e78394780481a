"""Which of the lists that could not be read matter to a question about placing pods."""

from collections.abc import Iterable

from gpuledger.cluster.decode import (
    ADMISSION_KINDS,
    CONTROLLER_KINDS,
    GANG_KINDS,
    KINDS,
    TEMPLATE_KINDS,
    WORKLOAD_KINDS,
)
from gpuledger.cluster.kueue import KueueWorkload
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.scheduling import PriorityClass
from gpuledger.cluster.variants import HorizontalPodAutoscaler, ScaledObject
from gpuledger.simulation.simulation import Simulation
from gpuledger.workloads.pod_groups import group_key


def gaps_of_placement(simulation: Simulation, pods: Iterable[Pod], *, with_admission: bool = False) -> list[str]:
    """What could not be read and may matter to these pods. Queues and gangs do only if their scheduler knows them."""
    snapshot = simulation.snapshot
    ignored = {*WORKLOAD_KINDS, *CONTROLLER_KINDS, *TEMPLATE_KINDS, *(() if with_admission else ADMISSION_KINDS)}
    if any(simulation.profile(pod.spec.scheduler_name).has_queues or group_key(snapshot, pod) for pod in pods):
        ignored -= set(GANG_KINDS)
    if with_admission:
        ignored -= {PriorityClass, HorizontalPodAutoscaler, ScaledObject, KueueWorkload}
    return [gap.message for gap in snapshot.gaps if KINDS.get(gap.kind or "") not in ignored]
