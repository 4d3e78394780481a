import pytest

from gpuledger.nodes.memory import Failure
from tests import builders as b
from tests.nodes import builders as n
from tests.nodes.builders import NOW, dra, fleet, plugin, provisioning_request
from tests.nodes.test_passes import Passes, steps
from tests.nodes.test_scale_up import gang, outcomes, targets

FOUR = {b.GPU: 4}
ON = ["--enable-provisioning-requests"]
WAITING, FOUND = ("Provisioned", False, "WaitingForNodes"), ("Provisioned", True, "CapacityIsFound")
NOT_FOUND = ("Provisioned", False, "CapacityIsNotFound")


def answers(plan):
    return [(each["condition"], each["status"], each["reason"]) for each in plan["provisioningRequests"]]


def granted(seconds):
    return [("Provisioned", "True", "CapacityIsFound", seconds)]


@pytest.mark.parametrize("key", [n.CONSUMES, "cluster-autoscaler.kubernetes.io/consume-provisioning-request"])
@pytest.mark.parametrize("flags", [[], ON])
def test_a_consumer_buys_nothing_alone_or_in_a_gang(plan, key, flags):
    members = gang(2, FOUR)
    for pod in members[1:]:
        pod["metadata"]["annotations"][key] = "absent"
    found = plan(*fleet("a", plugin()), n.pending("p", FOUR, annotations={key: "absent"}), *members, flags=flags)
    assert (targets(found), set(outcomes(found).values())) == ({"a": 0}, {"waits"})


@pytest.mark.parametrize(
    ("nodes", "count", "options", "target", "answer"),
    [
        (0, 4, {}, 4, WAITING),
        (1, 4, {}, 4, WAITING),
        (1, 1, {}, 1, FOUND),
        (0, 11, {}, 0, NOT_FOUND),
        (0, 11, {"parameters": {"noRetry": "true"}}, 0, NOT_FOUND),
        (0, 2, {"schedulerName": "gpuledger", "schedulingGates": [{"name": "queue"}]}, 2, WAITING),
        (2, 2, {"buys": False}, 2, FOUND),
        (1, 2, {"buys": False}, 1, NOT_FOUND),
        (1, 2, {"buys": False, "parameters": {"noRetry": "true"}}, 1, ("Failed", True, "CapacityIsNotFound")),
        (0, 1, {"age": 8 * n.DAY}, 0, ("Failed", True, "Expired")),
        (0, 2**31 - 1, {}, 0, ("Failed", True, "FailedToCreatePods")),
    ],
)
def test_a_request_gets_all_its_nodes_or_none(plan, nodes, count, options, target, answer):
    found = plan(*fleet("a", plugin(), nodes), *provisioning_request("r", count, FOUR, **options), flags=ON)
    assert (targets(found), answers(found), found["pods"]) == ({"a": target}, [answer], [])


def test_requests_are_read_only_when_enabled_and_only_those_of_our_classes(plan):
    group, (template, request) = fleet("a", plugin()), provisioning_request("r", 1, FOUR)
    assert targets(plan(*group, template, request)) == {"a": 0}
    request["spec"]["provisioningClassName"] = "queued-provisioning.gke.io"
    theirs = provisioning_request("s", 1, FOUR, buys=False, parameters={"processorInstance": "other"})
    found = plan(*group, template, request, *theirs, flags=ON)
    assert (targets(found), answers(found)) == ({"a": 0}, [])


def test_a_missing_template_fails_the_request_only_after_a_while(plan):
    found = [answers(plan(provisioning_request("r", 1, age=age)[1], flags=ON)) for age in (5, 300)]
    assert found == [[("Provisioned", False, "FailedToCreatePods")], [("Failed", True, "FailedToCreatePods")]]


def test_each_pod_gets_a_claim_of_its_own_and_pod_sets_may_need_different_groups(plan):
    workers, request = provisioning_request("r", 3, templates=["t"])
    leader, _ = provisioning_request("leader", 1, {"cpu": 100})
    request["spec"]["podSets"].append({"podTemplateRef": {"name": "leader"}, "count": 1})
    groups = *fleet("a", dra()), *fleet("cpus", n.Hardware(cpu=128))
    found = plan(*groups, b.nvidia_class(), b.template("t", b.ask(2)), workers, leader, request, flags=ON)
    assert targets(found) == {"a": 2, "cpus": 1}


def test_a_required_topology_is_kept(plan):
    template, request = provisioning_request("r", 4, FOUR)
    template["template"]["metadata"]["annotations"] = {"kueue.x-k8s.io/podset-required-topology": "rack"}
    groups = [
        obj
        for name, most in (("a", 3), ("b", 4))
        for obj in fleet(name, plugin(), most=most, capacity={"labels": f"rack={name}"})
    ]
    assert targets(plan(*groups, template, request, flags=ON)) == {"a": 0, "b": 4}


