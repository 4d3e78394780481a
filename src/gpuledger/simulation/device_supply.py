"""What is true of the devices and volumes of many nodes together, which no look at one node can show."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from gpuledger.cluster.pools import Offer, is_node
from gpuledger.placement.bounds import too_many, too_much
from gpuledger.placement.cluster_state import ClusterState, PoolState
from gpuledger.placement.funnel import Funnel, funnel
from gpuledger.placement.pending_claims import DeviceRequest
from gpuledger.simulation.packer import PodKind


class DeviceSupply:
    """It holds for the cluster as it is before any of the kinds' pods is placed."""

    def __init__(self, cluster: ClusterState, kinds: Sequence[PodKind]) -> None:
        self._cluster = cluster
        self._kinds = kinds
        self._funnels: dict[DeviceRequest, Funnel] = {}

    def is_short(self) -> bool:
        """Whether the pods' own claims want more devices, counters or capacity than all their nodes have."""
        requests = [
            [found._replace(need=found.need * len(kind.pods)) for found in map(self._funnel, request)]
            for kind in self._kinds
            for pending_claim in kind.first.pending_claims
            for request in pending_claim.requests
            if not pending_claim.is_shared and not any(option.ask.wants_all for option in request)
        ]
        requests = [viable for request in requests if (viable := [found for found in request if found.candidates])]
        return bool(too_many(requests)) or too_much(requests)

    @cached_property
    def choice_matters(self) -> bool:
        """Whether the device or volume that a pod takes on one node may be the only one that suits a pod on another.

        Such choices are not searched, so a failure to place the pods then proves nothing.
        """
        nodes = self._cluster.snapshot.nodes
        for kind in self._kinds:
            if kind.first.volumes and kind.first.volumes.has_rival_volumes([nodes[name] for name in kind.nodes]):
                return True
        sharing = [kind for kind in self._kinds if any(each.shares for each in kind.fitting.values())]
        if len(sharing) > 1 or any(
            len(kind.first.pod.spec.containers + kind.first.pod.spec.init_containers) > 1 for kind in sharing
        ):
            return True
        if not self._cluster.has_roaming_devices:
            return False
        roaming = set()
        for request in self._requests():
            offers = [each.offer for option in request for each in self._funnel(option).candidates]
            sites = {"" if is_node(offer.site) else offer.site for offer in offers}
            if sites - {""}:
                roaming.add(repr([option.ask for option in request]))
                is_plain = not any(option.constraints for option in request) and not any(o.counters for o in offers)
                if len(sites) > 1 or len(roaming) > 1 or not is_plain:
                    return True
        return False

    def _requests(self) -> Iterator[Sequence[DeviceRequest]]:
        return (
            request
            for kind in self._kinds
            for pending_claim in kind.first.pending_claims
            for request in pending_claim.requests
        )

    def _funnel(self, option: DeviceRequest) -> Funnel:
        if option not in self._funnels:
            self._funnels[option] = funnel(self._cluster.snapshot, option, self._devices)
        return self._funnels[option]

    @cached_property
    def _devices(self) -> list[tuple[PoolState, list[Offer]]]:
        pools: dict[object, tuple[PoolState, Mapping[object, Offer]]] = {}
        for name in {name for kind in self._kinds for name in kind.nodes}:
            for state, offers in self._cluster.devices_at(name):
                known = pools[state.pool.id][1] if state.pool.id in pools else {}
                pools[state.pool.id] = state, {**known, **{offer.id: offer for offer in offers}}
        return [(state, list(offers.values())) for state, offers in pools.values()]
