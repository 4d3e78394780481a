"""A stand-in for Cluster API's controllers and a cloud. Its nodes are Ready before their GPUs appear."""

import itertools
import math
import time
from contextlib import contextmanager

from tests import builders as b
from tests.control_plane.clouds import remove_node, show_gpus
from tests.control_plane.looping import Looping
from tests.nodes import builders as n

GROUP_KINDS = ("MachineDeployment", "MachineSet", "MachinePool")


def crds(version=n.V1BETA2):
    """The least that serves Cluster API's kinds. They check no field."""

    def crd(kind):
        scale = {"scale": {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}}
        served = {
            "name": version.rpartition("/")[2],
            "served": True,
            "storage": True,
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            "subresources": {"status": {}} | (scale if kind in GROUP_KINDS else {}),
        }
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        spec = {"group": version.partition("/")[0], "scope": "Namespaced", "names": names, "versions": [served]}
        name = f"{names['plural']}.{spec['group']}"
        return b.resource("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, spec=spec)

    kinds = (*GROUP_KINDS, "Machine") if version.startswith(n.CAPI) else ("DockerMachineTemplate",)
    return list(map(crd, kinds))


@contextmanager
def installed(admin, definitions=None):
    definitions = definitions or crds()
    admin.install(*definitions)
    try:
        yield
    finally:
        admin.uninstall(*definitions)


class Machines(Looping):
    """`hardware` is by group name. Machines of a group that it lacks never join."""

    flags = ()

    def __init__(self, admin, hardware, *, gpu_delay=0.5, version=n.V1BETA2, management=None):
        self._admin = admin
        self._management = management or admin
        self._version = version
        self.hardware = hardware
        # It may be changed while running; `math.inf` holds the GPUs back.
        self.gpu_delay = gpu_delay
        # While set, surplus Machines are left alone.
        self.keeps_surplus = False
        # The names of all Machines, which are also those of their nodes, in order.
        self.created, self.deleted, self.deleted_in_use = [], [], []
        # As a cloud's. Beyond its stock a Machine fails.
        self.stock, self.duds = {}, {}
        # A Machine whose name is added fails, whatever runs there, and is replaced.
        self.lost = []
        self._booting = {}
        self._numbers = itertools.count()

    def add_group(self, name, hardware, *, size=0, **bounds):
        self.hardware[name] = hardware
        self._management.create(n.node_group(name, hardware, replicas=size, version=self._version, **bounds))

    def name_of(self, group):
        return f"{n.NAMESPACE}/{group}"

    def size(self, name):
        return self._management.get(n.node_group(name, version=self._version))["spec"]["replicas"]

    def _list(self, kind):
        return self._management.list(kind, api_version=self._version)

    def sync(self):
        deployments, sets, pools = map(self._list, GROUP_KINDS)
        for machine in self._list("Machine") if self.lost else ():
            if machine["metadata"]["name"] in self.lost:
                self._delete(machine)
        machines = self._list("Machine")
        for group in deployments:
            wanted = n.machine_set(group)
            found = next((each for each in sets if each["metadata"]["name"] == wanted["metadata"]["name"]), None)
            if found is None:
                (found,) = self._management.create(wanted)
            elif found["spec"]["replicas"] != group["spec"]["replicas"]:
                found = self._management.patch(found, {"spec": {"replicas": group["spec"]["replicas"]}})
            self._reconcile(group["metadata"]["name"], found, machines)
        for group in (*sets, *pools):
            if not group["metadata"].get("ownerReferences"):
                self._reconcile(group["metadata"]["name"], group, machines)
        show_gpus(self._admin, self._booting, self.gpu_delay)

    def _reconcile(self, group, owner, machines):
        own = [each for each in machines if each["metadata"]["ownerReferences"][0]["uid"] == owner["metadata"]["uid"]]
        surplus = len(own) - owner["spec"]["replicas"]
        sound = sum(each.get("status", {}).get("phase") != "Failed" for each in own)
        for number in range(-surplus):
            name, hardware, status = f"{group}-{next(self._numbers)}", self.hardware.get(group), {}
            if sound + number >= self.stock.get(group, math.inf):
                hardware, status = None, {"phase": "Failed"}
            elif self.duds.get(group):
                hardware, self.duds[group] = None, self.duds[group] - 1
            machine = n.machine(name, owner, joined=bool(hardware), **status)
            del machine["metadata"]["creationTimestamp"]
            if self._version == n.V1BETA1 and hardware:
                machine["status"]["nodeRef"]["kind"] = "Node"
            self._management.create(machine)
            self.created.append(name)
            if hardware:
                self._admin.create(*n.host(name, hardware, up=False))
                self._booting[name] = hardware, time.monotonic()
        # As upstream's, it takes a marked Machine first. Otherwise it takes the oldest, whatever runs there.
        own.sort(key=lambda each: (n.DELETE not in each["metadata"].get("annotations", {}), _number(each)))
        for machine in own[: 0 if self.keeps_surplus else max(0, surplus)]:
            self._delete(machine)

    def _delete(self, machine):
        name = machine["metadata"]["name"]
        self._booting.pop(name, None)
        if remove_node(self._admin, name):
            self.deleted_in_use.append(name)
        self._management.delete(machine)
        self.deleted.append(name)


def _number(machine):
    return int(machine["metadata"]["name"].rpartition("-")[2])
