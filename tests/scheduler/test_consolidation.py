"""Moves that open a gap, the room that is kept for the moved pods, and Kueue's topology assignments."""

import random

import pytest

from gpuledger.scheduler.consolidation import pending_move
from gpuledger.scheduler.plan import SchedulerMemory, SharingSettings
from gpuledger.simulation.profiles import Strategy
from tests import builders as b
from tests.random_clusters import HOST
from tests.scheduler.builders import NOW, Planned, books_of, gang, gpu_node, plan, pod, pods, queue, shard
from tests.scheduler.test_kai import groups, reservation

KUEUE = "kueue.x-k8s.io/"
SHARING = SharingSettings("image", "kai-resource-reservation", "account", "", False)


def replica(name, gpus, on=None, *, uid=None, **options):
    metadata = b.owned_by("StatefulSet", name) | {"uid": uid or name}
    return pod(name, gpus, on, metadata=metadata, **{"labels": {"app": "web"}} | options)


def fragmented(**options):
    """Four cards are free, and no node has them all."""
    return gpu_node("a", 4), gpu_node("b", 4), pod("fixed", 3, "a"), replica("small", 1, "b", **options)


def moves(result):
    return {each.pod.partition("/")[2]: each.moved_to for each in result.decision.plan.evictions}


def test_a_pod_is_moved_rather_than_a_lower_one_preempted():
    result = plan(*fragmented(priority=10), pod("big", 4))
    assert (moves(result), result.nominated) == ({"small": "a"}, {"big": "b"})


@pytest.mark.parametrize(
    ("objects", "settings"),
    [
        ([*fragmented(), pod("big", 4), pod("takes-the-gap", 1, priority=60)], {}),
        ([*fragmented(priority=100), pod("big", 4)], {}),
        ([*fragmented(nodeSelector={HOST: "b"}), pod("big", 4)], {}),
        ([*fragmented(schedulerName="default-scheduler"), pod("big", 4)], {}),
        ([*fragmented()[:3], pod("bare", 1, "b"), pod("big", 4)], {}),
        ([*fragmented(), pod("big", 4, priority=10, preemptionPolicy="Never")], {}),
        ([*fragmented(), pod("big", 4), b.budget(0)], {}),
        ([*fragmented(), pod("big", 4), queue("default-queue", limit=7)], {}),
        ([*fragmented(), pod("big", 4), queue("default-queue", preemptMinRuntime="1000000h")], {}),
        ([*fragmented(), pod("big", 4), shard(actions={"consolidation": {"enabled": False}})], {}),
        ([*fragmented(), pod("big", 4)], {"most_moves": 0}),
        ([*fragmented(), pod("big", 4)], {"cpu_placement": Strategy.SPREAD}),
    ],
)
def test_nothing_is_moved(objects, settings):
    assert plan(*objects, **settings).evicted == []


def test_a_search_that_fails_leaves_its_pods_to_be_evicted_for_real():
    running = replica("x", 2, "a", priority=10), replica("y", 3, "b", priority=10)
    result = plan(gpu_node("a", 4), gpu_node("b", 4), *running, pod("big", 3))
    assert moves(result) == {"x": None}


def test_the_place_of_a_moved_pod_is_kept_until_its_successor_has_it():
    books = books_of(*fragmented())
    move = pending_move(books.snapshot, books.snapshot.pods["ml", "small"], "a", NOW)
    rest = *fragmented()[:3], pod("big", 4, "b"), pod("rival", 1, priority=60, preemptionPolicy="Never")
    before = plan(*rest, memory=SchedulerMemory(moves=[move]))
    assert not before.bound
    assert plan(*rest, replica("small", 1, uid="next"), memory=before.memory).bound == {"small": "a"}
    assert plan(*rest, replica("small", 1, "a", uid="next"), memory=before.memory).memory.moves == []
    assert plan(*rest, memory=before.memory, now=NOW + 100).bound == {"rival": "a"}


def moved(obj, to):
    books = books_of(obj)
    return pending_move(books.snapshot, *books.snapshot.pods.values(), to, NOW)


def leaving(obj, until="2026-09-01T12:00:30Z"):
    return obj | {"metadata": obj["metadata"] | {"deletionTimestamp": until}}


