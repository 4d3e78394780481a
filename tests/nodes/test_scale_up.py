import json

import pytest

from tests import builders as b
from tests.nodes import builders as n
from tests.nodes.builders import dra, fleet, many, pending, plugin

AMD, I915 = "amd.com/gpu", "gpu.intel.com/i915"
ONE = {b.GPU: 1}
CLAIMS = [b.nvidia_class(), b.template("one", b.ask(1))]
MEMORY = f"device.capacity['{b.NVIDIA}'].memory.compareTo(quantity('60Gi')) >= 0"
HOST = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def targets(plan):
    return {group["name"].removeprefix("fleet/"): group["target"] for group in plan["groups"]}


def outcomes(plan):
    return {pod["pod"].removeprefix("ml/"): pod["outcome"] for pod in plan["pods"]}


def gang(size, limits, *, present=None, name="g", **spec):
    group = b.resource("scheduling.run.ai/v2alpha2", "PodGroup", name, "ml", spec={"minMember": size, **spec})
    return [group, *many(size if present is None else present, limits, name, annotations={"pod-group-name": name})]


@pytest.mark.parametrize("resource", [b.GPU, AMD, I915, "nvidia.com/mig-1g.10gb", "example.org/npu"])
@pytest.mark.parametrize("kind", ["MachineDeployment", "MachineSet", "MachinePool"])
def test_a_plugin_group_starts_from_zero(plan, resource, kind):
    groups = [*fleet("a", plugin(resource, 2), kind=kind, version=n.V1BETA1), *fleet("other", plugin("a.io/b"))]
    assert targets(plan(*groups, *many(5, {resource: 1}))) == {"a": 3, "other": 0}


@pytest.mark.parametrize("driver", [b.NVIDIA, "gpu.amd.com", "gpu.intel.com", "npu.example.org"])
def test_a_dra_group_starts_from_zero(plan, driver):
    asking = [n.driver_class(driver), b.template("t", b.ask(2, of=driver)), *many(3, templates=["t"])]
    assert targets(plan(*fleet("a", dra(driver)), *fleet("b", plugin()), *asking)) == {"a": 2, "b": 0}


def test_an_extended_resource_that_dra_serves_starts_a_dra_group(plan):
    assert targets(plan(*fleet("a", dra()), b.nvidia_class(extendedResourceName=b.GPU), *many(5, ONE))) == {"a": 2}


def test_a_claim_that_selects_on_memory_starts_the_group_that_has_it(plan):
    sizes = {name: {"devices": [{"capacity": {"memory": size}}]} for name, size in (("a", "40Gi"), ("b", "80Gi"))}
    groups = [obj for name, devices in sizes.items() for obj in fleet(name, dra(), devices=devices)]
    asking = [b.nvidia_class(), b.template("t", b.ask(1, where=MEMORY)), pending("p", templates=["t"])]
    assert targets(plan(*groups, *fleet("c", dra()), *asking)) == {"a": 0, "b": 1, "c": 0}
    assert "gpuledger/devices" in plan(*fleet("c", dra()), *asking)["pods"][0]["reason"]


def test_shares_of_a_described_device_are_packed_together(plan):
    devices = {"devices": [{"capacity": {"memory": "80Gi"}, "allowMultipleAllocations": True}]}
    share = b.template("t", b.ask(1, capacity={"requests": {"memory": "20Gi"}}))
    found = plan(*fleet("a", dra(count=1), devices=devices), b.nvidia_class(), share, *many(8, templates=["t"]))
    assert targets(found) == {"a": 2}


@pytest.mark.parametrize(
    ("options", "cards"),
    [
        ({"hardware": plugin(units=2), "devices": {"unitsPerCard": 4}}, 2),
        ({"hardware": plugin(units=8), "capacity": {"labels": "nvidia.com/gpu.replicas=4"}}, 2),
        (
            {
                "hardware": plugin(units=2),
                "devices": {"unitsPerCard": 4},
                "capacity": {"labels": "nvidia.com/gpu.count=2"},
            },
            2,
        ),
        ({"hardware": plugin("nvidia.com/mig-1g.5gb", 14)}, 2),
        (
            {
                "hardware": dra(),
                "devices": {"devices": [{"count": 7, "attributes": {"type": "mig", "profile": "1g.5gb"}}]},
            },
            1,
        ),
    ],
)
def test_a_template_counts_cards_and_not_units(plan, options, cards):
    assert plan(*fleet("a", **options))["groups"][0]["gpusPerNode"] == cards


