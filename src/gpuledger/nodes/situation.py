"""What a pass knows before it imagines anything: groups, the state and use of each node, and what is in doubt."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger.cluster import provisioning, trainjobs
from gpuledger.cluster.cloud_groups import CloudGroup
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.quantity import Exact, ratio, to_milli
from gpuledger.cluster.settings import ConfigMap
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.times import moment_of, timestamp
from gpuledger.ledger.books import Books
from gpuledger.ledger.entries import Counts
from gpuledger.ledger.wording import plural
from gpuledger.nodes.memory import Failure, Order, Record, Resize, Unjoined
from gpuledger.nodes.resizes import as_asked
from gpuledger.nodes.settings import NodeSettings
from gpuledger.policy.node_groups import Member, NodeGroup, node_groups, ungrouped_members
from gpuledger.policy.node_templates import AUTOSCALER_DRAIN_TAINT, DRAIN_TAINT, belongs_to_node
from gpuledger.policy.provided_groups import Instance
from gpuledger.simulation.simulation import Simulation

MARK_PREFIX = "gpuledger"
# Without these lists, capacity that exists or is on its way could be overlooked.
_NEEDED_TO_BUY = (None, "Node", "ResourceSlice", "Machine", "MachineSet", "CloudGroup", "DaemonSet")
# How far the clock of a cloud or an API server may be behind ours.
_SKEW_SECONDS = 5


class OutsideSources(NamedTuple):
    """What is not in the snapshot of the cluster."""

    management: Snapshot | None = None
    cloud: Snapshot | None = None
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


def mark_of(instance: Instance | None) -> Mark | None:
    if instance is None or instance.mark is None:
        return None
    prefix, *numbers = instance.mark.split("/")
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
    is_marked = member.instance is not None and member.instance.mark is not None
    return member.deleting or is_marked or any(taint.key == AUTOSCALER_DRAIN_TAINT for taint in taints)


def is_lowered_for(group: NodeGroup, member: Member) -> bool:
    """Whether only Cluster API has yet to act. Without the mark, it would now delete some other Machine."""
    return mark_of(member.instance) is not None and len(group.staying) > group.size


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
        cloud = sources.cloud or (snapshot if snapshot.table(CloudGroup) else None)
        of_cloud, lost = None, dict[str, Resize]()
        if cloud:
            of_cloud, lost = as_asked(cloud.table(CloudGroup).values(), record, now, settings.resize_wait_time)
        self.groups, self.provided, self.warnings = node_groups(
            *(snapshot, books.catalog, now, settings.rules),
            management=sources.management,
            remembered=sources.templates,
            of_cloud=of_cloud,
            first_seen={key: each.first_seen for key, each in record.unjoined.items()},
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
        gaps = [gap for each in (snapshot, sources.management, sources.cloud) if each for gap in each.gaps]
        # A snapshot may lack what only other controllers read.
        unread_kinds = (
            *trainjobs.RUNTIME_KINDS,
            *(() if settings.enable_provisioning_requests else provisioning.KINDS),
        )
        gaps = [gap for gap in gaps if all(gap.kind != kind.__name__ for kind in unread_kinds)]
        self.warnings += [gap.message for gap in gaps]
        self.complete = books.complete and not gaps
        # A Node may outlast the instance that we deleted, and is then in no group.
        failing = (each for each in self.members.values() if each.state == "unready" and not each.deleting)
        unready = sum(each.name in self.group_of or tainted_at(each.node) is None for each in failing)
        is_unwell = settings.too_many_unready(unready, len(self.members))
        self.unhealthy = unwell = f"{unready} of {len(self.members)} nodes are unready" if is_unwell else ""
        unread = next((gap.message for gap in gaps if gap.kind in _NEEDED_TO_BUY and not gap.object), "")
        self.no_growth = unwell or (unread and f"the view is incomplete: {unread}")
        cause = gaps[0].message if gaps else "a running pod names a claim that was not found"
        self.no_shrinking = unwell or ("" if self.complete else f"the view is incomplete: {cause}")

        # The groups whose missing instances are no longer waited for, and why.
        self.overdue: dict[NodeGroup, Failure] = {}
        self._follow_orders()
        self._follow_instances()
        for name, resize in lost.items():
            if resize.after > resize.before:
                record.orders.pop(name, None)
                if resize.was_sent and sources.backs_off:
                    failure = Failure(f"it did not grow to {resize.after} when asked to", now, timed_out=True)
                    record.fail_purchase(name, failure, now, settings)
        if sources.backs_off:
            self._note_failures()

    def on_the_way(self, group: NodeGroup) -> int:
        return group.on_the_way - (group.unfilled if group in self.overdue else 0)

    def is_half_bought(self, group: NodeGroup, member: Member | None = None) -> bool:
        """Whether it came with a gang's purchase that has just failed in part, and so goes unless a pod needs it."""
        if (since := self.record.half_bought.get(group.name)) is None or self.now >= self.record.give_back_until:
            return False
        if member is None:
            return True
        created = member.instance.created if member.instance else ""
        created = created or (member.node.metadata.creation_timestamp if member.node else "")
        return (moment_of(created) or (0 if member.node else self.now)) >= since - _SKEW_SECONDS

    def belongs_here(self, group: NodeGroup, instance: Instance | None = None) -> bool:
        """Tags may match the group of another cluster, whose instances would all look as if they had never joined."""
        is_remembered = group.template is not None and group.template.source == "remembered"
        if not group.is_cloud or is_remembered or any(member.node for member in group.members):
            return True
        return self.record.unjoined[instance.key].was_bought if instance else group.name in self.record.grown_at

    def may_have_joined(self, instance: Instance) -> bool:
        """Whether a Node that has pods and no providerID could be the instance. One that is older than it cannot."""
        unjoined = self.record.unjoined.get(instance.key)
        # A cloud's instance that we did not buy may be much older than our first sight of it.
        born = 0 if unjoined and not unjoined.was_bought else moment_of(instance.created) or 0
        return any(at >= born - self.settings.rules.options.max_node_provision_time for at in self._unidentified_since)

    @cached_property
    def _unidentified_since(self) -> list[float]:
        by_node, nodes = self.snapshot.pods_by_node, self.snapshot.nodes.items()
        return [
            moment_of(node.metadata.creation_timestamp) or self.now
            for name, node in nodes
            if not (node.spec.provider_id or name in self.group_of or all(map(belongs_to_node, by_node[name])))
        ]

    def why_busy(self, group: NodeGroup) -> str:
        resize = self.record.resizes.get(group.name)
        return f"its provider does not show yet that it was set to {resize.after}" if resize else ""

    def is_backing_off(self, group: NodeGroup) -> bool:
        return group.name in self.record.backoffs and self.now < self.record.backoffs[group.name].until

    def why_not_grow(self, group: NodeGroup) -> str:
        unready = sum(member.state == "unready" for member in group.staying)
        if group.template is None:
            source = "its provider describes none" if group.is_cloud else "no capacity annotations for cpu and memory"
            return f"it has no node to copy, and {source}"
        if self.is_backing_off(group):
            backoff = self.record.backoffs[group.name]
            return f"it backs off until {timestamp(backoff.until)}, because {backoff.cause}"
        if group in self.overdue:
            return self.overdue[group].cause
        if self.settings.too_many_unready(unready, len(group.staying)):
            return f"{unready} of its {len(group.staying)} nodes are unready"
        return self.why_busy(group)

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
        if (group or self.settings.rules).options.ignore_daemonsets_utilization:
            pods = self.snapshot.pods_by_node[node.metadata.name]
            ignored = [pod.spec.effective_requests() for pod in pods if belongs_to_node(pod)]
        shares = []
        for resource in ("cpu", "memory", group.provided.gpu_type if group else ""):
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
                if failure := self._launch_failure(group):
                    self.overdue[group] = failure
                elif now >= (deadline := since + group.options.max_node_provision_time):
                    maker = "its provider has made no instance" if group.is_cloud else "Cluster API has made no Machine"
                    self.overdue[group] = Failure(f"{maker} for {plural(group.unfilled, 'replica')}", deadline, True)
            if order := orders.get(group.name):
                if self.on_the_way(group) or any(member.is_initializing for member in group.staying):
                    record.orders[group.name] = Order(order.pods)
                elif now < (arrived_at := order.arrived_at or now) + self.settings.bind_wait_time:
                    record.orders[group.name] = Order(order.pods, arrived_at)
        if self.no_growth:
            # A group may only be out of sight.
            record.orders = orders

    def _launch_failure(self, group: NodeGroup) -> Failure | None:
        """One that came after the group was last grown."""
        failure = group.object.status.launch_failure if isinstance(group.object, CloudGroup) else None
        if failure is None or self.why_busy(group):
            return None
        at, earliest = moment_of(failure.time) or self.now, self.now - group.options.max_node_provision_time
        is_recent = at >= self.record.grown_at.get(group.name, earliest) - _SKEW_SECONDS
        return Failure(f"a launch failed: {failure.message}", at) if is_recent else None

    def _follow_instances(self) -> None:
        record, now, options = self.record, self.now, self.settings.rules.options
        unjoined, record.unjoined = record.unjoined, {}
        for group in (each for each in self.groups if each.is_cloud):
            for key in (member.instance.key for member in group.members if member.instance and not member.node):
                record.unjoined[key] = unjoined.get(key) or Unjoined(timestamp(now), group.name in record.grown_at)
        kept_from = now - self.settings.node_group_backoff_reset_timeout
        record.grown_at = {name: at for name, at in record.grown_at.items() if at > kept_from}
        rested_from = now - self.settings.scale_down_delay_after_failure
        record.refused_at = {name: at for name, at in record.refused_at.items() if at > rested_from}
        # A purchase, and then what replaces its failed part, may each fail for as long as a node takes to come up.
        kept_from = now - 2 * (options.max_node_provision_time + options.max_node_startup_time)
        record.grown_for_gang_at = {name: at for name, at in record.grown_for_gang_at.items() if at > kept_from}
        record.half_bought = {name: at for name, at in record.half_bought.items() if at > kept_from}

    def _note_failures(self) -> None:
        record, now, settings = self.record, self.now, self.settings
        for name, backoff in list(record.backoffs.items()):
            if now - backoff.failed_at >= settings.node_group_backoff_reset_timeout:
                del record.backoffs[name]
        for group in self.groups:
            late = [member for member in group.staying if member.state == "unready"]
            if last := max(late, key=lambda member: member.deadline, default=None):
                timed_out = not (last.instance and last.instance.failure)
                failure = Failure(f"{last.name} did not come up: {last.lack}", last.deadline, timed_out)
                record.fail_purchase(group.name, failure, now, settings)
            if group.is_cloud and group in self.overdue:
                record.fail_purchase(group.name, self.overdue[group], now, settings)
