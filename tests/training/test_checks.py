"""What is refused, and what only earns a warning."""

import pytest

from tests.builders import (
    A100,
    GPU,
    H100,
    ask,
    gpu,
    gpus,
    node,
    resource_slice,
    taint,
    template,
    user,
)
from tests.training.builders import CLAIMS, container, mpi_runtime, patch, plan, replicated, runtime, train_job

PATCH = "spec.runtimePatches[0].trainingRuntimeSpec.template.spec.replicatedJobs[0]"
POD = f"{PATCH}.template.spec.template.spec"
JOBS = "spec.template.spec.replicatedJobs"
TWICE = [{"name": "a", "resourceClaimTemplateName": "two"}] * 2


def patched(**pod):
    return train_job(patches=[patch(**pod)])


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "job, field",
    [
        (train_job("1st"), "metadata.name"),
        (train_job("a" * 49), "metadata.name"),
        (train_job(spec={"runtimeRef": None}), "spec.runtimeRef"),
        (train_job(of="absent"), "spec.runtimeRef.name"),
        (train_job(spec={"runtimeRef": {"name": "torch", "kind": "Other"}}), "spec.runtimeRef"),
        (train_job(spec={"podTemplateOverrides": [{}]}), "spec.podTemplateOverrides"),
        (train_job(spec={"managedBy": "example.com/other"}), "spec.managedBy"),
        (train_job(spec={"activeDeadlineSeconds": 0}), "spec.activeDeadlineSeconds"),
        (train_job(spec={"suspend": "perhaps"}), "spec.suspend"),
        (train_job(spec={"trainer": nested(70)}), "spec"),
        (train_job(numNode=2), "spec.trainer.numNode"),
        (train_job("job", -1), "spec.trainer.numNodes"),
        (train_job("job", 10**9), "spec.trainer.numNodes"),
        (train_job(numProcPerNode="auto"), "spec.trainer.numProcPerNode"),
        (train_job(args=["a", None]), "spec.trainer.args[1]"),
        (train_job(env=[{"name": "PET_NNODES", "value": "1"}]), "spec.trainer.env[0].name"),
        (train_job(env=[{"name": "A"}, {"name": "A"}]), "spec.trainer.env[1].name"),
        (train_job(env=[{"name": "A", "value": 1}]), "spec.trainer.env[0].value"),
        (train_job(resourcesPerNode={"claims": [{"name": "a"}]}), "spec.trainer.resourcesPerNode.claims"),
        (train_job(resourcesPerNode={"limits": {"cpu": "lots"}}), "spec.trainer.resourcesPerNode.limits"),
        (train_job(resourcesPerNode={"requests": {GPU: 1}}), "spec.trainer.resourcesPerNode"),
        (train_job(resourcesPerNode={"limits": {GPU: "0.5"}}), "spec.trainer.resourcesPerNode"),
        (train_job(resourcesPerNode={"requests": {"cpu": 2}, "limits": {"cpu": 1}}), "spec.trainer.resourcesPerNode"),
        (train_job(claims={"a.b": "two"}), "spec.trainer.resourceClaimsPerNode[0].name"),
        (train_job(claims={"a": "ml/two"}), "spec.trainer.resourceClaimsPerNode[0].resourceClaimTemplateName"),
        (train_job(claims={f"c{at}": "two" for at in range(33)}), "spec.trainer.resourceClaimsPerNode"),
        (train_job(resourceClaimsPerNode=TWICE), "spec.trainer.resourceClaimsPerNode[1].name"),
        (
            train_job(resourceClaimsPerNode=[{"name": "a", "resourceClaimName": "b"}]),
            "spec.trainer.resourceClaimsPerNode[0].resourceClaimName",
        ),
        (train_job(spec={"initializer": {"model": {"storageUri": "hf://a"}}}), "spec.initializer.model"),
        (train_job(spec={"initializer": {"model": {"storageUri": "a"}}}), "spec.initializer.model.storageUri"),
        (train_job(patches=[patch(), patch()]), "spec.runtimePatches[1].manager"),
        (patched(job="absent"), f"{PATCH}.name"),
        (patched(priorityClassName="high"), f"{POD}.priorityClassName"),
        (patched(containers=[{"name": "absent"}]), f"{POD}.containers[0].name"),
        (patched(initContainers=[{"name": "node"}]), f"{POD}.initContainers[0].name"),
        (patched(containers=[{"name": "node", "image": "mine"}]), f"{POD}.containers[0].image"),
        (patched(containers=[{"name": "node", "env": [{"name": "A"}]}]), f"{POD}.containers[0].env"),
        (patched(containers=[{"name": "node", "resources": {"requests": {GPU: 1}}}]), f"{POD}.containers[0].resources"),
        (
            patched(containers=[{"name": "node", "resources": {"claims": [{"name": "a"}]}}]),
            f"{POD}.containers[0].resources.claims[0].name",
        ),
        (patched(resourceClaims=[{"name": "a"}]), f"{POD}.resourceClaims[0]"),
        (patched(tolerations=[{"key": []}]), "spec.runtimePatches"),
    ],
)
def test_a_bad_job_is_rejected_at_its_field_and_stops_no_other(job, field):
    result = plan(runtime(), job, train_job("sound"))
    assert [(each["name"], each["field"]) for each in result["rejected"]] == [(f"ml/{job['metadata']['name']}", field)]
    assert [each["metadata"]["name"] for each in result["objects"]] == ["sound"]


