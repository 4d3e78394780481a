"""Which pods form a gang, and that a gang is placed whole or not at all."""

import pytest

from gpuledger.workloads.gangs import gangs_by_pod
from tests import builders as b
from tests.scheduler.builders import NOW, Planned, books_of, dra_node, gang, gpu_node, plan, pod, pod_group, pods, queue

SET = {"jobset.sigs.k8s.io/jobset-name": "set"}
LWS = "leaderworkerset.sigs.k8s.io/"


def of_set(job, count, gpus=1, on=None, labels=None, **options):
    return pods(
        job, count, gpus, on, labels=SET | {"jobset.sigs.k8s.io/replicatedjob-name": job} | (labels or {}), **options
    )


def of_lws(group, index, **options):
    labels = {f"{LWS}name": "lws", f"{LWS}group-index": str(group), f"{LWS}worker-index": str(index)}
    return pod(f"lws-{group}-{index}", 1, labels=labels, **options)


def other_group(api_version, **spec):
    return b.resource(api_version, "PodGroup", "g", "ml", spec=spec)


def job_of(minimum):
    job = b.job(3)
    job["metadata"]["annotations"] = {"kai.scheduler/batch-min-member": minimum}
    return [job, *pods("p", 3, 1, metadata=b.owned_by("Job", "train"))]


GANGS_OF_THREE = {
    "KAI": gang("g", 3, 1),
    "scheduler-plugins": [
        other_group("scheduling.x-k8s.io/v1alpha1", minMember=3),
        *pods("p", 3, 1, labels={"scheduling.x-k8s.io/pod-group": "g"}),
    ],
    "Volcano": [
        other_group("scheduling.volcano.sh/v1beta1", minMember=3, queue="default"),
        *pods("p", 3, 1, notes={"scheduling.k8s.io/group-name": "g"}),
    ],
    "Kubernetes": [
        other_group("scheduling.k8s.io/v1beta1", schedulingPolicy={"gang": {"minCount": 3}}),
        *pods("p", 3, 1, schedulingGroup={"podGroupName": "g"}),
    ],
    "Job": job_of("3"),
    "JobSet": [b.job_set(a=(1, b.job_spec(1)), b=(2, b.job_spec(4, completions=1))), *of_set("a", 1), *of_set("b", 2)],
    "LeaderWorkerSet": [b.leader_worker_set(1, 3, b.pod_template()), *(of_lws(0, index) for index in range(3))],
}


@pytest.mark.parametrize("objects", GANGS_OF_THREE.values(), ids=GANGS_OF_THREE)
def test_a_gang_is_placed_whole_or_not_at_all(objects):
    tight = plan(gpu_node("n1", 2), *objects, pod("small", 1))
    assert list(tight.bound) == ["small"]
    assert all("needs 3 pods together, and there is room for" in reason for reason in tight.waiting.values())
    assert len(plan(gpu_node("n1", 2), gpu_node("n2", 1), *objects).bound) == 3
    early = plan(gpu_node("n1", 8), *objects[:-1])
    assert (early.bound, set(early.codes.values())) == ({}, {"GangIncomplete"})
    found = gangs_by_pod(books_of(*objects, pod("lone")).snapshot)
    assert [each.minimum for each in found.values()] == [3, 3, 3]


def test_a_plain_jobs_pods_start_one_by_one():
    objects = b.job(3), *pods("p", 3, 1, metadata=b.owned_by("Job", "train"))
    assert len(plan(gpu_node("n1", 2), *objects).bound) == 2
    assert gangs_by_pod(books_of(*objects).snapshot) == {}


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        (pods("p", 1, group="g"), "Its PodGroup ml/g was not found"),
        (of_set("a", 1), "Its JobSet ml/set was not found"),
        (job_of("many"), "must be a whole number"),
        ([pod("p", notes={"gpu-fraction": "1.5"})], "gpu-fraction"),
        ([pod_group("g", subGroups=[{"name": "a"}, {"name": "a"}]), pod("p", group="g")], "need names, and different"),
        ([*gang("g", 1, minimum=2), pod("gated", group="g", schedulingGates=[{"name": "wait"}])], "gate wait"),
    ],
)
def test_a_pod_that_cannot_be_tried_says_why(objects, words):
    result = plan(gpu_node("n1", 8), *objects)
    assert not result.bound
    assert result.waiting
    assert all(words in reason for reason in result.waiting.values())


