"""The pods that a workload should have made by now, and has not."""

from collections.abc import Iterator, Sequence

from gpuledger.cluster.decode import WORKLOAD_KINDS
from gpuledger.cluster.meta import NEW, Object
from gpuledger.cluster.owners import identity_of, pods_by_owner
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import InputError
from gpuledger.workloads.kinds import kind_of
from gpuledger.workloads.shapes import WorkloadShape, shape_of


def absent_pods(snapshot: Snapshot, namespace: str | None = None) -> Iterator[WorkloadShape]:
    """Each shape is one replica, of just the pods that are absent."""
    makers: list[Object] = [
        obj
        for each in WORKLOAD_KINDS
        for ref, obj in sorted(snapshot.table(each).items())
        if namespace in (None, ref.namespace) and not obj.metadata.deletion_timestamp
        if (kind := kind_of(obj)) and kind.keeps_pods(obj) and not (kind.is_suspended(obj) or kind.is_finished(obj))
        if not snapshot.lacks("Pod", namespace=ref.namespace)
    ]
    owned = pods_by_owner(snapshot, (obj.metadata.namespace for obj in makers))
    for obj in makers:
        pods = [pod for pod in owned.get(identity_of(obj), ()) if not pod.metadata.deletion_timestamp]
        try:
            shape = shape_of(obj, snapshot)
        except InputError:
            continue  # Only its metadata was read.
        if shape and len(pods) < shape.replicas * shape.pods_per_replica:
            yield _without(shape, pods)


def _without(shape: WorkloadShape, pods: Sequence[Pod]) -> WorkloadShape:
    """A pod counts for the first role whose labels it has, and else for any."""
    absent = [role.pods * shape.replicas for role in shape.roles]
    marks = [{(k, v) for k, v in role.pod.metadata.labels.items() if NEW not in v} for role in shape.roles]
    for pod in pods:
        open_ = [at for at, count in enumerate(absent) if count]
        absent[next((at for at in open_ if marks[at] <= pod.metadata.labels.items()), open_[-1])] -= 1
    roles = tuple(role._replace(pods=count) for role, count in zip(shape.roles, absent, strict=True) if count)
    return shape._replace(replicas=1, roles=roles)
