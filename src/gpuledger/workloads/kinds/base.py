"""What must be known of a kind of workload: the pods that it makes, and which of them start together."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from gpuledger.cluster.controllers import RollingUpdate
from gpuledger.cluster.meta import EMPTY, Metadata, Object, api_kind_of
from gpuledger.cluster.pods import Pod, PodSpec, PodTemplate
from gpuledger.cluster.quantity import Exact, ratio
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import InputError
from gpuledger.workloads.gang import Gang, GangKey, count_in


class Role(NamedTuple):
    """Equal pods of one replica."""

    name: str
    pod: Pod
    pods: int


class Rollout(NamedTuple):
    """By how many replicas an update may go above, and below, the number that is asked for."""

    surge: int
    unavailable: int


class UnknownPodsError(Exception):
    """The pods of a workload cannot be worked out from the input. The message is a clause that says why."""


class WorkloadKind(ABC):
    types: tuple[type[Object], ...]
    # The kinds that `roles` looks up.
    needs: tuple[type[Object], ...] = ()
    # What one gang of a new workload covers.
    gang_covers: Literal["pod", "replica", "workload"] = "workload"
    # Labels, without their domain, to which its controller gives a value of its own for each pod or group.
    varying_labels: tuple[str, ...] = ()

    @abstractmethod
    def roles(self, obj: Any, snapshot: Snapshot) -> tuple[int, list[Role]]:
        """How many replicas it asks for, and the pods of one. May raise UnknownPodsError."""

    def hidden_constraint(self, obj: Any, snapshot: Snapshot) -> str:
        """Words for something that may keep its pods from starting, and that the roles do not show."""
        return ""

    def other_steps(self, obj: Any, snapshot: Snapshot) -> list[Role]:
        """Pods with no GPUs that run before or after those of the roles, and so need a node each in their turn."""
        return []

    def is_suspended(self, obj: Any) -> bool:
        """Whether it wants pods that its controller holds back."""
        return False

    def is_finished(self, obj: Any) -> bool:
        return False

    def keeps_pods(self, obj: Any) -> bool:
        """Whether it creates all the pods of its roles itself, and at once, so that one which is absent is overdue."""
        return False

    def rollout(self, obj: Any, replicas: int) -> Rollout | None:
        """None where an update starts no new pod beside the old ones."""
        return None

    def gang_key(self, snapshot: Snapshot, pod: Pod) -> GangKey | None:
        """None for a pod that is in no gang of this kind. The key's kind is the name of one of `types`."""
        return None

    def read_gang(self, snapshot: Snapshot, gang: Gang, succeeded: list[Pod]) -> None:  # noqa: B027
        """Fill in the minimum of a gang whose key `gang_key` gave."""


def role(obj: Object, name: str, template: PodTemplate | None, pods: int, labels: Mapping[str, str] = EMPTY) -> Role:
    """`labels` are those that the controller adds to all its pods, and that their affinity terms may select."""
    if template is None:
        raise InputError(f"{api_kind_of(obj)} {obj.ref} has no pod template")
    return role_of(
        obj, name, template.spec, pods, {**template.metadata.labels, **labels}, template.metadata.annotations
    )


def role_of(
    obj: Object, name: str, spec: PodSpec, pods: int, labels: Mapping[str, str], annotations: Mapping[str, str]
) -> Role:
    metadata = Metadata(
        name=f"{obj.metadata.name}-{name}" if name else obj.metadata.name,
        namespace=obj.metadata.namespace,
        # Keeps the claims of an existing pod of the same name from being taken for this one's.
        uid="(not created)",
        labels=labels,
        annotations=annotations,
    )
    return Role(name, Pod(api_version="v1", metadata=metadata, spec=spec), pods)


def as_one(parts: Sequence[tuple[int, list[Role]]]) -> tuple[int, list[Role]]:
    """Parts of different shapes have no replica in common, so several make one replica together."""
    if len(parts) == 1:
        return parts[0]
    return 1, [each._replace(pods=each.pods * copies) for copies, roles in parts for each in roles]


def rolling(update: RollingUpdate, replicas: int, surge: str, unavailable: str) -> Rollout | None:
    """The last two are the kind's defaults. As in Kubernetes, the surge is rounded up and the other down."""

    def share(stated: str | int | None, default: str) -> Exact:
        text = default if stated is None else str(stated)
        return ratio(count_in(text[:-1]) * replicas, 100) if text.endswith("%") else count_in(text)

    most = math.ceil(share(update.max_surge, surge))
    return Rollout(most, math.floor(share(update.max_unavailable, unavailable))) if most else None
