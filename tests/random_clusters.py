"""Seeded clusters that use every feature of placement, and that a real API server accepts."""

import random

from tests import builders as b
from tests.builders import GPU, NVIDIA

ZONE, HOST = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
ROOT = "resource.kubernetes.io/pcieRoot"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/mig"
DISK = "disk.example.com"
ATTRIBUTES = f"device.attributes['{NVIDIA}']"
SELECTORS = (
    f"{ATTRIBUTES}.productName == '{b.H100}'",
    f"{ATTRIBUTES}.productName.matches('A100')",
    f"device.capacity['{NVIDIA}'].memory.compareTo(quantity('80')) >= 0",
    f"{ATTRIBUTES}.?computeCapability.orValue(semver('1.0.0')).isGreaterThan(semver('8.0.0'))",
)
# It fails on the devices that lack the attribute. Whether the search comes to one depends on the order of a node's
# pools, which is random before Kubernetes 1.36, so it is used only where a node has one pool of GPUs.
UNGUARDED = f"{ATTRIBUTES}.computeCapability.major() == 9"
POLICIES = (
    None,
    {"default": "20", "validValues": ["20", "40"]},
    {"default": "10", "validRange": {"min": "10", "step": "15"}},
)


class Generator:
    """With `devices_only`, nothing but devices limits a pod and no claim can be an error, which suits brute force.

    Otherwise the cluster is for kube-scheduler 1.34.3, which checks a request's n-th device against the capacity of
    its slice's n-th, and crashes if there is none (Kubernetes issue 133705). So either no device is shared or sized,
    or every card has a slice of its own and every request is for one device.
    """

    def __init__(self, seed, *, devices_only=False):
        self.random = random.Random(seed)
        self.devices_only = devices_only
        self.has_capacity = devices_only or seed % 3 == 0
        self.one_at_a_time = self.has_capacity and not devices_only
        self.objects = []
        self.claim_specs = {}

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def extra(self, probability):
        return not self.devices_only and self.chance(probability)

    def cluster(self, nodes, pods):
        self.names = [f"n{at}" for at in range(nodes)]
        self.shared_claims, self.volume_claims = [], []
        self.objects += [
            b.nvidia_class(extendedResourceName=GPU),
            b.nvidia_class("mig", "mig"),
            b.device_class("nic", "device.driver == 'dra.net'"),
            b.device_class("fpga", "device.driver == 'fpga.example.com'"),
        ]
        where = {"allNodes": True} if self.chance(0.3) else {"nodeSelector": self.in_zone("a")}
        fpgas = [b.device(f"fpga-{at}") for at in range(2)]
        self.add_slice(b.resource_slice(None, fpgas, driver="fpga.example.com", pool="rack", **where))
        for name in self.names:
            self.add_node(name)
        if self.chance(0.5):
            rule = {
                "deviceSelector": {"pool": self.pick(*self.names) + "-0" * self.one_at_a_time, "device": "gpu-0"},
                "taint": b.taint("a.io/repair"),
            }
            self.objects.append(b.resource("resource.k8s.io/v1alpha3", "DeviceTaintRule", "rule", spec=rule))
        if not self.devices_only:
            self.add_storage()
            for at in range(2 * nodes):
                self.objects.append(b.pod(f"running-{at}", self.pick(*self.names), **self.pod_fields(running=True)))
        for at in range(pods):
            self.add_waiting_pod(f"p{at}")
        return self.objects

    def in_zone(self, zone):
        return {"nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]}

    def add_node(self, name):
        labels = {ZONE: self.pick("a", "a", "b", "c")} if self.chance(0.85) else {}
        units = {"cpu": self.pick(4, 8, 16), "pods": self.pick(3, 110, 110, 110)} if not self.devices_only else {}
        spec = {"unschedulable": self.extra(0.08)}
        spec["taints"] = [
            b.taint("team", self.pick("NoSchedule", "NoExecute", "PreferNoSchedule"), value="x")
        ] * self.extra(0.15)
        has_plugin = self.extra(0.2)
        self.objects.append(
            b.node(name, units | ({GPU: 4} if has_plugin else {}), labels | {"rank": self.pick(1, 5, 10)}, **spec)
        )
        if has_plugin:
            return
        cards = range(self.pick(1, 2, 3, 4))
        for group in [[card] for card in cards] if self.one_at_a_time else [cards]:
            counters = {}
            devices = [device for card in group for device in self.card(card, counters)]
            pool = f"{name}-{group[0]}" if self.one_at_a_time else name
            self.add_slice(b.resource_slice(name, devices, pool=pool, counters=counters, of=1 + self.chance(0.03)))
        if self.chance(0.7):
            nics = [b.device(f"nic-{at}", {ROOT: self.pick("r0", "r1")} if self.chance(0.9) else {}) for at in range(2)]
            self.add_slice(b.resource_slice(name, nics, driver="dra.net"))

    def card(self, index, counters):
        attributes = {ROOT: self.pick("r0", "r1"), "board": index}
        attributes |= {"computeCapability": {"version": self.pick("8.0.0", "9.0.0")}} if self.chance(0.85) else {}
        taints = [b.taint("a.io/xid", self.pick("NoSchedule", "NoExecute"), value=self.pick("43", "79"))] * self.chance(
            0.1
        )
        model, memory = self.pick((b.H100, 80), (b.A100, 40))
        kind = self.pick(
            "whole", "whole", "whole", "shared" if self.has_capacity else "whole", "split" if not counters else "whole"
        )
        if kind != "split":
            policy = self.pick(*POLICIES) if kind == "shared" else None
            capacity = {"memory": {"value": str(memory)} | ({"requestPolicy": policy} if policy else {})}
            return [b.gpu(index, model, attributes, capacity, shared=kind == "shared", taints=taints)]
        name = f"set-{index}"
        counters[name] = {"left": 2, "right": 2}
        parts = [{"left": 2}, {"right": 2}, {"left": 1}, {"left": 1}, {"left": 1, "right": 1}]
        about = attributes | {"type": "mig", "productName": model}
        return [
            b.gpu(index, model, attributes, {"memory": memory}, counters={name: counters[name]}),
            *(
                b.device(f"gpu-{index}-mig-{at}", about, {"memory": 10 * sum(p.values())}, counters={name: p})
                for at, p in enumerate(parts)
            ),
        ]

    def add_slice(self, slice_):
        """Some of its devices are held already, but never two that overlap."""
        self.objects.append(slice_)
        spec, sets_in_use = slice_["spec"], set()
        for device in spec["devices"]:
            sets = {use["counterSet"] for use in device.get("consumesCounters", [])}
            if self.chance(0.2) and not sets & sets_in_use:
                sets_in_use |= sets
                result = {"device": device["name"], "adminAccess": False}
                if device.get("allowMultipleAllocations"):
                    result = b.share(device["name"], "00000000-0000-4000-8000-000000000000", memory=self.pick(20, 40))
                name = f"held-{len(self.objects)}"
                held = b.claim(name, result, on=spec.get("nodeName"), driver=spec["driver"], pool=spec["pool"]["name"])
                if "nodeSelector" in spec:
                    held["status"]["allocation"]["nodeSelector"] = spec["nodeSelector"]
                self.objects.append(held)
                self.shared_claims.append(name)

    def ask(self, *, alone):
        of = self.pick(NVIDIA, NVIDIA, NVIDIA, NVIDIA, "mig", "nic", "fpga")
        ask = b.ask(1 if self.one_at_a_time else self.pick(None, 1, 1, 2, 2, 3), of)
        if of == NVIDIA and self.chance(0.35):
            ask["selectors"] = b.selectors(
                UNGUARDED if not self.one_at_a_time and self.extra(0.12) else self.pick(*SELECTORS)
            )
        if self.has_capacity and (of == NVIDIA or (of == "mig" and self.devices_only)) and self.chance(0.4):
            ask["capacity"] = {"requests": {"memory": self.pick("10", "11", "20", "30", "50")}}
        if self.chance(0.2):
            ask["tolerations"] = [
                self.pick(
                    {"operator": "Exists"},
                    {"key": "a.io/xid", "value": "43"},
                    {"key": "a.io/repair", "operator": "Exists", "effect": "NoSchedule"},
                )
            ]
        if not self.one_at_a_time and self.chance(0.08):
            ask.pop("count", None)
            ask["allocationMode"] = "All"
        return ask | ({"adminAccess": True} if alone and self.chance(0.07) else {})

    def template(self, name):
        asks = [
            [self.ask(alone=False) for _ in range(2)] if self.chance(0.2) else self.ask(alone=True)
            for _ in range(self.pick(1, 1, 1, 2, 2, 3))
        ]
        constraints = []
        if self.chance(0.3) and not (self.devices_only and "All" in str(asks)):
            constraints = [
                self.pick({"matchAttribute": ROOT}, {"matchAttribute": f"{NVIDIA}/board"}, {"distinctAttribute": ROOT})
            ]
            if self.chance(0.3):
                constraints[0]["requests"] = ["r0/a0" if isinstance(asks[0], list) else "r0"]
        self.objects.append(made := b.template(name, *asks, constraints=constraints))
        return made["spec"]["spec"]

    def add_waiting_pod(self, name):
        fields = {} if self.devices_only else self.pod_fields(running=False)
        count = self.pick(1, 1, 1, 2) if self.devices_only else self.pick(0, 0, 1, 1, 1, 2)
        templates = [f"{name}-t{at}" for at in range(count)]
        self.claim_specs[name] = [self.template(each) for each in templates]
        claims = [self.pick(*self.shared_claims)] if self.shared_claims and self.extra(0.08) else []
        self.objects.append(b.pod(name, None, templates=templates, claims=claims, **fields))

    def term(self):
        term = {"topologyKey": self.pick(ZONE, HOST), "labelSelector": {"matchLabels": {"app": self.pick(*"xyz")}}}
        return term | self.pick(
            {},
            {},
            {},
            {"namespaces": ["other"]},
            {"namespaceSelector": {}},
            {"namespaceSelector": {"matchLabels": {"tier": "gold"}}},
            {"matchLabelKeys": ["version"]},
        )

    def pod_fields(self, *, running):
        main = b.container({"cpu": self.pick("100m", "500m", 1, 3), "memory": self.pick("1Gi", "1Gi", "200Gi")})
        fields = {
            "containers": [main],
            "metadata": {"labels": {"app": self.pick(*"xyz"), "version": self.pick("1", "2")}},
        }
        affinity = fields["affinity"] = {}
        if self.chance(0.15):
            main["ports"] = [
                {
                    "containerPort": 80,
                    "hostPort": 8000,
                    "protocol": self.pick("TCP", "UDP"),
                    "hostIP": self.pick("", "127.0.0.1", "127.0.0.2"),
                }
            ]
        if self.chance(0.1):
            affinity["podAntiAffinity"] = {REQUIRED: [self.term()]}
        if running:
            fields |= {"namespace": self.pick("ml", "ml", "other"), "phase": self.pick(*["Running"] * 5, "Succeeded")}
            if fields["namespace"] == "ml" and self.chance(0.3):
                fields["volumes"] = self.volumes([name for name in self.volume_claims if name.startswith("bound")])
            return fields
        if self.chance(0.15):
            name = self.pick(GPU, GPU, GPU, GPU, CLASS_RESOURCE)
            main["resources"]["limits"][name] = "1" if self.one_at_a_time else self.pick("1", "2")
        if self.chance(0.15):
            kinds = [self.pick({}, {"restartPolicy": "Always"}) for _ in range(2)]
            fields["initContainers"] = [
                b.container({"cpu": self.pick(1, 3)}, f"init-{at}", **each) for at, each in enumerate(kinds)
            ]
        elif self.chance(0.05):
            fields["resources"] = {"requests": {"cpu": "5"}, "limits": {"cpu": "5"}}
        if self.chance(0.3):
            fields["tolerations"] = [
                self.pick(
                    {"operator": "Exists"},
                    {"key": "team", "value": "x"},
                    {"key": "team", "operator": "Exists", "effect": "NoExecute"},
                )
            ]
        if self.chance(0.1):
            fields["nodeSelector"] = {ZONE: self.pick(*"abc")}
        if self.chance(0.12):
            wanted = self.pick(
                {"key": ZONE, "operator": "NotIn", "values": ["a"]},
                {"key": ZONE, "operator": self.pick("Exists", "DoesNotExist")},
                {"key": "rank", "operator": self.pick("Gt", "Lt"), "values": ["5"]},
            )
            terms = [
                {"matchExpressions": [wanted]},
                *b.only_node(self.pick(*self.names))["nodeSelectorTerms"] * self.chance(0.5),
            ]
            affinity["nodeAffinity"] = {REQUIRED: {"nodeSelectorTerms": terms}}
        if self.chance(0.12):
            affinity["podAffinity"] = {REQUIRED: [self.term() for _ in range(self.pick(1, 1, 2))]}
        if self.chance(0.2):
            fields["topologySpreadConstraints"] = [self.spread(key) for key in self.pick([ZONE], [HOST], [ZONE, HOST])]
        if self.chance(0.25):
            fields["volumes"] = self.volumes(self.volume_claims)
        return fields | ({"schedulingGates": [{"name": "example.com/wait"}]} if self.chance(0.02) else {})

    def spread(self, key):
        spread = {"topologyKey": key, "maxSkew": self.pick(1, 1, 2), "whenUnsatisfiable": "DoNotSchedule"}
        spread["labelSelector"] = self.pick(
            {"matchLabels": {"app": self.pick(*"xyz")}},
            {"matchExpressions": [{"key": "app", "operator": "Exists"}]},
            {},
        )
        return spread | self.pick(
            {},
            {},
            {"minDomains": 4},
            {"nodeAffinityPolicy": "Ignore"},
            {"nodeTaintsPolicy": "Honor"},
            {"whenUnsatisfiable": "ScheduleAnyway"},
            {"matchLabelKeys": ["version"]},
        )

    def volumes(self, names):
        chosen = self.random.sample(names, self.pick(1, 1, 2))
        return [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in chosen]

    def add_storage(self):
        for name in self.names:
            drivers = [{"name": DISK, "nodeID": name, "allocatable": {"count": self.pick(1, 2, 8)}}] * self.chance(0.7)
            self.objects.append(b.resource("storage.k8s.io/v1", "CSINode", name, spec={"drivers": drivers}))
        zones = [{"matchLabelExpressions": [{"key": ZONE, "values": ["a", "b"]}]}]
        self.objects += [
            b.storage_class("zonal", DISK, allowedTopologies=zones),
            b.storage_class("local", "kubernetes.io/no-provisioner"),
            b.storage_class("eager", DISK, volumeBindingMode="Immediate"),
        ]
        for at in range(4):
            name, mode = f"bound-{at}", "ReadWriteOncePod" if at == 0 else "ReadWriteOnce"
            where = self.pick({}, {"reach": self.in_zone(self.pick(*"ab"))}, {"labels": {ZONE: "a__c"}})
            self.objects += [
                b.volume(name, claim=name, mode=mode, **where),
                b.volume_claim(name, volume=name, mode=mode),
            ]
        for at in range(3):
            reach = {
                "nodeSelectorTerms": [
                    {"matchExpressions": [{"key": HOST, "operator": "In", "values": [self.pick(*self.names)]}]}
                ]
            }
            self.objects.append(b.volume(f"local-{at}", of="local", size=self.pick(5, 20), reach=reach))
        unbound = {"zonal-0": "zonal", "zonal-1": "zonal", "local-0": "local", "local-1": "local", "eager-0": "eager"}
        self.objects += [b.volume_claim(name, of=of, size=self.pick(5, 10)) for name, of in unbound.items()]
        self.volume_claims = [*unbound, *(f"bound-{at}" for at in range(4))]
