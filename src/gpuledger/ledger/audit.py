"""Findings about pools and claims, which belong to no site's count."""

from collections import Counter
from collections.abc import Iterator

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.devices import DeviceId, PoolId
from gpuledger.cluster.pools import Pool, is_node
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.usage import is_shared, uses_by_device
from gpuledger.ledger.dra import holders_of
from gpuledger.ledger.findings import Finding, finding
from gpuledger.ledger.wording import listing, plural


def audit_pool(snapshot: Snapshot, catalog: Catalog, pool_id: PoolId) -> Iterator[Finding]:
    pool = snapshot.pool(pool_id)
    if pool and (pool.fault or not pool.complete):
        seen = f"has {pool.slices_seen} of {plural(pool.slices_expected, 'slice')} at generation {pool.generation}"
        message = f"It {'is invalid: ' + pool.fault if pool.complete else seen}. Nothing is handed out from it."
        yield finding("incomplete-pool", "Pool", pool_id, message, node=_node_of_pool(pool))
    for name, uses in uses_by_device(snapshot, pool_id).items():
        device, offer = DeviceId(*pool_id, name), pool.offers.get(name) if pool else None
        node = _node_of_claim(uses[0].claim) if offer is None else offer.site if is_node(offer.site) else ""
        claims = list(dict.fromkeys(use.claim.ref for use in uses))
        namespace = claims[0].namespace if len({ref.namespace for ref in claims}) == 1 else ""
        if len(claims) > 1 and not is_shared(offer, uses):
            message = f"Claims {listing(claims)} each hold this exclusive device. It counts once, split among them."
            yield finding("double-allocated", "Device", device, message, node=node, namespace=namespace)
        is_accelerator = catalog.vendor_of_driver(pool_id.driver) is not None
        if offer is None and is_accelerator and not snapshot.lacks("ResourceSlice", node=node or None):
            where = f"generation {pool.generation} of its pool" if pool else "any slice"
            message = f"It is held by {listing(claims)}, but is not in {where}. It adds to no count."
            yield finding("missing-device", "Device", device, message, node=node, namespace=namespace)


def audit_claim(snapshot: Snapshot, claim: ResourceClaim) -> Iterator[Finding]:
    namespace, node = claim.metadata.namespace, _node_of_claim(claim)
    if (
        claim.allocated
        and holders_of(snapshot, claim)[0] is claim
        and not snapshot.lacks("Pod", namespace=namespace, node=node or None)
    ):
        devices = listing(dict.fromkeys(result.device_id for result in claim.results), most=2) or "no device"
        message = f"It is allocated {devices}, and no bound, unfinished pod uses it."
        if claim.metadata.deletion_timestamp:
            message += " It is being deleted, and waits for its finalizer."
        yield finding("unused-claim", "ResourceClaim", claim.ref, message, node=node, namespace=namespace)


def audit_drivers(snapshot: Snapshot, catalog: Catalog) -> Iterator[Finding]:
    devices: Counter[str] = Counter()
    for pool_id in snapshot.slices_by_pool:
        if not catalog.knows_driver(pool_id.driver) and (pool := snapshot.pool(pool_id)) and pool.offers:
            devices[pool_id.driver] += len(pool.offers)
    for driver, count in devices.items():
        message = (
            f"The catalog does not know this driver. It publishes {plural(count, 'device')}, which adds to no count."
        )
        yield finding("unknown-driver", "Driver", driver, message)


def _node_of_claim(claim: ResourceClaim) -> str:
    allocation = claim.status.allocation
    return allocation.node_selector.only_node if allocation and allocation.node_selector else ""


def _node_of_pool(pool: Pool) -> str:
    sites = set(pool.sites)
    return site if len(sites) == 1 and is_node(site := sites.pop()) else ""
