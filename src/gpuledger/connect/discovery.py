"""Which of our kinds an API server offers, and at which address."""

import re
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from gpuledger.connect.client import JSON, Client, StatusError
from gpuledger.errors import ClusterError

_API_VERSION = re.compile(r"([a-z0-9][a-z0-9.-]*/)?v\w+", re.A)


class Resource(NamedTuple):
    kind: str
    api_version: str
    plural: str
    namespaced: bool
    # Owners are read for their own owners alone.
    metadata_only: bool = False
    # Set where only one namespace is of interest.
    scope: str = ""

    def __str__(self) -> str:
        """As a role names it."""
        return ".".join(filter(None, (self.plural, self.api_version.rpartition("/")[0])))

    def path(self, namespace: str = "") -> str:
        namespace = (namespace or self.scope) if self.namespaced else ""
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        return f"{_root(self.api_version)}{scope}/{quote(self.plural, safe='')}"

    def accept(self, *, as_list: bool) -> str:
        if not self.metadata_only:
            return JSON
        return f"{JSON};as=PartialObjectMetadata{'List' if as_list else ''};g=meta.k8s.io;v=v1,{JSON}"


class _Listed(msgspec.Struct):
    name: str
    kind: str
    namespaced: bool


class _ResourceList(msgspec.Struct):
    resources: list[_Listed]


def resources_in(client: Client, api_version: str) -> dict[str, Resource]:
    """By kind. Empty where the server does not have that group and version."""
    if not _API_VERSION.fullmatch(api_version):
        return {}
    try:
        listed = msgspec.json.decode(client.get(_root(api_version)), type=_ResourceList).resources
    except StatusError as error:
        if error.status == 404 and api_version != "v1":
            return {}
        raise
    except msgspec.DecodeError as error:
        raise ClusterError(f"{client.server} does not answer like a Kubernetes API server") from error
    return {
        each.kind: Resource(each.kind, api_version, each.name, each.namespaced)
        for each in listed
        if "/" not in each.name
    }


def _root(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
