"""What is decided for a cloud's groups, which have no Machines to keep state in."""

import pytest

from gpuledger.cluster.cloud_groups import instance_key
from gpuledger.nodes.memory import Resize
from tests import builders as b
from tests.nodes import builders as n
from tests.nodes.builders import NOW, cloud_group, many, plugin, running
from tests.nodes.test_passes import Passes, steps

FOUR = {b.GPU: 4}


def nodes(count, **fields):
    return [obj for at in range(count) for obj in n.host(f"a-{at}", plugin(), **fields)]


def tainted(count):
    return nodes(count, taints=[b.taint(n.TAINT, value=str(int(NOW - 10)))])


def bought(decision):
    return {each.group.name: each.nodes for each in decision.purchases}


def test_a_failed_launch_backs_off_at_once_takes_the_replicas_back_and_tries_the_next():
    def after(seconds):
        passes, pods, other = Passes(), many(3, FOUR), cloud_group("b", plugin(cpu=96))
        assert passes.buy(cloud_group("a", plugin()), other, *pods) == {"a": 3}
        passes.memory.record.grown_at["a"] = NOW - 60
        failed = cloud_group("a", plugin(), 1, size=3, launchFailure={"message": "sold out", "time": n.ago(seconds)})
        decision = passes(failed, other, *pods)
        return (
            bought(decision),
            [(step.action, step.replicas) for step in decision.steps],
            decision.plan.groups[0].backing_off,
        )

    assert after(30) == ({"b": 2}, [("cancel", 2)], True)
    # It is that of an earlier attempt.
    assert after(600) == ({}, [], False)


@pytest.mark.parametrize("was_sent", [False, True])
def test_a_resize_that_does_not_show_counts_as_done_until_its_time_is_up(was_sent):
    passes, cluster = Passes(), [cloud_group("a", plugin()), *many(2, FOUR)]
    assert passes.buy(*cluster) == {"a": 2}
    passes.memory.record.resizes["a"] = Resize(0, 2, NOW, was_sent)
    decision = passes(*cluster, n.pending("more", FOUR), at=299)
    assert (decision.purchases, decision.steps, decision.plan.groups[0].current) == ([], [], 2)
    decision = passes(*cluster, at=300)
    assert (bought(decision), decision.plan.groups[0].backing_off) == ({} if was_sent else {"a": 2}, was_sent)


def test_an_instance_is_deleted_once_although_the_cloud_goes_on_listing_it():
    passes, cluster = (
        Passes(),
        [cloud_group("a", plugin(), 2), *tainted(1), *n.host("a-1", plugin()), running("p", "a-1", FOUR)],
    )
    assert steps(passes(*cluster)) == ["lower"]
    record = passes.memory.record
    record.resizes["a"], record.deleted[instance_key("cloud:///a-0")] = Resize(2, 1, NOW, True), NOW
    assert steps(passes(*cluster, at=100)) == []
    cluster[0]["spec"]["size"] = 1
    assert steps(passes(*cluster, at=200)) == []
    assert steps(passes(*cluster, at=301)) == [("release", False)]


def test_an_instance_that_never_joins_is_given_up_unless_its_group_may_be_another_clusters():
    def after_a_while(*others, grown=False):
        passes, cluster = Passes(), [cloud_group("a", plugin(), 2), *others]
        passes.memory.record.grown_at = {"a": NOW} if grown else {}
        assert steps(passes(*cluster)) == steps(passes(*cluster, at=899)) == []
        return [(step.action, step.instance.name) for step in passes(*cluster, at=900).steps]

    assert after_a_while() == []
    assert after_a_while(*nodes(1), running("p", "a-0", FOUR)) == [("lower", "cloud:///a-1")]
    assert len(after_a_while(grown=True)) == 2
    twins = [b.node(name, providerID="cloud:///a-1") for name in "xy"]
    assert after_a_while(*nodes(1), running("p", "a-0", FOUR), *twins) == []


@pytest.mark.parametrize("is_cloud", [True, False])
def test_two_hundred_empty_nodes_go_in_one_pass_down_to_the_minimum(is_cloud):
    def cluster(**fields):
        if is_cloud:
            return [cloud_group("a", plugin(), 203, least=3, most=300), *nodes(203, **fields)]
        return n.fleet("a", plugin(), 203, least=3, most=300, node=fields)

    passes = Passes()
    assert steps(passes(*cluster())) == [] and steps(passes(*cluster(), at=600)) == ["taint"] * 200
    found = steps(passes(*cluster(taints=[b.taint(n.TAINT, value=str(int(NOW - 10)))])))
    assert (found.count("lower" if is_cloud else "mark"), found.count(("release", False))) == (200, 3)


def test_several_nodes_are_drained_at_once_within_their_budget():
    pods = [running(f"p{at}", f"a-{at}", {b.GPU: 1}, labels={"app": "web"}) for at in range(4)]
    cluster = [cloud_group("a", plugin(), 5), *nodes(5), n.replica_set(), *pods, b.node("own", FOUR)]

    def begun(allowed, **settings):
        passes = Passes(**settings)
        passes(*cluster, b.budget(allowed))
        return len(passes(*cluster, b.budget(allowed), at=600).steps)

    assert (begun(9), begun(9, max_drain_parallelism=3), begun(2, max_drain_parallelism=9)) == (2, 4, 3)
    assert begun(9, max_drain_parallelism=9, max_scale_down_parallelism=2) == 2


def test_cluster_api_is_lowered_only_when_every_marked_machine_can_go():
    def decided(*marked, replicas=3, others=()):
        group, cluster = n.fleet("a", plugin(), replicas=replicas), []
        for name in "xyz":
            marks = {"annotations": {n.DELETE: f"gpuledger/{int(NOW - 5)}/3"}} if name in marked else {}
            taints = [b.taint(n.TAINT, value=str(int(NOW - 10)))]
            cluster += [n.machine(name, group[1], metadata=marks), *n.host(name, plugin(), taints=taints)]
        return steps(Passes()(*group, *cluster, *others))

    assert decided(*"xyz") == ["lower"] * 3
    assert decided(*"xy") == ["lower", "lower", "wait"]
    assert decided(*"xy", others=[running("p", "y", {b.GPU: 1}, owner=None)]) == ["wait", ("release", False), "wait"]
    # The third keeps its taint while the others go.
    assert decided(*"xy", replicas=1) == ["wait"] * 3
