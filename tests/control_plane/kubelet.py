"""A stand-in for every node's kubelet. It starts bound pods and ends deleted ones, and runs nothing."""

from tests.control_plane.admin import path_of
from tests.control_plane.looping import Looping


class Kubelet(Looping):
    def __init__(self, admin):
        self._admin = admin

    def sync(self):
        for pod in self._admin.list("Pod"):
            if not pod["spec"].get("nodeName"):
                continue
            if pod["metadata"].get("deletionTimestamp"):
                self._admin.delete(pod)
            elif pod["status"]["phase"] == "Pending" and self._has_its_claims(pod):
                status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
                self._admin.patch(pod, {"status": status | self._start(pod)}, "/status")

    def _start(self, pod):
        """For a subclass that runs something. Returns more of the pod's status."""
        return {}

    def _has_its_claims(self, pod):
        """Like the real one, it does not start a pod that is missing from the `reservedFor` of any of its claims."""
        metadata, status = pod["metadata"], pod["status"]
        generated = {entry["name"]: entry.get("resourceClaimName") for entry in status.get("resourceClaimStatuses", [])}
        names = [
            entry.get("resourceClaimName") or generated.get(entry["name"])
            for entry in pod["spec"].get("resourceClaims", [])
        ]
        if extended := status.get("extendedResourceClaimStatus"):
            names.append(extended["resourceClaimName"])
        for name in names:
            claim = name and self._admin.call(
                "GET", path_of("ResourceClaim", name, metadata["namespace"]), missing_ok=True
            )
            reserved = claim["status"].get("reservedFor", []) if claim and claim["kind"] == "ResourceClaim" else []
            if metadata["uid"] not in (consumer["uid"] for consumer in reserved):
                return False
        return True
