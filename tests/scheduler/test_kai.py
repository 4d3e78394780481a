"""What users of KAI Scheduler rely on: fractions, node pools, minimum runtimes, default priorities and soft rules."""

import base64
import json

import pytest

from gpuledger.scheduler.webhook import FractionWebhook
from tests import builders as b
from tests.random_clusters import HOST, ZONE
from tests.scheduler.builders import dra_node, gang, gpu_node, plan, pod, pods, priority_class, queue, shard

POOL = "kai.scheduler/node-pool"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
YOUNG = {"status": {"startTime": "2026-09-01T11:59:00Z"}}


def reservation(group, on="n1", **metadata):
    labels = {"app": "kai-resource-reservation", "runai-gpu-group": group}
    return b.pod(
        f"r-{group}", on, {b.GPU: 1}, namespace="kai-resource-reservation", metadata={"labels": labels, **metadata}
    )


def sharer(name, part, group=None, on=None, **options):
    return pod(name, on=on, notes={"gpu-fraction": str(part)}, labels=group and {"runai-gpu-group": group}, **options)


def groups(result):
    return {ref.name: each for unit in result.decision.units for ref, each in unit.groups.items()}


def test_fractions_fill_cards_never_span_two_and_are_charged_their_part():
    work = [sharer(f"p{at}", part, queue="q") for at, part in enumerate((0.6, 0.6, 0.6, 0.4))]
    result = plan(gpu_node("n1", 2), queue("q"), *work)
    assert (sorted(result.bound), list(result.waiting)) == (["p0", "p1", "p3"], ["p2"])
    assert plan(gpu_node("n1", 2), queue("q", limit=1), *work).codes == {"p1": "OverLimit", "p2": "OverLimit"}


def test_a_fraction_joins_a_running_group_but_not_one_that_is_going():
    running = gpu_node("n1", 1), sharer("old", 0.5, "g", "n1"), sharer("new", 0.5)
    assert groups(plan(*running, reservation("g"))) == {"new": ["g"]}
    assert not plan(*running, reservation("g", deletionTimestamp="2026-09-01T12:00:30Z")).bound


def test_an_empty_reservation_is_only_for_the_pod_that_it_was_made_for():
    result = plan(gpu_node("n1", 1), reservation("g"), sharer("a", 0.6), sharer("b", 0.6, "g"))
    assert groups(result) == {"b": ["g"]}


def test_a_whole_card_is_freed_by_evicting_all_its_sharers():
    running = reservation("g"), sharer("a", 0.3, "g", "n1", priority=10), sharer("b", 0.3, "g", "n1", priority=10)
    assert plan(gpu_node("n1", 1), *running, pod("whole", 1)).evicted == ["a", "b"]
    assert len(plan(gpu_node("n1", 1), *running, sharer("large", 0.6)).evicted) == 1


def test_a_card_whose_reservation_has_gone_loses_its_sharers_and_its_node_takes_no_more():
    result = plan(gpu_node("n1", 2), sharer("a", 0.3, "g", "n1"), pod("whole", 1))
    assert result.evicted == ["a"] and "reservation pod has gone" in result.waiting["whole"]


@pytest.mark.parametrize("nodes", [dra_node("n1", 1), [gpu_node("n1", 7, "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb")]])
def test_fractions_need_whole_cards_from_a_plugin(nodes):
    assert list(plan(b.nvidia_class(), *nodes, sharer("p", 0.5)).waiting) == ["p"]


@pytest.mark.parametrize(
    ("notes", "gpus", "words"),
    [
        ({"gpu-fraction": "1"}, 0, "between 0 and 1"),
        ({"gpu-fraction": "half"}, 0, "between 0 and 1"),
        ({"gpu-memory": "2Gi"}, 0, "in MiB"),
        ({"gpu-fraction": "0.5", "gpu-memory": "1"}, 0, "does not go with gpu-memory"),
        ({"gpu-fraction": "0.5"}, 1, "does not go with a request"),
        ({"gpu-fraction": "0.5", "gpu-fraction-num-devices": "0"}, 0, "above 0"),
        ({"gpu-fraction-num-devices": "2"}, 0, "needs gpu-fraction"),
        ({"gpu-fraction": "0.5", "gpu-fraction-container-name": "x"}, 0, "names no container"),
    ],
)
def test_a_malformed_fraction_is_refused_by_the_plan_and_by_the_webhook(notes, gpus, words):
    result = plan(gpu_node("n1", 8), pod("good", notes={"gpu-fraction": "0.5"}), bad := pod("p", gpus, notes=notes))
    assert result.codes == {"p": "Unsupported"} and words in result.waiting["p"]
    assert words in FractionWebhook("gpuledger", "").answer(bad)["status"]["message"]


