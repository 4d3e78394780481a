"""The autoscaler as a process under the chart's role, with the real kube-scheduler and stand-in machines."""

import json
import math
import signal
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from tests import builders as b
from tests.control_plane.admin import wait_for
from tests.control_plane.chart import as_installed
from tests.control_plane.machines import Machines, crds, installed
from tests.control_plane.processes import ControlPlane
from tests.needs import fetched
from tests.nodes import builders as n
from tests.serving import serving

QUICK = (
    *("--scan-interval=200ms", "--gpu-pod-batch-time=0s", "--scale-down-unneeded-time=0s"),
    *("--scale-down-delay-after-add=0s", "--scale-down-delay-after-failure=0s", "--node-delete-delay-after-taint=0s"),
    "--no-leader-elect",
)
ONE = {b.GPU: 1}
MIG = "nvidia.com/mig-1g.5gb"
MEMORY = f"device.capacity['{b.NVIDIA}'].memory.compareTo(quantity('60Gi')) >= 0"


@pytest.fixture
def capi(admin):
    with installed(admin):
        yield admin


@contextmanager
def autoscaler(plane, *flags, **options):
    kubeconfig = as_installed(plane, "scale-nodes")
    with serving("--kubeconfig", kubeconfig, "--apply", *QUICK, *flags, command="scale-nodes", **options) as one:
        try:
            yield one
        finally:
            print(one.log)


def app(name, replicas, limits=None, **spec):
    found = b.deployment(replicas, limits, name=name, kind="ReplicaSet", labels={"app": name}, **spec)
    found["spec"]["selector"] = {"matchLabels": {"app": name}}
    return found


def pods_on_nodes(admin):
    return [pod["spec"]["nodeName"] for pod in admin.list("Pod") if pod["status"]["phase"] == "Running"]


def tainted(admin):
    nodes = admin.list("Node")
    return [each["metadata"]["name"] for each in nodes if n.TAINT in (t["key"] for t in each["spec"].get("taints", []))]


def marked(admin):
    machines = admin.list("Machine", api_version=n.V1BETA2)
    return [each["metadata"]["name"] for each in machines if n.DELETE in each["metadata"].get("annotations", {})]


def passes(server, count=3):
    """Wait until some more passes have been made, and return the plan."""

    def made():
        samples = server.metrics()["gpuledger_controller_pass_seconds"]
        return sum(each.value for each in samples if each.name.endswith("_count"))

    first = made()
    wait_for(lambda: made() >= first + count, "more passes")
    return server.api("plan")


def all_marked_unschedulable(admin, count):
    def marked_pods():
        return sum(
            any(c.get("reason") == "Unschedulable" for c in p["status"].get("conditions", []))
            for p in admin.list("Pod")
        )

    wait_for(lambda: marked_pods() == count, "the scheduler to refuse the pods")


def kinds_of_hardware():
    """By name: what a node has, its cards, what a pod asks for to get half of them, and what the group must state."""
    for vendor, resource, driver in (
        ("nvidia", b.GPU, b.NVIDIA),
        ("amd", "amd.com/gpu", "gpu.amd.com"),
        ("intel", "gpu.intel.com/i915", "gpu.intel.com"),
    ):
        yield f"{vendor}-plugin", n.plugin(resource, 2), 2, {"limits": {resource: 1}}, {}
        yield f"{vendor}-dra", n.dra(driver, 2), 2, {"templates": [driver]}, {}
    large = {"devices": {"devices": [{"capacity": {"memory": "80Gi"}}]}}
    yield "memory", n.dra(count=2), 2, {"templates": ["large"]}, large
    sliced = n.plugin(units=8, labels=b.nvidia_labels(count=2, replicas=4))
    told = {"capacity": {"gpu-count": 2}, "devices": {"unitsPerCard": 4}}
    yield "time-sliced", sliced, 2, {"limits": {b.GPU: 4}}, told
    yield "mig", n.plugin(MIG, 14, b.nvidia_labels("NVIDIA-A100-SXM4-40GB", count=2)), 2, {"limits": {MIG: 7}}, {}