@pytest.mark.parametrize(
    ("annotations", "cause"),
    [
        ({"gpuledger/devices": "{"}, "gpuledger/devices"),
        ({"gpuledger/devices": '{"version": 2}'}, "version 2"),
        ({"gpuledger/devices": '{"version": 1, "device": []}'}, "unknown field device"),
        ({"gpuledger/devices": '{"version": 1, "devices": [{"capacity": {"memory": "lots"}}]}'}, "not a quantity"),
        ({"gpuledger/devices": '{"version": 1, "devices": [{"attributes": {"a": {"text": "b"}}}]}'}, "not known"),
        ({f"{n.CAPACITY}gpu-count": "99999999"}, "gpu-count"),
        ({f"{n.CAPACITY}cpu": "many"}, "cpu"),
        ({f"{n.CAPI}/cluster-api-autoscaler-node-group-min-size": "11"}, "above its maximum"),
        ({f"{n.CAPI}/cluster-api-autoscaler-node-group-max-size": "ten"}, "max-size"),
        ({f"{n.CAPI}/autoscaling-options-scaledownunneededtime": "soon"}, "scaledownunneededtime"),
    ],
)
def test_a_bad_annotation_is_named_and_stops_no_other_group(plan, annotations, cause):
    found = plan(
        *fleet("a", dra(), annotations=annotations), *fleet("b", dra()), *CLAIMS, pending("p", templates=["one"])
    )
    assert targets(found).get("a", 0) == 0 and targets(found)["b"] == 1
    assert any(cause in warning and "fleet/a" in warning for warning in found["warnings"])


def test_capacity_comes_from_the_providers_template_and_annotations_override_it(plan):
    status = {"capacity": {"cpu": "8", "memory": "32Gi", b.GPU: "1"}, "nodeInfo": {"architecture": "arm64"}}
    provider = b.resource(f"infrastructure.{n.V1BETA2}", "DockerMachineTemplate", "a", "fleet", status=status)
    pods = many(4, ONE, nodeSelector={"kubernetes.io/arch": "arm64"})
    assert targets(plan(n.node_group("a"), provider, *pods)) == {"a": 4}
    more = n.node_group("a", capacity={"gpu-type": b.GPU, "gpu-count": 2})
    assert targets(plan(more, provider, *pods)) == {"a": 2}
    assert "no capacity annotations" in plan(n.node_group("a"), *pods)["pods"][0]["reason"]


def test_labels_and_taints_of_the_annotations_hold(plan):
    group = fleet("a", plugin(), capacity={"labels": "pool=x,junk", "taints": "gpu=yes:NoSchedule,junk"})
    tolerant = {"tolerations": [{"key": "gpu", "operator": "Exists"}]}
    pods = [
        pending("right", ONE, nodeSelector={"pool": "x"}, **tolerant),
        pending("elsewhere", ONE, nodeSelector={"pool": "y"}, **tolerant),
        pending("intolerant", ONE),
    ]
    assert outcomes(plan(*group, *pods)) == {"right": "buy", "elsewhere": "unhelped", "intolerant": "unhelped"}


def test_a_live_node_is_the_template_without_its_faults(plan):
    faults = {"healthy": {b.GPU: 1}, "taints": [b.taint("node.kubernetes.io/disk-pressure")], "unschedulable": True}
    group = fleet("a", plugin(units=8), 1, capacity={"gpu-count": 2}, node=faults)
    found = plan(*group, *many(2, {b.GPU: 8}))
    assert (found["groups"][0]["template"], targets(found)) == ("node", {"a": 3})