def test_a_copy_of_a_prepared_pod_gets_config_maps_of_its_own():
    def prepared(obj):
        changes = json.loads(base64.b64decode(FractionWebhook("gpuledger", "").answer(obj)["patch"]))
        notes, env, sources, volumes = (each["value"] for each in changes)
        containers = [obj["spec"]["containers"][0] | {"env": env, "envFrom": sources}]
        spec = obj["spec"] | {"containers": containers, "volumes": volumes}
        return obj | {"metadata": obj["metadata"] | {"annotations": notes}, "spec": spec}

    first = prepared(sharer("a.very-long-name" * 9, 0.5))
    copy, prefix = prepared(first), first["metadata"]["annotations"]["runai/shared-gpu-configmap"]
    assert prefix not in json.dumps(copy) and len(json.dumps(copy)) == len(json.dumps(first))
    assert len(first["spec"]["volumes"][0]["name"]) <= 63
    assert FractionWebhook("another", "").answer(first) == {}


def test_each_node_pool_has_its_own_nodes_and_its_own_fair_shares():
    nodes = gpu_node("plain", 2), gpu_node("spot", 8, labels={POOL: "spot"})
    queues = queue("main"), queue("cheap", labels={POOL: "spot"}), queue("child", parent="cheap")
    work = (
        *pods("m", 3, 1, queue="main"),
        *pods("c", 9, 1, queue="child"),
        pod("lost", queue="main", labels={POOL: "spot"}),
    )
    result = plan(*nodes, *queues, *work)
    assert {(name[0], node) for name, node in result.bound.items()} == {("m", "plain"), ("c", "spot")}
    assert (len(result.bound), result.shares) == (10, {"main": 2, "cheap": 8, "child": 8})
    assert "kept for a node pool" in result.waiting["m-2"]
    assert result.waiting["lost"] == "It is for node pool spot, and its queue main is in the default node pool."


def test_a_shard_sets_the_strategy_and_switches_actions_off_and_the_rest_is_named():
    nodes = gpu_node("n1", 4), gpu_node("n2", 4)
    assert len(set(plan(*nodes, *pods("p", 2, 1), shard(placementStrategy={"gpu": "spread"})).bound.values())) == 2
    work = gpu_node("n1", 1), pod("low", 1, "n1", priority=10), pod("high", 1)
    settings = shard(actions={"preempt": {"enabled": False}}, plugins={"topology": {"enabled": False}})
    result = plan(*work, settings)
    assert (plan(*work).evicted, result.evicted) == (["low"], [])
    assert result.decision.plan.warnings == [
        "SchedulingShard default: plugins.topology is not supported, and is passed over"
    ]


@pytest.mark.parametrize(
    ("claimant", "of_team", "of_department", "of_shard", "shield"),
    [
        ("sibling", "1h", "", "", "queue team"),
        ("sibling", "", "1h", "", "queue department"),
        ("sibling", "0s", "1h", "", None),
        ("cousin", "1h", "", "", None),
        ("cousin", "0s", "1h", "", "queue department"),
        ("cousin", "", "", "1h", "SchedulingShard default"),
    ],
)
def test_a_minimum_runtime_counts_from_where_the_branches_part(claimant, of_team, of_department, of_shard, shield):
    queues = [queue("department", int(claimant == "sibling"), reclaimMinRuntime=of_department), queue("other", 1)]
    queues += [queue("team", parent="department", reclaimMinRuntime=of_team), queue("sibling", 1, parent="department")]
    queues += [queue("cousin", 1, parent="other"), shard(minRuntime={"reclaimMinRuntime": of_shard})]
    result = plan(
        gpu_node("n1", 1), *queues, pod("victim", 1, "n1", queue="team", **YOUNG), pod("p", 1, queue=claimant)
    )
    assert result.evicted == ([] if shield else ["victim"])
    assert (
        not shield
        or f"reclaimMinRuntime of {shield} shields Pod ml/victim until 2026-09-01T12:59" in result.waiting["p"]
    )


@pytest.mark.parametrize(("wanted", "evicted"), [(2, 2), (3, 0)])
def test_no_minimum_runtime_shields_elastic_pods(wanted, evicted):
    young = gang("job", 4, 1, "n1", minimum=2, spec={"queue": "q"}, priority=10, **YOUNG)
    result = plan(gpu_node("n1", 4), queue("q", preemptMinRuntime="1h"), *young, pod("p", wanted, queue="q"))
    assert len(result.evicted) == evicted


def test_a_minimum_runtime_shields_a_pod_that_waited_long_and_that_the_kubelet_has_yet_to_start():
    low = pod("low", 1, "n1", priority=10, phase="Pending", metadata={"creationTimestamp": "2026-09-01T08:00:00Z"})
    result = plan(gpu_node("n1", 1), queue("default-queue", preemptMinRuntime="1h"), low, pod("high", 1))
    assert not result.evicted and "until 2026-09-01T13:00" in result.waiting["high"]


