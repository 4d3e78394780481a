"""Reclaim and preemption."""

import pytest

from gpuledger.cluster.gaps import Gap
from tests import builders as b
from tests.scheduler.builders import NOW, Planned, books_of, dra_node, gang, gpu_node, plan, pod, pod_group, pods, queue

RECENTLY = "2026-09-01T11:59:00Z"
LEAVING = {"metadata": {"deletionTimestamp": "2026-09-01T12:00:30Z"}}


def test_a_queue_takes_back_its_share_and_no_more():
    cluster = gpu_node("n1", 8), queue("a", 2), queue("b", 2), *pods("a", 8, 1, "n1", queue="a")
    result = plan(*cluster, *pods("b", 8, 1, queue="b"))
    assert (len(result.evicted), len(result.nominated), result.bound) == (4, 4, {})


@pytest.mark.parametrize(
    ("victims_queue", "victim", "claimant"),
    [
        (queue("a", 2), {}, {}),
        (queue("a"), {"priority": 100}, {}),
        (queue("a"), {"schedulerName": "default-scheduler"}, {}),
        (queue("a", reclaimMinRuntime="2m"), {"status": {"startTime": RECENTLY}}, {}),
        (queue("a"), {}, {"preemptionPolicy": "Never"}),
        (queue("a"), {}, {"nodeSelector": {"no": "such"}}),
        (queue("a"), {}, {"limits": {"cpu": 65}}),
        (
            queue("a"),
            {},
            {"notes": {"kai.scheduler/preemption-delay": "1m1s"}, "metadata": {"creationTimestamp": RECENTLY}},
        ),
    ],
)
def test_when_nothing_is_reclaimed(victims_queue, victim, claimant):
    def evicted(its_queue, victim, claimant):
        objects = pod("a", 2, "n1", queue="a", **victim), pod("b", 1, queue="b", **claimant)
        return plan(gpu_node("n1", 2), its_queue, queue("b", 2), *objects).evicted

    assert evicted(queue("a"), {}, {}) == ["a"]
    assert evicted(victims_queue, victim, claimant) == []


def test_sides_are_compared_where_their_branches_part():
    tree = queue("x", 2), queue("y", 2), queue("a", 2, parent="x"), queue("b", parent="x"), queue("c", parent="y")
    running = *pods("b", 2, 1, "n1", queue="b"), *pods("c", 2, 1, "n1", queue="c")
    assert plan(gpu_node("n1", 4), *tree, *running, pod("a", 2, queue="a")).evicted == ["b-0", "b-1"]


def test_a_sibling_gives_back_what_it_borrowed_of_the_parents_limit():
    tree = queue("x", 2, 2), queue("a", 1, parent="x"), queue("b", 1, parent="x")
    assert len(plan(gpu_node("n1", 8), *tree, *pods("b", 2, 1, "n1", queue="b"), pod("a", 1, queue="a")).evicted) == 1


def test_a_models_quota_is_guaranteed():
    def evicted(theirs):
        queues = [queue(n, 4, notes={"gpuledger/model-quota": f"H100={k}"}) for n, k in (("a", theirs), ("b", 1))]
        claimant = pod("b", 1, queue="b", nodeSelector={"kubernetes.io/hostname": "h"})
        return plan(
            gpu_node("h", 2), gpu_node("x", 8, b.A100), *queues, *pods("a", 2, 1, "h", queue="a"), claimant
        ).evicted

    assert [len(evicted(theirs)) for theirs in (1, 2)] == [1, 0]


def test_evicting_one_of_two_sharers_frees_nothing():
    cluster = b.nvidia_class(), *dra_node("n1", 1), b.claim("c", "gpu-0"), b.template("t")
    objects = *cluster, pod("first", on="n1", claims=["c"]), pod("urgent", priority=90, templates=["t"])
    assert plan(*objects, pod("second", on="n1", claims=["c"])).evicted == ["first", "second"]
    assert plan(*objects, pod("second", on="n1", claims=["c"], priority=100)).evicted == []


def test_a_claim_that_nothing_would_release_is_no_reason_to_evict():
    def evicted(*finalizers):
        claim = b.claim("c", "gpu-0", metadata={"resourceVersion": "7", "finalizers": finalizers})
        users = pod("holder", on="n1", claims=["c"]), pod("urgent", priority=90, templates=["t"])
        return plan(b.nvidia_class(), *dra_node("n1", 1), claim, b.template("t"), *users).evicted

    assert (evicted(), evicted("resource.kubernetes.io/delete-protection")) == ([], ["holder"])


def test_the_cheapest_victims_that_suffice():
    running = *pods("small", 2, 1, "n1"), pod("large", 4, "n1"), pod("cpu", on="n1"), pod("dear", 6, "n2", priority=60)
    cluster = gpu_node("n1", 6), gpu_node("n2", 6), *running
    found = [plan(*cluster, pod("urgent", gpus, priority=90)).evicted for gpus in (1, 2, 4)]
    assert found == [["small-0"], ["small-0", "small-1"], ["large"]]


