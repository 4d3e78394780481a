"""Quotas and queues as plain data: Kubernetes' own, Kueue's and Volcano's."""

from tests import builders as b

KUEUE = "kueue.x-k8s.io/v1beta2"
QUEUE_NAME = "kueue.x-k8s.io/queue-name"


def quota(hard, used=None, name="team", **spec):
    status = {"hard": b.texts(hard), "used": b.texts(used)} if used else {}
    return b.resource("v1", "ResourceQuota", name, "ml", spec={"hard": b.texts(hard), **spec}, status=status)


def limit_range(of="Container", name="limits", **bounds):
    limits = [{"type": of, **{key: b.texts(each) for key, each in bounds.items()}}]
    return b.resource("v1", "LimitRange", name, "ml", spec={"limits": limits})


def runtime_class(name="sandbox", overhead=None, **scheduling):
    fields = {"overhead": {"podFixed": b.texts(overhead)}} if overhead else {}
    return b.resource("node.k8s.io/v1", "RuntimeClass", name, handler=name, scheduling=scheduling, **fields)


def flavor(name="any", **spec):
    return b.resource(KUEUE, "ResourceFlavor", name, spec=spec)


def kueue_queue(name="main", limits=None, *, spec=None, **quotas):
    """A ClusterQueue with GPUs by flavor, and a LocalQueue of the same name."""
    flavors = [
        {"name": key, "resources": [{"name": b.GPU, "nominalQuota": str(count), **b.texts(limits)}]}
        for key, count in quotas.items()
    ]
    spec = {"namespaceSelector": {}, "resourceGroups": [{"coveredResources": [b.GPU], "flavors": flavors}]} | (
        spec or {}
    )
    local = b.resource(KUEUE, "LocalQueue", name, "ml", spec={"clusterQueue": name})
    return b.resource(KUEUE, "ClusterQueue", name, spec=spec), local


def kueue_job(name, pods, gpus=1, queue="main", *, notes=None, suspend=True, **spec):
    made = b.job_spec(pods, {b.GPU: gpus}, pods, **spec) | {"suspend": suspend}
    made["template"]["metadata"]["annotations"] = notes or {}
    return b.resource("batch/v1", "Job", name, "ml", {"labels": {QUEUE_NAME: queue} if queue else {}}, spec=made)


def kueue_workload(name, pods, gpus=1, queue="main", *, admitted=None, status=None, **spec):
    """That of the Job `name`. `admitted` names the flavor that it got."""
    sets = [{"name": "main", "count": pods, "template": b.pod_template({b.GPU: gpus})}]
    given = {"name": "main", "count": pods, "flavors": {b.GPU: admitted}, "resourceUsage": {b.GPU: str(pods * gpus)}}
    conditions = [{"type": each, "status": "True"} for each in ("QuotaReserved", "Admitted")]
    has = {"admission": {"clusterQueue": queue, "podSetAssignments": [given]}, "conditions": conditions}
    spec |= {"queueName": queue, "podSets": sets}
    status = (has if admitted else {}) | (status or {})
    return b.resource(KUEUE, "Workload", f"job-{name}", "ml", b.owned_by("Job", name), spec=spec, status=status)


def running_under_kueue(name, gpus, on="n1", queue="main", admitted="any", **spec):
    pod = b.pod(f"{name}-0", on, {b.GPU: gpus}, metadata=b.owned_by("Job", name))
    job = kueue_job(name, 1, gpus, queue, suspend=False)
    return job, kueue_workload(name, 1, gpus, queue, admitted=admitted, **spec), pod


def volcano_queue(name="default", state="Open", **capability):
    spec = {"capability": {b.GPU: str(capability["gpus"])}} if capability else {}
    return b.resource("scheduling.volcano.sh/v1beta1", "Queue", name, spec=spec, status={"state": state})


def volcano_job(pods, gpus=1, **spec):
    tasks = [{"name": "worker", "replicas": pods, "template": b.pod_template({b.GPU: gpus})}]
    return b.resource("batch.volcano.sh/v1alpha1", "Job", "mpi", "ml", spec={"tasks": tasks, **spec})
