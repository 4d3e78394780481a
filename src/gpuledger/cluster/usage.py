"""What claims' allocations have taken from a pool."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpuledger.cluster.claims import DeviceResult, ResourceClaim
from gpuledger.cluster.devices import PoolId, qualify
from gpuledger.cluster.pools import CounterId, Offer, Pool
from gpuledger.cluster.quantity import Exact
from gpuledger.cluster.snapshot import Snapshot


class Use(NamedTuple):
    claim: ResourceClaim
    result: DeviceResult

    @property
    def taken(self) -> dict[str, Exact]:
        result = self.result
        return {qualify(name, result.driver): amount.value for name, amount in result.consumed_capacity.items()}


def uses_by_device(snapshot: Snapshot, pool_id: PoolId, *, admin: bool = False) -> dict[str, list[Use]]:
    """The results that name each device of a pool: those that hold it, or those with admin access."""
    uses = defaultdict(list)
    for claim in sorted(snapshot.claims_by_pool[pool_id], key=lambda claim: claim.ref):
        for result in claim.results:
            if result.admin_access == admin and (result.driver, result.pool) == pool_id:
                uses[result.device].append(Use(claim, result))
    return dict(uses)


def is_shared(offer: Offer | None, uses: list[Use]) -> bool:
    """A driver may stop offering a device for sharing while shares of it still exist."""
    return bool(offer and offer.device.allow_multiple_allocations) or all(use.result.share_id for use in uses)


def counters_left(pool: Pool, in_use: Iterable[str]) -> dict[CounterId, Exact]:
    """A device's counters are charged once, however many shares it has. A remainder may be negative."""
    left = dict(pool.counters)
    for name in in_use if left else ():
        for key, amount in pool.offers[name].counters if name in pool.offers else ():
            left[key] = left.get(key, 0) - amount
    return left
