"""Which holders to free: the cheapest set that covers a shortfall, on the node where that is cheapest."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import IntEnum
from heapq import nsmallest
from typing import NamedTuple, TypeAlias

from gpuledger.cluster.meta import NEW
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.entries import Holder
from gpuledger.ledger.wording import listing
from gpuledger.placement.group import Group, distinct
from gpuledger.placement.verdicts import Refusal
from gpuledger.workloads.gangs import gang_around

# Holders that must all go, and how much that frees.
Held: TypeAlias = tuple[Sequence[Holder], Exact]
_MOST_NODES = 50


class _Harm(IntEnum):
    NONE = 0
    IDLE = 1
    WORKING = 2
    # A DaemonSet's pod comes straight back, and the asker needs its own.
    USELESS = 3


class _Unit(NamedTuple):
    """What goes together. Lower is cheaper."""

    harm: _Harm
    priority: int
    is_gang: bool
    names: tuple[str, ...]
    frees: Exact = 0


class Relief(NamedTuple):
    node: str
    short: Exact
    holders: str


def cheapest_relief(group: Group, held_on: Callable[[str, Refusal], Iterable[Held]]) -> Relief:
    """Among the nodes that come closest."""
    options = []
    for node, refusal in nsmallest(_MOST_NODES, distinct(group.refusals).items(), key=lambda e: e[1].need - e[1].have):
        short = refusal.need - refusal.have
        units = _covering(_units(group, held_on(node, refusal)), short)
        is_enough = sum(each.frees for each in units) >= short
        options.append(((not is_enough, max((each[:3] for each in units), default=()), len(units)), node, short, units))
    _, node, short, units = min(options, key=lambda option: option[0])
    return Relief(node, short, _words(units))


def cheapest_first(group: Group, holders: Iterable[Holder]) -> str:
    return _words(_units(group, (([each], 0) for each in holders)))


def _words(units: Iterable[_Unit]) -> str:
    return listing(dict.fromkeys(name for each in units for name in each.names), most=3)


def _covering(units: list[_Unit], short: Exact) -> list[_Unit]:
    """The cheapest first, and then without any that a later, larger one has made needless."""
    taken: list[_Unit] = []
    for unit in units:
        if short > 0:
            taken.append(unit)
            short -= unit.frees
    for unit in taken[::-1]:
        if unit.frees <= -short:
            taken.remove(unit)
            short += unit.frees
    return taken


def _units(group: Group, held: Iterable[Held]) -> list[_Unit]:
    frees: dict[Hashable, Exact] = defaultdict(int)
    units: dict[Hashable, _Unit] = {}
    for holders, figure in held:
        parts = [_unit(group, each) for each in holders]
        names = tuple(dict.fromkeys(name for each in parts for name in each.names))
        units[names] = max(units.get(names, parts[0]), *parts)._replace(names=names)
        frees[names] += figure
    found = (unit._replace(frees=frees[key]) for key, unit in units.items())
    return sorted(found, key=lambda each: (each[:3], -each.frees, each.names))


def _unit(group: Group, holder: Holder) -> _Unit:
    name, owner = str(holder.ref), holder.metadata.owner
    if NEW in name:
        return _Unit(_Harm.USELESS, 0, False, ("the workload's own pods",))
    if not isinstance(holder, Pod):
        return _Unit(_Harm.NONE, 0, False, (f"the unused claim {name}",))
    if holder.metadata.deletion_timestamp:
        return _Unit(_Harm.NONE, 0, False, (f"{name} (terminating)",))
    priority = holder.spec.priority or 0
    if owner and owner.kind in ("DaemonSet", "Node"):
        return _Unit(_Harm.USELESS, priority, False, (name,))
    if gang := gang_around(group.snapshot, holder):
        if gang == gang_around(group.snapshot, group.pod_request.pod):
            return _Unit(_Harm.USELESS, 0, False, ("the workload's own pods",))
        return _Unit(_Harm.WORKING, priority, True, (f"all of {gang}",))
    is_idle = holder.ref in group.pod_request.cluster.idle
    return _Unit(_Harm.IDLE if is_idle else _Harm.WORKING, priority, False, (f"{name} (idle)" if is_idle else name,))
