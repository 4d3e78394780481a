"""How many cards a workload needs."""

from typing import NamedTuple

from gpuledger.cluster.links import ClaimKey
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.demand import Amount, Demand
from gpuledger.workloads.shapes import WorkloadShape


class Sizing(NamedTuple):
    """A figure is None where `doubts` keep it from being known."""

    per_pod: tuple[Exact | None, ...]
    per_replica: Exact | None
    shared: Exact | None
    total: Exact | None
    doubts: tuple[str, ...]


def size_of(demand: Demand, shape: WorkloadShape) -> Sizing:
    if shape.doubt:
        return Sizing((), None, None, None, (shape.doubt,))
    own: list[list[Amount]] = []
    shared: dict[ClaimKey | None, Amount] = {}
    for role in shape.roles:
        needs = demand.of_pod(role.pod)
        own.append([need.amount for need in needs if not need.shared])
        shared |= {need.claim: need.amount for need in needs if need.shared}
    per_pod = tuple(map(_total, own))
    known = [gpus * role.pods for gpus, role in zip(per_pod, shape.roles, strict=True) if gpus is not None]
    per_replica = sum(known) if len(known) == len(per_pod) else None
    once = _total(list(shared.values()))
    total = None if per_replica is None or once is None else shape.replicas * per_replica + once
    doubts = (amount.doubt for amounts in (*own, shared.values()) for amount in amounts if amount.doubt)
    return Sizing(per_pod, per_replica, once, total, tuple(dict.fromkeys(doubts)))


def _total(amounts: list[Amount]) -> Exact | None:
    return None if any(amount.doubt for amount in amounts) else sum(amount.gpus for amount in amounts)