def test_daemon_sets_take_their_part_of_each_new_node(plan):
    def daemons(name, **spec):
        return b.resource("apps/v1", "DaemonSet", name, "ml", spec={"template": b.pod_template({"cpu": 8}, **spec)})

    cluster = [*fleet("a", plugin()), *many(4, {"cpu": 16, **ONE}), daemons("other", nodeSelector={"no": "match"})]
    assert targets(plan(*cluster)) == {"a": 1}
    assert targets(plan(*cluster, daemons("logs"))) == {"a": 2}


def test_pods_that_share_a_claim_need_one_gpu(plan):
    sharing = [b.nvidia_class(), b.unallocated("shared"), *many(3, {"cpu": 20}, claims=["shared"])]
    assert targets(plan(*fleet("a", dra(count=1)), *fleet("small", dra(count=1, cpu=20)), *sharing)) == {
        "a": 1,
        "small": 0,
    }
    found = plan(*fleet("a", dra(count=1, cpu=40)), *sharing)
    assert targets(found) == {"a": 1} and sorted(outcomes(found).values()) == ["buy", "buy", "unhelped"]


def test_room_that_exists_is_used_first(plan):
    found = plan(*fleet("a", plugin(), 1), n.running("r", "a-0", {b.GPU: 2}), *many(6, ONE))
    assert targets(found) == {"a": 2} and list(outcomes(found).values()).count("fits") == 2


@pytest.mark.parametrize(
    "pod",
    [
        b.pod("p", None, ONE),
        pending("p", ONE, priority=-11),
        pending("p", ONE, age=10),
        pending("p", ONE, age=100, annotations={"cluster-autoscaler.kubernetes.io/pod-scale-up-delay": "2m"}),
        pending("p", ONE, schedulingGates=[{"name": "kueue.x-k8s.io/admission"}]),
        pending("p", ONE, status={"nominatedNodeName": "a-0"}),
        pending("p", ONE, owner=("DaemonSet", "d")),
        pending("p", ONE, schedulerName="gpuledger", labels={"kai.scheduler/queue": "absent"}),
        pending("p", templates=["absent"]),
        pending("p", {b.GPU: 5}),
    ],
)
def test_pods_that_nothing_is_bought_for(plan, pod):
    queue = b.resource("scheduling.run.ai/v2", "Queue", "q")
    assert targets(plan(*fleet("a", plugin(), 1), n.running("r", "a-0", {b.GPU: 4}), queue, pod)) == {"a": 1}


def test_only_the_pods_within_a_queues_limit_get_nodes(plan):
    limits = {name: {"quota": -1, "limit": 4 if name == "gpu" else -1} for name in ("gpu", "cpu", "memory")}
    queue = b.resource("scheduling.run.ai/v2", "Queue", "q", spec={"resources": limits})
    pods = many(10, ONE, schedulerName="gpuledger", labels={"kai.scheduler/queue": "q"})
    assert targets(plan(*fleet("a", plugin(units=2)), queue, *pods)) == {"a": 2}


def test_a_gang_gets_all_its_nodes_or_none(plan):
    whole = {b.GPU: 4}
    assert targets(plan(*fleet("a", plugin(), most=3), *gang(3, whole))) == {"a": 3}
    assert targets(plan(*fleet("a", plugin(), most=3), *gang(3, whole, present=2))) == {"a": 0}
    assert targets(plan(*fleet("a", plugin(), most=3), *gang(2, whole, present=5))) == {"a": 3}
    assert targets(plan(*fleet("a", plugin()), *gang(3, whole), flags=["--gpu-total=*:0:11"])) == {"a": 0}
    found = plan(*fleet("a", plugin(), most=2), *gang(3, whole))
    assert targets(found) == {"a": 0} and "must start together" in found["pods"][0]["reason"]


