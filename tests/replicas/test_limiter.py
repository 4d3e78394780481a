"""A replica is granted only where its pods can be placed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.fleet import apart
from gpuledger.cluster.meta import Ref
from gpuledger.telemetry.servers import Backlog
from tests import builders as b
from tests.nodes import builders as n
from tests.queues import limit_range, quota
from tests.replicas import builders as r
from tests.replicas.cluster import FULL, IDLE, LIGHT, NODE, STEADY, Cluster, load
from tests.scheduler.builders import queue

BOTH = pytest.mark.parametrize("analyzer", ["tokens", "percent"])
FLOOD = {"backlog": Backlog(5000)}
TURNED_DOWN = {"conditions": [{"type": "PodScheduled", "status": "False"}]}


def nodes(*cards, **labels):
    """Plugin nodes g0, g1 and so on. The variants' running pods are elsewhere, on n1."""
    return [b.node(f"g{at}", {b.GPU: count}, {k: v[at] for k, v in labels.items()}) for at, count in enumerate(cards)]


def dra_nodes(*cards):
    slices = [b.resource_slice(f"g{at}", b.gpus(count)) for at, count in enumerate(cards)]
    return [*(b.node(f"g{at}") for at in range(len(cards))), *slices, b.nvidia_class(), b.template("two", b.ask(2))]


@pytest.mark.parametrize(
    ("cluster", "spec", "added", "words"),
    [
        (nodes(1, 1, 1), {"gpus": 2}, 0, "no node has 2 suitable GPUs free"),
        (nodes(3, 4), {"gpus": 2}, 3, "no node has 2"),
        ([*nodes(4), b.pod("other", "g0", {b.GPU: 3})], {}, 1, "no node has 1 suitable GPU free"),
        ([*nodes(4), b.pod("about-to-be-bound", None, {b.GPU: 3})], {}, 1, ""),
        ([*nodes(4), b.pod("turned-down", None, {b.GPU: 3}, status=TURNED_DOWN)], {}, 4, ""),
        (nodes(8), {"cpu": 30}, 2, "cpu"),
        (nodes(8, 8), {"affinity": apart("a")}, 2, "avoids those with app=a"),
        ([b.node("g0", {b.GPU: 8}, taints=[b.taint()])], {}, 0, "example.com/broken"),
        ([*dra_nodes(4, 3), *b.user("other", "gpu-0", on="g0")], {"gpus": 0, "templates": ["two"]}, 2, "no node has 2"),
        (dra_nodes(4), {"gpus": 0, "templates": ["absent"]}, 0, "absent"),
        ([*dra_nodes(4), *nodes(4)], {}, 0, ""),
        ([*nodes(8), quota({f"requests.{b.GPU}": 3})], {}, 2, "ResourceQuota ml/team allows 3"),
        ([*nodes(8), quota({"pods": 9}, used={"pods": 8})], {}, 1, "ResourceQuota ml/team"),
        ([*nodes(8), limit_range(max={"cpu": 2})], {"cpu": 4}, 0, "LimitRange ml/limits"),
        (
            [*nodes(8), limit_range(default={"memory": "1Gi"}), quota({"memory": "4Gi"}, used={"memory": "1Gi"})],
            {},
            3,
            "memory",
        ),
        (nodes(2), {"runtimeClassName": "not-in-the-dump"}, 2, "no node has 1"),
    ],
)
def test_growth_ends_where_the_room_does(cluster, spec, added, words):
    row = Cluster(*cluster, *r.serving("a", 1, **spec)).decide(FULL, **FLOOD).rows["a"]
    assert (row.target, row.limited) == (1 + added, True)
    assert words in row.reason


def test_a_replica_that_the_quota_keeps_from_being_created_is_no_capacity_and_a_smaller_variant_grows():
    large = *r.serving("large", 1, gpus=4, cost=1), r.variant("large", 2, gpus=4, cost=1)
    cluster = Cluster(NODE, quota({f"requests.{b.GPU}": 6}), *large, r.variant("small", 0))
    assert cluster.decide(FULL).targets == {"large": 2, "small": 1}
    assert "has no room: ResourceQuota ml/team" in cluster.rows["large"].reason


