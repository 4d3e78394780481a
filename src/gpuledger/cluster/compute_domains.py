"""ComputeDomains, each of which names a claim template that a controller will make."""

from typing import ClassVar

from gpuledger.cluster.meta import Object, Part
from gpuledger.cluster.storage import Named


class Channel(Part, frozen=True):
    resource_claim_template: Named = Named()


class DomainSpec(Part, frozen=True):
    channel: Channel = Channel()


class ComputeDomain(Object, frozen=True, kw_only=True):
    VERSIONS: ClassVar[tuple[str, ...]] = ("resource.nvidia.com/v1beta1",)

    spec: DomainSpec = DomainSpec()