def test_a_gang_uses_room_that_exists_and_may_span_groups(plan):
    whole = {b.GPU: 4}
    assert targets(plan(*fleet("a", plugin(), 1), *gang(3, whole))) == {"a": 3}
    assert targets(plan(*fleet("a", plugin(), most=2), *fleet("b", plugin(), most=2), *gang(3, whole))) == {
        "a": 2,
        "b": 1,
    }
    leader = pending("lead", {"cpu": 100}, annotations={"pod-group-name": "g"})
    groups = [*fleet("a", plugin()), *fleet("cpu", n.Hardware(cpu=128))]
    assert targets(plan(*groups, *gang(3, whole, present=2), leader)) == {"a": 2, "cpu": 1}


def test_a_gang_with_a_required_topology_stays_in_one_domain(plan):
    zones = [obj for zone in "ab" for obj in fleet(zone, plugin(), most=2, capacity={"labels": f"zone={zone}"})]
    constraint = {"topologyConstraint": {"requiredTopologyLevel": "zone"}}
    assert targets(plan(*zones, *gang(2, {b.GPU: 4}, **constraint))) == {"a": 2, "b": 0}
    assert targets(plan(*zones, *gang(3, {b.GPU: 4}, **constraint))) == {"a": 0, "b": 0}


@pytest.mark.parametrize(("key", "nodes"), [(HOST, 3), ("zone", 1)])
def test_pods_that_repel_each_other(plan, key, nodes):
    apart = {"podAntiAffinity": {REQUIRED: [{"topologyKey": key, "labelSelector": {"matchLabels": {"app": "x"}}}]}}
    pods = many(3, ONE, labels={"app": "x"}, affinity=apart)
    assert targets(plan(*fleet("a", plugin(), capacity={"labels": "zone=a"}), *pods)) == {"a": nodes}


def test_least_waste_weighs_gpus_first(plan):
    groups = [*fleet("eight", plugin(units=8, cpu=16)), *fleet("two", plugin(units=2, cpu=256))]
    assert targets(plan(*groups, *many(2, {"cpu": 8, **ONE}))) == {"eight": 0, "two": 1}
    assert targets(plan(*groups, *many(8, {"cpu": 2, **ONE}))) == {"eight": 1, "two": 0}
    assert targets(plan(*groups, *fleet("cpu", n.Hardware(cpu=999)), pending("p", {"cpu": 16})))["cpu"] == 1


def test_one_pass_grows_several_groups(plan):
    groups = [*fleet("a", plugin()), *fleet("b", plugin(AMD))]
    assert targets(plan(*groups, *many(5, ONE), *many(1, {AMD: 1}, "q"))) == {"a": 2, "b": 1}


def test_price_expander(plan, save):
    def group(name, cards, model, instance_type=""):
        labels = {"labels": f"node.kubernetes.io/instance-type={instance_type}"}
        return fleet(name, plugin(units=cards), devices={"model": model}, capacity=labels)

    groups = *group("large", 8, "H100", "p5"), *group("small", 1, "L4"), *group("unpriced", 4, "T4")

    def bought(pods, **prices):
        file = save(json.dumps({"version": 1, **prices}), "prices.json")
        found = plan(*groups, *many(pods, ONE), flags=["--expander=price", f"--prices={file}"])
        assert "unpriced" in found["warnings"][0]
        return list(targets(found).values())

    assert bought(8, gpus={"H100": 3, "L4": 1}) == [0, 8, 0]
    assert bought(8, gpus={"H100": 3, "L4": 1}, nodes={"p5": 7}) == [1, 0, 0]
    assert bought(4, gpus={"H100": 3, "L4": 1}, nodes={"p5": 7}) == [0, 4, 0]


def test_priority_expander(plan):
    groups = [*fleet("spot", plugin(units=8), most=1), *fleet("two", plugin(units=2)), *fleet("other", plugin(units=1))]

    def with_priorities(text, pods):
        config = n.config_map("cluster-autoscaler-priority-expander", priorities=text)
        return plan(*groups, config, *many(pods, ONE), flags=["--expander=priority"])

    ranks = "50:\n- .*spot.*\n10:\n- ^MachineDeployment/fleet/two$"
    assert targets(with_priorities(ranks, 1)) == {"spot": 1, "two": 0, "other": 0}
    assert targets(with_priorities(ranks, 9)) == {"spot": 1, "two": 1, "other": 0}
    for broken in ("50: [(]", "high: [a]", "[", "just text", "1: [[a]]"):
        found = with_priorities(broken, 1)
        assert targets(found)["other"] == 1 and "priority expander" in found["warnings"][0]