def test_pods_above_the_minimum_come_after_other_jobs_minimum():
    result = plan(gpu_node("n1", 5), *gang("a", 4, 1, minimum=2), *gang("b", 2, 1))
    assert sorted(result.bound) == ["a-0", "a-1", "a-2", "b-0", "b-1"]


@pytest.mark.parametrize("labels", [{}, {"scheduling.x-k8s.io/pod-group": "g"}])
def test_a_job_that_depends_on_another_is_not_waited_for(labels):
    job_set = b.job_set(node=(1, b.job_spec(2)), launcher=(1, b.job_spec(1)))
    job_set["spec"]["replicatedJobs"][1]["dependsOn"] = [{"name": "node", "status": "Ready"}]
    cluster = gpu_node("n1", 3), job_set, other_group("scheduling.x-k8s.io/v1alpha1", minMember=3)
    assert len(plan(*cluster, *of_set("node", 2, labels=labels)).bound) == 2
    running = of_set("node", 2, on="n1", labels=labels)
    assert plan(*cluster, *running, *of_set("launcher", 1, labels=labels)).bound == {"launcher-0": "n1"}
    assert plan(*cluster, *running, staleness_grace_seconds=0).evicted == []


def test_each_group_of_a_leader_worker_set_is_a_gang_and_a_leader_may_go_first():
    found = b.leader_worker_set(2, 2, b.pod_template())
    members = [of_lws(group, index) for group in range(2) for index in range(2)]
    assert sorted(plan(gpu_node("n1", 3), found, *members).bound) == ["lws-0-0", "lws-0-1"]
    found["spec"]["startupPolicy"] = "LeaderReady"
    assert list(plan(gpu_node("n1", 3), found, of_lws(0, 0)).bound) == ["lws-0-0"]


def test_subgroups_start_whole():
    parts = [{"name": name, "minMember": 2} for name in "abc"]
    members = [each for n in "abc" for each in pods(n, 2, 1, group="g", labels={"kai.scheduler/subgroup-name": n})]
    objects = pod_group("g", minSubGroup=2, subGroups=parts), *members, pod("stray", group="g")
    assert [len(plan(gpu_node("n1", cards), *objects).bound) for cards in (3, 4, 5, 6)] == [0, 4, 4, 6]
    assert "in no subgroup" in plan(gpu_node("n1", 6), *objects).waiting["stray"]


def test_a_pod_that_succeeded_counts_only_for_its_own_run():
    group, done = pod_group("g", 3), pod("done", 1, "n1", group="g", phase="Succeeded")
    again = plan(gpu_node("n1", 4), group, done, pod("on", 1, "n1", group="g"), pod("new", 1, group="g"))
    assert list(again.bound) == ["new"]
    assert plan(gpu_node("n1", 4), group, done, *pods("next", 2, 1, group="g")).bound == {}


def test_a_shared_claim_goes_where_the_whole_gang_fits():
    nodes = b.node("a", {"cpu": 1}), b.resource_slice("a", b.gpus(1)), *dra_node("b", 4)
    result = plan(b.nvidia_class(), *nodes, b.unallocated("c"), *gang("g", 3, claims=["c"], limits={"cpu": 1}))
    assert set(result.bound.values()) == {"b"}
    assert list(result.devices.values()) == [["gpu-0"]] * 3


def test_a_member_with_few_choices_is_not_crowded_out_by_its_own_gang():
    picky = pod("picky", 1, group="g", nodeSelector={"kubernetes.io/hostname": "n1"})
    result = plan(gpu_node("n1", 2), gpu_node("n2", 3), pod_group("g", 2), pod("wide", 2, group="g"), picky)
    assert result.bound == {"wide": "n2", "picky": "n1"}


def racks(**sizes):
    return [
        gpu_node(f"{rack}{n}", 1, labels={"rack": rack, "zone": rack.lower()})
        for rack, k in sizes.items()
        for n in range(k)
    ]


