"""Which kinds each question needs from a live cluster, beside those of the ledger and of placement."""

from collections.abc import Iterable

from gpuledger.cluster.controllers import DaemonSet, Deployment, ReplicaSet, StatefulSet
from gpuledger.cluster.decode import (
    ADMISSION_KINDS,
    BACKLOG_KINDS,
    GANG_KINDS,
    QUEUE_KINDS,
    TEMPLATE_KINDS,
    WORKLOAD_KINDS,
)
from gpuledger.cluster.disruption import PodDisruptionBudget
from gpuledger.cluster.kueue import KueueWorkload
from gpuledger.cluster.meta import Object
from gpuledger.cluster.nodes import Namespace
from gpuledger.cluster.variants import HorizontalPodAutoscaler, ScaledObject
from gpuledger.workloads.kinds import BY_NAME, kind_of
from gpuledger.workloads.manifest import Manifest
from gpuledger.workloads.subjects import kinds_named

_TO_ADMIT: tuple[type[Object], ...] = (*ADMISSION_KINDS, KueueWorkload)
_SCALERS: tuple[type[Object], ...] = (HorizontalPodAutoscaler, ScaledObject)
TO_EXPLAIN: tuple[type[Object], ...] = (*_TO_ADMIT, *BACKLOG_KINDS, Deployment, StatefulSet)
TO_MOVE: tuple[type[Object], ...] = (*TO_EXPLAIN, DaemonSet, PodDisruptionBudget)
# For a ledger that may be asked anything. Of ReplicaSets, which are many, the metadata that owners come with is enough.
TO_ANSWER_ALL: tuple[type[Object], ...] = (
    *(*TO_MOVE, *_SCALERS, *TEMPLATE_KINDS),
    *(kind for kind in WORKLOAD_KINDS if kind is not ReplicaSet),
)


def kinds_to_apply(manifests: Iterable[Manifest]) -> list[type[Object]]:
    """The workloads' own kinds are among them, since any of them may exist already."""
    kinds: list[type[Object]] = [*_TO_ADMIT, *_SCALERS, PodDisruptionBudget]
    for manifest in manifests:
        kinds += [*manifest.needs, *(type(each) for each in manifest.workloads if kind_of(each))]
    return kinds


def kinds_to_explain(name: str | None) -> list[type[Object]]:
    """For `why` on a workload, on a pod, or with no name on all that waits."""
    kinds = kinds_named(name.partition("/")[0]) if name and "/" in name else []
    if name and name.count("/") < 2 and not kinds:
        return [*_TO_ADMIT]
    return [*TO_EXPLAIN, *kinds, *(each for kind in kinds for each in BY_NAME[kind.__name__].needs)]


def kinds_to_report(by: str) -> list[type[Object]]:
    more: dict[str, tuple[type[Object], ...]] = {"queue": (*QUEUE_KINDS, *GANG_KINDS), "label": (Namespace,)}
    return [*BACKLOG_KINDS, *more.get(by.partition("=")[0], ())]


def needs_owners(by: str) -> bool:
    return by.partition("=")[0] in ("workload", "queue", "label")
