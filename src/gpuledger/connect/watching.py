"""Keep a snapshot current. A thread watches each list; whoever owns the snapshot applies what they have queued."""

import queue
import random
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import msgspec

from gpuledger.cluster.claims import ResourceClaim
from gpuledger.cluster.decode import KINDS
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object, Other
from gpuledger.cluster.pods import Pod
from gpuledger.cluster.snapshot import Event
from gpuledger.connect.client import StatusError
from gpuledger.connect.discovery import Resource, resources_in
from gpuledger.connect.listing import EVERYWHERE, Lister, Listing, base_query, decode_item
from gpuledger.connect.live import Reading, discover
from gpuledger.connect.settling import Suspect, settle
from gpuledger.errors import GpuledgerError

# The server ends a watch after this long, so a longer silence means that the connection is dead.
_WATCH_SECONDS = 60
_SILENCE_SECONDS = _WATCH_SECONDS + 15
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.25, 8
# How often to list a kind that cannot be watched, and to look for one that is not served.
POLL_SECONDS = 15.0
# Each takes a thread, and whoever makes a pod can name any kind as its owner.
_MAX_KINDS = 64


class _Changed(NamedTuple):
    kind: str
    found: Object | Gap
    deleted: bool


class _Relisted(NamedTuple):
    kind: str
    resource: Resource | None
    listing: Listing


class _Stale(NamedTuple):
    kind: str
    gap: Gap


_Message: TypeAlias = _Changed | _Relisted | _Stale


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Version(msgspec.Struct, rename="camel"):
    resource_version: str = ""


class _Header(msgspec.Struct):
    metadata: _Version = msgspec.field(default_factory=_Version)
    # Set where the object is the Status of an ERROR event.
    code: int = 0
    message: str = ""


class Follower:
    def __init__(self, lister: Lister, reading: Reading, *, poll_seconds: float = POLL_SECONDS) -> None:
        self.snapshot = reading.snapshot
        self._lister = lister
        self._messages: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._resources = {resource.kind: resource for resource in reading.listings if not resource.metadata_only}
        self._gaps = {r.kind: listing.gaps for r, listing in reading.listings.items() if not r.metadata_only}
        self._stale: dict[str, Gap] = {}
        self._touched: list[Object] = []
        self._confirmed: set[Suspect] = set()
        self._poll_seconds = poll_seconds
        self._with_owners = reading.with_owners
        self._followed: set[str] = set()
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
        watcher = _Watcher(kind, resource, self._lister, self._messages, self._stopped, self._poll_seconds)
        threading.Thread(target=watcher.run, args=(versions, pause), name=f"watch {kind}", daemon=True).start()

    def _follow_owners_of(self, objects: Iterable[Object]) -> None:
        """A kind of owner, and even its CRD, may first appear while we run."""
        for obj in objects if self._with_owners else ():
            owner = obj.metadata.owner
            if owner and owner.kind not in self._followed and len(self._followed) < _MAX_KINDS:
                is_owner = obj.kind in self._followed and obj.kind not in self._gaps
                if is_owner or isinstance(obj, ResourceClaim) or (isinstance(obj, Pod) and obj.spec.may_use_devices()):
                    unlocated = Resource(owner.kind, owner.api_version, "", namespaced=True, metadata_only=True)
                    self._follow(owner.kind, unlocated, {}, 0)

    @property
    def stale(self) -> str:
        """Why the snapshot is out of date, or ""."""
        return next((gap.message for gap in self._stale.values()), "")

    def stop(self) -> None:
        self._stopped.set()

    def update(self, wait_seconds: float) -> bool:
        """Apply what has happened, waiting for up to `wait_seconds` if nothing has. Returns whether anything had."""
        try:
            self._apply(self._messages.get(timeout=wait_seconds))
        except queue.Empty:
            return False
        for _ in range(self._messages.qsize()):
            self._apply(self._messages.get())
        self.snapshot.gaps = [*(gap for gaps in self._gaps.values() for gap in gaps), *self._stale.values()]
        # Two watches are not in step either. A server that fails here will fail them too, which marks the view stale.
        touched, self._touched = self._touched, []
        self._follow_owners_of(touched)
        with suppress(GpuledgerError):
            if not self._stale:
                self._confirmed = settle(self.snapshot, self._lister, self._resources, self._confirmed, near=touched)
        return True

    def _apply(self, message: _Message) -> None:
        kind = message.kind
        match message:
            case _Changed(found=found, deleted=deleted):
                name = found.object if isinstance(found, Gap) else str(found.ref)
                if self._gaps.get(kind):
                    self._gaps[kind] = [gap for gap in self._gaps[kind] if gap.object != name]
                if isinstance(found, Object):
                    self._touched += filter(None, (self.snapshot.apply(Event(found, deleted)), found))
                else:
                    self._remove(obj for obj in self._stored(kind) if str(obj.ref) == name)
                    if kind in self._gaps and not deleted:
                        self._gaps[kind].append(found)
            case _Relisted(resource=resource, listing=listing):
                listed = {obj.ref for obj in listing.objects}
                self._remove(obj for obj in self._stored(kind) if obj.ref not in listed)
                for obj in listing.objects:
                    if self.snapshot.stored(obj) != obj:
                        self._touched += filter(None, (self.snapshot.put(obj), obj))
                self._resources.pop(kind, None)
                self._resources |= {kind: resource} if resource else {}
                if not (resource and resource.metadata_only):
                    self._gaps[kind] = list(listing.gaps)
                self._stale.pop(kind, None)
            case _Stale(gap=gap):
                self._stale[kind] = gap

    def _stored(self, kind: str) -> list[Object]:
        others = [obj for obj in self.snapshot.table(Other).values() if obj.kind == kind]
        return [*others, *(self.snapshot.table(KINDS[kind]).values() if kind in KINDS else ())]

    def _remove(self, objects: Iterable[Object]) -> None:
        for obj in objects:
            self.snapshot.remove(obj)
            self._touched.append(obj)