def in_racks(result):
    return "".join(sorted(node[0] for node in result.bound.values()))


def test_required_topology_takes_the_tightest_domain_and_never_spans_two():
    cluster, spec = [*racks(a=4, b=3, c=2), gpu_node("x", 8)], {"topologyConstraint": {"requiredTopologyLevel": "rack"}}
    assert in_racks(plan(*cluster, *gang("g", 3, 1, spec=spec))) == "bbb"
    assert in_racks(plan(*cluster, *gang("g", 5, 1, minimum=2, spec=spec))) == "aaaa"
    assert (
        "5 pods together under one value of rack, and there is room for 4"
        in plan(*cluster, *gang("g", 5, 1, spec=spec)).waiting["g-0"]
    )
    assert "has the label rack" in plan(gpu_node("x", 8), *gang("g", 2, 1, spec=spec)).waiting["g-0"]


def test_preferred_topology_widens_level_by_level():
    levels = [{"nodeLabel": "zone"}, {"nodeLabel": "rack", "alias": "cabinet"}]
    cluster = [
        *racks(a=3, b=2, B=2, c=1),
        b.resource("kai.scheduler/v1alpha1", "Topology", "t", spec={"levels": levels}),
    ]
    notes = {"kai.scheduler/topology": "t", "kai.scheduler/topology-preferred-placement": "cabinet"}
    found = [in_racks(plan(*cluster, *gang("g", size, 1, notes=notes))) for size in (3, 4, 5)]
    assert found[:2] == ["aaa", "BBbb"]
    assert len(set(found[2])) == 2


def test_a_half_bound_gang_is_finished_before_more_urgent_work():
    objects = pod_group("g", 2), pod("g-0", 1, "n1", group="g"), pod("g-1", 1, group="g")
    result = plan(gpu_node("n1", 2), *objects, pod("urgent", 1, priority=90))
    assert (list(result.bound), result.evicted) == (["g-1"], [])


def test_a_gang_that_cannot_be_finished_is_evicted_only_after_its_grace():
    books = books_of(gpu_node("n1", 1), pod_group("g", 2), pod("g-0", 1, "n1", group="g"), pod("g-1", 1, group="g"))
    memory = Planned(books).memory
    assert [Planned(books, memory, NOW + seconds).evicted for seconds in (59, 60)] == [[], ["g-0"]]


def test_a_reservation_that_leads_nowhere_is_released():
    claim = b.claim("c", "gpu-0")
    claim["status"]["reservedFor"] = [{"resource": "pods", "name": "g-0"}]
    cluster = b.nvidia_class(), *dra_node("n1", 1), claim, pod_group("g", 2), pod("g-0", group="g", claims=["c"])
    assert [each.metadata.name for each in plan(*cluster).decision.releases] == ["g-0"]
    assert plan(*cluster, pod("g-1", group="g")).decision.releases == []


@pytest.mark.parametrize("limit", [None, 4])
def test_a_large_gang_gets_the_gaps_once_it_has_waited(limit):
    """Either the cluster or its queue's limit has room for four."""
    cluster = [gpu_node("n1", 2), gpu_node("n2", 6 if limit else 2), queue("default-queue", 4, limit or -1)]
    old = {"metadata": {"creationTimestamp": "2026-09-01T11:00:00Z"}}
    new = {"metadata": {"creationTimestamp": "2026-09-01T11:30:00Z"}}
    books = books_of(
        *cluster, pod("running", 1, "n1"), *gang("g", 2, 2, **old), pod("small", 1, **new), pod("cpu", **new)
    )
    first = Planned(books)
    assert sorted(first.bound) == ["cpu", "small"]
    later = Planned(books, first.memory, NOW + 600)
    assert (list(later.bound), later.evicted, later.nominated) == (["cpu"], [], {})


def test_nothing_is_kept_for_a_gang_that_waits_for_a_service():
    service = pod("web", 1, "n1", metadata=b.owned_by("StatefulSet", "web"))
    books = books_of(gpu_node("n1", 4), service, *gang("g", 2, 2), pod("small", 1))
    assert list(Planned(books, Planned(books).memory, NOW + 9999).bound) == ["small"]
