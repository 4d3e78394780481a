"""Variants, their pods and their metrics."""

import json

from gpuledger.connect.files import read_bytes
from tests import builders as b

MODEL = "llama"
LWS = "leaderworkerset.sigs.k8s.io/"


def typed(*objects):
    contents = read_bytes(json.dumps(b.as_list(*objects)).encode(), "test")
    assert not contents.gaps, contents.gaps
    return contents.objects


def managed(model=MODEL, cost=10):
    return {"llm-d.ai/managed": "true", "llm-d.ai/model-id": model, "llm-d.ai/variant-cost": str(cost)}


def workload(
    name, replicas, *, kind="Deployment", namespace="ml", gpus=1, cpu=1, on=None, role=None, args=(), port=8000, **spec
):
    """`on` is a node. Give `gpus=0, templates=[NAME]` for DRA."""
    labels = {"app": name} | ({"llm-d.ai/role": role} if role else {})
    spec |= {"nodeSelector": {"kubernetes.io/hostname": on}} if on else {}
    template = b.pod_template({"cpu": cpu} | ({b.GPU: gpus} if gpus else {}), labels=labels, **spec)
    (container,) = template["spec"]["containers"]
    container |= {"args": list(args), "ports": [{"containerPort": port}]}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    return b.resource("apps/v1", kind, name, namespace, spec=spec)


def variant(name, replicas, *, model=MODEL, cost=10, least=0, most=10, labels=None, **options):
    """A workload that is a variant by its own annotations, so that gpuledger scales it."""
    made = workload(name, replicas, **options)
    bounds = {"gpuledger/min-replicas": str(least), "gpuledger/max-replicas": str(most)}
    made["metadata"] |= {"annotations": managed(model, cost) | bounds, "labels": labels or {}}
    return made


def _target(name, kind):
    return {
        "apiVersion": "leaderworkerset.x-k8s.io/v1" if kind == "LeaderWorkerSet" else "apps/v1",
        "kind": kind,
        "name": name,
    }


def hpa(name, annotations=None, *, target=None, kind="Deployment", least=1, most=10):
    metric = {"name": "wva_desired_replicas", "selector": {"matchLabels": {"variant_name": name}}}
    external = {"metric": metric, "target": {"type": "AverageValue", "averageValue": "1"}}
    spec = {"scaleTargetRef": _target(target or name, kind), "minReplicas": least, "maxReplicas": most}
    spec["metrics"] = [{"type": "External", "external": external}]
    return b.resource(
        "autoscaling/v2", "HorizontalPodAutoscaler", name, "ml", {"annotations": annotations or {}}, spec=spec
    )


def scaled_object(name, annotations=None, **spec):
    trigger = {"type": "prometheus", "metadata": {"query": "wva_desired_replicas", "ignoreNullValues": "false"}}
    spec = {"scaleTargetRef": {"name": name}, "triggers": [trigger]} | spec
    return b.resource("keda.sh/v1alpha1", "ScaledObject", name, "ml", {"annotations": annotations or {}}, spec=spec)


def variant_autoscaling(name, *, target=None, kind="Deployment", **spec):
    spec = {"scaleTargetRef": _target(target or name, kind), "modelID": MODEL} | spec
    return b.resource("llmd.ai/v1alpha1", "VariantAutoscaling", name, "ml", spec=spec)


def replica(of, name, on="n1", gpus=1, *, ready=True, kind="Deployment", labels=None, **options):
    owner = b.owned_by("ReplicaSet", f"{of}-abc") if kind == "Deployment" else b.owned_by(kind, of)
    status = {"conditions": [{"type": "Ready", "status": str(bool(ready and on))}]} | options.pop("status", {})
    metadata = owner | {"labels": {"app": of} | (labels or {})}
    return b.pod(name, on, {b.GPU: gpus} if gpus else None, metadata=metadata, status=status, **options)


def serving(name, replicas, *, node="n1", **options):
    """A variant, and its ready pods NAME-0, NAME-1 and so on."""
    shared = {key: options[key] for key in ("gpus", "kind", "namespace") if key in options}
    pods = [replica(name, f"{name}-{at}", options.get("on", node), **shared) for at in range(replicas)]
    return [variant(name, replicas, **options), *pods]


def config_map(name, namespace="workload-variant-autoscaler-system", **entries):
    data = {key: value if isinstance(value, str) else json.dumps(value) for key, value in entries.items()}
    return b.resource("v1", "ConfigMap", name, namespace, data=data)


def saturation_config(**entries):
    return config_map("wva-saturation-scaling-config", **entries)
