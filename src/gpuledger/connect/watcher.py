"""Watch one list, and list it again whenever the watch cannot go on."""

import queue
import random
import threading
import time
from typing import NamedTuple, TypeAlias

import msgspec

from gpuledger.cluster.decode import KINDS
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object
from gpuledger.cluster.times import backoff_seconds
from gpuledger.connect.client import StatusError
from gpuledger.connect.discovery import Resource, resources_in
from gpuledger.connect.listing import EVERYWHERE, Lister, Listing, base_query, decode_item
from gpuledger.connect.live import discover
from gpuledger.errors import GpuledgerError

# The server ends a watch after this long, so a longer silence means that the connection is dead.
_WATCH_SECONDS = 60
_SILENCE_SECONDS = _WATCH_SECONDS + 15
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.25, 8


class Changed(NamedTuple):
    kind: str
    found: Object | Gap
    deleted: bool
    version: str


class Relisted(NamedTuple):
    kind: str
    resource: Resource | None
    listing: Listing
    # By the monotonic clock.
    begun_at: float


class Stale(NamedTuple):
    kind: str
    gap: Gap


Message: TypeAlias = Changed | Relisted | Stale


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


class Watcher:
    """Follows one kind until it is stopped."""

    def __init__(
        self,
        kind: str,
        resource: Resource | None,
        lister: Lister,
        messages: queue.SimpleQueue[Message],
        stopped: threading.Event,
        poll_seconds: float,
        scope: str,
    ) -> None:
        self._scope = scope
        self._kind = kind
        self._resource = resource
        self._lister = lister
        self._post = messages.put
        self._stopped = stopped
        self._poll_seconds = poll_seconds
        self._failures = 0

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
                    self._post(Stale(self._kind, Gap(f"the list of {self._kind}s is stale: {error}", self._kind)))
                longest = backoff_seconds(self._failures, first=_FIRST_RETRY_SECONDS, most=_LAST_RETRY_SECONDS)
                pause, self._failures = longest * random.uniform(0.5, 1), self._failures + 1

    def _list(self) -> str | None:
        begun_at = time.monotonic()
        # A cluster may be upgraded, or gain an API, while we run.
        if self._resource and self._resource.metadata_only:
            if (served := resources_in(self._lister.client, self._resource.api_version).get(self._kind)) is None:
                self._post(Relisted(self._kind, self._resource, Listing(), begun_at))
                return None
            self._resource = served._replace(metadata_only=True)
        else:
            served = discover(self._lister.client, [KINDS[self._kind]]).get(self._kind)
            self._resource = served and served._replace(scope=self._scope)
        listing = self._lister.list_all(self._resource) if self._resource else Listing()
        self._post(Relisted(self._kind, self._resource, listing, begun_at))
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
                    version, self._failures = header.metadata.resource_version, 0
                    if event.type != "BOOKMARK" and (found := decode_item(event.object, resource)) is not None:
                        self._post(Changed(self._kind, found, event.type == "DELETED", version))
        except StatusError as error:
            if error.status in (404, 410):
                return None, _FIRST_RETRY_SECONDS
            if error.status in (403, 405):
                return None, self._poll_seconds
            raise
        return version, _FIRST_RETRY_SECONDS