def zero_to_zero(plane, admin, names, version=n.V1BETA2):
    """Each kind has a group, and five pods that fill two and a half nodes. --gpu-total allows two nodes at first."""
    kinds = [each for each in kinds_of_hardware() if each[0] in names]
    drivers = (b.NVIDIA, "gpu.amd.com", "gpu.intel.com")
    admin.create(*map(n.driver_class, drivers), *(b.template(each, b.ask(of=each)) for each in drivers))
    admin.create(b.template("large", b.ask(where=MEMORY)))
    hardware, apps, limits = {}, [], []
    for name, machine, cards, asks, told in kinds:
        label = {"cluster-api/accelerator": name}
        hardware[name] = machine._replace(labels=machine.labels | label)
        capacity = told.get("capacity", {}) | {"labels": f"cluster-api/accelerator={name}"}
        admin.create(n.node_group(name, machine, version=version, **told | {"capacity": capacity}))
        apps += admin.create(app(name, 5, nodeSelector=label, **asks))
        limits.append(f"--gpu-total={name}:0:{3 * cards - 1}")
    if "memory" in names:
        small = {"devices": [{"capacity": {"memory": "40Gi"}}]}
        labels = {"labels": "cluster-api/accelerator=memory"}
        admin.create(n.node_group("a-small", n.dra(count=1), version=version, devices=small, capacity=labels))
    all_marked_unschedulable(admin, 5 * len(kinds))

    def of_each(found):
        return [sum(each.rpartition("-")[0] == name for each in found) for name in hardware]

    with Machines(admin, hardware, gpu_delay=math.inf, version=version) as machines:
        with autoscaler(plane, *limits) as server:
            wait_for(lambda: len(admin.list("Node")) >= 2 * len(kinds), "nodes")
            assert {node["state"] for node in passes(server)["nodes"]} == {"starting"}
            machines.gpu_delay = 0.5
            wait_for(lambda: len(pods_on_nodes(admin)) == 4 * len(kinds), "four pods of each kind to run")
            passes(server)
            assert of_each(machines.created) == [2] * len(kinds)

        # A spare node for each kind is made by taking pods away, and is kept by a threshold just below its use.
        with autoscaler(plane, "--bind-wait-time=0s", "--scale-down-gpu-utilization-threshold=0.49") as server:
            wait_for(lambda: len(pods_on_nodes(admin)) == 5 * len(kinds), "all pods to run")
            assert of_each(machines.created) == [3] * len(kinds) and len(machines.created) == 3 * len(kinds)
            halve_a_full_node(admin, apps)
            wait_for(lambda: len(pods_on_nodes(admin)) == 4 * len(kinds), "a pod of each kind to go")
            plan = passes(server)
            assert sorted(node["utilization"] for node in plan["nodes"]) == [0.5] * 2 * len(kinds) + [1] * len(kinds)
            assert plan["unneeded"] == machines.deleted == []

        with autoscaler(plane) as server:
            wait_for(lambda: of_each(machines.deleted) == [1] * len(kinds), "half-used nodes to be merged", 180)
            wait_for(lambda: len(pods_on_nodes(admin)) == 4 * len(kinds), "the evicted pods to run again")
            for each in apps:
                admin.delete(each)
            wait_for(lambda: len(machines.deleted) == 3 * len(kinds), "every group to return to zero", 180)
            assert {
                (group["target"], group["template"])
                for group in passes(server)["groups"]
                if group["name"] != "fleet/a-small"
            } == {(0, "remembered")}
            assert len(machines.created) == 3 * len(kinds) and "error" not in server.log.lower()


