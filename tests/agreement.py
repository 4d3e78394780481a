"""Random clusters with gangs, topology, queues, limits, gates and both allocators, and a brute-force judge for them.

The judge works on plain numbers, and shares no code with gpuledger.
"""

import json
import random
from collections import Counter
from dataclasses import dataclass, field, replace

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.selectors import parse_selector
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.connect.files import read_manifest_bytes
from gpuledger.ledger.books import Books
from gpuledger.nodes.decide import decide_from_files
from gpuledger.nodes.settings import NodeSettings
from gpuledger.simulation.profiles import SchedulerProfile
from gpuledger.views.fit import fit
from gpuledger.views.why import why
from gpuledger.workloads.manifest import Manifest
from tests import builders as b
from tests.nodes import builders as n
from tests.replicas.builders import typed
from tests.scheduler.builders import Planned, queue

L4, RACK, QUEUE = "NVIDIA L4", "example.com/rack", "kai.scheduler/queue"
SELECTOR = parse_selector("pool!=other")
PROFILES = [SchedulerProfile(node_selector=SELECTOR)]
CATALOG = Catalog()
SOURCES = ("kai", "subgroups", "volcano", "coscheduling", "native", "job", "pytorch")


@dataclass(frozen=True)
class Machine:
    cards: int
    cpu: int
    model: str
    rack: str
    # plugin, dra or dual.
    allocator: str
    pool: str = "ours"

    @property
    def labels(self):
        return {RACK: self.rack, "pool": self.pool} | b.nvidia_labels(self.model.replace(" ", "-"), count=self.cards)

    def objects(self, name, age=n.DAY):
        units = {} if self.allocator == "dra" else {b.GPU: self.cards}
        driver = "" if self.allocator == "plugin" else b.NVIDIA
        return n.host(
            name,
            n.Hardware(units, driver, tuple(b.gpus(self.cards, self.model)), cpu=self.cpu),
            age=age,
            labels=self.labels,
        )


@dataclass
class Member:
    name: str
    gpus: int
    cpu: int
    queue: str
    # Through a claim, or else an extended resource, which both allocators serve.
    claims: bool = False
    model: str = ""
    gated: bool = False
    subgroup: str = ""
    age: int = 1000
    node: str = ""
    devices: tuple = ()

    def spec(self):
        limits = {"cpu": self.cpu} | ({b.GPU: self.gpus} if self.gpus and not self.claims else {})
        spec = {"limits": limits, "schedulerName": "gpuledger", "preemptionPolicy": "Never"}
        if self.claims and self.gpus:
            spec |= {"claims": [self.name]} if self.node else {"templates": [f"x{self.gpus}"]}
        if self.model:
            spec["nodeSelector"] = b.nvidia_labels(self.model.replace(" ", "-"))
        return spec | ({"schedulingGates": [{"name": "example.com/gate"}]} if self.gated else {})


@dataclass
class Group:
    name: str
    source: str
    members: list
    minimum: int
    in_one_rack: bool = False

    def objects(self):
        name, source, first = self.name, self.source, self.members[0]
        labels, notes, owner, spec = {QUEUE: first.queue}, {}, None, {}
        topology = {"topologyConstraint": {"requiredTopologyLevel": RACK}} if self.in_one_rack else {}
        asked = {"kai.scheduler/topology-required-placement": RACK} if self.in_one_rack else {}
        if source == "kai":
            notes = {"pod-group-name": name}
            yield b.resource(
                "scheduling.run.ai/v2alpha2", "PodGroup", name, "ml", spec={"minMember": self.minimum, **topology}
            )
        elif source == "subgroups":
            notes, sizes = {"pod-group-name": name}, Counter(each.subgroup for each in self.members)
            parts = [{"name": part, "minMember": size, **topology} for part, size in sizes.items()]
            yield b.resource("scheduling.run.ai/v2alpha2", "PodGroup", name, "ml", spec={"subGroups": parts})
        elif source in ("volcano", "coscheduling"):
            version = "scheduling.volcano.sh/v1beta1" if source == "volcano" else "scheduling.x-k8s.io/v1alpha1"
            notes = {"scheduling.k8s.io/group-name": name} if source == "volcano" else {}
            labels |= {} if source == "volcano" else {"scheduling.x-k8s.io/pod-group": name}
            yield b.resource(version, "PodGroup", name, "ml", {"annotations": asked}, spec={"minMember": self.minimum})
        elif source == "native":
            spec, keys = {"schedulingGroup": {"podGroupName": name}}, [{"key": RACK}] if self.in_one_rack else []
            own = {
                "schedulingPolicy": {"gang": {"minCount": self.minimum}},
                "schedulingConstraints": {"topology": keys},
            }
            yield b.resource("scheduling.k8s.io/v1beta1", "PodGroup", name, "ml", spec=own)
        elif source == "job":
            owner, own = ("batch/v1", "Job"), asked | {"kai.scheduler/batch-min-member": str(self.minimum)}
            yield b.resource(*owner, name, "ml", {"annotations": own}, spec=b.job_spec(len(self.members)))
        elif source == "pytorch":
            owner, workers = (
                ("kubeflow.org/v1", "PyTorchJob"),
                {"replicas": len(self.members), "template": b.pod_template()},
            )
            own = {
                "pytorchReplicaSpecs": {"Worker": workers},
                "runPolicy": {"schedulingPolicy": {"minAvailable": self.minimum}},
            }
            yield b.resource(*owner, name, "ml", {"annotations": asked}, spec=own)
        for each in self.members:
            own = labels | ({"kai.scheduler/subgroup-name": each.subgroup} if each.subgroup else {})
            make = (lambda name, **rest: n.running(name, each.node, **rest)) if each.node else n.pending  # noqa: B023
            pod = make(each.name, labels=own, annotations=notes | {n.SAFE: "true"}, age=each.age, **each.spec(), **spec)
            if owner:
                pod["metadata"]["ownerReferences"] = [
                    {"apiVersion": owner[0], "kind": owner[1], "name": name, "controller": True}
                ]
            if each.devices and each.claims:
                yield b.claim(each.name, *each.devices, on=each.node)
            elif each.devices:
                owned = b.owned_by("Pod", each.name) | {
                    "annotations": {"resource.kubernetes.io/extended-resource-claim": "true"}
                }
                mapping = [{"containerName": "main", "resourceName": b.GPU, "requestName": "r0"}]
                pod["status"]["extendedResourceClaimStatus"] = {
                    "resourceClaimName": each.name,
                    "requestMappings": mapping,
                }
                yield b.claim(each.name, *each.devices, on=each.node, metadata=owned)
            yield pod