@pytest.mark.parametrize(
    "of, field",
    [
        (runtime(policy={"torch": {}, "jax": {}}), "spec.mlPolicy"),
        (runtime(policy={"tensorflow": {}}), "spec.mlPolicy.tensorflow"),
        (runtime(policy={"mpi": {"mpiImplementation": "Intel"}}), "spec.mlPolicy.mpi.mpiImplementation"),
        (runtime(replicated("launcher"), policy={"mpi": {}}), "spec.mlPolicy.mpi"),
        (runtime(gang={"coscheduling": {}, "volcano": {}}), "spec.podGroupPolicy"),
        (runtime(replicated(step=None)), JOBS),
        (runtime(replicated(), replicated("second")), f"{JOBS}[1].template.metadata.labels"),
        (runtime(replicated() | {"replicas": 2}), f"{JOBS}[0].replicas"),
        (runtime(replicated(job={"parallelism": "many"})), f"{JOBS}[0].template.spec.parallelism"),
        (runtime(replicated(job={"completionMode": "NonIndexed"})), f"{JOBS}[0].template.spec.completionMode"),
        (runtime(replicated(containers=[container("main")])), f"{JOBS}[0].template.spec.template.spec.containers"),
        (
            runtime(replicated(initContainers=[container("first", resources={"claims": [{"name": "gpu"}]})])),
            f"{JOBS}[0].template.spec.template.spec.initContainers[0].resources.claims[0].name",
        ),
        (
            runtime(policy={"torch": {"envInjection": {"targets": [{"jobName": "node", "containerNames": ["x"]}]}}}),
            "spec.mlPolicy.torch.envInjection.targets[0]",
        ),
    ],
)
def test_a_bad_runtime_is_rejected_alone_and_with_its_job(of, field):
    rejected = plan(of, train_job(claims={"gpu": "two"}))["rejected"]
    assert [(each["name"], each["field"]) for each in rejected] == [("ml/job", "spec.runtimeRef"), ("torch", field)]


def test_a_job_that_cannot_be_decoded_is_rejected_too():
    (rejection,) = plan(runtime(), train_job() | {"spec": "text"})["rejected"]
    assert (rejection["name"], "expected object" in rejection["message"]) == ("ml/job", True)


@pytest.mark.parametrize("gate", ["DynamicResourceAllocation", "TrainJobDynamicResourceAllocation"])
def test_the_gate_refuses_each_field_but_not_a_runtimes_claims_or_patched_limits(gate):
    uses = {"name": "node", "resources": {"claims": [{"name": "a"}]}}
    jobs = [
        train_job(claims={"b": "two"}, patches=[patch(resourceClaims=TWICE[:1], containers=[uses])]),
        train_job("limits", patches=[patch(containers=[{"name": "node", "resources": {"limits": {GPU: 1}}}])]),
    ]
    of = runtime(replicated(containers=[container(**uses)], resourceClaims=TWICE[:1]))
    result = plan(of, *jobs, words=[f"--feature-gates={gate}=false"])
    fields = ["spec.trainer.resourceClaimsPerNode", f"{POD}.resourceClaims", f"{POD}.containers[0].resources.claims"]
    assert [each["field"] for each in result["rejected"]] == fields
    assert [each["metadata"]["name"] for each in result["objects"]] == ["limits"]


