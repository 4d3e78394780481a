"""InferencePools, and the objectives that give a pool's requests their priority."""

from typing import ClassVar

from gpuledger.cluster.meta import Object, Part
from gpuledger.cluster.selectors import LabelSelector
from gpuledger.cluster.storage import Named


class TargetPort(Part, frozen=True):
    number: int = 0


class InferencePoolSpec(Part, frozen=True):
    selector: LabelSelector = LabelSelector()
    target_ports: tuple[TargetPort, ...] = ()


class InferencePool(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("inference.networking.k8s.io/v1",)

    spec: InferencePoolSpec = InferencePoolSpec()


class InferenceObjectiveSpec(Part, frozen=True):
    priority: int = 0
    pool_ref: Named | None = None


class InferenceObjective(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("llm-d.ai/v1alpha2", "inference.networking.x-k8s.io/v1alpha2")

    spec: InferenceObjectiveSpec = InferenceObjectiveSpec()


# A pod's list of the pool's ports that it really serves, under its present name and its former one.
ACTIVE_PORTS = ("llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports")

KINDS: tuple[type[Object], ...] = (InferencePool, InferenceObjective)
ANNOTATIONS = ACTIVE_PORTS
CONFIG_MAPS: tuple[str, ...] = ()