def test_elastic_pods_go_one_by_one_and_a_minimum_goes_together():
    cluster = gpu_node("n1", 2), gpu_node("n2", 1), *gang("g", 2, 1, "n1"), pod("g-2", 1, "n2", group="g")
    assert len(plan(*cluster, pod("urgent", 1, priority=90)).evicted) == 1
    assert plan(*cluster, pod("urgent", 2, priority=90)).evicted == ["g-0", "g-1", "g-2"]


def test_a_pod_that_only_has_room_kept_for_it_counts_towards_no_minimum():
    kept = pod("g-2", 2, group="g", priority=60, status={"nominatedNodeName": "n2"})
    cluster = gpu_node("n1", 2), gpu_node("n2", 2), pod("old", 2, "n2", **LEAVING), *gang("g", 2, 1, "n1", priority=60)
    claimant = pod("urgent", 1, queue="b", nodeSelector={"kubernetes.io/hostname": "n1"})
    result = plan(*cluster, kept, queue("default-queue"), queue("b", 1), claimant)
    assert (result.evicted, result.nominated) == ([], {"g-2": "n2"})


def test_a_victim_that_a_later_one_makes_needless_is_spared():
    nodes = [gpu_node(f"n{n}", 1) for n in range(3)]
    running = pod("lone", 1, "n0"), pod_group("g", 2), pod("g-0", 1, "n1", group="g"), pod("g-1", 1, "n2", group="g")
    assert plan(*nodes, *running, *gang("urgent", 2, 1, priority=90)).evicted == ["g-0", "g-1"]


def test_preemption_for_room_under_a_limit():
    objects = gpu_node("n1", 8), queue("q", 0, 2), pod("cpu", on="n1", queue="q"), *pods("low", 2, 1, "n1", queue="q")
    assert plan(*objects, pod("urgent", 1, queue="q", priority=90)).evicted == ["low-0"]
    assert plan(*objects, pod("urgent", 3, queue="q", priority=90)).evicted == []


def test_budgets_are_summed_over_the_whole_plan():
    cluster = gpu_node("n1", 4), b.budget(2), *pods("web", 4, 1, "n1", labels={"app": "web"})
    assert len(plan(*cluster, *pods("urgent", 4, 1, priority=90)).evicted) == 2
    result = plan(*cluster, pod("urgent", 3, priority=90))
    assert result.evicted == []
    assert "disruption budget ml/web allows only 2" in result.waiting["urgent"]


def test_room_that_is_coming_free_is_waited_for_unless_its_pod_is_stuck():
    books = books_of(
        gpu_node("n1", 2), pod("old", 1, "n1", **LEAVING), pod("low", 1, "n1"), pod("urgent", 1, priority=90)
    )
    assert (Planned(books).evicted, Planned(books).nominated) == ([], {"urgent": "n1"})
    assert Planned(books, now=NOW + 600).evicted == ["low"]


def test_freed_room_is_kept_for_the_claimant():
    claimant = pod("claimant", 2, limits={"cpu": 60}, status={"nominatedNodeName": "n1"})
    others = pod("gpu", 1, priority=60), pod("cpu", limits={"cpu": 4}), pod("hog", limits={"cpu": 8})
    result = plan(gpu_node("n1", 2), pod("old", 1, "n1", **LEAVING), claimant, *others)
    assert (list(result.bound), result.evicted, result.nominated) == (["cpu"], [], {"claimant": "n1"})
    assert "kept for Pod ml/claimant" in result.waiting["gpu"]
    assert sorted(plan(gpu_node("n1", 2), claimant, *others).bound) == ["claimant", "cpu"]
    assert plan(gpu_node("n1", 2), gpu_node("n2", 2), pod("old", 1, "n1", **LEAVING), claimant).bound == {
        "claimant": "n2"
    }


def test_a_pod_is_not_bound_only_to_be_evicted():
    result = plan(gpu_node("n1", 2), pod("low", 1, "n1"), pod("next", 1), pod("urgent", 2, priority=90))
    assert (result.bound, result.evicted, result.nominated) == ({}, ["low"], {"urgent": "n1"})


@pytest.mark.parametrize("kind", ["Pod", "ResourceClaim", "PriorityClass", "PodDisruptionBudget"])
def test_doubt_evicts_nothing(kind):
    books = books_of(gpu_node("n1", 1), pod("low", 1, "n1"), pod("urgent", 1, priority=90))
    assert Planned(books).evicted == ["low"]
    books.snapshot.gaps.append(Gap("it was refused", kind))
    assert Planned(books).evicted == []
