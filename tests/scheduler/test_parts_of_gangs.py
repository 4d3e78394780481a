"""Parts of a workload with a topology or a minimum of their own, as in KAI Scheduler."""

import pytest

from tests import builders as b
from tests.scheduler.builders import gpu_node, plan, pod
from tests.scheduler.test_gangs import of_lws, of_set, racks

SIZE, IN_A_RACK = "kai.scheduler/segment-size", {"kai.scheduler/segment-topology-required-placement": "rack"}
MINIMUM, REQUIRED = "kai.scheduler/batch-min-member", "kai.scheduler/topology-required-placement"


def test_what_the_head_requires_does_not_bind_the_workers():
    template = {"template": b.pod_template({b.GPU: 1})}
    spec = {"headGroupSpec": template, "workerGroupSpecs": [template | {"groupName": "workers", "replicas": 1}]}
    members = [
        pod(
            name,
            1,
            labels={"ray.io/group": group},
            notes={"kai.scheduler/topology-required-placement": level},
            metadata=b.owned_by("RayCluster", "ray"),
        )
        for name, group, level in (("head", "headgroup", "rack"), ("worker", "workers", "zone"))
    ]
    nodes = gpu_node("racked", 1, labels={"rack": "1"}), gpu_node("zoned", 1, labels={"zone": "1"})
    result = plan(*nodes, b.resource("ray.io/v1", "RayCluster", "ray", "ml", spec=spec), *members)
    assert result.bound == {"head": "racked", "worker": "zoned"}


def racks_of(result, *names):
    return "".join(result.bound[name][0] if name in result.bound else "-" for name in names)


def torch_job(workers, size, notes=None, **spec):
    template = b.pod_template({b.GPU: 1}) | {"metadata": {"annotations": IN_A_RACK | {SIZE: size}}}
    spec["pytorchReplicaSpecs"] = {
        "Master": {"template": b.pod_template()},
        "Worker": {"replicas": workers, "template": template},
    }
    owner = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "name": "job", "controller": True}
    members = [
        pod(
            f"{role}-{at}",
            int(role == "worker"),
            labels={"training.kubeflow.org/replica-type": role, "training.kubeflow.org/replica-index": str(at)},
            metadata={"ownerReferences": [owner]},
        )
        for role, count in (("master", 1), ("worker", workers))
        for at in range(count)
    ]
    return b.resource("kubeflow.org/v1", "PyTorchJob", "job", "ml", {"annotations": notes or {}}, spec=spec), *members


@pytest.mark.parametrize(
    ("sizes", "job", "expected"),
    [
        ({"a": 1, "b": 2, "c": 3}, torch_job(4, "2"), "bbcc"),
        ({"a": 1, "b": 1, "c": 3}, torch_job(4, "2"), "----"),
        ({"a": 1, "b": 3}, torch_job(4, "3"), "bbba"),
        ({"a": 2, "b": 2}, torch_job(4, "2", {REQUIRED: "rack"}), "----"),
        ({"a": 2, "B": 2, "b": 2}, torch_job(4, "2", {REQUIRED: "zone"}), "BBbb"),
        ({"a": 2}, torch_job(4, "2", elasticPolicy={"minReplicas": 2}), "aa--"),
        ({"a": 1, "b": 1}, torch_job(4, "2", elasticPolicy={"minReplicas": 2}), "----"),
    ],
)
def test_each_segment_of_workers_keeps_to_one_rack(sizes, job, expected):
    assert racks_of(plan(*racks(**sizes), *job), *(f"worker-{at}" for at in range(4))) == expected


@pytest.mark.parametrize("size", ["", "0", "four"])
def test_segments_need_a_size(size):
    result = plan(*racks(a=4), *torch_job(4, size))
    assert not result.bound and SIZE in result.waiting["master-0"]


def test_fit_does_not_promise_what_segments_may_forbid(run, save):
    job, cluster = torch_job(2, "2")[0], save(racks(a=1, b=1))
    for each in job["spec"]["pytorchReplicaSpecs"].values():
        each["template"]["spec"]["schedulerName"] = "gpuledger"
    assert "has segments" in " ".join(run("fit", save([job], "job.json"), "-f", cluster).stdout.split())


def segmented(size, kind="LeaderWorker"):
    found = b.leader_worker_set(1, size, b.pod_template() | {"metadata": {"annotations": IN_A_RACK}})
    found["spec"]["leaderWorkerTemplate"]["subGroupPolicy"] = {"subGroupSize": 2, "subGroupPolicyType": kind}
    return found


@pytest.mark.parametrize(
    ("kind", "sizes", "expected"),
    [
        ("LeaderWorker", {"a": 2, "b": 3}, "bbbaa"),
        ("LeaderWorker", {"a": 2, "b": 2, "c": 1}, "-----"),
        ("LeaderWorker", {"a": 1, "b": 2, "c": 2}, "bbcc"),
        ("LeaderExcluded", {"a": 2, "b": 2, "c": 1}, "caabb"),
    ],
)
def test_a_leader_is_in_the_first_segment_unless_excluded(kind, sizes, expected):
    members = [of_lws(0, at) for at in range(len(expected))]
    result = plan(*racks(**sizes), segmented(len(expected), kind), *members)
    assert racks_of(result, *(f"lws-0-{at}" for at in range(len(expected)))) == expected


def test_the_first_segment_joins_a_leader_that_went_first():
    found, leader = segmented(3), of_lws(0, 0, on="b0")
    found["spec"]["startupPolicy"], leader["metadata"]["name"] = "LeaderReady", "lws-0"
    result = plan(*racks(a=2, b=5), found, leader, of_lws(0, 1), of_lws(0, 2))
    assert racks_of(result, "lws-0-1", "lws-0-2") == "bb"


def two_jobs_of_two(notes):
    found, members = b.job_set(w=(2, b.job_spec(2))), of_set("w", 4)
    found["spec"]["replicatedJobs"][0]["template"]["metadata"] = {"annotations": notes}
    for at, each in enumerate(members):
        each["metadata"]["labels"]["jobset.sigs.k8s.io/job-index"] = str(at // 2)
    return found, *members


@pytest.mark.parametrize(
    ("sizes", "notes", "expected"),
    [
        ({"a": 1, "b": 2, "c": 3}, {REQUIRED: "rack"}, "bbcc"),
        ({"a": 1, "b": 3}, {REQUIRED: "rack"}, "----"),
        ({"a": 2}, {MINIMUM: "1"}, "a-a-"),
        ({"a": 1}, {MINIMUM: "1"}, "----"),
    ],
)
def test_a_job_sets_template_gives_each_job_a_topology_and_a_minimum(sizes, notes, expected):
    assert racks_of(plan(*racks(**sizes), *two_jobs_of_two(notes)), *(f"w-{at}" for at in range(4))) == expected


@pytest.mark.parametrize(("cards", "bound"), [(1, 0), (3, 2), (4, 4)])
def test_a_job_sets_own_minimum_counts_replicated_jobs(cards, bound):
    found = b.job_set(a=(1, b.job_spec(2)), b=(1, b.job_spec(2)))
    found["metadata"]["annotations"] = {MINIMUM: "1"}
    assert len(plan(gpu_node("n1", cards), found, *of_set("a", 2), *of_set("b", 2)).bound) == bound