def test_a_selector_that_fails_on_one_node_keeps_the_pod_off_all():
    asks = b.template("t", b.ask(where=f"device.attributes['{b.NVIDIA}'].fast"))
    marked = b.resource_slice("g0", [b.gpu(0, attributes={"fast": True})])
    cluster = Cluster(*dra_nodes(1, 4), marked, asks, *r.serving("a", 1, gpus=0, templates=["t"]))
    assert (cluster.decide(FULL).targets, cluster.limited) == ({"a": 1}, ["a"])


def test_replicas_that_share_a_claim_need_no_more_cards():
    objects = *dra_nodes(1), *b.user("one", "gpu-0", on="g0"), *r.serving("a", 1, gpus=0, claims=["one"], most=5)
    assert Cluster(*objects).decide(FULL, **FLOOD).targets == {"a": 5}


@given(st.lists(st.integers(0, 8), min_size=1, max_size=4), st.integers(1, 3), st.booleans())
def test_one_variant_gets_as_many_as_fit_says(cards, each, through_dra):
    cluster = [*dra_nodes(*cards), b.template("t", b.ask(each))] if through_dra else nodes(*cards)
    spec = {"gpus": 0, "templates": ["t"]} if through_dra else {"gpus": each}
    most = b.ask_about("fit", [r.workload("a", 1, **spec)], *cluster).max_replicas
    assert Cluster(*cluster, *r.serving("a", 1, most=99, **spec)).decide(FULL, **FLOOD).targets == {"a": 1 + most}


def group_set(size, worker, leader=None, **annotations):
    made = b.leader_worker_set(0, size, worker, leader)
    made["metadata"]["annotations"] = {r.LWS + key.replace("_", "-"): value for key, value in annotations.items()}
    return made, r.variant_autoscaling("lws", kind="LeaderWorkerSet", maxReplicas=9)


def member(group, index, on="n1", **options):
    labels = {r.LWS + "name": "lws", r.LWS + "group-index": str(group), r.LWS + "worker-index": str(index)}
    return r.replica(
        "lws", f"lws-{group}" + f"-{index}" * bool(index), on, 4, kind="StatefulSet", labels=labels, **options
    )


@pytest.mark.parametrize(
    ("cluster", "annotations", "added"),
    [
        (nodes(4, 4, 4), {}, 1),
        (nodes(4, 4, 4, 4, rack="abcd"), {}, 2),
        (nodes(4, 4, 4, 4, rack="abcd"), {"exclusive_topology": "rack"}, 0),
        (nodes(4, 4, 4, 8, 8, rack="abccc"), {"exclusive_topology": "rack"}, 1),
        (nodes(8, 8), {"subgroup_exclusive_topology": "rack"}, 0),
    ],
)
def test_a_group_is_placed_whole(cluster, annotations, added):
    made, declared = group_set(2, b.pod_template({b.GPU: 4}), **annotations)
    made["spec"]["replicas"] = 1
    row = Cluster(*cluster, made, declared, member(0, 0), member(0, 1)).decide({"lws-0": FULL}, **FLOOD).rows["lws"]
    assert (row.ready, row.target, row.limited) == (1, 1 + added, True)


def test_a_leader_that_can_go_to_one_node_only_is_not_crowded_out_by_its_worker():
    leader = b.pod_template({b.GPU: 1}, nodeSelector={"kubernetes.io/hostname": "g0"})
    cluster = Cluster(*nodes(2, 3), *group_set(2, b.pod_template({b.GPU: 2}), leader))
    assert cluster.decide(backlog=Backlog(1)).targets == {"lws": 1}


