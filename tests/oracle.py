"""The rules of a valid allocation, written a second time and as plainly as possible.

It works on plain data and imports nothing from `placement`. Only CEL is borrowed from the product.
"""

import itertools
from collections import Counter
from typing import NamedTuple

from gpuledger.cluster.decode import convert
from gpuledger.cluster.pools import build_pool
from gpuledger.cluster.quantity import parse_quantity
from gpuledger.selection.matching import selects


class Found(NamedTuple):
    device: dict
    spec: dict
    offer: object
    complete: bool


def amount(entry):
    return parse_quantity(entry["value"] if isinstance(entry, dict) else entry)


class Oracle:
    """A pick is (request name, the ask that was taken, device id). An allocation is a list of picks for each claim."""

    def __init__(self, objects):
        def of(kind):
            return [each for each in objects if each["kind"] == kind]

        self.labels = {each["metadata"]["name"]: each["metadata"]["labels"] for each in of("Node")}
        self.classes = {each["metadata"]["name"]: each["spec"] for each in of("DeviceClass")}
        self.rules = [each["spec"] for each in of("DeviceTaintRule")]
        allocations = [each.get("status", {}).get("allocation") for each in of("ResourceClaim")]
        self.held = [r for each in allocations if each for r in each["devices"]["results"] if not r.get("adminAccess")]
        self.devices = {}
        for each in of("ResourceSlice"):  # The generated clusters have one slice to a pool.
            spec, typed = each["spec"], convert(each, kind="ResourceSlice", api_version=each["apiVersion"], place="")
            offers = build_pool(typed.pool_id, [typed]).offers
            for device in spec["devices"]:
                found = Found(device, spec, offers[device["name"]], spec["pool"]["resourceSliceCount"] == 1)
                self.devices[spec["driver"], spec["pool"]["name"], device["name"]] = found

    def reaches(self, node, key):
        spec = self.devices[key].spec
        if "nodeSelector" in spec:
            (wanted,) = spec["nodeSelector"]["nodeSelectorTerms"][0]["matchExpressions"]
            return self.labels[node].get(wanted["key"]) in wanted["values"]
        return spec.get("allNodes") or spec["nodeName"] == node

    def matching(self, node, ask):
        selectors = self.classes[ask["deviceClassName"]]["selectors"] + ask.get("selectors", [])
        expressions = [each["cel"]["expression"] for each in selectors]
        return [
            key
            for key, found in self.devices.items()
            if self.reaches(node, key) and selects(expressions, found.offer) and self.charges(ask, key) is not None
        ]

    def charges(self, ask, key):
        device, asked = self.devices[key].device, ask.get("capacity", {}).get("requests", {})
        if not asked.keys() <= device["capacity"].keys():
            return None
        taken = {}
        for name, capacity in device["capacity"].items():
            policy = capacity.get("requestPolicy", {})
            if name not in asked:
                allowed = [amount(policy.get("default", capacity))]
            elif "validValues" in policy:
                allowed = [amount(each) for each in policy["validValues"]]
            elif valid := policy.get("validRange"):
                allowed = range(amount(valid["min"]), amount(capacity) + 1, amount(valid["step"]))
            else:
                allowed = [amount(asked[name])]
            enough = [each for each in allowed if amount(asked.get(name, "0")) <= each <= amount(capacity)]
            if not enough:
                return None
            taken[name] = min(enough)
        return taken

    def tolerates(self, ask, key):
        taints = self.devices[key].device.get("taints", []) + [
            rule["taint"]
            for rule in self.rules
            if all(
                rule["deviceSelector"].get(name, part) == part
                for name, part in zip(("driver", "pool", "device"), key, strict=True)
            )
        ]
        return all(
            any(
                each.get("key", taint["key"]) == taint["key"]
                and each.get("effect", taint["effect"]) == taint["effect"]
                and (each.get("operator") == "Exists" or each.get("value") == taint.get("value"))
                for each in ask.get("tolerations", [])
            )
            for taint in taints
        )

    def uses(self, key):
        return [each for each in self.held if (each["driver"], each["pool"], each["device"]) == key]

    def ways(self, node, request):
        """Every list of picks that meets a request if nothing else is considered."""
        options = [(request["name"], request["exactly"])] if "exactly" in request else [
            (f"{request['name']}/{each['name']}", each) for each in request["firstAvailable"]
        ]  # fmt: skip
        for name, ask in options:
            keys = self.matching(node, ask)
            count = max(1, len(keys)) if ask.get("allocationMode") == "All" else ask.get("count", 1)
            for chosen in itertools.combinations(keys, count):
                if all(self.devices[key].complete and self.tolerates(ask, key) for key in chosen):
                    yield [(name, ask, key) for key in chosen]

    def is_consistent(self, specs, allocation):
        picks = [(at, ask, key) for at, of_claim in enumerate(allocation) for _, ask, key in of_claim]
        drawn, taken = Counter(), Counter()
        for position, (at, ask, key) in enumerate(picks):
            device = self.devices[key].device
            earlier = [claim for claim, _, other in picks[:position] if other == key]
            if device.get("allowMultipleAllocations"):
                taken.update({(key, name): each for name, each in self.charges(ask, key).items()})
            elif at in earlier or (not ask.get("adminAccess") and (earlier or self.uses(key))):
                return False
            if not (device.get("allowMultipleAllocations") and (earlier or self.uses(key))):
                drawn.update(self.counters(key))
        for key in self.devices:
            drawn.update({name: each for name, each in self.counters(key).items() if name in drawn and self.uses(key)})
            for use in self.uses(key):
                taken.update(
                    {(key, n): amount(each) for n, each in use.get("consumedCapacity", {}).items() if (key, n) in taken}
                )
        totals = {
            (*key[:2], each["name"], name): amount(value)
            for key, found in self.devices.items()
            for each in found.spec.get("sharedCounters", [])
            for name, value in each["counters"].items()
        }
        return (
            all(total <= totals[name] for name, total in drawn.items())
            and all(total <= amount(self.devices[key].device["capacity"][name]) for (key, name), total in taken.items())
            and all(map(self.meets_constraints, specs, allocation))
        )

    def counters(self, key):
        uses = self.devices[key].device.get("consumesCounters", [])
        return {
            (*key[:2], use["counterSet"], name): amount(each) for use in uses for name, each in use["counters"].items()
        }

    def meets_constraints(self, spec, picks):
        for constraint in spec["devices"].get("constraints", []):
            full_name = constraint.get("matchAttribute") or constraint["distinctAttribute"]
            scope = set(constraint.get("requests", []))
            values = [
                self.devices[key].device["attributes"].get(full_name.removeprefix(f"{key[0]}/"))
                for name, _, key in picks
                if not scope or scope & {name, name.split("/")[0]}
            ]
            different = len({str(value) for value in values})
            if None in values or different != (min(1, len(values)) if "matchAttribute" in constraint else len(values)):
                return False
        return True

    def is_valid(self, node, specs, results):
        """`results` has, for each claim, (request name, device id) for each device."""
        allocation = []
        for spec, of_claim in zip(specs, results, strict=True):
            allocation.append([])
            for request in spec["devices"]["requests"]:
                given = sorted((name, key) for name, key in of_claim if name.split("/")[0] == request["name"])
                ways = [way for way in self.ways(node, request) if sorted((name, key) for name, _, key in way) == given]
                if not ways:
                    return False
                allocation[-1] += ways[0]
        return list(map(len, allocation)) == list(map(len, results)) and self.is_consistent(specs, allocation)

    def can_allocate(self, node, specs):
        """By brute force."""
        requests = [
            (at, list(self.ways(node, each))) for at, spec in enumerate(specs) for each in spec["devices"]["requests"]
        ]

        def extend(allocation, rest):
            if not self.is_consistent(specs, allocation):
                return False
            return not rest or any(
                extend([picks + way * (at == rest[0][0]) for at, picks in enumerate(allocation)], rest[1:])
                for way in rest[0][1]
            )

        return extend([[] for _ in specs], requests)