@dataclass
class World:
    nodes: dict
    # By queue: its limit of GPUs, and of H100s. None is no limit, and with no entry there are no Queues.
    limits: dict
    groups: list = field(default_factory=list)
    # The node group's machine, its nodes and its maximum.
    on_sale: Machine | None = None
    members: list = field(default_factory=list)
    most: int = 0

    def objects(self):
        yield b.nvidia_class(extendedResourceName=b.GPU)
        yield from (b.template(f"x{count}", b.ask(count)) for count in range(1, 9))
        yield n.replica_set()
        for name, (gpus, h100s) in self.limits.items():
            notes = {} if h100s is None else {"gpuledger/model-limit": f"H100={h100s}"}
            yield queue(name, 0, -1 if gpus is None else gpus, notes=notes)
        for name, machine in self.nodes.items():
            yield from machine.objects(name, age=n.DAY - 1 if name.startswith("new") else n.DAY)
        if sale := self.on_sale:
            told = {"labels": ",".join(f"{key}={value}" for key, value in sale.labels.items())}
            described = (
                {"devices": [{"attributes": {"type": "gpu", "productName": sale.model}}]}
                if sale.allocator == "dra"
                else None
            )
            hardware = n.dra(count=sale.cards, cpu=sale.cpu) if described else n.plugin(units=sale.cards, cpu=sale.cpu)
            yield (
                group := n.node_group(
                    "g", hardware, replicas=len(self.members), most=self.most, capacity=told, devices=described
                )
            )
            yield (owner := n.machine_set(group))
            yield from (n.machine(name, owner) for name in self.members)
        for group in self.groups:
            yield from group.objects()

    @property
    def pods(self):
        return [pod for group in self.groups for pod in group.members]

    def copy(self, **changes):
        groups = [replace(group, members=[replace(pod) for pod in group.members]) for group in self.groups]
        return replace(self, **{"nodes": dict(self.nodes), "members": list(self.members), "groups": groups} | changes)

    def books(self, *more):
        return Books(Snapshot(typed(*self.objects(), *more)), CATALOG)

    def schedule(self):
        """Carry out the bindings of one plan, and return the names of their pods."""
        plan = Planned(self.books(), now=n.NOW, node_selector=SELECTOR)
        for pod in (pod for pod in self.pods if pod.name in plan.bound):
            pod.node, pod.devices = plan.bound[pod.name], tuple(plan.devices[pod.name])
        return set(plan.bound)

    def scale_nodes(self):
        return decide_from_files(self.books(), NodeSettings(profiles=PROFILES), n.NOW)

    def add_nodes(self, count):
        for _ in range(count):
            self.members.append(name := f"new-{len(self.members):02}")
            self.nodes[name] = self.on_sale

    def why(self, pod):
        return why(self.books(), f"ml/{pod.name}", profiles=PROFILES)

    def fit(self, group):
        """Its pods as a file of bare pods, or of the workload that would make them."""
        objects = list(group.objects())
        if group.source in ("job", "pytorch"):
            templates = [b.pod_template(labels={QUEUE: pod.queue}, **pod.spec()) for pod in group.members]
            specs = {f"Role{at}": {"replicas": 1, "template": each} for at, each in enumerate(templates)}
            metadata = {"annotations": objects[0]["metadata"]["annotations"]}
            objects = [
                b.resource("kubeflow.org/v1", "PyTorchJob", "new", "ml", metadata, spec={"pytorchReplicaSpecs": specs})
            ]
        return fit(
            self.books(),
            Manifest("file", *read_manifest_bytes(json.dumps(objects).encode(), "file")),
            n.NOW,
            profiles=PROFILES,
        )

    def can_bind(self, pods, in_one_rack=False):
        """By trying every arrangement."""
        bound = [pod for pod in self.pods if pod.node]

        def allows(placed, pod, name):
            machine, there = self.nodes[name], [each for each in placed if each.node == name]
            most, most_h100s = self.limits.get(pod.queue, (None, None))
            own = [each for each in placed if each.queue == pod.queue]
            h100s = sum(each.gpus for each in own if self.nodes[each.node].model == b.H100)
            racks = {self.nodes[each.node].rack for each in placed[len(bound) :] if each.subgroup == pod.subgroup}
            return (
                not (pod.gated or machine.pool == "other" or pod.model not in ("", machine.model))
                and not (pod.gpus and (machine.allocator == "dual" or (pod.claims and machine.allocator == "plugin")))
                and sum(each.gpus for each in there) + pod.gpus <= machine.cards
                and sum(each.cpu for each in there) + pod.cpu <= machine.cpu
                and (most is None or not pod.gpus or sum(each.gpus for each in own) + pod.gpus <= most)
                and (most_h100s is None or not pod.gpus or machine.model != b.H100 or h100s + pod.gpus <= most_h100s)
                and not (in_one_rack and racks - {machine.rack})
            )

        def place(placed, rest):
            names = (name for name in self.nodes if allows(placed, rest[0], name))
            return not rest or any(place([*placed, replace(rest[0], node=name)], rest[1:]) for name in names)

        return place(bound, list(pods))