@pytest.mark.parametrize(
    ("flag", "target"),
    [
        ("--gpu-total=nvidia:0:11", 2),
        ("--gpu-total=H100:0:12", 3),
        ("--gpu-total=NVIDIA-H100-80GB-HBM3:0:8", 2),
        ("--gpu-total=big:0:8", 2),
        ("--gpu-total=*:0:3", 1),
        ("--gpu-total=H10:0:4", 6),
        ("--max-nodes-total=3", 3),
        ("--cores-total=0:128", 2),
        ("--memory-total=0:2048", 4),
        ("--max-nodes-per-scaleup=2", 3),
    ],
)
def test_limits(plan, flag, target):
    group = fleet("a", dra(), 1, node={"labels": {"cluster-api/accelerator": "big"}})
    busy = b.user("u", *(f"gpu-{at}" for at in range(4)), on="a-0")
    found = plan(*group, *busy, *CLAIMS, *many(20, templates=["one"]), flags=[flag])
    assert targets(found) == {"a": target}
    assert (flag.replace("=", " ") in found["groups"][0]["reason"]) == (target < 6)
    assert bool(found["warnings"]) == ("H10:" in flag)


def test_a_limit_counts_nodes_on_their_way_and_holds_across_groups(plan):
    starting = fleet("a", plugin(), 1, replicas=2, most=2, node={"age": 60, "up": False})
    found = plan(
        *starting,
        *fleet("b", plugin(), most=1),
        *fleet("c", plugin()),
        *many(40, ONE),
        flags=["--gpu-total=nvidia:0:16"],
    )
    assert sum(targets(found).values()) == 4


def test_under_a_limit_higher_priorities_are_served_first(plan):
    pods = [pending("big", {b.GPU: 4}), pending("urgent", ONE, priority=100)]
    assert outcomes(plan(*fleet("a", plugin(), most=1), *pods)) == {"big": "unhelped", "urgent": "buy"}


@pytest.mark.parametrize(
    "node",
    [
        {"up": False},
        {"ready": "False"},
        {"taints": [b.taint("startup-taint.cluster-autoscaler.kubernetes.io/driver")]},
        {"taints": [b.taint("node.kubernetes.io/not-ready")]},
        {"taints": [b.taint("mine")]},
    ],
)
@pytest.mark.parametrize("hardware", [plugin(), dra()])
def test_a_starting_node_is_capacity_on_its_way_until_its_time_is_up(plan, node, hardware):
    pods = [b.nvidia_class(extendedResourceName=b.GPU), *many(4, ONE)]
    for age, state, target in ((899, "starting", 1), (900, "unready", 2)):
        found = plan(*fleet("a", hardware, 1, node=node | {"age": age}), *pods, flags=["--startup-taint=mine"])
        assert (found["nodes"][0]["state"], targets(found)) == (state, {"a": target})


def test_a_node_with_part_of_its_slices_is_starting(plan):
    *group, whole = fleet("a", dra(), 1, node={"age": 60})
    whole["spec"]["pool"]["resourceSliceCount"] = 2
    assert plan(*group, whole)["nodes"][0]["state"] == "starting"


@pytest.mark.parametrize("hardware", [dra(), plugin("nvidia.com/gpu.shared", 16), plugin("nvidia.com/mig-1g.5gb", 28)])
def test_gpus_in_any_form_make_a_node_ready(plan, hardware):
    node = {"age": 60, "labels": {"cluster-api/accelerator": "a100"}}
    found = plan(*fleet("a", hardware, 1, described=False, capacity=plugin().capacity(), node=node))
    assert found["nodes"][0]["state"] == "ready"