def test_workers_that_are_yet_to_be_made_keep_their_room():
    made, declared = group_set(2, b.pod_template({b.GPU: 4}))
    made["spec"]["replicas"] = 1
    objects = *nodes(8), made, declared, member(0, 0, "g0", ready=False), *r.serving("a", 1, model="other")
    assert Cluster(*objects).decide({"a": FULL}).limited == ["a"]


@BOTH
def test_the_next_cheapest_is_tried(analyzer):
    objects = *nodes(1, 1), *r.serving("cheap", 1, cost=1, on="g0"), *r.serving("dear", 1, cost=9)
    cluster = Cluster(*objects, analyzer=analyzer).decide(FULL)
    assert (cluster.targets, cluster.limited) == ({"cheap": 1, "dear": 2}, ["cheap"])


def test_what_was_granted_is_given_back_when_the_cheapest_set_changes():
    """Three small ones would cost 12. Only two fit, and then the big one needs their cards."""
    objects = *nodes(2), *r.serving("small", 1, cost=4), *r.serving("big", 1, cost=15, gpus=2)
    loads = {"small": load(0.5), "big": load(0.6, kv_tokens=400_000)}
    assert Cluster(*objects).decide(loads, backlog=Backlog(150)).targets == {"big": 2, "small": 1}


@BOTH
@pytest.mark.parametrize("favourite", ["a", "b"])
def test_the_last_gpu_goes_by_priority(analyzer, favourite):
    objects = *nodes(1), *r.serving("a", 1, model="a"), *r.serving("b", 1, model="b")
    config = r.saturation_config(vip={"model_id": favourite, "priority": 5})
    cluster = Cluster(*objects, config, analyzer=analyzer).decide({"a": load(0.79), "b": load(0.75)})
    assert cluster.targets == {"a": 1, "b": 1} | {favourite: 2}


def test_equal_models_and_roles_share_scarce_gpus():
    backlogs = {Ref("ml", name): Backlog(1000) for name in "ab"}
    objects = *nodes(4), *r.serving("a", 1, model="a"), *r.serving("b", 1, model="b")
    assert Cluster(*objects).decide(FULL, backlog=backlogs).targets == {"a": 3, "b": 3}
    objects = *nodes(4), *r.serving("p", 1, role="prefill"), *r.serving("d", 1, role="decode")
    assert Cluster(*objects).decide(FULL, backlog=Backlog(400)).targets == {"d": 3, "p": 3}


def test_replicas_that_are_asked_for_and_not_yet_made_keep_their_room():
    objects = *nodes(2), r.variant("coming", 2, model="other"), *r.serving("a", 1)
    assert Cluster(*objects).decide(FULL).limited == ["a"]


def with_a_stuck_pod(kind="Deployment", stuck=1):
    spec = {"nodeSelector": {"kubernetes.io/hostname": "g0"}, "kind": kind}
    pods = [r.replica("cheap", f"cheap-{at}", None if at == stuck else "g0", **spec) for at in range(2)]
    return *nodes(1, 4), r.variant("cheap", 2, cost=1, **spec), *pods, *r.serving("dear", 1, cost=9)


@BOTH
def test_one_unschedulable_pod_does_not_freeze_a_model(analyzer):
    cluster = Cluster(*with_a_stuck_pod(), analyzer=analyzer)
    assert (cluster.decide(FULL).targets, cluster.limited) == ({"cheap": 2, "dear": 2}, ["cheap"])
    assert "a replica has no room" in cluster.rows["cheap"].reason
    assert cluster.decide(STEADY).targets == {"cheap": 1, "dear": 1}


@pytest.mark.parametrize(("stuck", "cheap"), [(1, 1), (0, 2)])
def test_a_stateful_set_loses_its_last_pod_whatever_its_state(stuck, cheap):
    cluster = Cluster(*with_a_stuck_pod("StatefulSet", stuck))
    assert cluster.decide(STEADY).targets == {"cheap": cheap, "dear": 1}
    assert cluster.decide(IDLE).targets == {"cheap": cheap, "dear": 0}