def successor(obj):
    """As a ReplicaSet makes it, while the old pod is still there."""
    labels = {key: value for key, value in obj["metadata"]["labels"].items() if key != "runai-gpu-group"}
    spec = {key: value for key, value in obj["spec"].items() if key != "nodeName"}
    metadata = obj["metadata"] | {"name": "next", "uid": "next", "labels": labels}
    return obj | {"metadata": metadata, "spec": spec, "status": {"phase": "Pending"}}


def part(name, share, group, on):
    notes = {"gpu-fraction": str(share), "runai/shared-gpu-configmap": name}
    return replica(name, 0, on, notes=notes, labels={"runai-gpu-group": group})


def test_a_fraction_that_is_moved_off_a_card_does_not_go_back_to_it():
    old = part("old", 0.3, "g1", "n1")
    rest = gpu_node("n1", 2), reservation("g2"), part("stays", 0.3, "g2", "n1")
    big = pod("big", 1, status={"nominatedNodeName": "n1"})
    memory = SchedulerMemory(moves=[moved(old, "n1")])
    during = plan(*rest, reservation("g1"), leaving(old), successor(old), big, memory=memory)
    assert (during.bound, during.evicted, during.nominated) == ({}, [], {"big": "n1"})
    after = plan(*rest, successor(old), big, memory=during.memory)
    assert (sorted(after.bound), groups(after)) == (["big", "next"], {"next": ["g2"]})


@pytest.mark.parametrize("has_successor", [False, True])
@pytest.mark.parametrize("rival_gpus", [1, 2])
def test_a_place_that_another_pod_has_yet_to_leave_is_kept_for_as_long_as_that_takes(has_successor, rival_gpus):
    old, slow = replica("old", 2, "gone"), leaving(replica("slow", 1, "a"), "2026-09-01T12:05:00Z")
    rest = gpu_node("a", 2), pod("rival", rival_gpus, priority=60, preemptionPolicy="Never")
    memory = SchedulerMemory(moves=[moved(old, "a")])
    for seconds in range(0, 300, 50):
        result = plan(*rest, slow, *[successor(old)] * has_successor, memory=memory, now=NOW + seconds)
        assert not result.bound and "rival" not in result.nominated
        memory = result.memory
    assert plan(*rest, successor(old), memory=memory, now=NOW + 300).bound == {"next": "a"}


def test_a_pod_that_waits_for_its_own_victims_does_not_take_the_place_of_a_moved_one():
    waiting = leaving(pod("victim", 1, "b")), pod("claimant", 1, status={"nominatedNodeName": "b"})
    memory = SchedulerMemory(moves=[moved(replica("old", 1, "gone"), "a")])
    result = plan(gpu_node("a", 1), gpu_node("b", 1), *waiting, memory=memory)
    assert (result.bound, result.nominated) == ({}, {"claimant": "b"})


@pytest.mark.parametrize("small_priority", [40, 60])
def test_a_nominated_fraction_does_not_join_a_card_that_is_being_cleared_for_another(small_priority):
    nominated = {"status": {"nominatedNodeName": "n1"}}
    small = pod("small", notes={"gpu-fraction": "0.5"}, priority=small_priority, **nominated)
    rest = gpu_node("n1", 2), reservation("g2"), part("stays", 0.5, "g2", "n1"), small, pod("whole", 1, **nominated)
    going = reservation("g1"), leaving(part("v1", 0.3, "g1", "n1")), leaving(part("v2", 0.3, "g2", "n1"))
    during = plan(*rest, *going)
    assert (during.bound, during.evicted, during.nominated) == ({}, [], {"small": "n1", "whole": "n1"})
    assert plan(*rest).bound == {"small": "n1", "whole": "n1"}


def test_a_moved_fraction_on_several_cards_leaves_the_empty_one_to_a_moved_pod_that_needs_it_whole():
    wide, whole = part("wide", 0.6, "g", "gone"), replica("whole", 1, "gone")
    wide["metadata"]["annotations"]["gpu-fraction-num-devices"] = "2"
    shared = reservation("g1"), part("a", 0.3, "g1", "n1"), reservation("g2"), part("b", 0.3, "g2", "n1")
    memory = SchedulerMemory(moves=[moved(wide, "n1"), moved(whole, "n1")])
    result = plan(gpu_node("n1", 3), *shared, successor(wide), memory=memory)
    assert groups(result) == {"next": ["g1", "g2"]}