def test_siblings_promise_gpus_where_annotations_do_not(plan):
    group = fleet("a", plugin(), 1, described=False, replicas=2)
    new = [n.machine("new", group[1]), *n.host("new", plugin(), age=60, up=False)]
    assert targets(plan(*group, *new, *many(8, ONE))) == {"a": 2}


def test_machines_that_have_not_joined_are_on_their_way_unless_they_failed(plan):
    group = fleet("a", plugin(), replicas=2)
    pods = many(8, ONE)
    assert targets(plan(*group, *pods)) == {"a": 2}
    assert targets(plan(*group, n.machine("m", group[1], joined=False, age=60), *pods)) == {"a": 2}
    assert targets(plan(*group, n.machine("m", group[1], joined=False, age=901), *pods)) == {"a": 3}
    failed = n.machine("m", group[1], joined=False, age=60, deprecated={"v1beta1": {"failureMessage": "no quota"}})
    assert targets(plan(*group, failed, *pods)) == {"a": 3}


def test_groups_of_another_cluster_are_left_alone(plan):
    theirs, pods = fleet("theirs", plugin(), cluster="staging"), many(8, ONE)
    assert targets(plan(*fleet("ours", plugin(), 1), *theirs, *pods)) == {"ours": 2}
    both = [*fleet("ours", plugin()), *theirs, *pods]
    assert "choose one cluster" in plan(*both)["warnings"][0] and not plan(*both)["groups"]
    assert targets(plan(*both, flags=["--node-group-auto-discovery=clusterapi:clusterName=prod"])) == {"ours": 2}
    assert targets(plan(*both, flags=["--node-group=fleet/theirs"])) == {"theirs": 2}


def test_paused_groups_and_those_without_a_maximum_are_not_managed(plan):
    paused = fleet("a", plugin(), annotations={f"{n.CAPI}/paused": ""})
    assert plan(*paused, *fleet("b", plugin(), most=0), pending("p", ONE))["groups"] == []


def test_a_group_is_raised_to_its_minimum_only_when_asked(plan):
    group = fleet("a", plugin(), least=2)
    assert targets(plan(*group)) == {"a": 0}
    assert targets(plan(*group, flags=["--enforce-node-group-min-size"])) == {"a": 2}


@pytest.mark.parametrize("kind", ["Node", "Machine", "Pod", "ResourceSlice"])
def test_nothing_is_bought_on_an_incomplete_view(plan, kind):
    gap = {
        "apiVersion": "gpuledger/v1",
        "kind": "Gap",
        "metadata": {"name": "g"},
        "spec": {"message": "m", "kind": kind},
    }
    assert targets(plan(*fleet("a", plugin()), gap, pending("p", ONE))) == {"a": 0}


@pytest.mark.parametrize(
    "flag",
    [
        *("--gpu-total=amd:9:8", "--gpu-total=amd:8", "--gpu-total=:0:1", "--cores-total=x", "--expander=price"),
        *("--node-group=a", "--node-group-auto-discovery=asg:tag=x", "--scale-down-unneeded-time=5", "--apply"),
        *("--scale-down-gpu-utilization-threshold=2", "--scale-down-enabled=maybe", "--cloud-config=x"),
    ],
)
def test_bad_usage_names_the_flag(run, save, flag):
    result = run("scale-nodes", "-f", save(fleet("a", plugin())), flag)
    assert result.exit_code == 2 and flag.partition("=")[0] in result.stderr


def test_a_snapshot_replays_the_plan(run, save, plan):
    devices = {"devices": [{"capacity": {"memory": "80Gi"}}]}
    asking = [b.nvidia_class(), b.template("t", b.ask(1, where=MEMORY)), *many(5, templates=["t"])]
    cluster = [*fleet("a", dra(), devices=devices), *fleet("b", plugin(), 1), *asking]
    saved = json.loads(run("snapshot", "--controllers", "-f", save(cluster), "-o", "json").stdout)["items"]
    assert plan(*saved) == plan(*cluster) and targets(plan(*saved))["a"] == 2