def halve_a_full_node(admin, apps):
    pods = admin.list("Pod")
    nodes = [pod["spec"]["nodeName"] for pod in pods]
    for each in apps:
        own = (pod for pod in pods if pod["metadata"]["labels"]["app"] == each["metadata"]["name"])
        doomed = next(pod for pod in own if nodes.count(pod["spec"]["nodeName"]) == 2)
        admin.patch(doomed, {"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "-1"}}})
    for each in apps:
        admin.patch(each, {"spec": {"replicas": 4}})


def test_groups_go_from_zero_to_the_nodes_needed_and_back(plane, capi):
    zero_to_zero(plane, capi, ("amd-plugin", "memory"))


@pytest.mark.shared
def test_every_kind_of_hardware_under_upstreams_crds(plane, admin, upstream):
    plurals = ("machinedeployments", "machinesets", "machinepools", "machines")
    with installed(admin, [crd for each in plurals for crd in upstream(f"crds/cluster.x-k8s.io_{each}.yaml")]):
        zero_to_zero(plane, admin, [each[0] for each in kinds_of_hardware()])


@contextmanager
def two_half_used_nodes(admin):
    """Yields the machines. a-1 is the one to drain, while the stand-in, left to itself, would take a-0."""
    admin.create(n.node_group("a", n.plugin(), replicas=2))
    with Machines(admin, {"a": n.plugin()}, gpu_delay=0) as machines:
        admin.create(b.pod("keeper", None, {b.GPU: 3}, nodeSelector={"kubernetes.io/hostname": "a-0"}))
        admin.create(b.pod("filler", None, ONE, nodeSelector={"kubernetes.io/hostname": "a-0"}))
        wait_for(lambda: pods_on_nodes(admin) == ["a-0"] * 2, "a-0 to be full")
        admin.create(app("web", 1, ONE))
        wait_for(lambda: "a-1" in pods_on_nodes(admin), "the pod to run")
        admin.delete(b.pod("filler"))
        admin.patch(b.node("a-1"), {"spec": {"taints": [b.taint("theirs", "PreferNoSchedule")]}})
        yield machines


def test_a_drain_is_finished_after_a_kill_at_each_step(plane, capi):
    with two_half_used_nodes(capi) as machines:
        machines.keeps_surplus = True
        with autoscaler(plane, "--node-delete-delay-after-taint=1h"):
            wait_for(lambda: tainted(capi) == ["a-1"], "the taint")
        with autoscaler(plane, "--scan-interval=1h"):
            wait_for(lambda: marked(capi) == ["a-1"], "the mark")
        with autoscaler(plane):
            wait_for(lambda: capi.get(n.node_group("a"))["spec"]["replicas"] == 1, "the replicas to be lowered")
        with autoscaler(plane) as server:
            assert [each["step"] for each in passes(server)["removals"]] == ["wait"]
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
        assert (marked(capi), capi.get(n.node_group("a"))["spec"]["replicas"]) == (["a-1"], 1)
        machines.keeps_surplus = False
        wait_for(lambda: pods_on_nodes(capi) == ["a-0"] * 2 and machines.deleted, "the pod to move")
        assert (machines.created, machines.deleted, tainted(capi)) == (["a-0", "a-1"], ["a-1"], [])


def test_a_drain_that_is_stopped_or_refused_takes_off_only_its_own_taint(plane, capi):
    with two_half_used_nodes(capi) as machines:
        with autoscaler(plane, "--node-delete-delay-after-taint=1h") as server:
            wait_for(lambda: tainted(capi), "the taint")
            server.process.send_signal(signal.SIGTERM)
            assert (server.process.wait(60), tainted(capi)) == (0, [])
        with autoscaler(plane, "--node-delete-delay-after-taint=1h"):
            wait_for(lambda: tainted(capi), "the taint")
        capi.create({key: value for key, value in b.budget(0, minAvailable=1).items() if key != "status"})
        with autoscaler(plane, "--max-pod-eviction-time=3s") as server:
            wait_for(lambda: not tainted(capi), "the drain to be given up")
            wait_for(lambda: "ScaleDownFailed" in {e["reason"] for e in capi.list("Event")}, "the event")
            assert "disruption budget" in passes(server)["nodes"][1]["reason"]
        assert [each["key"] for each in capi.get(b.node("a-1"))["spec"]["taints"]] == ["theirs"]
        assert (sorted(pods_on_nodes(capi)), machines.deleted, marked(capi)) == (["a-0", "a-1"], [], [])


def test_a_group_whose_machines_never_join_is_given_up_for_another(plane, capi):
    groups = n.node_group("broken", n.plugin(units=1)), n.node_group("sound", n.plugin())
    capi.create(*groups, app("web", 1, ONE))
    capi.patch(groups[0], {"metadata": {"annotations": {f"{n.CAPI}/autoscaling-options-maxnodeprovisiontime": "2s"}}})
    with Machines(capi, {"sound": n.plugin()}) as machines, autoscaler(plane, "--bind-wait-time=0s") as server:
        wait_for(lambda: pods_on_nodes(capi) and machines.deleted, "the other group to be used")
        assert (machines.created, machines.deleted) == (["broken-0", "sound-1"], ["broken-0"])
        backing_off = server.metrics()["gpuledger_scale_nodes_group_backing_off"]
        assert {each.labels["group"]: each.value for each in backing_off} == {"fleet/broken": 1, "fleet/sound": 0}
        wait_for(lambda: "TriggeredScaleUp" in {each["reason"] for each in capi.list("Event")}, "the event")
        status = json.loads(capi.get(n.config_map("gpuledger-scale-nodes-status"))["data"]["status"])
        assert "did not come up" in status["groups"][0]["reason"]


def test_it_advises_beside_cluster_autoscaler_and_applies_only_to_listed_groups(plane, capi, live):
    stamp = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f123 +0000 UTC")
    status = n.config_map("cluster-autoscaler-status")
    status["metadata"]["annotations"] = {"cluster-autoscaler.kubernetes.io/last-updated": stamp}
    ours, theirs = n.node_group("ours", n.plugin()), n.node_group("theirs", n.plugin(units=1))
    capi.create(status, ours, theirs, app("web", 1, ONE))
    all_marked_unschedulable(capi, 1)
    advice = live("scale-nodes", "--once", *QUICK, kubeconfig=as_installed(plane, "scale-nodes", apply=False))
    assert [group["target"] for group in advice["groups"]] == [0, 1] and advice["complete"]
    with autoscaler(plane) as server:
        assert server.process.wait(60) == 2 and "--node-group" in server.log
    with autoscaler(plane, "--node-group=fleet/ours") as server:
        passes(server)
    assert [capi.get(each)["spec"]["replicas"] for each in (ours, theirs)] == [1, 0]


def test_a_separate_management_cluster_with_v1beta1_and_a_providers_template(plane, admin, tmp_path, live, run, save):
    infrastructure = f"infrastructure.{n.V1BETA1}"
    capacity = {"capacity": {"cpu": "64", "memory": "512Gi", b.GPU: "4"}}
    with ControlPlane(fetched(), tmp_path) as other:
        other.admin.install(*crds(n.V1BETA1), *crds(infrastructure))
        template = b.resource(infrastructure, "DockerMachineTemplate", "a", n.NAMESPACE, status=capacity)
        other.admin.create(template, n.node_group("a", version=n.V1BETA1, kind="MachineSet"))
        (web,) = admin.create(app("web", 2, {b.GPU: 4}))
        all_marked_unschedulable(admin, 2)
        saved = live("snapshot", "--controllers", f"--cloud-config={other.admin_kubeconfig}")["items"]
        replayed = run("scale-nodes", "-f", save(saved), "--gpu-pod-batch-time=0s", "-o", "json").stdout
        assert json.loads(replayed)["groups"][0]["target"] == 2
        with (
            Machines(admin, {"a": n.plugin()}, version=n.V1BETA1, management=other.admin) as machines,
            autoscaler(plane, f"--cloud-config={other.admin_kubeconfig}", "--leader-elect"),
        ):
            wait_for(lambda: len(pods_on_nodes(admin)) == 2, "the pods to run")
            admin.delete(web)
            wait_for(lambda: len(machines.deleted) == 2, "the group to return to zero")
            assert len(machines.created) == 2
