"""What workloads ask for that have no pods yet, because they are suspended or not admitted."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuledger.cluster.decode import BACKLOG_KINDS
from gpuledger.cluster.kueue import KueueWorkload
from gpuledger.cluster.meta import Object
from gpuledger.cluster.owners import Workload, identity_of, owner_identities, pods_by_owner
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.errors import InputError
from gpuledger.ledger.demand import Demand
from gpuledger.workloads.kinds import kind_of
from gpuledger.workloads.shapes import WorkloadShape, shape_of

OF_BACKLOG = {kind.__name__ for kind in BACKLOG_KINDS}


class Queued(NamedTuple):
    # Its source is the Kueue Workload where there is one, and else the suspended object.
    shape: WorkloadShape
    gpus: Exact
    # What of its request could not be resolved, and so counts as nothing.
    problems: tuple[str, ...]


def queued_in(snapshot: Snapshot, demand: Demand) -> list[Queued]:
    """Those that ask for GPUs, or for something that could not be resolved."""
    found = []
    for obj in held_back(snapshot):
        try:
            shape = shape_of(obj, snapshot)
        except InputError:
            continue  # Only its metadata was read.
        if shape and ((asked := asked_by(demand, shape)).gpus or asked.problems):
            found.append(asked)
    return found


def held_back(snapshot: Snapshot) -> Iterator[Object]:
    """One object for each workload. A Kueue Workload stands for its job, and a suspended job for those that it owns."""
    suspended = {
        identity_of(obj): obj
        for each in BACKLOG_KINDS
        for _, obj in sorted(snapshot.table(each).items())
        if (kind := kind_of(obj)) and kind.is_suspended(obj) and not kind.is_finished(obj)
        if not obj.metadata.deletion_timestamp
    }
    above = {key: list(owner_identities(snapshot, obj)) for key, obj in suspended.items()}
    in_kueue = {owner for key, obj in suspended.items() if isinstance(obj, KueueWorkload) for owner in above[key][:1]}
    with_pods = pods_by_owner(snapshot, (key.ref.namespace for key in suspended))
    for key, obj in suspended.items():
        if isinstance(obj, KueueWorkload):
            job: Workload = above[key][0] if above[key] else key
            # The pods of a Workload that they own wait behind a gate, and so are pending.
            is_elsewhere = job in with_pods or any(each.kind == "Pod" for each in obj.metadata.owner_references)
        else:
            is_elsewhere = (
                key in with_pods or key in in_kueue or any(e in suspended or e in in_kueue for e in above[key])
            )
        if not is_elsewhere:
            yield obj


def asked_by(demand: Demand, shape: WorkloadShape) -> Queued:
    """As for pending pods: a shared claim counts once, and not at all if it has its devices."""
    needs = [(role, need) for role in shape.roles for need in demand.of_pod(role.pod) if not need.allocated]
    shared = {need.claim: need.amount.gpus for _, need in needs if need.shared}
    own = sum([need.amount.gpus * role.pods for role, need in needs if not need.shared])
    problems = [need.amount.doubt for _, need in needs if need.amount.unresolved]
    problems += [f"its pods are not known, as {shape.doubt}"] if shape.doubt else []
    return Queued(shape, shape.replicas * own + sum(shared.values()), tuple(dict.fromkeys(problems)))