class Generator:
    def __init__(self, seed):
        self.random, self._names = random.Random(seed), iter(range(10**6))

    def machine(self, *allocators):
        pick = self.random.choice
        return Machine(
            pick([2, 4, 4, 8, 8]), pick([16, 24, 64]), pick([b.H100, b.H100, L4]), pick("ab"), pick(allocators)
        )

    def world(self):
        """With some pods running, and none waiting."""
        rng = self.random
        nodes = {f"n{at}": self.machine(*["plugin", "dra", "dra"] * 3, "dual") for at in range(rng.randint(1, 4))}
        nodes = {name: replace(each, pool="other") if rng.random() < 0.1 else each for name, each in nodes.items()}
        limits = {name: (rng.choice([None, None, 8, 14]), rng.choice([None, None, None, 6])) for name in "pq"}
        world = World(nodes, limits if rng.random() < 0.6 else {}, on_sale=self.machine("plugin", "dra"))
        world.add_nodes(rng.choice([0, 0, 1, 2, 3]))
        world.most = len(world.members) + rng.choice([1, 3, 8])
        # Each is bound beside a pod that then ends, which leaves the nodes unevenly used.
        world.groups = [self.lone_pod() for _ in range(rng.randint(0, 12))]
        world.schedule()
        world.groups = [group for group in world.groups if group.members[0].node and rng.random() < 0.5]
        return world

    def member(self, name, queue):
        rng = self.random
        pod = Member(name, rng.choice([0, 1, 1, 2, 2, 3, 4, 5]), rng.choice([2, 3, 6, 10]), queue, rng.random() < 0.25)
        return replace(pod, model=rng.choice([b.H100, L4])) if rng.random() < 0.1 else pod

    def lone_pod(self):
        name = f"p{next(self._names)}"
        return Group(
            name, "", [replace(self.member(name, self.random.choice("pq")), age=self.random.randint(100, 999))], 1
        )

    def gang(self, world=None):
        """With a `world`, one that is cut to fill some of its nodes exactly."""
        rng, name = self.random, f"g{next(self._names)}"
        source, own = rng.choice(SOURCES), rng.choice("pq")
        members = [self.member("", own) for _ in range(rng.randint(2, 5))]
        if world:
            left = [
                m.cards - sum(pod.gpus for pod in world.pods if pod.node == name) for name, m in world.nodes.items()
            ]
            cuts = [(cut := rng.randint(0, cards), cards - cut) for cards in rng.sample(left, min(3, len(left)))]
            members = [Member("", gpus, rng.choice([1, 6]), own) for pair in cuts for gpus in pair if gpus] or members
            rng.shuffle(members)
        for at, pod in enumerate(members):
            pod.name, pod.gated = f"{name}-{at}", rng.random() < 0.02
            pod.subgroup = rng.choice("xy") if source == "subgroups" else ""
        return Group(name, source, members, len(members), rng.random() < 0.3)
