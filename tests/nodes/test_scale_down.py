import pytest

from tests import builders as b
from tests.nodes import builders as n
from tests.nodes.builders import SAFE, dra, fleet, plugin, running

ONE = {b.GPU: 1}
# Above the threshold, with one card free.
BUSY = [n.replica_set(), running("busy", "a-0", {b.GPU: 3})]
JOB = b.resource("batch/v1", "Job", "j", "ml")
GANG = b.resource("scheduling.run.ai/v2alpha2", "PodGroup", "g", "ml", spec={"minMember": 2})
SCRATCH = {"volumes": [{"name": "tmp", "emptyDir": {}}]}


def why(plan, node):
    return next(each["reason"] for each in plan["nodes"] if each["name"] == node)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, ""),
        ({"owner": None}, "no controller"),
        ({"owner": None, "annotations": {SAFE: "true"}}, ""),
        ({"owner": ("ReplicaSet", "gone"), "annotations": {SAFE: "true"}}, "was not found"),
        ({"owner": ("Workflow", "w")}, "belongs to a Workflow"),
        ({"owner": ("DaemonSet", "d"), **SCRATCH}, ""),
        ({"owner": None, "annotations": {"kubernetes.io/config.mirror": "x"}}, ""),
        ({"owner": None, "phase": "Succeeded"}, ""),
        ({"annotations": {SAFE: "false"}}, "safe-to-evict: false"),
        ({"annotations": {SAFE: "on-completion"}}, "on-completion"),
        ({"owner": ("Job", "j")}, "work would be lost"),
        ({"owner": ("Job", "j"), "limits": {"cpu": 1}}, ""),
        ({"owner": ("Job", "j"), "annotations": {SAFE: "true"}}, ""),
        ({"annotations": {"pod-group-name": "g"}}, "gang"),
        ({"annotations": {"pod-group-name": "g", SAFE: "true"}}, ""),
        (SCRATCH, "local volume tmp"),
        ({"volumes": [{"name": "h", "hostPath": {"path": "/x"}}]}, "local volume h"),
        ({"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}]}, ""),
        ({**SCRATCH, "annotations": {f"{SAFE}-local-volumes": "x, tmp"}}, ""),
        ({"namespace": "kube-system", "age": 60}, "system pod"),
        ({"namespace": "kube-system"}, ""),
        ({"namespace": "kube-system", "annotations": {SAFE: "false"}}, "safe-to-evict"),
        ({"labels": {"app": "web"}}, "disruption budget"),
        ({"labels": {"app": "web"}, "annotations": {SAFE: "true"}}, "disruption budget"),
        ({"limits": {b.GPU: 2}}, "fits on no other node"),
        ({"nodeSelector": {"kubernetes.io/hostname": "a-1"}}, "fits on no other node"),
    ],
)
def test_what_keeps_a_node(plan, options, cause):
    others = [JOB, GANG, b.budget(0), n.replica_set(namespace="kube-system")]
    found = plan(*fleet("a", plugin(), 2), *BUSY, *others, running("p", "a-1", **{"limits": ONE} | options))
    assert found["unneeded"] == ([] if cause else ["a-1"])
    assert cause in why(found, "a-1")


def test_the_switches_for_blockers_take_gos_form(plan):
    cluster = [*fleet("a", plugin(), 2), *BUSY, running("p", "a-1", ONE, **SCRATCH)]
    assert plan(*cluster, flags=["--skip-nodes-with-local-storage=false"])["unneeded"] == ["a-1"]
    assert plan(*cluster, flags=["--skip-nodes-with-local-storage"])["unneeded"] == []


@pytest.mark.parametrize(
    ("hardware", "units", "utilization"),
    [
        (plugin("amd.com/gpu", 8), 2, 0.25),
        (plugin("gpu.intel.com/i915", 4), 2, 0.5),
        (plugin(units=16, labels=b.nvidia_labels(count=4, replicas=4)), 2, 0.125),
        (plugin("nvidia.com/mig-1g.5gb", 7), 2, 0.2857),
        (plugin("example.org/npu", 4), 3, 0.75),
    ],
)
def test_utilisation_is_the_ledgers_for_every_vendor(plan, hardware, units, utilization):
    pod = running("p", "a-0", {next(iter(hardware.units)): units, "cpu": 40})
    for node in ({}, {"unschedulable": True}):
        assert plan(*fleet("a", hardware, 1, node=node), pod)["nodes"][0]["utilization"] == utilization


def test_the_threshold_is_inclusive_and_a_group_may_have_its_own(plan):
    def unneeded(*flags, **options):
        pods = [n.replica_set(), running("p", "a-0", {b.GPU: 2})]
        return plan(*fleet("a", plugin(), 1, **options), b.node("spare", {b.GPU: 4}), *pods, flags=flags)["unneeded"]

    assert unneeded() == unneeded("--scale-down-utilization-threshold=0") == ["a-0"]
    assert unneeded("--scale-down-gpu-utilization-threshold=0.49") == []
    assert unneeded(annotations={f"{n.CAPI}/autoscaling-options-scaledowngpuutilizationthreshold": "0.4"}) == []


