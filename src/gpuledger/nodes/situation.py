"""What a pass knows before it imagines anything: groups, the state and use of each node, and what is in doubt."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster.machines import DELETE_ANNOTATION, Machine
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.quantity import Exact, ratio, to_milli
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.times import timestamp
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Counts
from gpuledger.ledger.wording import plural
from gpuledger.nodes.memory import Order, Record
from gpuledger.nodes.settings import NodeSettings
from gpuledger.policy.node_groups import Member, NodeGroup, node_groups, ungrouped_members
from gpuledger.policy.node_templates import AUTOSCALER_DRAIN_TAINT, DRAIN_TAINT, belongs_to_node
from gpuledger.simulation.simulation import Simulation

MARK_PREFIX = "gpuledger"
# Without these lists, capacity that exists or is on its way could be overlooked.
_NEEDED_TO_BUY = (None, "Node", "ResourceSlice", "Machine", "MachineSet", "DaemonSet")


class OutsideSources(NamedTuple):
    """What is not in the snapshot of the cluster."""

    management: Snapshot | None = None
    templates: ConfigMap | None = None
    priorities: ConfigMap | None = None
    # Whether failures count. A saved cluster cannot show when they were first seen.
    backs_off: bool = True


class Mark(NamedTuple):
    """Our value of `delete-machine`. The size tells afterwards whether the group has been lowered for it."""

    at: int
    size: int

    def __str__(self) -> str:
        return f"{MARK_PREFIX}/{self.at}/{self.size}"


def mark_of(machine: Machine | None) -> Mark | None:
    prefix, *numbers = machine.metadata.annotations.get(DELETE_ANNOTATION, "").split("/") if machine else [""]
    is_ours = prefix == MARK_PREFIX and len(numbers) == 2 and all(map(_is_number, numbers))
    return Mark(*map(int, numbers)) if is_ours else None


def tainted_at(node: Node | None) -> int | None:
    for taint in node.spec.taints if node else ():
        if taint.key == DRAIN_TAINT:
            return int(taint.value) if _is_number(taint.value) else 0
    return None


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 13


def is_leaving(member: Member) -> bool:
    """Past the point where we could call it off."""
    taints = member.node.spec.taints if member.node else ()
    is_marked = member.machine is not None and DELETE_ANNOTATION in member.machine.metadata.annotations
    return member.deleting or is_marked or any(taint.key == AUTOSCALER_DRAIN_TAINT for taint in taints)


class Situation:
    def __init__(
        self, books: Books, sources: OutsideSources, settings: NodeSettings, record: Record, now: float
    ) -> None:
        """It brings `record` up to date."""
        self.snapshot = snapshot = books.snapshot
        self.settings, self.record, self.now = settings, record, now
        self.accounts = books.accounts
        names = {pod.spec.scheduler_name for pod in snapshot.pods.values()}
        self.simulation = Simulation(books, settings.profiles, queues_of=names)
        self.groups, self.families, self.warnings = node_groups(
            snapshot, books.catalog, now, settings.rules, management=sources.management, remembered=sources.templates
        )
        grouped = [
            (member.node.ref.name, group, member) for group in self.groups for member in group.members if member.node
        ]
        self.group_of = {name: group for name, group, _ in grouped}
        others = [node for name, node in snapshot.nodes.items() if name not in self.group_of]
        self.members = {name: member for name, _, member in grouped}
        self.members |= {
            each.name: each for each in ungrouped_members(snapshot, books.catalog, now, settings.rules, others)
        }
        gaps = [*snapshot.gaps, *(sources.management.gaps if sources.management else ())]
        self.warnings += [gap.message for gap in gaps]
        self.complete = books.complete and not gaps
        unready = sum(member.state == "unready" and not member.deleting for member in self.members.values())
        is_unwell = settings.too_many_unready(unready, len(self.members))
        unwell = f"{unready} of {len(self.members)} nodes are unready" if is_unwell else ""
        unread = next((gap.message for gap in gaps if gap.kind in _NEEDED_TO_BUY and not gap.object), "")
        self.no_growth = unwell or (unread and f"the view is incomplete: {unread}")
        cause = gaps[0].message if gaps else "a running pod names a claim that was not found"
        self.no_shrinking = unwell or ("" if self.complete else f"the view is incomplete: {cause}")

        # The groups whose missing Machines are no longer waited for.
        self.overdue: set[NodeGroup] = set()
        self._follow_orders()
        if sources.backs_off:
            self._note_failures()

    def on_the_way(self, group: NodeGroup) -> int:
        return group.on_the_way - group.unfilled * (group in self.overdue)

    def is_backing_off(self, group: NodeGroup) -> bool:
        return group.name in self.record.backoffs and self.now < self.record.backoffs[group.name].until

    def why_not_grow(self, group: NodeGroup) -> str:
        unready = sum(member.state == "unready" for member in group.staying)
        if group.template is None:
            return "it has no node to copy, and no capacity annotations for cpu and memory"
        if self.is_backing_off(group):
            backoff = self.record.backoffs[group.name]
            return f"it backs off until {timestamp(backoff.until)}, because {backoff.cause}"
        if group in self.overdue:
            return f"Cluster API has made no Machine for {plural(group.unfilled, 'replica')}"
        if self.settings.too_many_unready(unready, len(group.staying)):
            return f"{unready} of its {len(group.staying)} nodes are unready"
        return ""

    def utilizations(self) -> dict[str, Exact | None]:
        """Call it before pods are placed in the simulation."""
        return {name: self._utilization(member.node) for name, member in self.members.items() if member.node}

    def has_gpus(self, name: str) -> bool:
        """Or should have."""
        group = self.group_of.get(name)
        return bool(self.accounts[name].lines or (group and group.template and group.template.cards))

    def _utilization(self, node: Node) -> Exact | None:
        name, simulation = node.metadata.name, self.simulation
        if not self.has_gpus(name):
            return self._share_requested(node)
        counts: Counts = self.accounts[name].counts
        if node.spec.unschedulable:
            with simulation.trial():
                simulation.update_node(replace(node, spec=replace(node.spec, unschedulable=False)))
                counts = simulation.count(name).counts
        usable = counts.allocated + counts.free
        return ratio(counts.allocated, usable) if usable else None

    def _share_requested(self, node: Node) -> Exact | None:
        """The busiest of CPU, memory and a group's own extended resource."""
        group = self.group_of.get(node.metadata.name)
        ignored: list[Mapping[str, Exact]] = []
        if self.settings.ignore_daemonsets_utilization:
            pods = self.snapshot.pods_by_node[node.metadata.name]
            ignored = [pod.spec.effective_requests() for pod in pods if belongs_to_node(pod)]
        shares = []
        for resource in ("cpu", "memory", group.gpu_type if group else ""):
            if total := node.allocatable.get(resource):
                usable = total.milli - sum(to_milli(each.get(resource, 0)) for each in ignored)
                shares += (
                    [ratio(usable - self.simulation.cluster.free_milli(node, resource), usable)] if usable > 0 else []
                )
        return max(shares, default=None)

    def _follow_orders(self) -> None:
        record, now = self.record, self.now
        orders, unfilled = record.orders, record.unfilled
        record.orders, record.unfilled = {}, {}
        for group in self.groups:
            if group.unfilled:
                count, since = unfilled.get(group.name, (0, now))
                record.unfilled[group.name] = group.unfilled, (since := since if count == group.unfilled else now)
                if now >= since + group.options.max_node_provision_time:
                    self.overdue.add(group)
            if order := orders.get(group.name):
                if self.on_the_way(group) or any(member.is_initializing for member in group.staying):
                    record.orders[group.name] = Order(order.pods)
                elif now < (arrived_at := order.arrived_at or now) + self.settings.bind_wait_time:
                    record.orders[group.name] = Order(order.pods, arrived_at)
        if self.no_growth:
            # A group may only be out of sight.
            record.orders = orders

    def _note_failures(self) -> None:
        record, now, settings = self.record, self.now, self.settings
        for name, backoff in list(record.backoffs.items()):
            if now - backoff.failed_at >= settings.node_group_backoff_reset_timeout:
                del record.backoffs[name]
        for group in self.groups:
            late = [member for member in group.staying if member.state == "unready"]
            if last := max(late, key=lambda member: member.deadline, default=None):
                record.back_off(group.name, f"{last.name} did not come up: {last.lack}", last.deadline, now, settings)
