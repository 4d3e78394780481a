"""Read a cluster from its API server."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from gpuledger.cluster.claims import ResourceClaim, ResourceClaimTemplate
from gpuledger.cluster.decode import GANG_KINDS
from gpuledger.cluster.devices import DeviceClass, DeviceTaintRule, ResourceSlice
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object
from gpuledger.cluster.nodes import Namespace, Node
from gpuledger.cluster.pods import Pod, PodGroup
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.cluster.storage import STORAGE_KINDS
from gpuledger.connect.client import PARALLEL_REQUESTS, Client, StatusError
from gpuledger.connect.consistency import settle
from gpuledger.connect.discovery import Resource, resources_in
from gpuledger.connect.listing import EVERYWHERE, SUCCEEDED, Lister, Listing
from gpuledger.errors import ClusterError

# Each is listed after those that refer to it, so that what a pod or claim names has had time to appear.
_STAGES: tuple[tuple[type[Object], ...], ...] = (
    (Pod,),
    (ResourceClaim,),
    (Node, ResourceSlice, DeviceClass, DeviceTaintRule, ResourceClaimTemplate, PodGroup),
)
LEDGER_KINDS = tuple(kind for stage in _STAGES for kind in stage)
PLACEMENT_KINDS: tuple[type[Object], ...] = (Namespace, *STORAGE_KINDS, *GANG_KINDS)
_MAX_OWNER_LEVELS = 5


class ClusterListing(NamedTuple):
    snapshot: Snapshot
    listings: dict[Resource, Listing]
    # All that were looked for, served or not.
    kinds: tuple[type[Object], ...]
    with_owners: bool
    scopes: Mapping[type[Object], str]


def discover(client: Client, kinds: Iterable[type[Object]]) -> dict[str, Resource]:
    """By kind, the newest version that both we and the server know. A kind that it does not serve is left out."""
    kinds = list(kinds)
    # One request first, so that a server that is down or a plugin that fails is tried once.
    served = {"v1": resources_in(client, "v1")}
    versions = sorted({version for kind in kinds for version in kind.VERSIONS} - {"v1"})
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        served |= zip(versions, pool.map(lambda version: resources_in(client, version), versions), strict=True)
    found = {}
    for kind in kinds:
        # A version that we cannot decode is listed all the same, so that its objects become gaps.
        same_group = [
            version for version in served if version.rpartition("/")[0] == kind.VERSIONS[0].rpartition("/")[0]
        ]
        for version in (*kind.VERSIONS, *same_group):
            if resource := served[version].get(kind.api_kind()):
                found[kind.__name__] = resource._replace(kind=kind.__name__)
                break
    return found


def read_cluster(
    lister: Lister, *, for_placement: bool = False, owners: bool = False, also: Iterable[type[Object]] = ()
) -> ClusterListing:
    """What the ledger needs, and the kinds in `also`."""
    extra = [kind for kind in (*(PLACEMENT_KINDS if for_placement else ()), *also) if kind not in LEDGER_KINDS]
    return read_kinds(lister, (*LEDGER_KINDS, *extra), owners=owners)


def read_kinds(
    lister: Lister, kinds: Iterable[type[Object]], *, owners: bool = False, scopes: Mapping[type[Object], str] = {}
) -> ClusterListing:
    """`scopes` confines some of the kinds to one namespace each."""
    kinds = tuple(dict.fromkeys(kinds))
    resources = discover(lister.client, kinds)
    for kind, namespace in scopes.items():
        if resource := resources.get(kind.__name__):
            resources[kind.__name__] = resource._replace(scope=namespace)
    early = [kind for stage in _STAGES[:-1] for kind in stage]
    listings: dict[Resource, Listing] = {}
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        for stage in (*_STAGES[:-1], [kind for kind in kinds if kind not in early]):
            wanted = [resources[kind.__name__] for kind in stage if kind.__name__ in resources]
            listings |= zip(wanted, pool.map(lister.list_all, wanted), strict=True)
    gaps: list[Gap] = [gap for listing in listings.values() for gap in listing.gaps]
    if listings and not any(listing.versions for listing in listings.values()):
        raise ClusterError(f"{lister.client.server} lets this user list none of {', '.join(map(str, listings))}")
    snapshot = Snapshot((obj for listing in listings.values() for obj in listing.objects), gaps)
    settle(snapshot, lister, resources)
    if owners:
        listings |= _read_owners(lister, snapshot, kinds)
    return ClusterListing(snapshot, listings, kinds, owners, scopes)


def read_named(lister: Lister, snapshot: Snapshot, kind: type[Object], names: Iterable[str]) -> None:
    """Add the objects of these names, from every namespace. The others of their kind are never sent."""
    resource = discover(lister.client, [kind])[kind.__name__]
    for name in names:
        try:
            for obj in lister.list_in(resource, EVERYWHERE, f"metadata.name={name}").objects:
                snapshot.put(obj)
        except StatusError as error:
            if error.status != 403:
                raise
            snapshot.gaps.append(Gap(f"no permission to list the {resource} named {name}", kind.__name__))


def read_succeeded(lister: Lister, scopes: Iterable[tuple[str, str]]) -> list[Pod]:
    """The pods that have succeeded in each namespace, under each scheduler. Other lists leave them out."""
    resource, found = Resource("Pod", "v1", "pods", namespaced=True), []
    for namespace, scheduler in sorted(scopes):
        listing = lister.list_in(resource, namespace, SUCCEEDED, f"spec.schedulerName={scheduler}")
        found += [each for each in listing.objects if isinstance(each, Pod)]
    return found


def owner_matters(obj: Object) -> bool:
    """Of a pod, claim or owner. Owners name rows, and say which queue and gang a second scheduler's pod is in."""
    if isinstance(obj, Pod):
        return obj.may_use_devices() or obj.names_another_scheduler
    return True


def _read_owners(lister: Lister, snapshot: Snapshot, read: Iterable[type[Object]]) -> dict[Resource, Listing]:
    """The metadata of whatever kinds own pods that matter. Labels stand in for owners, so a refusal is no gap."""
    listings: dict[Resource, Listing] = {}
    in_full = {(version, kind.api_kind()): kind for kind in read for version in kind.VERSIONS}
    seen = {("v1", "Node"), ("v1", "Pod"), *((version, "PodGroup") for version in PodGroup.VERSIONS)}
    owned: list[Object] = [*filter(owner_matters, snapshot.pods.values()), *snapshot.claims.values()]
    for _ in range(_MAX_OWNER_LEVELS):
        kinds = {(owner.api_version, owner.kind) for obj in owned if (owner := obj.metadata.owner)} - seen
        seen |= kinds
        owned = []
        for api_version, kind in sorted(kinds):
            with suppress(StatusError):
                if known := in_full.get((api_version, kind)):
                    owned += snapshot.table(known).values()
                elif resource := resources_in(lister.client, api_version).get(kind):
                    resource = resource._replace(metadata_only=True)
                    listings[resource] = lister.list_all(resource)
                    owned += listings[resource].objects
        for obj in owned:
            snapshot.put(obj)
    return listings