def test_two_requests_do_not_get_the_same_room(plan):
    older, newer = (provisioning_request(name, 1, FOUR, buys=False, age=age) for name, age in (("r", 90), ("q", 30)))
    assert answers(plan(*fleet("a", plugin(), 1), *older, *newer, flags=ON)) == [NOT_FOUND, FOUND]


def test_nodes_that_are_only_on_their_way_are_no_capacity(plan):
    starting = fleet("a", plugin(), 1, node={"up": False, "age": 60})
    found = [
        answers(plan(*starting, *provisioning_request("r", 1, FOUR, buys=buys), flags=ON)) for buys in (False, True)
    ]
    assert found == [[NOT_FOUND], [WAITING]]


def test_a_booking_holds_its_room_for_ten_minutes_or_until_it_is_used(plan):
    group, other = fleet("a", plugin(), 2), n.pending("other", FOUR)
    consumers = [n.running(f"c{at}", f"a-{at}", FOUR, annotations={n.CONSUMES: "r"}) for at in range(2)]

    def after(seconds, *pods):
        found = plan(*group, *provisioning_request("r", 2, FOUR, conditions=granted(seconds)), *pods, flags=ON)
        return targets(found)["a"], found["unneeded"], answers(found)[0][2]

    assert after(599) == after(599, consumers[0]) == (2, [], "CapacityIsFound")
    assert after(599, n.pending("c", FOUR, annotations={n.CONSUMES: "r"}))[0] == 2
    assert after(599, other)[0] == after(599, consumers[0], other)[0] == 3
    assert after(600) == (2, ["a-0", "a-1"], "CapacityReservationTimeExpired")
    assert after(10, *consumers) == (2, [], "CapacityBookingConsumed")


def test_a_request_is_bought_for_once_and_keeps_its_nodes_from_later_pods():
    passes, request = Passes(enable_provisioning_requests=True), provisioning_request("r", 3, FOUR)
    assert passes.buy(*fleet("a", plugin()), *request) == {"a": 3}
    assert passes(*fleet("a", plugin(), replicas=3), *request).purchases == []
    (purchase,) = passes(*fleet("a", plugin(), replicas=3), *request, n.pending("p", FOUR)).purchases
    assert (purchase.nodes, [pod.ref.name for pod in purchase.pods]) == (1, ["p"])
    awaiting = provisioning_request("r", 3, FOUR, conditions=[("Provisioned", "False", "WaitingForNodes", 60)])
    ((_, condition),) = passes(*fleet("a", plugin(), 3), *awaiting).conditions
    assert (condition.status, condition.reason, condition.last_transition_time) == (
        "True",
        "CapacityIsProvisioned",
        n.ago(0),
    )


@pytest.mark.parametrize("asking", [provisioning_request("r", 3, FOUR), gang(3, FOUR)])
def test_what_came_of_a_failed_purchase_is_topped_up_or_given_back(asking):
    def after_failure(*others):
        passes = Passes(enable_provisioning_requests=True)
        assert passes(*fleet("a", plugin()), *asking).purchases[0].is_for_gang
        assert passes.buy(*fleet("a", plugin()), *asking) == {"a": 3}
        record = passes.memory.record
        record.added_at = record.grown_for_gang_at["fleet/a"] = NOW - 60
        record.fail_purchase("fleet/a", Failure("sold out", NOW), NOW, passes.settings)
        group = fleet("a", plugin(), 1, replicas=3)
        new = n.machine("new", group[1], age=30), *n.host("new", plugin(), age=20, up=False)
        unjoined = n.machine("unjoined", group[1], joined=False, age=30)
        busy = n.running("p", "a-0", FOUR)
        return passes(*group, *new, unjoined, busy, *asking, *others)

    decision = after_failure()
    assert (sorted(steps(decision)), decision.purchases) == (["mark", "taint"], [])
    decision = after_failure(*fleet("b", plugin()))
    assert (steps(decision), [(each.group.name, each.nodes) for each in decision.purchases]) == ([], [("fleet/b", 1)])


@pytest.mark.parametrize("bound", [0, 1])
def test_a_booking_keeps_the_nodes_of_one_rack_where_its_pods_need_one(plan, bound):
    template, request = provisioning_request("r", 2, FOUR, conditions=granted(10))
    template["template"]["metadata"]["annotations"] = {"kueue.x-k8s.io/podset-required-topology": "rack"}
    others = [b.node(name, FOUR, {"rack": name}) for name in "xy"]
    consumers = [n.running("c", "a-0", FOUR, annotations={n.CONSUMES: "r"})][:bound]
    group = fleet("a", plugin(), 2, node={"labels": {"rack": "a"}})
    assert plan(*group, *others, template, request, *consumers, flags=ON)["unneeded"] == []
