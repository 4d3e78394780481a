import pytest

from tests import builders as b
from tests.nodes import builders as n
from tests.nodes.builders import fleet, many, plugin
from tests.nodes.test_scale_up import gang, targets

ZONE, FOUR = "topology.kubernetes.io/zone", {b.GPU: 4}
ON = ["--balance-similar-node-groups"]
ONE_ZONE = {"topologyConstraint": {"requiredTopologyLevel": ZONE}}


def zone(name, hardware=None, labels="", nodes=0, **options):
    told = {"labels": f"{ZONE}={name}{labels}"}
    group = fleet(name, hardware or plugin(), nodes, capacity=told, node={"labels": {ZONE: name}}, **options)
    return [*group, *(n.running(f"on-{name}-{at}", f"{name}-{at}", FOUR) for at in range(nodes))]


ZONES = [*zone("a"), *zone("b"), *zone("c")]


@pytest.mark.parametrize(
    ("pods", "sizes"),
    [
        (many(6, FOUR), [2, 2, 2]),
        (many(16, {b.GPU: 1}), [2, 1, 1]),
        (many(6, FOUR, schedulerName="gpuledger"), [2, 2, 2]),
        (gang(6, FOUR), [2, 2, 2]),
        (gang(6, FOUR, **ONE_ZONE), [6, 0, 0]),
        ([*gang(3, FOUR, **ONE_ZONE), *many(4, FOUR)], [3, 2, 2]),
        ([*many(3, FOUR, "c", nodeSelector={ZONE: "c"}), *many(4, FOUR)], [2, 2, 3]),
    ],
)
def test_a_purchase_is_spread_unless_pods_need_one_zone(plan, pods, sizes):
    assert list(targets(plan(*ZONES, *pods, flags=ON)).values()) == sizes


def test_the_smallest_group_grows_first_and_within_its_maximum(plan):
    groups = *zone("a", nodes=3), *zone("b", most=1), *zone("c")
    assert targets(plan(*groups, *many(5, FOUR), flags=ON)) == {"a": 4, "b": 1, "c": 3}
    assert sorted(targets(plan(*ZONES, *many(6, FOUR))).values()) == [0, 0, 6]


@pytest.mark.parametrize(
    ("other", "flags", "is_similar"),
    [
        (zone("b", plugin(cpu=65), ",pool=x"), [], True),
        (zone("b", plugin(cpu=96), ",pool=x"), [], False),
        (zone("b", plugin(units=8), ",pool=x"), [], False),
        (zone("b", labels=",pool=y"), [], False),
        (zone("b", labels=",pool=y"), ["--balancing-ignore-label=pool"], True),
        (zone("b", plugin(cpu=96), ",pool=x"), ["--balancing-label=pool"], True),
        (zone("b", labels=",pool=x"), ["--expander=priority"], False),
    ],
)
def test_which_groups_are_similar(plan, other, flags, is_similar):
    priorities = n.config_map("cluster-autoscaler-priority-expander", priorities="10: [/a$]")
    found = targets(plan(*zone("a", labels=",pool=x"), *other, priorities, *many(4, FOUR), flags=ON + flags))
    assert (found == {"a": 2, "b": 2}) == is_similar


def test_a_group_that_spans_zones_gets_no_gang_that_needs_one(plan):
    group = n.cloud_group("a", plugin(), zones="xy", labels={ZONE: "x"})
    found = plan(group, *gang(2, FOUR, **ONE_ZONE))
    assert (targets(found), "must be in one zone" in found["pods"][0]["reason"]) == ({"a": 0}, True)
    assert targets(plan(group, *gang(2, FOUR))) == {"a": 2}


def test_the_random_expander_varies_with_the_time_and_replays(plan):
    def chosen(seconds):
        found = targets(plan(*ZONES, *many(1, FOUR), flags=["--expander=random", f"--now={n.ago(seconds)}"]))
        return max(found, key=found.get)

    assert len({chosen(seconds) for seconds in range(8)}) > 1 and chosen(0) == chosen(0)
