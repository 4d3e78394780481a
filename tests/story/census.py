"""Who holds which GPUs, from the API server's own objects at one moment, and with none of gpuledger's code.

It knows only what the story has: whole DRA devices, four plugin resources, and fractions by reservation pods.
"""

from collections import Counter
from fractions import Fraction

from tests.control_plane.admin import path_of
from tests.control_plane.device_plugin import RESERVATIONS

_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "gpu.intel.com/i915", "habana.ai/gaudi")


class Census:
    def __init__(self, admin):
        first = admin.call("GET", path_of("Node"))
        # All kinds are in one etcd, so one version names one moment.
        moment = f"?resourceVersion={first['metadata']['resourceVersion']}&resourceVersionMatch=Exact"
        slices, claims, pods = (
            admin.call("GET", path_of(kind) + moment)["items"] for kind in ("ResourceSlice", "ResourceClaim", "Pod")
        )
        # By driver, pool and name: each device's node, and how many claims hold it.
        self._nodes = {
            (spec["driver"], spec["pool"]["name"], device["name"]): spec["nodeName"]
            for spec in (each["spec"] for each in slices)
            for device in spec["devices"]
        }
        allocations = filter(None, (claim["status"].get("allocation") for claim in claims))
        results = (result for each in allocations for result in each["devices"]["results"])
        self.devices_held = Counter((each["driver"], each["pool"], each["device"]) for each in results)
        # By node and resource.
        self._offered = Counter()
        for node in first["items"]:
            self._offered.update(_units(node["metadata"]["name"], node["status"]["allocatable"]))
        self._taken, self.reserved = Counter(), Counter()
        # By node and group, the part of the card that is shared out.
        self._shared = Counter()
        for pod in pods:
            if (node := pod["spec"].get("nodeName")) and pod["status"]["phase"] in ("Pending", "Running"):
                self._add(node, pod)

    def _add(self, node, pod):
        metadata = pod["metadata"]
        for container in pod["spec"]["containers"]:
            units = self.reserved if metadata["namespace"] == RESERVATIONS else self._taken
            units.update(_units(node, container["resources"].get("limits", {})))
        if part := metadata.get("annotations", {}).get("gpu-fraction"):
            self._shared[node, metadata["labels"]["runai-gpu-group"]] += Fraction(part)

    @property
    def has_shared_card(self):
        return any(self._shared.values())

    def by_node(self):
        """Its GPUs, and how many of them are held."""
        gpus, held = Counter(self._nodes.values()), Counter()
        held.update(self._nodes[device] for device in self.devices_held if device in self._nodes)
        for total, counts in ((gpus, self._offered), (held, self._taken), (held, self._shared)):
            for (node, _), count in counts.items():
                total[node] += count
        return {node: (count, float(held[node])) for node, count in gpus.items()}

    def totals(self):
        return tuple(map(sum, zip(*self.by_node().values(), strict=True)))

    def overfilled(self):
        yield from (f"{device} is held {times} times" for device, times in self.devices_held.items() if times > 1)
        for (node, resource), units in (self._taken + self.reserved).items():
            if units > self._offered[node, resource]:
                yield f"{units} of {resource} are held on {node}"
        yield from (f"{part} of a card is held on {node}" for (node, _), part in self._shared.items() if part > 1)


def _units(node, resources):
    return {(node, name): int(count) for name, count in resources.items() if name in _RESOURCES}
