"""Read and write single objects by name.

Our types are narrow, so one is never sent back: a write is a patch, or a new object given as plain data.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec

from gpuledger.cluster.decode import convert, decode_clean
from gpuledger.cluster.meta import EMPTY, Object, Ref, api_kind_of
from gpuledger.cluster.pods import Pod
from gpuledger.connect import protobuf
from gpuledger.connect.client import JSON, Client, StatusError
from gpuledger.connect.discovery import Resource, resources_in
from gpuledger.errors import ClusterError

T = TypeVar("T", bound=Object)

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"


class Address(NamedTuple):
    api_version: str
    kind: str
    ref: Ref

    @classmethod
    def of(cls, target: "Object | Address") -> "Address":
        if isinstance(target, Address):
            return target
        return cls(target.api_version, api_kind_of(target), target.ref)


class Reply(NamedTuple):
    """An object as the server sent it."""

    body: bytes

    def data(self) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.body, type=dict)
        except msgspec.DecodeError as error:
            raise ClusterError("the API server's answer is not JSON") from error

    def typed(self, kind: type[T]) -> T:
        found: object = decode_clean(self.body, kind=kind.__name__)
        if found is None:
            data = self.data()
            found = convert(data, kind=kind.__name__, api_version=data.get("apiVersion", ""), place="the API server")
        if not isinstance(found, kind):
            raise ClusterError(getattr(found, "message", f"the API server's answer is not a {kind.api_kind()}"))
        return found


class Reader:
    """Safe to use from several threads."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._served: dict[tuple[str, str], Resource] = {}

    def get(self, target: Object | Address, subresource: str = "") -> Reply | None:
        """None where the object, or its whole kind, does not exist."""
        try:
            return Reply(self.client.get(self._path(Address.of(target), subresource)))
        except StatusError as error:
            if error.status != 404:
                raise
            return None

    def read(self, kind: type[T], ref: Ref) -> T | None:
        """For kinds that have one version, such as ConfigMap."""
        reply = self.get(Address(kind.VERSIONS[0], kind.api_kind(), ref))
        return reply.typed(kind) if reply else None

    def _path(self, address: Address, subresource: str = "") -> str:
        key = address.api_version, address.kind
        if key not in self._served:
            self._served |= {(key[0], kind): each for kind, each in resources_in(self.client, key[0]).items()}
            if key not in self._served:
                raise StatusError(404, f"{self.client.server} does not serve {address.kind} in {address.api_version}")
        parts = self._served[key].path(address.ref.namespace), quote(address.ref.name, safe=""), subresource
        return "/".join(filter(None, parts))


class Writer(Reader):
    """A refusal is a StatusError: 409 for a conflict, and 429 for an eviction that a budget forbids."""

    def __init__(self, client: Client, permit: Callable[[], float] = lambda: math.inf) -> None:
        """`permit` is asked before every write. It returns the seconds that the write may take, or raises."""
        super().__init__(client)
        self._permit = permit

    def create(self, obj: Mapping[str, Any], *, dry_run: bool = False) -> Reply:
        address = Address(obj["apiVersion"], obj["kind"], Ref(obj["metadata"].get("namespace", ""), ""))
        return self._send("POST", self._path(address), obj, JSON, dry_run)

    def patch(
        self,
        target: Object | Address,
        changes: object,
        subresource: str = "",
        *,
        patch_type: str = MERGE_PATCH,
        dry_run: bool = False,
    ) -> Reply:
        """With `metadata.resourceVersion` or `metadata.uid` among the changes, it fails unless they still hold."""
        return self._send("PATCH", self._path(Address.of(target), subresource), changes, patch_type, dry_run)

    def mark(self, target: Object, *, annotations: Mapping[str, str] = EMPTY, finalizer: str = "") -> Reply:
        """Add to its metadata, even where a patch is refused for rewriting its spec.

        A finalizer is added only if the object has not changed since.
        """
        metadata = target.metadata
        changes: dict[str, object] = {"annotations": dict(annotations)} if annotations else {}
        if finalizer:
            changes |= {"resourceVersion": metadata.resource_version, "finalizers": [*metadata.finalizers, finalizer]}
        try:
            return self.patch(target, {"metadata": changes})
        except StatusError as error:
            if error.status != 422:
                raise
        path = self._path(Address.of(target))
        current = self.client.get(path, accept=protobuf.MEDIA_TYPE)
        try:
            version = metadata.resource_version if finalizer else ""
            body = protobuf.with_metadata(current, version, annotations, filter(None, [finalizer]))
        except ValueError as error:
            raise ClusterError(f"the API server's answer for {target.ref} cannot be used: {error}") from error
        return Reply(self.client.send("PUT", path, body, protobuf.MEDIA_TYPE, {}, self._permit()))

    def post(self, target: Object | Address, subresource: str, body: object, *, dry_run: bool = False) -> Reply:
        return self._send("POST", self._path(Address.of(target), subresource), body, JSON, dry_run)

    def delete(self, target: Object | Address, options: Mapping[str, object] | None = None) -> None:
        """An Object is deleted only if it is still that one. One that has gone already is no error."""
        if isinstance(target, Object):
            options = {**_only_that(target), **(options or {})}
        try:
            self._send("DELETE", self._path(Address.of(target)), options or {}, JSON, False)
        except StatusError as error:
            if error.status != 404:
                raise

    def evict(self, pod: Pod, *, grace_seconds: int | None = None, dry_run: bool = False) -> None:
        """A pod that has gone already is no error."""
        options = _only_that(pod) | ({} if grace_seconds is None else {"gracePeriodSeconds": grace_seconds})
        metadata = {"name": pod.metadata.name, "namespace": pod.metadata.namespace}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options}
        try:
            self.post(pod, "eviction", eviction, dry_run=dry_run)
        except StatusError as error:
            if error.status != 404:
                raise

    def _send(self, method: str, path: str, body: object, content_type: str, dry_run: bool) -> Reply:
        query = {"dryRun": "All"} if dry_run else {}
        return Reply(self.client.send(method, path, msgspec.json.encode(body), content_type, query, self._permit()))


def _only_that(obj: Object) -> dict[str, object]:
    return {"preconditions": {"uid": obj.metadata.uid}} if obj.metadata.uid else {}
