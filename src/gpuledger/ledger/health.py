"""The devices that the kubelet calls unhealthy in the status of the pods that hold them."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.devices import DeviceId
from gpuledger.cluster.links import Link
from gpuledger.cluster.pods import Pod


class IllDevice(NamedTuple):
    # The kubelet's own name for it.
    name: str
    # Set for a DRA device that the name identifies.
    device: DeviceId | None


def ill_devices(catalog: Catalog, pod: Pod, links: list[Link]) -> Iterator[IllDevice]:
    """Only accelerators. The kubelet names a DRA device by its id or by its CDI name."""
    for container in pod.status.container_statuses + pod.status.init_container_statuses:
        for entry in container.allocated_resources_status:
            for name in (each.resource_id for each in entry.resources if each.health == "Unhealthy"):
                if not entry.name.startswith("claim:"):
                    if catalog.vendor_of_resource(entry.name) or catalog.scheme_of_resource(entry.name):
                        yield IllDevice(name, None)
                    continue
                claim, _, request = entry.name.removeprefix("claim:").partition("/")
                devices = [
                    result.device_id
                    for link in links
                    if link.claim and claim in (link.name, link.key.entry, *_entries_naming(pod, link))
                    for result in link.claim.results
                    if request in ("", result.request, result.request.partition("/")[0])
                ]
                named = [
                    each
                    for each in devices
                    if name == str(each) or name.endswith((f"={each.device}", f"-{each.device}"))
                ]
                if (among := named or devices) and all(catalog.vendor_of_driver(each.driver) for each in among):
                    yield IllDevice(name, among[0] if len(among) == 1 else None)


def _entries_naming(pod: Pod, link: Link) -> list[str]:
    return [each.name for each in pod.spec.resource_claims if each.resource_claim_name == link.name]
