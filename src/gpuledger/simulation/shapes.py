"""Pods that fit in the same places, and nodes that are in the same state. Each shares its verdicts with its likes."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from gpuledger.cluster.devices import expressions
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.quantity import Exact
from gpuledger.ledger.demand import Need
from gpuledger.placement.cluster_state import ClusterState
from gpuledger.placement.pending_claims import encoded
from gpuledger.placement.pod_request import SIZE_RESOURCES, PodRequest
from gpuledger.placement.verdicts import Refusal
from gpuledger.policy.node_templates import HOSTNAME_LABEL
from gpuledger.selection.matching import Failure, fingerprint, names_read_by, selects
from gpuledger.selection.taints import blocking_taints
from gpuledger.simulation.profiles import SchedulerProfile, Strategy
from gpuledger.simulation.request_mix import PodSize
from gpuledger.simulation.state import SimulationState


@dataclass(eq=False)
class DeviceVerdicts:
    """What is known about all pods that ask for the same devices."""

    # By the version of a node.
    short: dict[int, Refusal] = field(default_factory=dict)
    # The numbers from `NodeFinder.device_state` of nodes that are short.
    short_states: set[int] = field(default_factory=set)


@dataclass(eq=False)
class PodFamily:
    """What is known about all pods that differ at most in their names, labels, CPU and memory."""

    state: SimulationState
    first: PodRequest
    profile: SchedulerProfile
    devices: DeviceVerdicts

    @cached_property
    def _needs(self) -> list[Need]:
        pod = self.first.pod
        return self.state.demand.of_pod(pod) if pod.may_use_devices() else []

    @cached_property
    def wants_gpus(self) -> bool:
        return any(need.amount.gpus and not need.allocated for need in self._needs)

    @cached_property
    def gpus(self) -> Exact:
        """Without a claim that it shares, which another pod may bring."""
        own = {claim.link.key for claim in self.first.pending_claims if not claim.is_shared}
        return sum([n.amount.gpus for n in self._needs if not n.allocated and (n.claim in own or not n.shared)])

    @cached_property
    def gpus_with_shared(self) -> float:
        return float(sum([need.amount.gpus for need in self._needs if not need.allocated]))

    @cached_property
    def strategy(self) -> Strategy | None:
        """None for a scheduler whose scoring is not known."""
        profile = self.profile
        return (profile.gpu_placement if self.wants_gpus else profile.cpu_placement) if profile.is_ours else None

    @cached_property
    def filter_key(self) -> Hashable:
        """Equal for shapes that the same nodes refuse for their labels, taints or devices."""
        spec = self.first.pod.spec
        selection = encoded(
            (spec.node_name, spec.node_selector, spec.affinity.node_affinity.required, spec.tolerations)
        )
        return selection, self.devices, self.least_cards

    @cached_property
    def least_cards(self) -> int:
        """The fewest that it could take of a node that offers only whole cards."""
        first = self.first
        has_choice = any(len(options) > 1 for claim in first.pending_claims for options in claim.requests)
        if has_choice or first.refusal or not self.state.counts_bound:
            return 0
        return 0 if any(not is_card for _, is_card in self._selected) else math.ceil(self.gpus)

    @cached_property
    def may_raise_error(self) -> bool:
        wants_all = any(option.ask.wants_all for option in self.first.device_requests)
        return wants_all or any(isinstance(result, Failure) for result, _ in self._selected)

    @cached_property
    def is_monotone(self) -> bool:
        """Whether placing more pods can only take nodes away from it."""
        return not (self.first.neighbours.near or self.first.neighbours.spreads)

    @cached_property
    def is_local(self) -> bool:
        """Whether what fits on one node does not depend on what is put on others."""
        first, rules = self.first, self.first.neighbours
        return not (
            (rules.near or rules.spreads or first.volumes or first.allocated)
            or any(key != HOSTNAME_LABEL for _, key in rules.apart)
            or any(claim.is_shared for claim in first.pending_claims)
            or ((first.pending_claims or first.classes) and self.state.cluster.has_roaming_devices)
        )

    @cached_property
    def attributes(self) -> frozenset[str] | None:
        """Those of a device that could change a verdict, or None where that cannot be told."""
        names = names_read_by([text for selectors in self._selectors for text in selectors])
        constraints = (each for option in self.first.device_requests for _, each in option.constraints)
        compared = {(each.match_attribute or each.distinct_attribute).rpartition("/")[2] for each in constraints}
        return None if names is None else names | compared

    @cached_property
    def _selectors(self) -> list[tuple[str, ...]]:
        classes = (self.state.snapshot.classes[name] for name in self.first.classes.values())
        own = [option.of_class + option.own for option in self.first.device_requests]
        return own + [expressions(each.spec.selectors) for each in classes]

    @cached_property
    def _selected(self) -> list[tuple[object, bool]]:
        """For each kind of device that its selectors take or fail on, their result and whether it is a card."""
        return [
            (result, is_card)
            for selectors in self._selectors
            for offer, is_card in self.state.demand.kinds_of_device(selectors)
            if (result := selects(selectors, offer)) is not False
        ]


@dataclass(eq=False)
class PodShape:
    """What is known about all pods that differ at most in their names and labels."""

    state: SimulationState
    first: PodRequest
    profile: SchedulerProfile
    family: PodFamily
    devices: DeviceVerdicts
    # By the version of a node.
    refused: dict[int, Refusal] = field(default_factory=dict)
    # The versions of nodes that were passed over without a verdict, for want of CPU, memory or devices.
    lacking: set[int] = field(default_factory=set)
    # How far down its lists of alternatives a pod would have to go there.
    ranks: dict[int, int] = field(default_factory=dict)
    by_likeness: dict[int, Refusal] = field(default_factory=dict)
    # By node, where it could not be told at some time.
    doubts: dict[str, Refusal] = field(default_factory=dict)
    # An error on some node, which keeps the pods off all of them.
    error: Refusal | None = None
    was_checked_for_errors: bool = False
    # When the rules of `first` were read, as a count of the changes to nodes.
    node_changes: int = 0

    @property
    def short_of_devices(self) -> dict[int, Refusal]:
        return self.devices.short

    def request(self, pod: Pod) -> PodRequest:
        first, state = self.first, self.state
        if first.neighbours.is_stale(self.node_changes != state.node_changes):
            self.first, self.node_changes = PodRequest(state.cluster, pod), state.node_changes
        return self.first.again(pod)

    @cached_property
    def size(self) -> PodSize:
        return PodSize.of(
            self.family.gpus_with_shared, *(self.first.needs_milli.get(name, 0) for name in SIZE_RESOURCES)
        )

    @property
    def wants_gpus(self) -> bool:
        return self.family.wants_gpus

    @property
    def gpus(self) -> Exact:
        return self.family.gpus

    @property
    def strategy(self) -> Strategy | None:
        return self.family.strategy

    @property
    def filter_key(self) -> Hashable:
        return self.family.filter_key

    @property
    def least_cards(self) -> int:
        return self.family.least_cards

    @property
    def may_raise_error(self) -> bool:
        return self.family.may_raise_error

    @property
    def is_monotone(self) -> bool:
        return self.family.is_monotone

    @property
    def is_local(self) -> bool:
        return self.family.is_local

    @property
    def attributes(self) -> frozenset[str] | None:
        return self.family.attributes


def state_of(cluster: ClusterState, name: str, attributes: frozenset[str] | None) -> Hashable | None:
    """All that a local shape's verdict depends on, but for labels and neighbours. None if a node is like no other."""
    snapshot, node, pools = cluster.snapshot, cluster.snapshot.nodes[name], cluster.devices_at(name)
    offers = [(state, offer) for state, of_pool in pools for offer in of_pool]
    if (
        snapshot.gaps
        or name in snapshot.fractional_pods_by_node
        or any(each.shared or each.one_unit_each for each in cluster.inventory.plugin_cards(name).values())
        or any(each.pool.fault or each.pool.counters or each.blocked or not each.pool.complete for each, _ in pools)
        or any(
            each.device.allow_multiple_allocations or each.slice.unread_fields or blocking_taints(snapshot, each)
            for _, each in offers
        )
    ):
        return None
    devices = (
        (offer.id.device in state.held, fingerprint(offer, attributes), *offer.device.capacity.values())
        for state, offer in offers
    )
    amounts = (
        (resource, total.milli, cluster.free_milli(node, resource)) for resource, total in node.allocatable.items()
    )
    status = node.spec.taints, node.spec.unschedulable, node.ready, node.status.declared_features
    return status, *amounts, *node.status.capacity.items(), *devices


def hardware_of(cluster: ClusterState, name: str, attributes: frozenset[str] | None) -> Hashable | None:
    """All that the allocator reads of a node's devices, but for who holds them. None if they are like no others."""
    snapshot, pools = cluster.snapshot, cluster.devices_at(name)
    offers = [offer for _, of_pool in pools for offer in of_pool]
    if (
        snapshot.gaps
        or cluster.reaches_far(name)
        or any(each.pool.fault or each.pool.counters or not each.pool.complete for each, _ in pools)
        or any(each.slice.unread_fields or blocking_taints(snapshot, each) for each in offers)
    ):
        return None
    return tuple([(fingerprint(offer, attributes), *offer.device.capacity.values()) for offer in offers])


def use_of_devices(cluster: ClusterState, name: str) -> Hashable | None:
    """How much is taken of each of a node's devices. None where one that is no longer listed is held."""
    pools = cluster.devices_at(name)
    if any(state.blocked for state, _ in pools):
        return None
    return tuple(
        [
            (device in state.held, *state.taken[device].items()) if device in state.taken else device in state.held
            for state, offers in pools
            for device in [offer.id.device for offer in offers]
        ]
    )
