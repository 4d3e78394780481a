"""Cluster API's objects, valid under upstream's schemas, and the nodes and pods that go with them."""

import json
from datetime import UTC, datetime
from typing import NamedTuple

from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster.cloud_groups import instance_key
from gpuledger.cluster.decode import convert
from gpuledger.cluster.snapshot import Snapshot
from gpuledger.ledger.books import Books
from tests import builders as b

CAPI = "cluster.x-k8s.io"
V1BETA2, V1BETA1 = f"{CAPI}/v1beta2", f"{CAPI}/v1beta1"
NAMESPACE, CLUSTER = "fleet", "prod"
NOW = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()
CAPACITY = "capacity.cluster-autoscaler.kubernetes.io/"
SAFE = "cluster-autoscaler.kubernetes.io/safe-to-evict"
DELETE = f"{CAPI}/delete-machine"
TAINT = "gpuledger/to-be-deleted"
DAY = 86400
PROVISIONING = "autoscaling.x-k8s.io/v1"
CONSUMES = "autoscaling.x-k8s.io/consume-provisioning-request"


def ago(seconds):
    return datetime.fromtimestamp(NOW - seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Hardware(NamedTuple):
    """What a machine has once its driver is up: extended resources, or the devices of one driver."""

    units: dict = {}  # noqa: RUF012
    driver: str = ""
    devices: tuple = ()
    # Those that come with the driver.
    labels: dict = {}  # noqa: RUF012
    cpu: int = 64

    def slices(self, node):
        return [b.resource_slice(node, self.devices, driver=self.driver)] if self.driver else []

    def capacity(self):
        """The annotations that describe it to Cluster Autoscaler."""
        ((name, count),) = self.units.items() or [(self.driver, len(self.devices))]
        told = {"dra-driver" if self.driver else "gpu-type": name, "gpu-count": count} if name else {}
        return {"cpu": self.cpu, "memory": "512Gi", **told}


def plugin(resource=b.GPU, units=4, labels=None, cpu=64):
    return Hardware({resource: units}, labels=labels or {}, cpu=cpu)


def dra(driver=b.NVIDIA, count=4, cpu=64):
    devices = b.gpus(count) if driver == b.NVIDIA else [b.device(f"card-{at}") for at in range(count)]
    return Hardware(driver=driver, devices=tuple(devices), cpu=cpu)


def driver_class(driver):
    return b.device_class(driver, f"device.driver == '{driver}'")


def machine_spec(name, version=V1BETA2, cluster=CLUSTER):
    group = "infrastructure.cluster.x-k8s.io"
    where = {"apiGroup": group} if version == V1BETA2 else {"apiVersion": f"{group}/v1beta1"}
    return {
        "clusterName": cluster,
        "bootstrap": {"dataSecretName": name},
        "infrastructureRef": {**where, "kind": "DockerMachineTemplate", "name": name},
    }


def node_group(
    name,
    hardware=None,
    *,
    replicas=0,
    least=0,
    most=10,
    kind="MachineDeployment",
    version=V1BETA2,
    cluster=CLUSTER,
    capacity=None,
    devices=None,
    annotations=None,
):
    """`devices` is the value of gpuledger/devices, less its version."""
    told = (hardware.capacity() if hardware else {}) | (capacity or {})
    notes = {f"{CAPI}/cluster-api-autoscaler-node-group-{key}-size": n for key, n in (("min", least), ("max", most))}
    notes |= {CAPACITY + key: value for key, value in told.items()}
    notes |= {"gpuledger/devices": json.dumps({"version": 1, **devices})} if devices else {}
    labels = {f"{CAPI}/deployment-name": name}
    template = {"metadata": {"labels": labels}, "spec": machine_spec(name, version, cluster)}
    spec = {"clusterName": cluster, "replicas": replicas, "template": template}
    spec |= {} if kind == "MachinePool" else {"selector": {"matchLabels": labels}}
    return b.resource(version, kind, name, NAMESPACE, {"annotations": b.texts(notes | (annotations or {}))}, spec=spec)


def owned_by(owner):
    metadata = owner["metadata"]
    named = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"]}
    return {"ownerReferences": [{**named, "uid": metadata.get("uid", ""), "controller": True}]}


def machine_set(group, suffix="set", **spec):
    name = f"{group['metadata']['name']}-{suffix}"
    return b.resource(group["apiVersion"], "MachineSet", name, NAMESPACE, owned_by(group), spec=group["spec"] | spec)


def machine(name, owner, *, joined=True, age=DAY, metadata=None, **status):
    spec = owner["spec"]["template"]["spec"] | {"providerID": f"cloud:///{name}"}
    status |= {"nodeRef": {"name": name}} if joined else {}
    metadata = owned_by(owner) | {"creationTimestamp": ago(age)} | (metadata or {})
    return b.resource(owner["apiVersion"], "Machine", name, NAMESPACE, metadata, spec=spec, status=status)


def host(name, hardware, *, age=DAY, up=True, labels=None, **fields):
    """A node and its slices. Until it is `up` it shows no GPUs."""
    units = {"cpu": hardware.cpu} | (hardware.units if up else {})
    labels = (hardware.labels if up else {}) | (labels or {})
    node = b.node(name, units, labels, providerID=f"cloud:///{name}", **fields)
    node["metadata"]["creationTimestamp"] = ago(age)
    return [node, *(hardware.slices(name) if up else [])]


def fleet(name, hardware, nodes=0, *, described=True, node=None, **options):
    """A group with the nodes `name-0`, `name-1` and so on. `node` has fields for each."""
    group = node_group(name, hardware if described else None, **{"replicas": nodes} | options)
    owner = machine_set(group) if group["kind"] == "MachineDeployment" else group
    names = [f"{name}-{at}" for at in range(nodes)]
    members = (obj for each in names for obj in (machine(each, owner), *host(each, hardware, **(node or {}))))
    return [group, *([] if owner is group else [owner]), *members]


def replica_set(name="web", namespace="ml"):
    return b.resource("apps/v1", "ReplicaSet", name, namespace)


def running(name, on, limits=None, *, owner=("ReplicaSet", "web"), annotations=None, labels=None, age=DAY, **spec):
    metadata = {"creationTimestamp": ago(age), "annotations": annotations or {}, "labels": labels or {}}
    return b.pod(name, on, limits, metadata=metadata | (b.owned_by(*owner) if owner else {}), **spec)


def pending(name, limits=None, *, status=None, **options):
    marked = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}
    return running(name, None, limits, status=marked | (status or {}), **options)


