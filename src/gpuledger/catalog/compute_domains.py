"""What NVIDIA's controller makes for a ComputeDomain, so that a manifest can be judged before it has run."""

from collections.abc import Iterator

from gpuledger.cluster.claims import Ask, ClaimSpec, DeviceClaim, Request, ResourceClaimTemplate, TemplateSpec
from gpuledger.cluster.compute_domains import ComputeDomain
from gpuledger.cluster.devices import CelSelector, ClassSpec, DeviceClass, Selector
from gpuledger.cluster.meta import Metadata, Object
from gpuledger.cluster.snapshot import Snapshot

DRIVER = "compute-domain.nvidia.com"
_CLASS = "compute-domain-default-channel.nvidia.com"
_CHANNEL = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'channel'"


def implied_objects(snapshot: Snapshot) -> list[Object]:
    """The templates of its ComputeDomains, and their class, as far as the snapshot lacks them."""
    return [obj for obj in _objects(snapshot) if not snapshot.stored(obj)]


def _objects(snapshot: Snapshot) -> Iterator[Object]:
    spec = TemplateSpec(ClaimSpec(DeviceClaim((Request("channel", Ask(_CLASS)),))))
    for domain in snapshot.table(ComputeDomain).values():
        if name := domain.spec.channel.resource_claim_template.name:
            yield ResourceClaimTemplate(metadata=Metadata(name, domain.metadata.namespace), spec=spec)
            yield DeviceClass(metadata=Metadata(_CLASS), spec=ClassSpec((Selector(CelSelector(_CHANNEL)),)))
