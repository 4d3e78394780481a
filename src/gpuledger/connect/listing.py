"""List one kind: in pages, and namespace by namespace where the user may not list it everywhere."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import msgspec

from gpuledger.cluster.decode import Text, convert, decode_clean
from gpuledger.cluster.gaps import Gap
from gpuledger.cluster.meta import Object
from gpuledger.connect.client import PARALLEL_REQUESTS, Client, StatusError
from gpuledger.connect.discovery import Resource
from gpuledger.connect.files import Progress
from gpuledger.errors import ClusterError

EVERYWHERE = ""
PAGE_ITEMS = 1000
_NAMESPACES = Resource("Namespace", "v1", "namespaces", namespaced=False, metadata_only=True)
# A finished pod holds nothing and asks for nothing, and some clusters keep very many.
SUCCEEDED = "status.phase=Succeeded"
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class _ListMeta(msgspec.Struct, rename={"resource_version": "resourceVersion", "next_page": "continue"}):
    resource_version: str = ""
    next_page: str = ""


class _Page(msgspec.Struct):
    metadata: _ListMeta
    items: list[msgspec.Raw] | None


@dataclass
class Listing:
    objects: list[Object] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    # The resourceVersion of each namespace that was read, or of EVERYWHERE.
    versions: dict[str, str] = field(default_factory=dict)


def base_query(resource: Resource, *fields: str) -> dict[str, object]:
    selector = ",".join((*fields, _UNFINISHED) if resource.kind == "Pod" and SUCCEEDED not in fields else fields)
    return {"fieldSelector": selector} if selector else {}


def decode_item(text: Text, resource: Resource) -> Object | Gap | None:
    kind, api_version = resource.kind, resource.api_version
    if not resource.metadata_only and (obj := decode_clean(text, kind=kind, api_version=api_version)):
        return obj
    data = msgspec.json.decode(text, type=dict)
    if resource.metadata_only:
        data = {"metadata": data.get("metadata")}
    return convert(data, kind=kind, api_version=api_version, place=str(resource))


class Lister:
    def __init__(self, client: Client, *, namespaces: Iterable[str] = (), progress: Progress | None = None) -> None:
        """`namespaces` are tried, besides the context's, by a user who may not list namespaces."""
        self.client = client
        self._hinted = sorted({client.namespace, *namespaces})
        self._progress = progress
        self._items_read = 0

    def list_all(self, resource: Resource) -> Listing:
        """What may be read of a kind, with a Gap that names the permission for the rest."""
        if (listing := self._if_allowed(resource, EVERYWHERE)) is not None:
            return listing
        listing = Listing()
        if resource.namespaced and not resource.scope:
            found = self._if_allowed(_NAMESPACES, EVERYWHERE)
            names = [each.metadata.name for each in found.objects] if found else self._hinted
            with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
                for part in filter(None, pool.map(lambda name: self._if_allowed(resource, name), names)):
                    listing.objects += part.objects
                    listing.gaps += part.gaps
                    listing.versions |= part.versions
            if found and len(listing.versions) == len(names):
                return listing
        read = sorted(listing.versions)
        where = f" in {resource.scope or 'all namespaces'}" if resource.namespaced else ""
        message = f"no permission to list {resource}{where}"
        if read:
            message += f"; read only in {', '.join(read[:5])}{' and more' if len(read) > 5 else ''}"
        listing.gaps.append(Gap(message, resource.kind, except_namespaces=tuple(read)))
        return listing

    def _if_allowed(self, resource: Resource, namespace: str) -> Listing | None:
        try:
            return self.list_in(resource, namespace)
        except StatusError as error:
            if error.status != 403:
                raise
            return None

    def list_in(self, resource: Resource, namespace: str, *fields: str) -> Listing:
        query = base_query(resource, *fields)
        for _ in range(2):
            try:
                return self._pages(resource, namespace, query | {"limit": PAGE_ITEMS})
            except StatusError as error:
                # A continue token has expired. Going on from there would mix two moments, so start again.
                if error.status != 410:
                    raise
        return self._pages(resource, namespace, query)

    def _pages(self, resource: Resource, namespace: str, query: Mapping[str, object]) -> Listing:
        listing = Listing()
        while True:
            body = self.client.get(resource.path(namespace), query, accept=resource.accept(as_list=True))
            try:
                page = msgspec.json.decode(body, type=_Page)
                found = [decode_item(item, resource) for item in page.items or ()]
            except (msgspec.DecodeError, RecursionError) as error:
                raise ClusterError(f"{self.client.server} sent a list of {resource} that cannot be read") from error
            listing.objects += [each for each in found if isinstance(each, Object)]
            listing.gaps += [each for each in found if isinstance(each, Gap)]
            listing.versions.setdefault(namespace, page.metadata.resource_version)
            self._items_read += len(found)
            if self._progress:
                self._progress(self._items_read, None)
            if not page.metadata.next_page:
                return listing
            if page.metadata.next_page == query.get("continue"):
                raise ClusterError(f"{self.client.server} sent the same page of {resource} twice")
            query = {**query, "continue": page.metadata.next_page}
