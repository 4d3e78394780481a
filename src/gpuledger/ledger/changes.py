"""What a change to one object can make out of date in the books."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuledger.cluster.claims import ResourceClaim, ResourceClaimTemplate
from gpuledger.cluster.devices import DeviceClass, DeviceTaintRule, PoolId, ResourceSlice
from gpuledger.cluster.links import claims_of, possible_users
from gpuledger.cluster.meta import Object, Ref
from gpuledger.cluster.nodes import Node
from gpuledger.cluster.pods import Pod, PodGroup
from gpuledger.cluster.pools import is_node
from gpuledger.ledger.inventory import Inventory


@dataclass
class Outdated:
    everything: bool = False
    sites: set[str] = field(default_factory=set)
    pools: set[PoolId] = field(default_factory=set)
    claims: set[Ref] = field(default_factory=set)
    # Nodes, devices or their shares, from which requests are sized.
    hardware: bool = False
    waiting: bool = False

    def note(self, inventory: Inventory, old: Object | None, new: Object | None) -> None:
        """Call it when the snapshot has just taken the change in."""
        for obj in filter(None, (old, new)):
            if isinstance(obj, Pod):
                self._pod(inventory, obj)
            elif isinstance(obj, ResourceClaim):
                self._claim(inventory, obj)
                for pod in possible_users(inventory.snapshot, obj):
                    self._pod(inventory, pod)
            elif isinstance(obj, Node | ResourceSlice):
                sites = inventory.forget(obj)
                self.sites |= sites
                self.hardware |= not _is_heartbeat(old, new)
                if isinstance(obj, ResourceSlice):
                    self.pools.add(obj.pool_id)
                    # Pods anywhere may hold devices of a pool that many nodes reach, or whose slices were not read.
                    self.everything |= not all(map(is_node, sites)) or inventory.snapshot.lacks("ResourceSlice")
            elif isinstance(obj, PodGroup):
                for pod in inventory.snapshot.pods_by_group[obj.ref]:
                    self._pod(inventory, pod)
                for entry in obj.status.resource_claim_statuses:
                    self._claim(
                        inventory, inventory.snapshot.claims.get(Ref(obj.ref.namespace, entry.resource_claim_name))
                    )
                for claim in inventory.snapshot.claims_by_owner[obj.ref]:
                    self._claim(inventory, claim)
            else:
                self.waiting |= isinstance(obj, ResourceClaimTemplate)
                self.everything |= isinstance(obj, DeviceClass | DeviceTaintRule)

    def _pod(self, inventory: Inventory, pod: Pod) -> None:
        if pod.spec.node_name:
            self.sites.add(pod.spec.node_name)
        else:
            self.waiting = True
        if pod.may_use_devices():
            for link in claims_of(inventory.snapshot, pod):
                self._claim(inventory, link.claim)
            for claim in inventory.snapshot.claims_by_owner[pod.ref]:
                self._claim(inventory, claim)

    def _claim(self, inventory: Inventory, claim: ResourceClaim | None) -> None:
        for result in claim.results if claim else ():
            pool_id = PoolId(result.driver, result.pool)
            self.pools.add(pool_id)
            if pool := inventory.snapshot.pool(pool_id):
                # Counters tie together the devices of a pool, wherever they are.
                self.sites.update(pool.sites)
        self.claims.update([claim.ref] if claim else ())


def _is_heartbeat(old: Object | None, new: Object | None) -> bool:
    return bool(
        old
        and new
        and replace(old, metadata=replace(old.metadata, resource_version=new.metadata.resource_version)) == new
    )
