"""Kueue's and Volcano's queues in `fit`, and the backlog in `report` and `why`."""

import json

import pytest

from gpuledger import InputError
from tests import builders as b
from tests import queues as q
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
