"""Small Kubernetes objects as plain data, valid enough for a real API server, and a way to count them."""

import json
import tempfile
from pathlib import Path

import gpuledger

NVIDIA = "gpu.nvidia.com"
GPU = "nvidia.com/gpu"
H100 = "NVIDIA H100 80GB HBM3"
A100 = "NVIDIA A100-SXM4-40GB"
PCI = "resource.kubernetes.io/pciBusID"
DRA = "resource.k8s.io/v1"


def as_list(*objects):
    return {"apiVersion": "v1", "items": list(objects), "kind": "List", "metadata": {"resourceVersion": ""}}


def ledger(*objects, catalog=None):
    with tempfile.TemporaryDirectory() as folder:
        dump, config = Path(folder, "cluster.json"), Path(folder, "catalog.yaml")
        dump.write_text(json.dumps(as_list(*objects)))
        config.write_text(catalog or "")
        return gpuledger.load(dump, catalog=config if catalog else None)


def ask_about(command, manifest, *objects):
    """Run `size` or `fit` for some manifest objects on a cluster."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "manifest.json")
        path.write_text(json.dumps(as_list(*manifest)))
        return getattr(ledger(*objects), command)(path)


def books(*objects, **options):
    """(gpus, allocated, free, unavailable, unknown)"""
    return figures(ledger(*objects, **options).report().totals)


def figures(row):
    return row.gpus, row.allocated, row.free, row.unavailable, row.unknown


def held(*objects, by="pod"):
    return {row.name: row.allocated for row in ledger(*objects).report(by=by).rows if row.allocated}


def codes(*objects, **options):
    return [finding.code for finding in ledger(*objects, **options).check().findings]


def resource(api_version, kind, name, namespace=None, metadata=None, **fields):
    where = {"namespace": namespace} if namespace else {}
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **where, **(metadata or {})}, **fields}


def owned_by(kind, name, uid=""):
    return {"ownerReferences": [{"kind": kind, "name": name, "uid": uid, "controller": True}]}


def texts(values):
    return {key: str(value) for key, value in (values or {}).items()}


def node(name="n1", units=None, labels=None, *, healthy=None, ready="True", annotations=None, **spec):
    capacity = texts({"cpu": 64, "memory": "512Gi", "pods": 110, **(units or {})})
    status = {
        "capacity": capacity,
        "allocatable": capacity | texts(healthy),
        "conditions": [{"type": "Ready", "status": ready}],
    }
    metadata = {"labels": {"kubernetes.io/hostname": name, **texts(labels)}, "annotations": annotations or {}}
    return resource("v1", "Node", name, metadata=metadata, spec=spec, status=status)


def nvidia_labels(product="NVIDIA-H100-80GB-HBM3", **labels):
    return {"nvidia.com/gpu.product": product} | {
        f"nvidia.com/gpu.{key.replace('_', '-')}": value for key, value in labels.items()
    }


def container(limits=None, name="main", **fields):
    return {"name": name, "image": "example.invalid/app", "resources": {"limits": texts(limits)}, **fields}


def pod_spec(limits=None, *, claims=(), templates=(), **spec):
    entries = [{"name": f"c{at}", "resourceClaimName": name} for at, name in enumerate(claims)]
    entries += [{"name": f"t{at}", "resourceClaimTemplateName": name} for at, name in enumerate(templates)]
    return {"containers": [container(limits)], **({"resourceClaims": entries} if entries else {}), **spec}


def pod(name, on="n1", limits=None, *, namespace="ml", phase=None, metadata=None, status=None, **spec):
    spec = pod_spec(limits, **spec) | ({"nodeName": on} if on else {})
    status = {"phase": phase or ("Running" if on else "Pending"), **(status or {})}
    return resource("v1", "Pod", name, namespace, metadata, spec=spec, status=status)


def generated(claim_name, entry="t0"):
    """The status of a pod whose template has been made into a claim."""
    return {"resourceClaimStatuses": [{"name": entry, "resourceClaimName": claim_name}]}


def attribute(value):
    return value if isinstance(value, dict) else {{bool: "bool", int: "int", str: "string"}[type(value)]: value}


def device(name, attributes=None, capacity=None, *, counters=None, shared=False, **fields):
    fields["attributes"] = {key: attribute(value) for key, value in (attributes or {}).items()}
    fields["capacity"] = {k: v if isinstance(v, dict) else {"value": str(v)} for k, v in (capacity or {}).items()}
    if counters:
        fields["consumesCounters"] = [{"counterSet": key, "counters": amounts(each)} for key, each in counters.items()]
    return {"name": name, **({"allowMultipleAllocations": True} if shared else {}), **fields}


def amounts(values):
    return {name: {"value": str(value)} for name, value in values.items()}


def gpu(index, model=H100, attributes=None, capacity=None, **fields):
    about = {"type": "gpu", "productName": model, "uuid": f"GPU-{index}", PCI: f"0000:{index + 16:02x}:00.0"}
    return device(f"gpu-{index}", about | (attributes or {}), capacity or {"memory": "80Gi"}, **fields)


def gpus(count, model=H100):
    return [gpu(index, model) for index in range(count)]


def mig(card, profile, start=0, model=A100, **fields):
    about = {"type": "mig", "profile": profile, "productName": model, "parentUUID": f"GPU-{card}"}
    return device(f"gpu-{card}-mig-{profile.replace('.', '')}-{start}", about, **fields)


def dynamic_mig(card=0):
    """The devices and the counter set of an A100 that offers itself whole and in every placement."""

    def drawing(compute, first, slices):
        memory = {f"memory-slice-{at}": 1 for at in range(first, first + slices)}
        return {f"gpu-{card}-set": {"multiprocessors": 14 * compute, **memory}}

    placements = {"1g.5gb": (1, range(7)), "2g.10gb": (2, (0, 2, 4)), "3g.20gb": (4, (0, 4)), "4g.20gb": (4, (0,))}
    devices = [gpu(card, A100, counters=drawing(7, 0, 8))] + [
        mig(card, profile, start, counters=drawing(int(profile[0]), start, slices))
        for profile, (slices, starts) in placements.items()
        for start in starts
    ]
    return devices, drawing(7, 0, 8)


def resource_slice(
    on="n1", devices=(), *, driver=NVIDIA, pool=None, name=None, counters=None, generation=1, of=1, **spec
):
    pool = pool or on
    spec |= {"driver": driver, "pool": {"name": pool, "generation": generation, "resourceSliceCount": of}}
    spec |= ({"nodeName": on} if on else {}) | ({"devices": list(devices)} if devices else {})
    if counters:
        spec["sharedCounters"] = [{"name": key, "counters": amounts(each)} for key, each in counters.items()]
    return resource(DRA, "ResourceSlice", name or f"{pool}-{driver}-{generation}", spec=spec)


def selectors(*expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]


def device_class(name, *expressions, **spec):
    return resource(DRA, "DeviceClass", name, spec={"selectors": selectors(*expressions), **spec})


def nvidia_class(name=NVIDIA, kind="gpu", **spec):
    return device_class(name, f"device.driver == '{NVIDIA}' && device.attributes['{NVIDIA}'].type == '{kind}'", **spec)


def ask(count=None, of=NVIDIA, where=None, **fields):
    fields |= {"count": count} if count else {}
    return {"deviceClassName": of, **({"selectors": selectors(where)} if where else {}), **fields}


def claim_spec(*asks, constraints=()):
    """A list among the asks is a request with alternatives."""
    requests = [
        {"name": f"r{at}", "firstAvailable": [{"name": f"a{n}", **one} for n, one in enumerate(each)]}
        if isinstance(each, list)
        else {"name": f"r{at}", "exactly": each}
        for at, each in enumerate(asks or [ask()])
    ]
    return {"devices": {"requests": requests, **({"constraints": list(constraints)} if constraints else {})}}


def template(name, *asks, namespace="ml", **options):
    return resource(DRA, "ResourceClaimTemplate", name, namespace, spec={"spec": claim_spec(*asks, **options)})


def unallocated(name, *asks, namespace="ml", metadata=None, **options):
    return resource(DRA, "ResourceClaim", name, namespace, metadata, spec=claim_spec(*asks, **options))


def only_node(name):
    return {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}]}


def claim(name, *devices, on="n1", driver=NVIDIA, pool=None, asks=(), **options):
    """An allocated claim. A device is a name, or the fields of a result."""
    results = [
        {"request": "r0", "driver": driver, "pool": pool or on, **({"device": d} if isinstance(d, str) else d)}
        for d in devices
    ]
    allocation = {"devices": {"results": results}, **({"nodeSelector": only_node(on)} if on else {})}
    return unallocated(name, *(asks or [ask(len(devices))]), **options) | {"status": {"allocation": allocation}}


def share(device_name, share_id="s", **taken):
    return {"device": device_name, "shareID": share_id, "consumedCapacity": texts(taken)}


def user(name, *devices, on="n1", **options):
    """A running pod, and the claim through which it holds some devices."""
    return pod(name, on, claims=[name]), claim(name, *devices, on=on, **options)


def taint(key="example.com/broken", effect="NoSchedule", **fields):
    return {"key": key, "effect": effect, **fields}


def pod_template(limits=None, *, labels=None, **spec):
    return {"metadata": {"labels": labels or {}}, "spec": pod_spec(limits, **spec)}


def deployment(replicas, limits=None, *, name="app", kind="Deployment", **spec):
    return resource("apps/v1", kind, name, "ml", spec={"replicas": replicas, "template": pod_template(limits, **spec)})


def job_spec(parallelism, limits=None, completions=None, **spec):
    return {"parallelism": parallelism, "completions": completions, "template": pod_template(limits, **spec)}


def job(*arguments, **spec):
    return resource("batch/v1", "Job", "train", "ml", spec=job_spec(*arguments, **spec))


def job_set(**jobs):
    replicated = [{"name": name, "replicas": n, "template": {"spec": spec}} for name, (n, spec) in jobs.items()]
    return resource("jobset.x-k8s.io/v1alpha2", "JobSet", "set", "ml", spec={"replicatedJobs": replicated})


def leader_worker_set(replicas, size, worker, leader=None):
    group = {"size": size, "workerTemplate": worker, "leaderTemplate": leader}
    spec = {"replicas": replicas, "leaderWorkerTemplate": group}
    return resource("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "lws", "ml", spec=spec)


def storage_class(name, provisioner="disk.example.com", **fields):
    fields = {"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"} | fields
    return resource("storage.k8s.io/v1", "StorageClass", name, **fields)


def volume(name, *, claim=None, of="", size=10, mode="ReadWriteOnce", reach=None, labels=None):
    spec = {"capacity": {"storage": f"{size}Gi"}, "accessModes": [mode], "storageClassName": of}
    spec |= {"csi": {"driver": "disk.example.com", "volumeHandle": name}}
    spec |= {"claimRef": {"namespace": "ml", "name": claim}} if claim else {}
    spec |= {"nodeAffinity": {"required": reach}} if reach else {}
    return resource("v1", "PersistentVolume", name, metadata={"labels": labels or {}}, spec=spec)


def volume_claim(name, *, volume="", of="", size=10, mode="ReadWriteOnce"):
    spec = {"accessModes": [mode], "resources": {"requests": {"storage": f"{size}Gi"}}, "storageClassName": of}
    return resource("v1", "PersistentVolumeClaim", name, "ml", spec=spec | {"volumeName": volume})


def budget(allowed, name="web", **spec):
    spec = {"selector": {"matchLabels": {"app": "web"}}} | spec
    status = {"disruptionsAllowed": allowed, "observedGeneration": 1}
    return resource("policy/v1", "PodDisruptionBudget", name, "ml", spec=spec, status=status)