def test_a_moved_pod_keeps_its_part_of_its_queues_limit():
    old = replica("old", 1, "b")
    rest = gpu_node("a", 2), gpu_node("b", 1), queue("default-queue", limit=1), pod("backlog", 1)
    memory = SchedulerMemory(moves=[moved(old, "a")])
    for state in ([leaving(old)], [leaving(old), successor(old)], []):
        result = plan(*rest, *state, memory=memory)
        assert (result.bound, result.nominated, result.evicted) == ({}, {}, [])
    assert plan(*rest, successor(old), memory=memory).bound == {"next": "a"}


@pytest.mark.parametrize("priority", [50, 60])
def test_with_sharing_off_no_fraction_goes_since_its_card_would_stay_reserved(priority):
    shared = reservation("g1"), part("a", 0.3, "g1", "n1"), reservation("g2"), part("b", 0.3, "g2", "n1")
    cluster = gpu_node("n1", 2), *shared, pod("whole", 1, priority=priority)
    assert len(plan(*cluster, applies=True, sharing=SHARING).evicted) == 1
    assert plan(*cluster, applies=True).evicted == []


@pytest.mark.parametrize("seed", range(40))
def test_after_the_moves_every_moved_pod_and_every_claimant_is_bound(seed):
    rng, nodes = random.Random(seed), [gpu_node(f"n{at}", 8) for at in range(4)]
    running = {}
    for at in range(4):
        for number, gpus in enumerate(rng.choice([(1,), (2, 1), (3, 3), (4, 1), (2, 2, 2), (5,)])):
            running[f"r{at}{number}"] = gpus, f"n{at}"
    waiting = {f"w{at}": rng.choice([6, 8]) for at in range(2)}
    books = books_of(
        *nodes, *(replica(name, *each) for name, each in running.items()), *(pod(*w) for w in waiting.items())
    )
    first = Planned(books)
    pending = [
        pending_move(books.snapshot, books.snapshot.pods["ml", name], to, NOW) for name, to in moves(first).items()
    ]
    after = [
        replica(name, n, None if name in moves(first) else on, uid=name * (1 + (name in moves(first))))
        for name, (n, on) in running.items()
    ]
    after += [
        pod(name, n, first.bound.get(name), status={"nominatedNodeName": first.nominated.get(name, "")})
        for name, n in waiting.items()
    ]
    second = plan(*nodes, *after, memory=SchedulerMemory(moves=pending))
    assert second.bound == moves(first) | first.nominated and not second.evicted


def assigned(assignment, version):
    admission = {
        "podSetAssignments": [{"name": "main", "count": 2, "topologyAssignment": {"levels": [HOST], **assignment}}]
    }
    return b.resource(KUEUE + version, "Workload", "w", "ml", spec={}, status={"admission": admission})


def member(name, on=None):
    """It is behind the gate, or tied to a node."""
    tied = {"nodeSelector": {HOST: on}} if on else {"schedulingGates": [{"name": KUEUE + "topology"}]}
    notes = {KUEUE + "workload": "w", KUEUE + "pod-group-total-count": "2"}
    return pod(name, 1, labels={KUEUE + "podset": "main", KUEUE + "pod-group-name": "w"}, notes=notes, **tied)


@pytest.mark.parametrize(
    "workload",
    [
        assigned({"domains": [{"values": ["n1"], "count": 1}, {"values": ["n2"], "count": 1}]}, "v1beta1"),
        assigned(
            {
                "slices": [
                    {
                        "domainCount": 2,
                        "valuesPerLevel": [{"individual": {"prefix": "n", "roots": ["1", "2"]}}],
                        "podCounts": {"universal": 1},
                    }
                ]
            },
            "v1beta2",
        ),
    ],
)
def test_the_places_that_kueue_has_chosen_go_to_no_other_pod(workload):
    cluster = *(gpu_node(name, 1, labels={HOST: name}) for name in ("n1", "n2", "n3")), workload, *pods("a", 3, 1)
    assert plan(*cluster, member("m0"), member("m1")).bound == {"a-0": "n3"}
    assert plan(*cluster, member("m0", "n2"), member("m1")).bound == {"a-0": "n3"}
    assert plan(*cluster, member("m0", "n2"), member("m1", "n1")).bound == {"a-0": "n3", "m0": "n2", "m1": "n1"}


def test_a_gang_that_kueue_has_let_through_in_part_waits_for_the_rest():
    group, first, second = gang("g", 2, 1)
    second["spec"]["schedulingGates"] = [{"name": KUEUE + "admission"}]
    result = plan(gpu_node("n1", 2), group, first, second)
    assert result.codes == {"g-0": "GangIncomplete", "g-1": "SchedulingGated"}
