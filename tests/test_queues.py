"""Kueue's and Volcano's queues in `fit`, and the backlog in `report` and `why`."""

import json

import pytest

from gpuledger import InputError
from tests import builders as b
from tests import queues as q
from tests import test_kinds as k
from tests.builders import GPU, node
from tests.queues import flavor, kueue_job, kueue_queue, kueue_workload, running_under_kueue
from tests.scheduler import builders as kai
from tests.test_admission import GPUS, running

NODES = [node(f"n{at}", {GPU: 8}, {"pool": "ab"[at // 3], "rack": at // 2}) for at in range(1, 5)]
COHORT = {"cohortName": "all"}


def fit(job, *cluster):
    return b.ask_about("fit", [job], *NODES, flavor(), *cluster)


def queued(name, pods, gpus=1, **options):
    return kueue_job(name, pods, gpus, options.get("queue", "main")), kueue_workload(name, pods, gpus, **options)


@pytest.mark.parametrize(
    "queues, most",
    [
        ([*kueue_queue(any=6)], 6),
        ([*kueue_queue(any=6), *running_under_kueue("old", 4)], 2),
        ([*kueue_queue(any=6, spec=COHORT), *kueue_queue("other", any=4, spec=COHORT)], 10),
        (
            [*kueue_queue(any=6, limits={"borrowingLimit": 1}, spec=COHORT), *kueue_queue("other", any=4, spec=COHORT)],
            7,
        ),
        ([*kueue_queue(any=6, spec=COHORT), *kueue_queue("other", {"lendingLimit": 2}, any=4, spec=COHORT)], 8),
        (
            [
                *kueue_queue(any=6, spec=COHORT),
                *kueue_queue("other", any=0, spec=COHORT),
                *running_under_kueue("old", 5, queue="other"),
            ],
            1,
        ),
    ],
)
def test_kueues_quota(queues, most):
    within, over = (fit(kueue_job("new", count), *queues) for count in (most, most + 1))
    assert (within.fits, within.warnings, over.fits, over.reasons[0].code) == (True, [], False, "queue-quota")


def test_a_workload_with_no_pod_sets_is_not_said_to_fit():
    empty = kueue_workload("new", 1)
    del empty["spec"]["podSets"]
    assert fit(empty, *kueue_queue(any=6)).fits is None


def test_a_job_gets_the_first_flavor_with_quota_and_then_only_its_nodes():
    flavors = [flavor(pool, nodeLabels={"pool": pool}) for pool in "ab"]
    small, large = (fit(kueue_job("new", count, 2), *flavors, *kueue_queue(a=4, b=99)) for count in (2, 8))
    assert {each.node for each in small.placements} <= {"n1", "n2"}
    assert {each.node for each in large.placements} == {"n3", "n4"}
    assert fit(kueue_job("new", 9, 2), *flavors, *kueue_queue(a=4, b=99)).fits is False
    elsewhere = fit(kueue_job("new", 1, nodeSelector={"pool": "c"}), *flavors, *kueue_queue(a=4, b=99))
    assert elsewhere.reasons[0].code == "no-flavor"


def test_a_required_topology_keeps_the_pods_in_one_domain():
    topology = b.resource(q.KUEUE, "Topology", "racks", spec={"levels": [{"nodeLabel": "rack"}]})
    cluster = topology, flavor("racked", topologyName="racks"), *kueue_queue(racked=99)
    notes = {"kueue.x-k8s.io/podset-required-topology": "rack"}
    two, three = (fit(kueue_job("new", count, 8, notes=notes), *cluster) for count in (2, 3))
    assert ({each.node for each in two.placements}, three.fits) == ({"n2", "n3"}, False)


@pytest.mark.parametrize(
    "cluster, fits, code",
    [
        ([], None, "cannot-tell"),
        (kueue_queue("other", any=9), False, "missing-queue"),
        (kueue_queue(any=9, spec={"stopPolicy": "Hold"}), False, "queue-stopped"),
        (kueue_queue(any=9, spec={"namespaceSelector": None}), False, "queue-stopped"),
        (kueue_queue(absent=9), False, "queue-stopped"),
        (kueue_queue(any=9, spec={"admissionChecks": ["provision"]}), None, "cannot-tell"),
        ([*kueue_queue(any=9, spec={"queueingStrategy": "StrictFIFO"}), *queued("big", 10)], False, "queue-order"),
    ],
)
def test_what_else_keeps_kueue_from_admitting(cluster, fits, code):
    result = fit(kueue_job("new", 1), *cluster)
    assert (result.fits, result.reasons[0].code) == (fits, code)


def test_kueue_preempts_lower_priorities_where_its_queue_says_so():
    old = [*running_under_kueue("low", 4, priority=-5), *running_under_kueue("equal", 4, "n2")]
    results = [
        fit(kueue_job("new", 4), *old, *kueue_queue(any=8, spec={"preemption": {"withinClusterQueue": policy}}))
        for policy in ("LowerPriority", "Never")
    ]
    assert [(each.fits, [it.pod for it in each.victims]) for each in results] == [(False, ["ml/low-0"]), (False, [])]


@pytest.mark.parametrize(
    "queue, code",
    [
        (q.volcano_queue(gpus=6), None),
        (q.volcano_queue(gpus=5), "queue-limit"),
        (q.volcano_queue(state="Closed"), "queue-stopped"),
    ],
)
def test_volcanos_queues(queue, code):
    result = fit(q.volcano_job(3, 2), queue)
    assert (result.fits, [each.code for each in result.reasons]) == (not code, [code] if code else [])


BACKLOG = [
    *NODES,
    flavor(),
    *kueue_queue(any=10),
    *running_under_kueue("runs", 8),
    *queued("waits", 2, 3),
    *queued("done", 1, 8, status={"conditions": [{"type": "Finished", "status": "True"}]})[1:],
    kueue_job("paused", 1, 5, queue=None),
    b.pod("huge", None, {GPU: 9}),
]


def test_what_is_held_back_is_queued_once_and_not_pending():
    report = b.ledger(*BACKLOG).report(by="workload")
    assert (report.totals.pending, report.totals.queued) == (9, 11)
    assert {row.name: row.queued for row in report.rows if row.queued} == {"ml/waits": 6, "ml/paused": 5}


def test_use_against_quota_in_each_kind_of_queue():
    of_volcano = {"annotations": {"scheduling.volcano.sh/queue-name": "default"}}
    others = [kai.queue("team", 4, 6), kai.pod("k", 3, "n2", queue="team"), q.volcano_queue(gpus=7)]
    others.append(b.pod("v", "n3", {GPU: 2}, schedulerName="volcano", metadata=of_volcano))
    rows = b.ledger(*BACKLOG, *others).report(by="queue").rows
    assert {row.name: (row.allocated, row.queued, row.quota, row.limit) for row in rows if row.allocated} == {
        "main": (8, 6, 10, 10),
        "team": (3, 0, 4, 6),
        "default": (2, 0, None, 7),
    }


def test_the_backlog_by_workload():
    starved = [q.quota({GPUS: 18}), *running(3)[:-2]]
    rows = b.ledger(*BACKLOG, *starved).pending().workloads
    assert [(row.kind, row.name, row.state, row.pods, row.gpus, row.code) for row in rows] == [
        ("Deployment", "ml/app", "not-created", 2, 2, "resource-quota"),
        ("Pod", "ml/huge", "pending", 1, 9, "resource-too-small"),
        ("Job", "ml/paused", "queued", 1, 5, "suspended"),
        ("Job", "ml/waits", "queued", 2, 6, "queue-quota"),
    ]


def test_why_for_a_workload_names_the_first_thing_that_stops_it(run, save):
    ledger = b.ledger(*BACKLOG)
    assert "quota left for 2 nvidia.com/gpu" in ledger.why("job/ml/waits").reasons[0].message
    assert ledger.why("job/ml/runs").schedulable
    with pytest.raises(InputError, match=r"did you mean .*waits"):
        ledger.why("job/ml/wiats")
    shown = run("why", "job/waits", "-n", "ml", "-f", save(BACKLOG))
    assert (shown.exit_code, "ClusterQueue main" in shown.stdout) == (1, True)


def test_pods_that_each_fit_may_not_fit_together():
    app, owned, *pods = running(3, 4)
    waiting = [b.pod(each["metadata"]["name"], None, {GPU: 4}, metadata=each["metadata"]) for each in pods]
    ledger = b.ledger(NODES[0], app, owned, *waiting)
    result = ledger.why("deployment/ml/app")
    assert (ledger.why("ml/app-1-0").schedulable, result.schedulable) == (True, False)
    assert "room for 2 of 3 pods" in result.reasons[0].message


def test_advice_frees_the_cheapest_holders_and_breaks_no_gang():
    def advice(*holders):
        cards = node(), b.resource_slice("n1", b.gpus(2)), b.nvidia_class(), b.unallocated("wanted")
        return b.ledger(*cards, b.pod("new", None, claims=["wanted"]), *holders).why("ml/new").reasons[0].advice

    def holder(name, card, **spec):
        return b.pod(name, claims=[name], **spec), b.claim(name, card)

    assert "unused" in advice(*holder("a", "gpu-0"), b.claim("unused", "gpu-1"))
    assert "ml/low" in advice(*holder("high", "gpu-0", priority=9), *holder("low", "gpu-1", priority=1))
    member = {"metadata": {"annotations": {"pod-group-name": "g"}}, "schedulerName": "kai-scheduler"}
    gang = kai.pod_group("g", 2), *holder("a", "gpu-0", **member), node("n2"), b.pod("b", "n2", **member)
    assert "ml/z" in advice(*gang, *holder("z", "gpu-1"))
    assert "all of PodGroup ml/g" in advice(*gang, *holder("z", "gpu-1", priority=9))


def test_a_snapshot_gives_the_same_backlog_and_keeps_no_secret(run, save):
    job = kueue_job("paused", 1, 5, queue=None)
    job["spec"]["template"]["spec"]["containers"][0]["env"] = [{"name": "KEY", "value": "hunter2"}]
    wrapper = b.resource(
        "workload.codeflare.dev/v1beta2", "AppWrapper", "w", "ml", spec={"components": [{"template": job}]}
    )
    dump = save([*BACKLOG, job, wrapper, q.quota({GPUS: 18}), *running(3)[:-2]])
    saved = run("snapshot", "-f", dump).stdout
    assert "hunter2" not in saved
    for words in (["why"], ["report", "--by", "queue"]):
        first, second = (
            json.loads(run(*words, "-f", each, "-o", "json").stdout) for each in (dump, save(saved, "s.json"))
        )
        assert first == second


IN_MAIN = {"labels": {q.QUEUE_NAME: "main"}}
POOLS = [flavor(pool, nodeLabels={"pool": pool}) for pool in "ab"]
RACKS = b.resource(q.KUEUE, "Topology", "racks", spec={"levels": [{"nodeLabel": "rack"}]})
IN_ONE_RACK = {"kueue.x-k8s.io/podset-required-topology": "rack"}


def with_metadata(obj, **metadata):
    return obj | {"metadata": obj["metadata"] | metadata}


@pytest.mark.parametrize(
    "manifest",
    [
        k.made("batch/v1", "CronJob", jobTemplate={"metadata": IN_MAIN, "spec": b.job_spec(1, {GPU: 4})}),
        k.workflow(k.steps([{"template": "g4"}]), podMetadata=IN_MAIN),
    ],
)
def test_kueues_queue_may_be_named_for_what_a_workload_makes(manifest):
    assert [fit(manifest, *kueue_queue(any=quota)).fits for quota in (4, 3)] == [True, False]


def test_steps_in_several_of_kueues_queues_are_not_all_charged_to_the_first():
    other = {"name": "other", "container": b.container({GPU: 1}), "metadata": {"labels": {q.QUEUE_NAME: "other"}}}
    manifest = k.workflow(k.steps([k.ONE, {"template": "other"}]), other, podMetadata=IN_MAIN)
    assert fit(manifest, *kueue_queue(any=9), *kueue_queue("other", any=0)).fits is None


def test_kueue_admits_a_stateful_set_whole():
    made = [with_metadata(b.deployment(4, {GPU: 2}, kind=each), **IN_MAIN) for each in ("Deployment", "StatefulSet")]
    results = [fit(each, *POOLS, *kueue_queue(a=4, b=6)) for each in made]
    assert [(each.fits, each.max_replicas) for each in results] == [(True, 5), (False, 3)]


@pytest.mark.parametrize(
    "pods, notes, cluster, fits",
    [
        (3, {}, kueue_queue(any=24), True),
        (2, {}, kueue_queue(any=24), None),
        (3, {}, [*POOLS, *kueue_queue(a=16, b=8)], None),
        (3, IN_ONE_RACK, [RACKS, flavor("racked", topologyName="racks"), *kueue_queue(racked=99)], None),
    ],
)
def test_a_group_of_plain_pods_is_not_taken_for_single_ones(pods, notes, cluster, fits):
    metadata = {
        "labels": {q.QUEUE_NAME: "main", "kueue.x-k8s.io/pod-group-name": "group"},
        "annotations": {"kueue.x-k8s.io/pod-group-total-count": "3", **notes},
    }
    group = [b.pod(f"p{at}", None, {GPU: 8}, metadata=metadata) for at in range(pods)]
    assert b.ask_about("fit", group, *NODES, flavor(), *cluster).fits is fits


def test_kueue_needs_the_priority_class_that_a_job_names():
    job = with_metadata(kueue_job("new", 1), labels={q.QUEUE_NAME: "main", "kueue.x-k8s.io/priority-class": "high"})
    assert fit(job, *kueue_queue(any=9), b.resource(q.KUEUE, "WorkloadPriorityClass", "high", value=9)).fits
    assert [each.code for each in fit(job, *kueue_queue(any=9)).reasons] == ["missing-priority-class"]


def test_a_flavor_needs_its_topology_and_has_only_nodes_with_all_its_levels():
    cluster = flavor("racked", topologyName="racks"), *kueue_queue(racked=99)
    assert [each.code for each in fit(kueue_job("new", 1), *cluster).reasons] == ["queue-stopped"]
    results = [fit(kueue_job("new", pods, 8), RACKS, *cluster, node("n5", {GPU: 8})) for pods in (4, 5)]
    assert [each.fits for each in results] == [True, False]


def volcano_queue(name="default", status=None, **spec):
    return q.volcano_queue(name) | {"spec": spec, "status": status or {}}


@pytest.mark.parametrize(
    "job, code",
    [
        (q.volcano_job(1, queue="team"), None),
        (q.volcano_job(1, queue="root"), "queue-stopped"),
        (q.volcano_job(1, queue="department"), "queue-stopped"),
        (q.volcano_job(2, queue="team", minAvailable=3), "invalid-pod"),
    ],
)
def test_a_job_that_volcano_would_reject(job, code):
    queues = (
        volcano_queue("root"),
        volcano_queue("department", parent="root"),
        volcano_queue("team", parent="department"),
    )
    assert [each.code for each in fit(job, *queues).reasons] == ([code] if code else [])


def test_what_volcano_guarantees_to_other_queues_is_kept_for_them():
    queues = [
        volcano_queue(name, guarantee={"resource": {GPU: gpus}}) for name, gpus in (("default", "4"), ("other", "24"))
    ]
    results = [fit(q.volcano_job(pods), *queues) for pods in (8, 9)]
    assert [(each.fits, [it.code for it in each.reasons]) for each in results] == [(True, []), (False, ["queue-limit"])]


@pytest.mark.parametrize(
    "capability, fits",
    [
        ({f"deviceclass/{b.NVIDIA}": "6"}, True),
        ({f"deviceclass/{b.NVIDIA}": "5"}, False),
        ({f"memory.deviceclass/{b.NVIDIA}": "1Gi"}, None),
        ({"memory.deviceclass/other.example.com": "1Gi"}, True),
    ],
)
def test_volcanos_bounds_on_a_device_class(capability, fits):
    job = q.volcano_job(0, tasks=[{"replicas": 2, "template": b.pod_template(templates=["two"])}])
    old = b.pod("old", "n1", claims=["held"], schedulerName="volcano"), b.claim("held", "gpu-0", "gpu-1")
    cluster = node(), b.resource_slice("n1", b.gpus(8)), b.nvidia_class(), b.template("two", b.ask(2)), *old
    queue = volcano_queue(status={"allocated": {f"deviceclass/{b.NVIDIA}": "2"}}, capability=capability)
    assert b.ask_about("fit", [job], *cluster, queue).fits is fits


@pytest.mark.parametrize(
    "manifest",
    [
        k.made(
            "kubeflow.org/v1",
            "PyTorchJob",
            pytorchReplicaSpecs={"Worker": {"replicas": 2, "template": k.of(2)}},
            runPolicy={"schedulingPolicy": {"queue": "team"}},
        ),
        k.made("ray.io/v1", "RayCluster", "w", {"labels": {"volcano.sh/queue-name": "team"}}, **k.ray(replicas=2)),
        k.spark({"instances": 4, **k.SPARK_GPU}, batchScheduler="volcano", batchSchedulerOptions={"queue": "team"}),
    ],
)
def test_other_operators_name_volcanos_queue_in_their_own_way(manifest):
    assert [fit(manifest, q.volcano_queue("team", gpus=most)).fits for most in (4, 3)] == [True, False]


def test_a_volcano_job_waits_only_for_its_minimum():
    job = q.volcano_job(10, minAvailable=4) | {"status": {"state": {"phase": "Pending"}}}
    queue = volcano_queue(status={"allocated": {GPU: "3"}}, capability={GPU: "6"})
    (row,) = b.ledger(*NODES, job, queue).pending().workloads
    assert (row.gpus, row.message.endswith("with 3 in use, and it needs 4.")) == (10, True)