def many(count, limits=None, name="p", **options):
    return [pending(f"{name}{at}", limits, **options) for at in range(count)]


def config_map(name, **data):
    return b.resource("v1", "ConfigMap", name, "kube-system", data=data)


def books_of(objects):
    typed = (convert(each, kind=each["kind"], api_version=each["apiVersion"], place="") for each in objects)
    return Books(Snapshot(typed), Catalog(), follow=True)


def provisioning_request(name, count, limits=None, *, buys=True, conditions=(), parameters=None, age=60, **spec):
    """With its PodTemplate. A condition is a type, a status, a reason and an age."""
    pod = b.pod(name, None, limits, **spec)
    template = b.resource("v1", "PodTemplate", name, "ml", template={"metadata": {}, "spec": pod["spec"]})
    asked = {
        "provisioningClassName": f"{'best-effort-atomic-scale-up' if buys else 'check-capacity'}.autoscaling.x-k8s.io",
        "podSets": [{"podTemplateRef": {"name": name}, "count": count}],
        "parameters": parameters or {},
    }
    request = b.resource(PROVISIONING, "ProvisioningRequest", name, "ml", {"creationTimestamp": ago(age)}, spec=asked)
    keys = ("type", "status", "reason", "lastTransitionTime")
    told = [dict(zip(keys, (*each[:3], ago(each[3])), strict=True)) for each in conditions]
    return [template, request | ({"status": {"conditions": told}} if told else {})]


def cloud_group(name, hardware, instances=0, *, size=None, least=0, most=10, labels=None, zones=(), **status):
    """As a snapshot has it. Its instances are those of the nodes `name-0`, `name-1` and so on."""
    amounts = b.texts({"cpu": hardware.cpu, "memory": "512Gi"} | hardware.units)
    template = {"allocatable": amounts, "labels": labels or {}}
    template |= {"draDriver": hardware.driver, "cards": len(hardware.devices)} if hardware.driver else {}
    spec = {"size": instances if size is None else size, "minSize": least, "maxSize": most, "template": template}
    ids = [f"cloud:///{name}-{at}" for at in range(instances)]
    status = {"instances": [{"providerID": each, "key": instance_key(each)} for each in ids]} | status
    return b.resource("gpuledger/v1", "CloudGroup", name, spec=spec | {"zones": list(zones)}, status=status)
