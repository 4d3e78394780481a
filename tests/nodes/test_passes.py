"""What happens from one pass to the next."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuledger.nodes.decide import decide
from gpuledger.nodes.memory import NodeMemory, Order, Record, pod_id
from gpuledger.nodes.settings import NodeSettings, Range
from gpuledger.nodes.situation import OutsideSources
from gpuledger.policy.node_templates import encode, key_of
from tests import builders as b
from tests.nodes import builders as n
from tests.nodes.builders import NOW, books_of, dra, fleet, many, plugin, running
from tests.nodes.fewest import bought_and_fewest, random_case

ONE = {b.GPU: 1}


class Passes:
    def __init__(self, **settings):
        self.settings, self.memory = NodeSettings(**settings), NodeMemory()

    def __call__(self, *objects, at=0):
        decision = decide(books_of(objects), OutsideSources(), self.settings, self.memory, NOW + at)
        self.memory = decision.memory
        return decision

    def buy(self, *objects):
        """Returns the nodes by group, and leaves only what outlasts a restart."""
        purchases = self(*objects).purchases
        orders = {each.group.name: Order(tuple(map(pod_id, each.pods))) for each in purchases}
        self.memory = NodeMemory(Record.decode(Record(orders=orders).encode()))
        return {each.group.object.ref.name: each.nodes for each in purchases}


def steps(decision):
    return [(step.action, step.failed) if step.action == "release" else step.action for step in decision.steps]


requests = st.tuples(st.sampled_from([0, 1, 2, 3, 4, 8]), st.integers(1, 40), st.sampled_from(["", "", "a", "b"]))
shapes = st.tuples(st.sampled_from([0, 2, 4, 8]), st.sampled_from([32, 64]), st.integers(1, 6), st.booleans())


@given(
    st.lists(requests, min_size=1, max_size=12),
    st.tuples(shapes, shapes, shapes),
    st.integers(0, 60),
    st.lists(st.tuples(st.sampled_from([2, 4, 8]), st.sampled_from("ab")), max_size=3),
)
def test_pods_are_bought_for_once_and_within_every_bound(asks, groups, most_cards, empty_nodes):
    pods = [b.nvidia_class(extendedResourceName=b.GPU)] + [
        n.pending(f"p{at}", {b.GPU: gpus, "cpu": cpu}, nodeSelector={"pool": pool} if pool else {})
        for at, (gpus, cpu, pool) in enumerate(asks)
    ]

    def cluster(sizes):
        for at, (cards, pool) in enumerate(empty_nodes):
            yield b.node(f"own-{at}", {b.GPU: cards}, labels={"pool": pool})
        for name, (cards, cpu, most, is_dra) in zip("abc", groups, strict=True):
            hardware = dra(count=cards, cpu=cpu) if is_dra else plugin(units=cards, cpu=cpu)
            yield from fleet(
                name, hardware, replicas=sizes.get(name, 0), most=most, capacity={"labels": f"pool={name}"}
            )

    passes = Passes(gpu_totals=(("*", Range(0, most_cards)),))
    bought = passes.buy(*cluster({}), *pods)
    assert all(bought.get(name, 0) <= group[2] for name, group in zip("abc", groups, strict=True))
    assert sum(bought.get(name, 0) * group[0] for name, group in zip("abc", groups, strict=True)) <= most_cards
    assert passes(*cluster(bought), *pods).purchases == []


def test_a_pod_that_was_bought_for_leaves_the_room_that_others_were_counted_in():
    pods = [n.pending("first", {b.GPU: 4}, nodeSelector={"pool": "a"}), n.pending("second", {b.GPU: 2})]
    own = b.node("own", {b.GPU: 4}, labels={"pool": "a"})
    passes, groups = Passes(), {"a": plugin(units=4), "b": plugin(units=2)}

    def cluster(sizes):
        for name, hardware in groups.items():
            yield from fleet(name, hardware, replicas=sizes.get(name, 0), capacity={"labels": f"pool={name}"})

    assert passes.buy(*cluster({}), own, *pods) == {"b": 1}
    decision = passes(*cluster({"b": 1}), own, *pods)
    assert (decision.purchases, [pod.outcome for pod in decision.plan.pods]) == ([], ["fits", "coming"])


def test_a_group_that_grows_does_not_change_where_pods_are_seated():
    def seat(replicas):
        nodes = *fleet("a", plugin(), 1, replicas=replicas), *fleet("b", plugin(), 1)
        (pod,) = Passes()(*nodes, running("held", "b-0", ONE), n.replica_set(), n.pending("p", ONE)).plan.pods
        return pod.reason

    assert seat(1) == seat(2) == "it fits on b-0"


def test_never_fewer_nodes_than_the_pods_need_and_seldom_more():
    rng = random.Random(1)
    extra = [bought - fewest for bought, fewest in (bought_and_fewest(*random_case(rng)) for _ in range(60))]
    assert set(extra) <= {0, 1} and sum(extra) <= 3


def test_a_pass_leaves_the_cluster_as_it_was():
    starting = fleet("b", dra(), 1, node={"age": 60, "up": False, "unschedulable": True})
    light = [running("p", "a-0", claims=["c"]), b.claim("c", "gpu-0", on="a-0"), n.replica_set()]
    asking = [b.nvidia_class(), b.template("t", b.ask(4)), *many(5, templates=["t"])]
    books = books_of([*fleet("a", dra(), 3), *starting, *light, *asking])
    before, counts = sorted(map(repr, books.snapshot.objects())), books.counts
    plans = [decide(books, OutsideSources(), NodeSettings(), NodeMemory(), NOW).to_data() for _ in range(2)]
    assert (sorted(map(repr, books.snapshot.objects())), books.counts, plans[0]) == (before, counts, plans[1])


def test_no_other_group_is_grown_while_a_new_node_is_being_partitioned():
    mig = "nvidia.com/mig-1g.5gb"
    passes, pods, other = Passes(), many(7, {mig: 1}), fleet("b", plugin(mig, 28))
    assert passes.buy(*fleet("a", plugin(mig, 7)), *other, *pods) == {"a": 1}
    whole = fleet("a", plugin(units=1), 1, described=False, capacity=plugin(mig, 7).capacity(), node={"age": 0})
    assert passes(*whole, *other, *pods, at=60).purchases == passes(*whole, *other, *pods, at=899).purchases == []
    assert passes(*whole, *other, *pods, at=901).purchases == []
    assert [each.group.name for each in passes(*whole, *other, *pods, at=932).purchases] == ["fleet/b"]


def test_the_last_node_seen_is_the_template_until_the_group_changes(plan):
    (group,) = Passes()(*fleet("a", dra(count=2), 1, described=False)).groups
    text = encode(group.to_remember, group.provided.made_from)
    model = b.template("t", b.ask(1, where=f"device.attributes['{b.NVIDIA}'].productName == '{b.H100}'"))

    def row(stored, **options):
        config = n.config_map("gpuledger-node-templates", **{key_of(group.object): stored})
        found = plan(n.node_group("a", **options), config, b.nvidia_class(), model, *many(3, templates=["t"]))
        return found["groups"][0]["template"], found["groups"][0]["target"], len(found["warnings"])

    assert row(text) == ("remembered", 2, 0)
    assert row(text, hardware=plugin()) == ("annotations", 0, 0)
    assert row(json.dumps(json.loads(text) | {"version": 2})) == row(text[:50]) == (None, 0, 1)


def test_a_group_backs_off_for_longer_each_time_and_another_is_used():
    passes, pods = Passes(), many(4, ONE)

    def late(count, age):
        return fleet("a", plugin(), count, node={"up": False, "age": age})

    assert passes(*late(1, 900), *pods).purchases == []
    assert [each.group.name for each in passes(*late(1, 900), *fleet("b", plugin(units=8)), *pods).purchases] == [
        "fleet/b"
    ]
    assert passes(*late(1, 900), *pods, at=300).purchases
    assert passes(*late(2, -300), *pods, at=1200).purchases == passes(*late(2, -300), *pods, at=1799).purchases == []
    assert passes(*late(2, -300), *pods, at=1800).purchases


def test_replicas_that_get_no_machine_stop_counting_and_are_not_asked_for_again():
    passes, cluster = Passes(), [*fleet("a", plugin(), replicas=1), *fleet("b", plugin(units=8)), *many(4, ONE)]
    assert passes(*cluster).purchases == passes(*cluster, at=899).purchases == []
    assert [each.group.name for each in passes(*cluster, at=900).purchases] == ["fleet/b"]


def test_a_drain_begins_after_the_waiting_times():
    passes, idle = Passes(max_scale_down_parallelism=1), fleet("a", plugin(), 2)
    assert steps(passes(*idle)) == steps(passes(*idle, at=599)) == []
    assert steps(passes(*idle, at=600)) == ["taint"]
    for name, seconds in (("added_at", 600), ("failed_at", 180)):
        passes.memory.record = replace(Record(), **{name: NOW + 600})
        assert steps(passes(*idle, at=599 + seconds)) == [] and steps(passes(*idle, at=600 + seconds)) == ["taint"]
    passes(*idle, *(running(name, name, {b.GPU: 4}) for name in ("a-0", "a-1")), at=2000)
    assert steps(passes(*idle, at=2001)) == []


def draining(*, tainted=10, mark=None, replicas=2, annotations=None):
    """a-1 is being removed."""
    group = fleet("a", plugin(), 1, replicas=replicas)
    taints = [] if tainted is None else [b.taint(n.TAINT, value=str(int(NOW - tainted)))]
    marks = {"annotations": {n.DELETE: f"gpuledger/{int(NOW - 5)}/{mark}"}} if mark else {}
    going = [
        n.machine("a-1", group[1], metadata=marks),
        *n.host("a-1", plugin(), taints=taints, annotations=annotations),
    ]
    return [*group, *going, n.replica_set(), running("busy", "a-0", {b.GPU: 3})]


def terminating(seconds):
    pod = running("p", "a-1", ONE)
    pod["metadata"]["deletionTimestamp"] = n.ago(seconds)
    return pod


POD = running("p", "a-1", ONE, labels={"app": "web"})
CALLED_OFF, FAILED = ("release", False), ("release", True)


@pytest.mark.parametrize(
    ("cluster", "step"),
    [
        ([*draining(tainted=1), POD], "wait"),
        ([*draining(), POD], "evict"),
        ([*draining(), POD, b.budget(0)], "evict"),
        ([*draining(tainted=126), POD], FAILED),
        ([*draining(), terminating(0)], "wait"),
        ([*draining(), terminating(61)], "mark"),
        ([*draining(tainted=9999)], FAILED),
        ([*draining(), running("p", "a-1", ONE, owner=None)], CALLED_OFF),
        ([*draining(), POD, running("thief", "a-0", ONE)], CALLED_OFF),
        ([*draining(), n.pending("q", {b.GPU: 4})], CALLED_OFF),
        ([*draining(), b.pod("p", "elsewhere", claims=["absent"])], "wait"),
        (draining(annotations={"delay-deletion.cluster-autoscaler.kubernetes.io/logs": ""}), "wait"),
        (draining(), "mark"),
        (draining(mark=2), "lower"),
        ([*draining(mark=2), POD], FAILED),
        (draining(mark=2, tainted=None), CALLED_OFF),
        (draining(mark=2, replicas=1, tainted=9999), "wait"),
        ([*draining(mark=2, replicas=1), *many(2, {b.GPU: 4})], "wait"),
        # The replicas were lowered, and the provider took another machine.
        (draining(mark=3), FAILED),
    ],
)
def test_any_process_takes_the_next_step_from_the_taint_and_the_mark(cluster, step):
    decision = Passes()(*cluster)
    assert (steps(decision), decision.purchases) == ([step], [])
    assert decision.steps[0].instance.name == "a-1"


def test_a_taint_in_a_group_that_is_no_longer_managed_is_taken_off_in_time():
    cluster = draining()
    cluster[0]["metadata"]["annotations"] = {}
    assert steps(Passes()(*cluster)) == [] and steps(Passes()(*cluster, at=900)) == [CALLED_OFF]


def test_a_machine_that_never_joined_is_given_up_but_not_one_whose_node_is_unseen():
    group = fleet("a", plugin(), replicas=1)
    assert steps(Passes()(*group, n.machine("m", group[1], joined=False, age=901))) == ["mark"]
    assert steps(Passes()(*group, n.machine("m", group[1], joined=False, age=899))) == []
    assert steps(Passes()(*group, n.machine("m", group[1], age=901))) == []
