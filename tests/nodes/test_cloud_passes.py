"""What is decided for a cloud's groups, which have no Machines to keep state in."""

import pytest

from gpuledger.cluster.cloud_groups import instance_key
from gpuledger.cluster.times import timestamp
from gpuledger.nodes.memory import Resize
from gpuledger.policy.node_templates import encode, key_of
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
    never_shown = Passes()
    never_shown.memory = passes.memory
    assert steps(never_shown(*cluster, at=301)) == ["lower"]
    cluster[0]["spec"]["size"] = 1
    assert steps(passes(*cluster, at=200)) == steps(passes(*cluster, at=301)) == []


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

    # A Node with no providerID may be one of them, unless it is older than they are.
    def unidentified(age):
        (node := b.node("x"))["metadata"]["creationTimestamp"] = timestamp(NOW - age)
        return node, running("q", "x", {"cpu": 1})

    assert after_a_while(*unidentified(-60), grown=True) == []
    assert after_a_while(*nodes(1), running("p", "a-0", FOUR), *unidentified(86400)) == []
    assert len(after_a_while(*unidentified(86400), grown=True)) == 2
    assert len(after_a_while(unidentified(-60)[0], grown=True)) == 2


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


def test_a_node_keeps_its_taint_for_as_long_as_its_instance_takes_to_go():
    """Not every provider says that an instance is being deleted, and a large machine may need half an hour."""
    passes, busy = Passes(), [*n.host("a-1", plugin()), running("p", "a-1", FOUR)]
    passes.memory.record.deleted[instance_key("cloud:///a-0")] = NOW
    group = cloud_group("a", plugin(), 2, size=1)
    assert [steps(passes(group, *tainted(1), *busy, at=at)) for at in (10, 301, 1800)] == [[], [], []]
    assert bought(passes(group, *busy, n.pending("q", FOUR), at=1810)) == {"a": 1}
    assert passes(cloud_group("a", plugin(), 2), *busy, at=1820).plan.groups[0].on_the_way == 1


def test_nodes_that_outlast_their_instances_do_not_halt_scaling():
    passes, group = Passes(), cloud_group("a", plugin())
    dead = nodes(4, taints=[b.taint(n.TAINT, value=str(int(NOW)))], ready="False")
    decision = passes(group, *dead, n.pending("p", FOUR), at=3600)
    assert (steps(decision), bought(decision)) == ([], {"a": 1})
    assert steps(passes(group, *tainted(1), at=3600)) == [("release", False)]


class Remembering(Passes):
    """It keeps the groups' templates, as the controller does."""

    stored = None

    def __call__(self, *objects, at=0):
        decision = super().__call__(*objects, *filter(None, [self.stored]), at=at)
        for group in (each for each in decision.groups if each.to_remember):
            text = encode(group.to_remember, group.provided.made_from)
            self.stored = n.config_map("gpuledger-node-templates", **{key_of(group.object): text})
        return decision


@pytest.mark.parametrize(
    "last",
    [
        nodes(1, unschedulable=True, taints=[b.taint("aws-node-termination-handler/spot-itn")]),
        n.host("a-0", plugin(units=3)),
    ],
    ids=["interrupted", "lost a card"],
)
def test_what_befell_the_last_node_does_not_keep_its_group_from_growing(last):
    passes, pod = Remembering(), n.pending("p", FOUR)
    passes(cloud_group("a", plugin(), 1), *nodes(1))
    assert bought(passes(cloud_group("a", plugin(), 1), *last, pod)) == {"a": 1}
    assert bought(passes(cloud_group("a", plugin()), pod)) == {"a": 1}


def test_two_nodes_with_fewer_cards_are_believed():
    passes, smaller = Remembering(), [obj for name in ("a-0", "a-1") for obj in n.host(name, plugin(units=3))]
    passes(cloud_group("a", plugin(), 1), *nodes(1))
    assert bought(passes(cloud_group("a", plugin(), 2), *smaller, n.pending("p", FOUR))) == {}


def test_a_larger_node_of_a_mixed_group_tells_its_labels_and_taints_but_not_its_size():
    least, labels = plugin(units=1), {"team": "ml", "nvidia.com/gpu.count": "4"}
    group = cloud_group("a", least, 1)
    group["status"]["instances"][0]["differs"] = "larger"
    larger = *nodes(1, labels=labels, taints=[b.taint("team")]), running("busy", "a-0", FOUR)
    welcome = many(2, {b.GPU: 1}, nodeSelector={"team": "ml"}, tolerations=[{"key": "team", "operator": "Exists"}])
    passes, stranger = Remembering(), n.pending("stranger", {b.GPU: 1})
    for cluster in ([group, *larger], [cloud_group("a", least)]):
        assert bought(passes(*cluster, stranger)) == {}
        decision = passes(*cluster, *welcome)
        assert (bought(decision), decision.plan.groups[0].gpus_per_node) == ({"a": 2}, 1)


def test_an_instance_is_not_taken_for_the_node_that_has_its_number_at_another_site():
    group = cloud_group("a", plugin(), size=1)
    group["status"]["instances"] = [{"providerID": "proxmox://west/100"}]
    plan = Passes()(group, b.node("other", FOUR, providerID="proxmox://east/100")).plan
    assert (plan.groups[0].on_the_way, plan.unneeded) == (1, [])
