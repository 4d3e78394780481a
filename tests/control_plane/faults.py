"""Where kube-scheduler 1.34.3 is known to be wrong, or behind later releases, which gpuledger follows.

A disagreement is put down to one of these only if gpuledger gives the scheduler's verdict once its input is
changed in the way that the fault amounts to.
"""

import itertools
import json
from functools import cache

from tests import builders as b
from tests.random_clusters import CLASS_RESOURCE


def _any_values_are_distinct(obj, _):
    if obj["kind"] == "ResourceClaimTemplate":
        devices = obj["spec"]["spec"]["devices"]
        devices["constraints"] = [each for each in devices.get("constraints", []) if "matchAttribute" in each]


def _every_pool_is_complete(obj, _):
    if obj["kind"] == "ResourceSlice":
        obj["spec"]["pool"]["resourceSliceCount"] = 1


def _class_resources_are_ignored(obj, _):
    if obj["kind"] == "Pod":
        obj["spec"]["containers"][0]["resources"]["limits"].pop(CLASS_RESOURCE, None)


def _a_claim_sends_every_resource_to_dra(obj, _):
    if obj["kind"] == "Pod" and obj["spec"].get("resourceClaims"):
        limits = obj["spec"]["containers"][0]["resources"]["limits"]
        if b.GPU in limits:
            limits[f"deviceclass.resource.kubernetes.io/{b.NVIDIA}"] = limits.pop(b.GPU)


def _all_goes_on_as_the_first_alternative(obj, _):
    """After one device of a later alternative that asks for all, the rest are taken as the first alternative says."""
    requests = obj["spec"]["spec"]["devices"]["requests"] if obj["kind"] == "ResourceClaimTemplate" else []
    for request in [each for each in requests if each.get("firstAvailable")]:
        first, *_, last = request["firstAvailable"]
        if last.get("allocationMode") == "All" and first.get("allocationMode") != "All":
            request["firstAvailable"] = [last | {"allocationMode": "ExactCount", "count": 1}]
            if more := first.get("count", 1) - 1:
                requests.append({"name": f"{request['name']}-rest", "firstAvailable": [first | {"count": more}]})


def _a_tainted_device_keeps_its_counters(obj, objects):
    def counters(device):
        return {(each["counterSet"], name) for each in device.get("consumesCounters", ()) for name in each["counters"]}

    if obj["kind"] == "ResourceSlice" and (devices := obj["spec"].get("devices")):
        rules = [each["spec"]["deviceSelector"] for each in objects if each["kind"] == "DeviceTaintRule"]
        by_rule = [each["device"] for each in rules if each["pool"] == obj["spec"]["pool"]["name"]]
        lost = set().union(*(counters(each) for each in devices if each.get("taints") or each["name"] in by_rule))
        obj["spec"]["devices"] = [each for each in devices if not counters(each) & lost]


CHANGES = {
    "upstream: distinctAttribute accepts equal values (pull request 135022)": _any_values_are_distinct,
    "upstream: allocates from an incomplete pool (until 1.35)": _every_pool_is_complete,
    "upstream: ignores deviceclass.resource.kubernetes.io/* (issue 133366)": _class_resources_are_ignored,
    "upstream: asks DRA for what the plugin serves, if the pod has a claim": _a_claim_sends_every_resource_to_dra,
    "upstream: All in a later alternative (pull request 137347)": _all_goes_on_as_the_first_alternative,
    "upstream: a device refused for a taint keeps its counters (issue 140436)": _a_tainted_device_keeps_its_counters,
}


class KnownFaults:
    def __init__(self, objects):
        self._text = json.dumps(objects)
        self._ledger = cache(self._changed)

    def _changed(self, names):
        objects = json.loads(self._text)
        for name, obj in itertools.product(names, objects):
            CHANGES[name](obj, objects)
        return b.ledger(*objects)

    def explain(self, pod, node, scheduler_says_fits):
        for count in range(1, len(CHANGES) + 1):
            for names in itertools.combinations(CHANGES, count):
                if (node in self._ledger(names).why(f"ml/{pod}").nodes) == scheduler_says_fits:
                    return names[0]
        return None
