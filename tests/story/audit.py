"""Checks all the time what must always hold, from the API server's own objects and with none of gpuledger's code."""

from collections import Counter, defaultdict
from itertools import pairwise

from urllib3.exceptions import HTTPError

from tests.control_plane.admin import ApiError
from tests.control_plane.looping import Looping

_STATES = ("allocated", "free", "unavailable", "unknown")


def devices_held(admin):
    """How many claims hold each DRA device."""
    allocations = (claim["status"].get("allocation") for claim in admin.list("ResourceClaim"))
    results = [result for each in allocations if each for result in each["devices"]["results"]]
    return Counter((result["driver"], result["pool"], result["device"]) for result in results)


def units_held(admin):
    """By node and extended resource."""
    held = Counter()
    for pod in admin.list("Pod"):
        if (node := pod["spec"].get("nodeName")) and pod["status"]["phase"] in ("Pending", "Running"):
            for container in pod["spec"]["containers"]:
                held.update(
                    {(node, k): int(n) for k, n in container["resources"].get("limits", {}).items() if "/" in k}
                )
    return held


class Audit(Looping):
    poll_seconds = 0.25

    def __init__(self, admin, report, lost):
        """`report` returns the JSON of `report --by node`. `lost` lists the nodes that have been made to fail."""
        self._admin, self._report, self._lost = admin, report, lost
        self.breaches = set()
        self.rounds = 0
        # By Deployment, each count that it has had.
        self.replicas = defaultdict(list)

    def turns(self, name):
        """How often a Deployment went from growing to shrinking, or back."""
        counts = self.replicas[name]
        rises = [after > before for before, after in pairwise(counts)]
        return sum(before != after for before, after in pairwise(rises))

    def sync(self):
        try:
            self.breaches.update(self._look())
            self.rounds += 1
        except (ApiError, HTTPError):
            raise
        except Exception as error:
            self.breaches.add(f"the audit itself failed: {error!r}")

    def _look(self):
        admin = self._admin
        yield from (f"{device} is held {times} times" for device, times in devices_held(admin).items() if times > 1)
        offered = {node["metadata"]["name"]: node["status"]["allocatable"] for node in admin.list("Node")}
        for (node, resource), units in units_held(admin).items():
            if node in offered and units > int(offered[node].get(resource, 0)):
                yield f"{units} of {resource} are held on {node}"
        for deployment in admin.list("Deployment", "ml"):
            counts, now = self.replicas[deployment["metadata"]["name"]], deployment["spec"]["replicas"]
            counts += [now] * (counts[-1:] != [now])
        report = self._report()
        for row in (report["totals"], *report["rows"]):
            if row["gpus"] != sum(row[state] for state in _STATES) or min(row[state] for state in _STATES) < 0:
                yield f"the books do not balance: {row}"
        for each in report["findings"]:
            is_true = each["code"] == "missing-device" and each["node"] in self._lost
            if each["severity"] == "error" and not is_true:
                yield f"{each['object']}: {each['message']}"
