"""What must be known of a kind of workload: the pods that it makes, and which of them start together."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from gpuledger.cluster.meta import EMPTY, Metadata, Object
from gpuledger.cluster.pods import Pod, PodTemplate
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import InputError
from gpuledger.workloads.gang import Gang, GangKey


class Role(NamedTuple):
    """Equal pods of one replica."""

    name: str
    pod: Pod
    pods: int


class WorkloadKind(ABC):
    types: tuple[type[Object], ...]
    # What one gang of a new workload covers.
    gang_covers: Literal["pod", "replica", "workload"] = "workload"
    # Labels, without their domain, to which its controller gives a value of its own for each pod or group.
    varying_labels: tuple[str, ...] = ()

    @abstractmethod
    def roles(self, obj: Any) -> tuple[int, list[Role]]:
        """How many replicas it asks for, and the pods of one."""

    def gang_key(self, snapshot: Snapshot, pod: Pod) -> GangKey | None:
        """None for a pod that is in no gang of this kind. The key's kind is the name of one of `types`."""
        return None

    def read_gang(self, snapshot: Snapshot, gang: Gang, succeeded: list[Pod]) -> None:  # noqa: B027
        """Fill in the minimum of a gang whose key `gang_key` gave."""


def role(obj: Object, name: str, template: PodTemplate | None, pods: int, labels: Mapping[str, str] = EMPTY) -> Role:
    """`labels` are those that the controller adds to all its pods, and that their affinity terms may select."""
    if template is None:
        raise InputError(f"{obj.kind} {obj.ref} has no pod template")
    metadata = Metadata(
        name=f"{obj.metadata.name}-{name}" if name else obj.metadata.name,
        namespace=obj.metadata.namespace,
        # Keeps the claims of an existing pod of the same name from being taken for this one's.
        uid="(not created)",
        labels={**template.metadata.labels, **labels},
        annotations=template.metadata.annotations,
    )
    return Role(name, Pod(api_version="v1", metadata=metadata, spec=template.spec), pods)
