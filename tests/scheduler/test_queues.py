"""Shares, limits and turns, and where a pod goes."""

import json
from fractions import Fraction

import pytest
import yaml

from gpuledger.cluster.selectors import parse_selector
from gpuledger.simulation.profiles import Strategy
from tests import builders as b
from tests.scheduler.builders import dra_node, gpu_node, plan, pod, pods, priority_class, queue


@pytest.mark.parametrize(
    ("cards", "queues", "shares"),
    [
        (10, {"a": (queue("a", 2, weight=3), 20), "b": (queue("b", 2), 20)}, [7, 3]),
        (10, {"a": (queue("a", 8), 1), "b": (queue("b"), 20)}, [1, 9]),
        (10, {"a": (queue("a", 1, weight=0), 20), "b": (queue("b", limit=4), 20)}, [1, 4]),
        (10, {"a": (queue("a", priority=200), 8), "b": (queue("b", 1), 20)}, [8, 2]),
        (4, {"a": (queue("a", 3), 20), "b": (queue("b", -1), 20)}, [3, 4]),
        (9, {"a": (queue("a"), 1), "b": (queue("b"), 20), "c": (queue("c"), 20)}, [1, 4, 4]),
    ],
)
def test_fair_shares(cards, queues, shares):
    objects = [each for name, (it, asked) in queues.items() for each in (it, *pods(name, asked, 1, queue=name))]
    assert list(plan(gpu_node("n1", cards), *objects).shares.values()) == shares


def test_queues_are_served_up_to_their_shares_level_by_level():
    tree = queue("x"), queue("y"), queue("a", parent="x", weight=2), queue("b", parent="x"), queue("c", parent="y")
    result = plan(gpu_node("n1", 12), *tree, *(each for name in "abc" for each in pods(name, 12, 1, queue=name)))
    assert result.shares == {"x": 6, "a": 4, "b": 2, "y": 6, "c": 6}
    assert "".join(sorted(name[0] for name in result.bound)) == "aaaabbcccccc"


def test_what_others_hold_or_cannot_be_used_is_not_shared_out():
    nodes = gpu_node("n1", 4), gpu_node("off", 4, unschedulable=True), gpu_node("theirs", 4, labels={"pool": "b"})
    objects = *nodes, b.pod("other", "n1", {b.GPU: 1}), queue("a"), *pods("a", 9, 1, queue="a")
    result = plan(*objects, node_selector=parse_selector("pool!=b"))
    assert (result.shares, len(result.bound)) == ({"a": 3}, 3)


@pytest.mark.parametrize(
    ("queues", "options", "bound", "words"),
    [
        ([queue("q", 1, 3)], {}, 3, "Queue q has a limit of 3 GPUs"),
        ([queue("q", 1, 3)], {"priority": 100}, 1, "must fit in queue q's quota of 1 GPU"),
        ([queue("q", 1, 3)], {"priority": 100, "labels": {"kai.scheduler/preemptibility": "preemptible"}}, 3, "limit"),
        ([queue("top", 0, 2), queue("q", parent="top")], {}, 2, "Queue top has a limit"),
        ([queue("q", cpu={"limit": 2500})], {"limits": {"cpu": 1}}, 2, "limit of 2.5 CPUs"),
        ([queue("q", memory={"limit": 2000})], {"limits": {"memory": "1Gi"}}, 1, "limit of 2000 MB of memory"),
        ([queue("q") | {"spec": {}}], {}, 0, "limit of 0 GPUs"),
        ([queue("other")], {}, 0, "Its queue q does not exist"),
        ([queue("q"), queue("child", parent="q")], {}, 0, "has children"),
        ([queue("q", parent="q")], {}, 0, "its parent q is missing or unusable"),
        ([queue("q", notes={"gpuledger/model-limit": "H100"})], {}, 0, "must look like"),
        ([queue("q", "plenty")], {}, 0, "could not be read"),
    ],
)
def test_limits_and_quota(queues, options, bound, words):
    objects = gpu_node("n1", 8), *queues, *pods("p", 5, 1, queue="q", **options)
    result = plan(*objects)
    assert len(result.bound) == bound
    assert all(words in reason for reason in result.waiting.values())
    assert "Unschedulable" not in result.codes.values()


def test_the_top_owner_names_the_queue_and_a_deployment_is_inference():
    app = b.deployment(1)
    app["metadata"]["labels"] = {"kai.scheduler/queue": "owners"}
    member = pod("p", 1, queue="own", labels={"pod-template-hash": "x"}, metadata=b.owned_by("ReplicaSet", "app-x"))
    result = plan(gpu_node("n1", 1), queue("owners"), queue("own", 1), priority_class("inference", 125), app, member)
    assert "queue owners's quota" in result.waiting["p"]