@pytest.mark.parametrize(("of_pods", "of_shard"), [("spot", "spot"), ("", ""), ("spot", ""), ("", "spot")])
def test_with_no_queue_a_shards_minimum_runtime_holds_in_its_own_pool(of_pods, of_shard):
    labels = {POOL: of_pods} if of_pods else {}
    work = pod("low", 1, "n1", priority=10, labels=labels, **YOUNG), pod("high", 1, labels=labels)
    settings = shard(partitionLabelValue=of_shard, minRuntime={"preemptMinRuntime": "1h"})
    result = plan(gpu_node("n1", 1, labels=labels), settings, *work)
    assert (result.evicted, result.shares) == ([] if of_pods == of_shard else ["low"], {})


def test_the_label_project_names_a_queue_and_a_node_pool_is_added_to_that_name():
    nodes = gpu_node("plain", 1), gpu_node("spot", 1, labels={POOL: "spot"})
    work = pod("a", 1, labels={"project": "ml"}), pod("b", 1, labels={"project": "ml", POOL: "spot"})
    assert plan(*nodes, queue("ml"), queue("ml-spot", labels={POOL: "spot"}), *work).bound == {
        "a": "plain",
        "b": "spot",
    }


@pytest.mark.parametrize(("classes", "evicted"), [([], []), ([priority_class("build", 60)], ["lab-0"])])
def test_a_notebook_has_the_class_build_even_where_that_is_not_installed(classes, evicted):
    owner = b.resource(
        "apps/v1", "StatefulSet", "lab", "ml", b.owned_by("Notebook", "lab"), spec={"template": b.pod_template()}
    )
    lab = pod("lab-0", 1, "n1", metadata=b.owned_by("StatefulSet", "lab"))
    assert plan(gpu_node("n1", 1), *classes, owner, lab, pod("urgent", 1, priority=75)).evicted == evicted


def test_pods_that_wait_for_kai_are_pointed_to_the_flag():
    cluster = gpu_node("n1", 1), pod("p", 1, schedulerName="kai-scheduler")
    assert "--scheduler-name kai-scheduler" in plan(*cluster).decision.plan.warnings[0]
    result = plan(*cluster, name="kai-scheduler")
    assert (result.bound, result.decision.plan.warnings) == ({"p": "n1"}, [])


def test_pods_behind_a_gate_earn_their_queue_no_share():
    gated = pods("gated", 4, 1, queue="a", schedulingGates=[{"name": "kueue.x-k8s.io/admission"}])
    result = plan(gpu_node("n1", 4), queue("a", 2), queue("b", 2), *gated, *pods("p", 4, 1, queue="b"))
    assert result.shares == {"a": 0, "b": 4} and len(result.bound) == 4


def soft(kind, key):
    term = {"labelSelector": {"matchLabels": {"app": "a"}}, "topologyKey": key}
    if kind == "spread":
        return {"topologySpreadConstraints": [term | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}]}
    return {"affinity": {kind: {PREFERRED: [{"weight": 10, "podAffinityTerm": term}]}}}


@pytest.mark.parametrize(
    ("rule", "counts"),
    [({}, [0, 0, 0, 6]), (soft("podAntiAffinity", HOST), [1, 1, 2, 2]), (soft("spread", ZONE), [0, 0, 3, 3])],
)
def test_soft_rules_come_before_packing_and_keep_no_pod_waiting(rule, counts):
    nodes = [gpu_node(f"n{at}", 8, labels={HOST: f"n{at}", ZONE: f"z{at % 2}"}) for at in range(4)]
    bound = list(plan(*nodes, *pods("p", 6, 1, labels={"app": "a"}, **rule)).bound.values())
    assert sorted(bound.count(f"n{at}") for at in range(4)) == counts


def test_a_pod_goes_near_the_pods_that_it_prefers():
    nodes = [gpu_node(name, 8, labels={HOST: name}) for name in ("full", "near")]
    running = pod("other", 7, "full"), pod("friend", 1, "near", labels={"app": "a"})
    assert plan(*nodes, *running, pod("p", 1, **soft("podAffinity", HOST))).bound == {"p": "near"}


def test_the_first_pod_of_a_job_chooses_a_domain_for_those_that_follow():
    racks = {"tiny": ("z1", "r0"), "a": ("z2", "r1"), "b": ("z2", "r1"), "c": ("z2", "r2"), "d": ("z2", "r3")}
    nodes = [gpu_node(name, 1, labels={"zone": zone, "rack": rack}) for name, (zone, rack) in racks.items()]
    levels = {"requiredTopologyLevel": "zone", "preferredTopologyLevel": "rack"}
    result = plan(*nodes, *gang("job", 3, 1, minimum=1, spec={"topologyConstraint": levels}))
    assert len(result.bound) == 3 and {"a", "b"} < set(result.bound.values())


def test_subgroups_as_kais_docs_spell_them_are_refused_by_name():
    result = plan(gpu_node("n1", 2), *gang("g", 2, 1, spec={"subgroups": [{"name": "a", "minMember": 2}]}))
    assert not result.bound and "must be spelt subGroups" in result.waiting["g-0"]