def test_a_node_without_gpus_is_judged_by_cpu_and_memory(plan):
    cluster = [*fleet("a", n.Hardware(), 1), running("d", "a-0", {"cpu": 48}, owner=("DaemonSet", "d"))]
    assert (plan(*cluster)["nodes"][0]["utilization"], plan(*cluster)["unneeded"]) == (0.75, [])
    assert plan(*cluster, flags=["--ignore-daemonsets-utilization"])["unneeded"] == ["a-0"]


def test_the_unneeded_nodes_can_all_go_together(plan):
    pods = [running(f"p{at}", f"a-{at}", {b.GPU: 2}, labels={"app": "web"}) for at in range(5)]
    cluster = [*fleet("a", plugin(), 5), n.replica_set(), *pods]
    assert len(plan(*cluster)["unneeded"]) == 2
    assert len(plan(*cluster, b.budget(1))["unneeded"]) == 1
    assert len(plan(*fleet("a", plugin(), 5, least=2))["unneeded"]) == 3
    assert len(plan(*fleet("a", plugin(), 5), flags=["--gpu-total=nvidia:9:99"])["unneeded"]) == 2


def test_a_pod_moves_with_its_claim(plan):
    def cluster(*asks):
        sharing = [running(name, "a-0", claims=["c"]) for name in "pq"]
        other = [b.node("spare"), b.resource_slice("spare", b.gpus(1, b.A100))]
        claim = b.claim("c", "gpu-0", on="a-0", asks=asks)
        return [*fleet("a", dra(), 1), *other, b.nvidia_class(), n.replica_set(), *sharing, claim]

    assert plan(*cluster())["unneeded"] == ["a-0"]
    assert plan(*cluster(b.ask(where=f"device.attributes['{b.NVIDIA}'].productName == '{b.H100}'")))["unneeded"] == []


def test_a_claim_without_a_pod_keeps_its_node(plan):
    assert "holds a GPU" in why(plan(*fleet("a", dra(), 1), b.claim("c", "gpu-0", on="a-0")), "a-0")


@pytest.mark.parametrize("pod", [n.pending("p", ONE), b.pod("p", None, ONE)])
def test_a_node_that_a_pending_pod_needs_stays(plan, pod):
    assert plan(*fleet("a", plugin(), 2), pod)["unneeded"] == ["a-1"]


def test_no_pod_is_evicted_for_a_node_that_is_not_there_yet(plan):
    cluster = [*fleet("a", plugin(), 1), *fleet("b", plugin(), replicas=1), n.replica_set(), running("p", "a-0", ONE)]
    assert plan(*cluster, n.pending("q", {b.GPU: 4}), n.pending("r", {"x.io/y": 1}))["unneeded"] == []


def test_an_unready_node_goes_whatever_its_pods_hold(plan):
    broken = fleet("a", plugin(), 1, node={"ready": "Unknown"})
    assert plan(*broken, *BUSY, b.node("spare", {b.GPU: 4}))["unneeded"] == ["a-0"]


def doubts():
    group = fleet("a", plugin(), 1)
    older = n.machine_set(group[0], "old")
    yield "rolling out", [*group, older]
    yield (
        "could not",
        [*group, {"apiVersion": "gpuledger/v1", "kind": "Gap", "spec": {"message": "could not", "kind": "Pod"}}],
    )
    yield "left out", [*group, b.pod("bad", "elsewhere", {"cpu": "lots"})]
    yield "claim that was not found", [*group, b.pod("p", "elsewhere", claims=["absent"])]
    yield "4 of 5 nodes", [*group, *(b.node(f"down{at}", ready="False") for at in range(4))]
    yield "1 Machine for 2", fleet("a", plugin(), 1, replicas=2)
    marked = n.machine("m", group[1], metadata={"annotations": {n.DELETE: "yes"}})
    yield "something else has marked", [*fleet("a", plugin(), 1, replicas=2), marked]
    disabled = {"annotations": {"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true"}}
    yield "scale-down-disabled", fleet("a", plugin(), 1, node=disabled)
    pool = n.node_group("a", plugin(), replicas=1, kind="MachinePool")
    pool["spec"]["providerIDList"] = ["other:////zone/a-0"]
    yield "has no Machines", [pool, *n.host("a-0", plugin())]
    group = fleet("a", plugin(), 1)
    group[2]["status"]["nodeRef"] = {"name": "another"}
    yield "in no group", group


@pytest.mark.parametrize(("cause", "cluster"), list(doubts()))
def test_nothing_shrinks_in_doubt(plan, cause, cluster):
    found = plan(*cluster, flags=["--scale-down-unneeded-time=0s"])
    assert found["unneeded"] == found["removals"] == []
    assert cause in why(found, "a-0")


def test_a_machine_pool_with_machines_shrinks(plan):
    assert plan(*fleet("a", plugin(), 1, kind="MachinePool"))["unneeded"] == ["a-0"]