def test_a_queue_pays_for_the_devices_that_are_really_chosen():
    cluster = b.nvidia_class(), b.nvidia_class("mig", "mig"), *dra_node("n1", 4), queue("q", 0, 2)
    everything = b.template("all", b.ask(allocationMode="All"))
    assert "needs 4 GPUs" in plan(*cluster, everything, pod("p", queue="q", templates=["all"])).waiting["p"]
    slices = b.node("n2"), b.resource_slice("n2", [b.mig(0, "3g.20gb")])
    either = b.template("either", [b.ask(4), b.ask(of="mig")]), pod("p", queue="q", templates=["either"])
    assert plan(*cluster, *slices, *either).bound == {"p": "n2"}


def test_queues_that_share_a_claim_share_its_cost():
    users = [pod(name, on="n1", queue=name[0], claims=["c"]) for name in ("a1", "a2", "b1")]
    result = plan(b.nvidia_class(), *dra_node("n1", 1), b.claim("c", "gpu-0"), queue("a"), queue("b"), *users)
    assert result.allocated == {"a": Fraction(2, 3), "b": Fraction(1, 3)}


def test_a_model_has_a_limit_of_its_own():
    nodes = gpu_node("h", 3), gpu_node("a100", 4, b.A100), gpu_node("a10", 1, "NVIDIA A10")
    result = plan(*nodes, queue("q", notes={"gpuledger/model-limit": "h100=1, A10=0"}), *pods("p", 6, 1, queue="q"))
    assert sorted(result.bound.values()) == ["a100"] * 4 + ["h"]
    assert result.codes == {"p-5": "OverLimit"}


@pytest.mark.parametrize(("spread", "nodes"), [(False, ["n2", "n2"]), (True, ["n1", "n2"])])
def test_bin_pack_or_spread(spread, nodes):
    cluster = gpu_node("n1", 4), gpu_node("n2", 3), b.node("plain"), pod("cpu", limits={"cpu": 1})
    result = plan(*cluster, *pods("p", 2, 1), gpu_placement=Strategy.SPREAD if spread else Strategy.BINPACK)
    assert sorted(result.bound.values()) == [*nodes, "plain"]


def test_preferences_outweigh_packing():
    term = {"matchExpressions": [{"key": "fast", "operator": "Exists"}]}
    liking = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]}
    nodes = (
        gpu_node("n1", 1, taints=[b.taint(effect="PreferNoSchedule")]),
        gpu_node("n2", 2),
        gpu_node("n3", 8, labels={"fast": 1}),
    )
    assert plan(*nodes, pod("p", 1), pod("q", 1, affinity={"nodeAffinity": liking})).bound == {"p": "n2", "q": "n3"}
    either = b.template("t", [b.ask(4), b.ask(1)]), pod("p", templates=["t"])
    assert plan(b.nvidia_class(), *dra_node("n1", 1), *dra_node("n2", 4), *either).bound == {"p": "n2"}


def test_no_gpu_is_given_out_on_a_node_with_two_allocators():
    cluster = b.nvidia_class(), gpu_node("n1", 2), b.resource_slice("n1", b.gpus(2)), b.template("t")
    result = plan(*cluster, pod("plugin", 1), pod("dra", templates=["t"]), pod("cpu"))
    assert list(result.bound) == ["cpu"]
    assert all("a plugin and DRA both offer" in reason for reason in result.waiting.values())


def test_a_waiting_pod_has_the_words_of_why():
    objects = (
        b.nvidia_class(),
        *dra_node("n1", 1),
        *b.user("holder", "gpu-0"),
        b.template("t"),
        pod("p", templates=["t"]),
    )
    assert plan(*objects).waiting["p"] == b.ledger(*objects).why("ml/p").reasons[0].message


def test_the_command_gives_one_plan_in_every_form(run, save):
    objects = gpu_node("n1", 1), queue("q", 0.5, 1.5, 0.1), *pods("p", 2, 1, queue="q")
    data = json.loads(run("schedule", "-f", save(objects), "-o", "json").stdout)
    assert json.loads(run("schedule", "-f", save(yaml.dump_all(objects), "c.yaml"), "-o", "json").stdout) == data
    assert data["bindings"] == [{"pod": "ml/p-0", "node": "n1", "devices": []}]
    assert (data["queues"][0]["quota"], data["queues"][0]["fairShare"]) == (0.5, 1)
    rows = run("schedule", "-f", save(objects), "-o", "csv").stdout.splitlines()
    assert [row.split(",")[:3] for row in rows[1:]] == [["bind", "ml/p-0", "n1"], ["wait", "ml/p-1", ""]]


@pytest.mark.parametrize(
    "words", [["--apply"], ["--node-selector", "a==" * 2], ["--scheduler-name", ""], ["--reserve-after", "x"]]
)
def test_bad_usage(run, save, words):
    assert run("schedule", "-f", save([b.node()]), *words).exit_code == 2
