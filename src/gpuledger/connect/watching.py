"""Keep a snapshot current. A thread watches each list; whoever owns the snapshot applies what they have queued."""

import queue
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.controllers import Job, JobSet, Replicated
from gpuledger.cluster.decode import KINDS
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object, Other, Ref
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Event
from gpuledger.connect.consistency import Suspect, settle
from gpuledger.connect.discovery import Resource
from gpuledger.connect.listing import EVERYWHERE, Lister
from gpuledger.connect.live import ClusterListing, owner_matters
from gpuledger.connect.watcher import Changed, Message, Relisted, Stale, Watcher
from gpuledger.errors import GpuledgerError

# How often to list a kind that cannot be watched, and to look for one that is not served.
POLL_SECONDS = 15.0
# Each takes a thread, and whoever makes a pod can name any kind as its owner.
_MAX_KINDS = 96


class Informer:
    def __init__(self, lister: Lister, reading: ClusterListing, *, poll_seconds: float = POLL_SECONDS) -> None:
        self.snapshot = reading.snapshot
        self._lister = lister
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._resources = {resource.kind: resource for resource in reading.listings if not resource.metadata_only}
        self._gaps = {r.kind: listing.gaps for r, listing in reading.listings.items() if not r.metadata_only}
        self._stale: dict[str, Gap] = {}
        self._touched: list[Object] = []
        # Whether `reach` or `catch_up` has applied events that `update` has not yet followed up.
        self._is_unsettled = False
        self._confirmed: set[Suspect] = set()
        self._poll_seconds = poll_seconds
        self._with_owners = reading.with_owners
        self._followed: set[str] = set()
        self._scopes = {kind.__name__: namespace for kind, namespace in reading.scopes.items()}
        # By kind: the newest resourceVersion that the snapshot has reached, and when its last list was begun.
        self._reached: dict[str, int] = {}
        self._listed_at: dict[str, float] = {}
        # When we were told of each object that no watch has shown yet.
        self._taken: dict[tuple[str, Ref], float] = {}
        starts: dict[str, tuple[Resource | None, dict[str, str]]] = {
            kind.__name__: (None, {}) for kind in reading.kinds
        }
        for resource, listing in reading.listings.items():
            # An owner may have the name of one of our kinds, as another project's PodGroup does.
            if not (resource.metadata_only and resource.kind in starts):
                starts[resource.kind] = resource, listing.versions
        for kind, (start, versions) in starts.items():
            self._follow(kind, start, versions, 0 if versions.get(EVERYWHERE) else poll_seconds)
        self._follow_owners_of(self.snapshot.objects())

    def _follow(self, kind: str, resource: Resource | None, versions: dict[str, str], pause: float) -> None:
        self._followed.add(kind)
        watcher = Watcher(
            kind, resource, self._lister, self._messages, self._stopped, self._poll_seconds, self._scopes.get(kind, "")
        )
        threading.Thread(target=watcher.run, args=(versions, pause), name=f"watch {kind}", daemon=True).start()

    def _follow_owners_of(self, objects: Iterable[Object]) -> None:
        """A kind of owner, and even its CRD, may first appear while we run."""
        for obj in objects if self._with_owners else ():
            owner = obj.metadata.owner
            if owner and owner.kind not in self._followed and len(self._followed) < _MAX_KINDS:
                is_owner = obj.kind in self._followed and obj.kind not in self._gaps
                if (is_owner or isinstance(obj, Pod | ResourceClaim | Replicated | Job | JobSet)) and owner_matters(
                    obj
                ):
                    unlocated = Resource(owner.kind, owner.api_version, "", namespaced=True, metadata_only=True)
                    self._follow(owner.kind, unlocated, {}, 0)

    @property
    def stale(self) -> str:
        """Why the snapshot is out of date, or ""."""
        return next((gap.message for gap in self._stale.values()), "")

    def stop(self) -> None:
        self._stopped.set()

    def serves(self, kind: type[Object]) -> Resource | None:
        """Where the server offers a kind that was asked for. None while its CRD is not installed."""
        return self._resources.get(kind.__name__)

    def take(self, obj: Object) -> None:
        """Take in the server's answer to a write, so that the next decision need not wait for the watch to show it."""
        if _number(obj.metadata.resource_version) > self._reached.get(obj.kind, -1) and not self._has_newer(obj):
            self.snapshot.put(obj)
            self._taken[obj.kind, obj.ref] = time.monotonic()

    def catch_up(self) -> None:
        """List everything again. A watch may lag, and a new leader must see all that the last one wrote."""
        for kind, resource in list(self._resources.items()):
            if not resource.metadata_only:
                begun_at = time.monotonic()
                # Not through the queue, where it would come after events that are newer, and undo them.
                self._apply(Relisted(kind, resource, self._lister.list_all(resource), begun_at))
                self._is_unsettled = True
        self._publish_gaps()
        self.update(wait_seconds=0)

    def update(self, wait_seconds: float) -> bool:
        """Apply what has happened, waiting for up to `wait_seconds` if nothing has. Returns whether anything had."""
        if not (self._drain(0 if self._is_unsettled else wait_seconds) or self._is_unsettled):
            return False
        self._is_unsettled = False
        # Two watches are not in step either. A server that fails here will fail them too, which marks the view stale.
        touched, self._touched = self._touched, []
        self._follow_owners_of(touched)
        with suppress(GpuledgerError):
            if not self._stale:
                self._confirmed = settle(self.snapshot, self._lister, self._resources, self._confirmed, near=touched)
        return True

    def reach(self, kind: type[Object], version: str, seconds: float) -> bool:
        """Apply events until the watch has shown a write, and so all earlier ones to that kind. False if it fails."""
        deadline = time.monotonic() + seconds
        self._is_unsettled |= self._drain(0)
        while self._reached.get(kind.__name__, 0) < _number(version):
            if self._stale or (left := deadline - time.monotonic()) <= 0:
                return False
            self._is_unsettled |= self._drain(left)
        return not self._stale

    def _drain(self, wait_seconds: float) -> bool:
        try:
            self._apply(self._messages.get(timeout=wait_seconds))
        except queue.Empty:
            return False
        for _ in range(self._messages.qsize()):
            self._apply(self._messages.get())
        self._publish_gaps()
        return True

    def _publish_gaps(self) -> None:
        self.snapshot.gaps = [*(gap for gaps in self._gaps.values() for gap in gaps), *self._stale.values()]

    def _apply(self, message: Message) -> None:
        kind = message.kind
        match message:
            case Changed(found=found, deleted=deleted, version=version):
                if 0 < _number(version) < self._reached.get(kind, 0):
                    return
                self._reached[kind] = _number(version)
                if isinstance(found, Object):
                    if self._has_newer(found):
                        return
                    self._taken.pop((kind, found.ref), None)
                name = found.object if isinstance(found, Gap) else str(found.ref)
                if self._gaps.get(kind):
                    self._gaps[kind] = [gap for gap in self._gaps[kind] if gap.object != name]
                if isinstance(found, Object):
                    self._touched += filter(None, (self.snapshot.apply(Event(found, deleted)), found))
                else:
                    self._remove(obj for obj in self._stored(kind) if str(obj.ref) == name)
                    if kind in self._gaps and not deleted:
                        self._gaps[kind].append(found)
            case Relisted(resource=resource, listing=listing, begun_at=begun_at):
                if begun_at < self._listed_at.get(kind, begun_at):
                    self._stale.pop(kind, None)
                    return
                self._listed_at[kind], self._reached[kind] = begun_at, _number(listing.versions.get(EVERYWHERE, ""))
                self._taken = {key: at for key, at in self._taken.items() if key[0] != kind or at > begun_at}
                listed = {obj.ref for obj in listing.objects}
                ahead = {ref for of_kind, ref in self._taken if of_kind == kind}
                self._remove(obj for obj in self._stored(kind) if obj.ref not in listed and obj.ref not in ahead)
                for obj in listing.objects:
                    if self.snapshot.stored(obj) != obj and not (obj.ref in ahead and self._has_newer(obj)):
                        self._touched += filter(None, (self.snapshot.put(obj), obj))
                self._resources.pop(kind, None)
                self._resources |= {kind: resource} if resource else {}
                if not (resource and resource.metadata_only):
                    self._gaps[kind] = list(listing.gaps)
                self._stale.pop(kind, None)
            case Stale(gap=gap):
                self._stale[kind] = gap

    def _has_newer(self, obj: Object) -> bool:
        stored = self.snapshot.stored(obj)
        return bool(stored and _number(stored.metadata.resource_version) > _number(obj.metadata.resource_version) > 0)

    def _stored(self, kind: str) -> list[Object]:
        others = [obj for obj in self.snapshot.table(Other).values() if obj.kind == kind]
        return [*others, *(self.snapshot.table(KINDS[kind]).values() if kind in KINDS else ())]

    def _remove(self, objects: Iterable[Object]) -> None:
        for obj in objects:
            self.snapshot.remove(obj)
            self._touched.append(obj)


def _number(resource_version: str) -> int:
    """Within a kind, resourceVersions are numbers that grow. 0 for a server whose versions are not."""
    return int(resource_version) if resource_version.isdecimal() else 0
