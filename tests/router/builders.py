"""Pools, their pods, configs and pages as plain data; and the router as a process."""

import json
import re
from contextlib import contextmanager

from gpuledger.cluster.meta import Ref
from gpuledger.router.config import parse_config_text
from gpuledger.router.endpoints import PoolMember, PoolMembers
from gpuledger.router.state import Router
from tests.builders import pod, resource
from tests.control_plane.stand_in import series
from tests.serving import serving

LABELS = {"app": "llama"}


def pool(name="llama", ports=(8000,), labels=LABELS, namespace="ml"):
    spec = {"selector": {"matchLabels": labels}, "targetPorts": [{"number": port} for port in ports]}
    return resource("inference.networking.k8s.io/v1", "InferencePool", name, namespace, spec=spec)


def objective(name, priority, of="llama"):
    spec = {"priority": priority, "poolRef": {"name": of}}
    return resource("llm-d.ai/v1alpha2", "InferenceObjective", name, "ml", spec=spec)


def rewrite(name, *rules, of="llama", created=None):
    """A rule is the models that it matches, and its targets with their weights."""
    listed = [
        {
            "matches": [{"model": {"value": model}} for model in models],
            "targets": [{"modelRewrite": model, "weight": weight} for model, weight in targets.items()],
        }
        for models, targets in rules
    ]
    spec = {"poolRef": {"name": of}, "rules": listed}
    found = resource("llm-d.ai/v1alpha2", "InferenceModelRewrite", name, "ml", spec=spec)
    found["metadata"] |= {"creationTimestamp": created} if created else {}
    return found


def server_pod(name, ip="127.0.1.1", on="n1", limits=None, *, node_ip="127.0.2.1", ready=True, labels=None, **fields):
    status = {"podIP": ip, "hostIP": node_ip, "conditions": [{"type": "Ready", "status": str(ready)}]}
    metadata = {"labels": LABELS | (labels or {}), **fields.pop("metadata", {})}
    return pod(name, on, limits, metadata=metadata, status=status, **fields)


def plugin(kind, name=None, **parameters):
    return {"type": kind, **({"name": name} if name else {}), "parameters": parameters}


def config(*plugins, **sections):
    """With no profile, every plugin has weight 1. A DCGM source gets its extractor."""
    plugins = [plugin(each) if isinstance(each, str) else each for each in plugins]
    if sources := [each.get("name", each["type"]) for each in plugins if each["type"] == "dcgm-data-source"]:
        plugins.append(plugin("dcgm-extractor"))
        feeds = [{"pluginRef": name, "extractors": [{"pluginRef": "dcgm-extractor"}]} for name in sources]
        sections = {"dataLayer": {"sources": feeds}} | sections
    return json.dumps(
        {"apiVersion": "llm-d.ai/v1alpha1", "kind": "EndpointPickerConfig", "plugins": plugins, **sections}
    )


def queueing(*plugins, **section):
    """A config with flow control."""
    return config(*plugins, featureGates=["flowControl"], flowControl=section)


def profiles(**steps):
    """The section, from each profile's plugins by name."""
    listed = [{"name": name, "plugins": [{"pluginRef": each} for each in refs]} for name, refs in steps.items()]
    return {"schedulingProfiles": listed}


def router_of(text, *labels, **options):
    """A router in this process, with a pod for each set of labels."""
    router = Router(parse_config_text(text, ""), seed=1, **options)
    pods = [PoolMember(Ref("ml", f"p{n}"), f"127.0.1.{n + 1}", 8000, labels=each) for n, each in enumerate(labels)]
    router.follow(PoolMembers(pods))
    return router


def gpu_scorer(kind="linear_lower_is_better", **normalization):
    algorithm = {"type": kind, "normalization": normalization or {"fixedRange": {"min": 0, "max": 1}}}
    attribute = {"attributeKey": "GPUUtilization", "producer": "dcgm-extractor"}
    return plugin("endpoint-attribute-scorer", **attribute, algorithm=algorithm)


def gpu_filter(value=0.9, operator="LessThanOrEqual", **parameters):
    algorithm = {"type": "threshold", "threshold": {"operator": operator, "value": value}}
    parameters = {"attribute": "GPUUtilization", "producer": "dcgm-extractor", "algorithm": algorithm} | parameters
    return plugin("endpoint-attribute-filter", **parameters)


def of_pod(name, metric, value, **labels):
    """A line of a federated page."""
    return series(metric, {"namespace": "ml", "pod": name} | labels, value)


def vllm(name, waiting=0, running=0, kv=0, **labels):
    values = {"num_requests_waiting": waiting, "num_requests_running": running, "kv_cache_usage_perc": kv}
    return "".join(of_pod(name, f"vllm:{metric}", value, **labels) for metric, value in values.items())


def dcgm(name, percent, **labels):
    return of_pod(name, "DCGM_FI_DEV_GPU_UTIL", percent, **{"UUID": f"GPU-{name}", "Hostname": "n1"} | labels)


def ports_of(server):
    """Of a router that `serving` started: the ports of ext_proc and of health."""
    found = re.search(r"ext_proc on \S+:(\d+) .* health on \S+:(\d+)", server.log)
    assert found, server.log
    return int(found[1]), int(found[2])


def figure(server, name, **labels):
    """The sum of a router's series that have these labels."""
    samples = [each for family in server.metrics().values() for each in family]
    name = name if name.startswith("llm_d_") else f"gpuledger_router_{name}"
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@contextmanager
def routing(*words, servers=(), tls=False):
    """On free ports of loopback. The Server that it yields has `grpc_port` and `health_port` too."""
    ports = [f"--{name}-port=0" for name in ("grpc", "grpc-health", "metrics")]
    listed = [f"--endpoint={each.address}" for each in servers]
    flags = ["--host=127.0.0.1", f"--secure-serving={tls}", *ports, *listed]
    with serving(*flags, *words, command="route", listen=None) as server:
        server.grpc_port, server.health_port = ports_of(server)
        yield server
