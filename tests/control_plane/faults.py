"""Where kube-scheduler 1.34.3 is known to be wrong, or behind later releases, which gpuledger follows.

A disagreement is put down to one of these only if gpuledger gives the scheduler's verdict once its input is
changed in the way that the fault amounts to.
"""

import itertools
import json
from functools import cache

from tests import builders as b
from tests.random_clusters import CLASS_RESOURCE


def _any_values_are_distinct(obj):
    if obj["kind"] == "ResourceClaimTemplate":
        devices = obj["spec"]["spec"]["devices"]
        devices["constraints"] = [each for each in devices.get("constraints", []) if "matchAttribute" in each]


def _every_pool_is_complete(obj):
    if obj["kind"] == "ResourceSlice":
        obj["spec"]["pool"]["resourceSliceCount"] = 1


def _class_resources_are_ignored(obj):
    if obj["kind"] == "Pod":
        obj["spec"]["containers"][0]["resources"]["limits"].pop(CLASS_RESOURCE, None)


def _a_claim_sends_every_resource_to_dra(obj):
    if obj["kind"] == "Pod" and obj["spec"].get("resourceClaims"):
        limits = obj["spec"]["containers"][0]["resources"]["limits"]
        if b.GPU in limits:
            limits[f"deviceclass.resource.kubernetes.io/{b.NVIDIA}"] = limits.pop(b.GPU)


CHANGES = {
    "upstream: distinctAttribute accepts equal values (pull request 135022)": _any_values_are_distinct,
    "upstream: allocates from an incomplete pool (until 1.35)": _every_pool_is_complete,
    "upstream: ignores deviceclass.resource.kubernetes.io/* (issue 133366)": _class_resources_are_ignored,
    "upstream: asks DRA for what the plugin serves, if the pod has a claim": _a_claim_sends_every_resource_to_dra,
}


class KnownFaults:
    def __init__(self, objects):
        self._text = json.dumps(objects)
        self._ledger = cache(self._changed)

    def _changed(self, names):
        objects = json.loads(self._text)
        for name, obj in itertools.product(names, objects):
            CHANGES[name](obj)
        return b.ledger(*objects)

    def explain(self, pod, node, scheduler_says_fits):
        for count in range(1, len(CHANGES) + 1):
            for names in itertools.combinations(CHANGES, count):
                if (node in self._ledger(names).why(f"ml/{pod}").nodes) == scheduler_says_fits:
                    return names[0]
        return None