@pytest.mark.parametrize(
    "words",
    [
        ["--feature-gates=Other=true"],
        ["--feature-gates=DynamicResourceAllocation"],
        ["--feature-gates=DynamicResourceAllocation=true,TrainJobDynamicResourceAllocation=false"],
        ["--webhook-listen=127.0.0.1:0"],
        ["--apply"],
    ],
)
def test_bad_usage(run, save, words):
    assert run("train", "-f", save([runtime()]), *words).exit_code == 2


def cluster(**devices):
    return [each for name, cards in devices.items() for each in (node(name), resource_slice(name, cards))]


def rooted(*roots):
    return [gpu(at, attributes={"resource.kubernetes.io/pcieRoot": root}) for at, root in enumerate(roots)]


PAIRED = template("t", ask(2), constraints=[{"matchAttribute": "resource.kubernetes.io/pcieRoot"}])
MODEL = template("t", ask(1, where=f"device.attributes['gpu.nvidia.com'].productName == '{H100}'"))
LARGE = template("t", ask(1, capacity={"requests": {"memory": "80Gi"}}))
GATED = train_job(claims={"gpu": "two"}, patches=[patch(schedulingGates=[{"name": "queue"}])])


@pytest.mark.parametrize(
    "objects, words",
    [
        ([train_job(claims={"gpu": "four"})], None),
        ([train_job(claims={"gpu": "absent"})], "ResourceClaimTemplate ml/absent was not found"),
        ([train_job(claims={"gpu": "t"}), template("t", ask(1, "gone"))], "DeviceClass gone was not found"),
        ([train_job(claims={"gpu": "four"}), *cluster(n1=gpus(2), n2=gpus(2))], "no node could take"),
        ([train_job(claims={"gpu": "four"}), *cluster(n1=gpus(4)), *user("busy", "gpu-0")], None),
        ([train_job("job", 3, {"gpu": "two"}), *cluster(n1=gpus(4))], "it needs 6 GPUs, and the whole cluster has 4"),
        ([train_job(resourcesPerNode={"limits": {GPU: 1}}), *cluster(n1=gpus(4))], "no node could take"),
        ([train_job(), node(taints=[taint()])], "no node could take"),
        ([GATED, *cluster(n1=gpus(2))], None),
        # In each of these the first node is refused, and the second differs from it in one way.
        ([train_job(claims={"gpu": "t"}), MODEL, *cluster(n1=gpus(1, A100), n2=gpus(1))], None),
        ([train_job(claims={"gpu": "t"}), PAIRED, *cluster(n1=rooted("a", "b"), n2=rooted("a", "a"))], None),
        ([train_job(claims={"gpu": "t"}), PAIRED, *cluster(n1=rooted("a", "b"), n2=rooted("a", "b"))], "no node"),
        ([train_job(claims={"gpu": "t"}), MODEL, *cluster(n1=[gpu(0, taints=[taint()])], n2=gpus(1))], None),
        ([train_job(claims={"gpu": "t"}), LARGE, *cluster(n1=[gpu(0, capacity={"memory": "40Gi"})], n2=gpus(1))], None),
        # Nothing that was written goes unused without a word.
        ([train_job(numProcPerNode=2), runtime(policy={"jax": {}})], "numProcPerNode has no effect"),
        ([train_job(), runtime(replicated(job={"parallelism": 4}))], "replaces the parallelism"),
        ([train_job(), runtime(replicated(containers=[container(env=[{"name": "PET_NNODES"}])]))], "PET_NNODES"),
        ([train_job(image="mine"), mpi_runtime()], "MPI workers keep the runtime's image"),
        ([train_job(), mpi_runtime(runLauncherAsNode=True)], "launcher and one worker"),
        ([train_job(claims={"gpu": "t"}), template("t", ask(allocationMode="All")), mpi_runtime()], "is a guess"),
    ],
)
def test_warnings_never_reject(objects, words):
    result = plan(*CLAIMS, runtime(), *objects)
    assert (result["rejected"], result["objects"][0]["kind"]) == ([], "JobSet")
    assert [words in each for each in result["warnings"]] == ([True] if words else []), result["warnings"]
