"""TrainJobs and runtimes as plain data, and a way to plan them."""

import json
import tempfile
from pathlib import Path

import yaml
from click.testing import CliRunner

from gpuledger.cli import gpuledger
from tests.builders import as_list, ask, device_class, nvidia_class, resource, template

API_VERSION = "trainer.kubeflow.org/v1alpha1"
STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
NOW = "2026-03-02T12:00:00Z"
CRDS = [
    yaml.safe_load(path.read_text())
    for path in sorted((Path(__file__).parents[2] / "chart/files/crds").glob("*.trainer.kubeflow.org.yaml"))
]
# Device classes, and templates named for what they ask for.
CLAIMS = (
    nvidia_class(),
    device_class("nic", "device.driver == 'dra.net'"),
    template("four", ask(4)),
    template("two", ask(2)),
    template("nic", ask(1, "nic")),
    template("nic-and-four", ask(1, "nic"), ask(4)),
)


def container(name="node", **fields):
    return {"name": name, "image": f"example.com/{name}", **fields}


def replicated(name="node", step="trainer", *, containers=None, after=None, job=None, **pod):
    """`after` maps the jobs that it depends on to what they must reach."""
    spec = {"template": {"spec": {"containers": containers or [container()], **pod}}, **(job or {})}
    depends = {"dependsOn": [{"name": each, "status": status} for each, status in after.items()]} if after else {}
    return {
        "name": name,
        **depends,
        "template": {**({"metadata": {"labels": {STEP: step}}} if step else {}), "spec": spec},
    }


def runtime(*jobs, name="torch", policy=None, gang=None, namespace=None, metadata=None, **job_set):
    """By default, a cluster-wide Torch runtime with one job."""
    spec = {
        "template": {"metadata": metadata or {}, "spec": {"replicatedJobs": list(jobs or [replicated()]), **job_set}}
    }
    spec |= {"mlPolicy": {"numNodes": 1, **(policy or {"torch": {}})}} | ({"podGroupPolicy": gang} if gang else {})
    labels = {"labels": {"trainer.kubeflow.org/framework": next(iter(policy or ["torch"]))}}
    kind = "TrainingRuntime" if namespace else "ClusterTrainingRuntime"
    return resource(API_VERSION, kind, name, namespace, labels, spec=spec)


def mpi_runtime(name="torch", gang=None, **mpi):
    jobs = replicated("node", None), replicated("launcher", after={"node": "Ready"})
    success = {"operator": "All", "targetReplicatedJobs": ["launcher"]}
    return runtime(*jobs, name=name, policy={"mpi": mpi}, gang=gang, successPolicy=success)


def train_job(name="job", nodes=None, claims=None, *, of="torch", spec=None, patches=(), namespace="ml", **trainer):
    """`claims` maps the names of its claims to templates. Other keywords are the trainer's, but for `metadata`."""
    metadata = trainer.pop("metadata", None)
    trainer |= {} if nodes is None else {"numNodes": nodes}
    if claims:
        trainer["resourceClaimsPerNode"] = [{"name": k, "resourceClaimTemplateName": v} for k, v in claims.items()]
    whole = {"runtimeRef": {"name": of}} | ({"trainer": trainer} if trainer else {})
    whole |= {"runtimePatches": list(patches)} if patches else {}
    return resource(API_VERSION, "TrainJob", name, namespace, metadata, spec=whole | (spec or {}))


def patch(job="node", manager="example.com/a", *, metadata=None, pod_metadata=None, **pod):
    pod = {"spec": pod} | ({"metadata": pod_metadata} if pod_metadata else {})
    jobs = [{"name": job, "template": {"spec": {"template": pod}}}]
    body = {"spec": {"replicatedJobs": jobs}} | ({"metadata": metadata} if metadata else {})
    return {"manager": manager, "trainingRuntimeSpec": {"template": body}}


def plan(*objects, words=(), now=NOW):
    """The JSON of `train -f`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cluster.json")
        path.write_text(json.dumps(as_list(*objects)))
        command = ["train", "-f", str(path), "--now", now, "-o", "json", *words]
        result = CliRunner().invoke(gpuledger, command, catch_exceptions=False)
    data = json.loads(result.stdout)
    assert result.exit_code == bool(data["rejected"])
    return data


def rendered(*objects, kind="JobSet"):
    result = plan(*objects)
    assert result["rejected"] == []
    (found,) = [each for each in result["objects"] if each["kind"] == kind]
    return found


def job_in(job_set, name="node"):
    return next(each for each in job_set["spec"]["replicatedJobs"] if each["name"] == name)["template"]["spec"]


def pod_in(job_set, job="node"):
    return job_in(job_set, job)["template"]["spec"]


def container_in(job_set, job="node", name="node"):
    pod = pod_in(job_set, job)
    return next(each for each in pod["containers"] + pod.get("initContainers", []) if each["name"] == name)


def env_in(job_set, job="node", name="node"):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container_in(job_set, job, name)["env"]}