def test_a_replica_that_never_starts_is_made_up_for_once():
    cluster = Cluster(NODE, *r.serving("a", 2), r.replica("a", "a-1", ready=False), startup_timeout=100)
    assert cluster.passes(120, {"a-0": FULL}) == [{"a": 2}] * 7 + [{"a": 3}]
    cluster.put(r.variant("a", 3), r.replica("a", "a-2", ready=False))
    assert cluster.passes(300, {"a-0": FULL}) == [{"a": 3}] * 20
    assert "have not become ready" in cluster.rows["a"].reason


@pytest.mark.parametrize(
    ("limiter", "added"),
    [
        ({"scope": "cluster", "quotas": {"H100": 7}}, 1),
        ({"scope": "cluster", "quotas": {"H100": -1}}, 4),
        ({"scope": "cluster", "quotas": {"A100": 99}}, 0),
        ({"scope": "namespace", "namespaceQuotas": {"ml": {"H100": 6}, "default": {"H100": 2}}}, 2),
        ({"scope": "namespace", "namespaceQuotas": {"default": {"H100": 4}}}, 1),
        ({"scope": "namespace", "exclude": ["ml"]}, 4),
    ],
)
def test_quotas_hold_beside_placement(limiter, added):
    spec = {"gpus": 2, "nodeSelector": b.nvidia_labels()}
    config = r.saturation_config(default={"enableLimiter": True, "limiters": [{"type": "quota", **limiter}]})
    objects = b.node("g0", {b.GPU: 8}, b.nvidia_labels()), *r.serving("a", 1, **spec), config
    cluster = Cluster(*objects, *r.serving("other", 1, namespace="team", **spec))
    assert cluster.decide({"a": FULL}, **FLOOD).targets["a"] == 1 + added


@pytest.mark.parametrize(
    ("hardware", "spec"),
    [(n.plugin(), {"gpus": 2}), (n.dra(), {"gpus": 0, "templates": ["two"]})],
    ids=["plugin", "dra"],
)
def test_node_groups_count_only_when_asked(hardware, spec):
    group = n.fleet("gpu", hardware, 1, replicas=2, most=3)
    objects = *group, b.nvidia_class(), b.template("two", b.ask(2)), *r.serving("a", 1, **spec)
    assert Cluster(*objects, now=n.NOW).decide(FULL, **FLOOD).targets == {"a": 3}
    # One node is there, one is on its way, and one more may be added.
    cluster = Cluster(*objects, now=n.NOW, count_on_node_groups=True).decide(FULL, **FLOOD)
    assert (cluster.targets, cluster.limited) == ({"a": 7}, ["a"])
    assert f"counting on {n.NAMESPACE}/gpu" in cluster.rows["a"].reason
    cluster.put(r.variant("a", 7, **spec))
    assert cluster.decide(FULL, **FLOOD).targets == {"a": 7}
    assert "no room" not in cluster.decide(LIGHT).rows["a"].reason


@pytest.mark.parametrize(
    ("limits", "scheduler", "added", "words"),
    [
        ({"limit": 3}, "gpuledger", 2, "queue serving has a limit of 3 GPUs, with 3 GPUs in use"),
        ({"cpu": {"limit": 1000}}, "gpuledger", 1, "a limit of 1 CPU"),
        ({"name": "other"}, "gpuledger", 0, "its queue serving does not exist"),
        ({"limit": 3}, "default-scheduler", 9, ""),
    ],
)
def test_no_replica_is_granted_that_its_queue_would_hold_back(limits, scheduler, added, words):
    labels = {"kai.scheduler/queue": "serving"}
    made = r.variant("a", 1, labels=labels, schedulerName=scheduler)
    running = r.replica("a", "a-0", labels=labels, schedulerName=scheduler)
    row = Cluster(NODE, made, running, queue(**{"name": "serving"} | limits)).decide(FULL, **FLOOD).rows["a"]
    assert (row.target - row.current, row.limited) == (added, bool(words))
    assert words in row.reason