class _Watcher:
    """Follows one kind until it is stopped."""

    def __init__(
        self,
        kind: str,
        resource: Resource | None,
        lister: Lister,
        messages: queue.SimpleQueue[_Message],
        stopped: threading.Event,
        poll_seconds: float,
    ) -> None:
        self._kind = kind
        self._resource = resource
        self._lister = lister
        self._post = messages.put
        self._stopped = stopped
        self._poll_seconds = poll_seconds
        self._retry_seconds = 0.0

    def run(self, versions: dict[str, str], pause: float) -> None:
        version = versions.get(EVERYWHERE)
        while not self._stopped.wait(pause):
            try:
                if version and self._resource:
                    version, pause = self._watch(self._resource, version)
                else:
                    version = self._list()
                    # A user who may read only some namespaces is served by listing them again and again.
                    pause = 0 if version else self._poll_seconds
            except (GpuledgerError, msgspec.DecodeError) as error:
                version = None
                if not (self._resource and self._resource.metadata_only):
                    self._post(_Stale(self._kind, Gap(f"the list of {self._kind}s is stale: {error}", self._kind)))
                self._retry_seconds = min(2 * self._retry_seconds or _FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
                pause = self._retry_seconds * random.uniform(0.5, 1)

    def _list(self) -> str | None:
        # A cluster may be upgraded, or gain an API, while we run.
        if self._resource and self._resource.metadata_only:
            if (served := resources_in(self._lister.client, self._resource.api_version).get(self._kind)) is None:
                self._post(_Relisted(self._kind, self._resource, Listing()))
                return None
            self._resource = served._replace(metadata_only=True)
        else:
            self._resource = discover(self._lister.client, [KINDS[self._kind]]).get(self._kind)
        listing = self._lister.list_all(self._resource) if self._resource else Listing()
        self._post(_Relisted(self._kind, self._resource, listing))
        return listing.versions.get(EVERYWHERE)

    def _watch(self, resource: Resource, version: str) -> tuple[str | None, float]:
        """Returns the version to go on from, or None to list again, and how long to wait first."""
        options = {"watch": 1, "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_SECONDS}
        query = base_query(resource) | options | {"resourceVersion": version}
        accept = resource.accept(as_list=False)
        try:
            with self._lister.client.stream(
                resource.path(), query, accept=accept, silence_seconds=_SILENCE_SECONDS
            ) as lines:
                for line in lines:
                    event = msgspec.json.decode(line, type=_WatchEvent)
                    header = msgspec.json.decode(event.object, type=_Header)
                    if event.type == "ERROR":
                        raise StatusError(header.code, header.message)
                    if self._stopped.is_set():
                        break
                    version, self._retry_seconds = header.metadata.resource_version, 0
                    if event.type != "BOOKMARK" and (found := decode_item(event.object, resource)) is not None:
                        self._post(_Changed(self._kind, found, event.type == "DELETED"))
        except StatusError as error:
            if error.status in (404, 410):
                return None, _FIRST_RETRY_SECONDS
            if error.status in (403, 405):
                return None, self._poll_seconds
            raise
        return version, _FIRST_RETRY_SECONDS
