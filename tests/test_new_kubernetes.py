"""Rules of releases that are newer than the tests' control plane, and so are tested from files alone."""

from fractions import Fraction as F

import pytest

from tests import builders as b
from tests.builders import GPU, ask_about, node, pod, resource_slice


def starts(*objects, **options):
    return b.ledger(*objects, pod("next", None, **options)).why("ml/next").schedulable


def test_all_takes_every_matching_device_or_none():
    slice_ = resource_slice("n1", [b.gpu(at, shared=True) for at in range(2)])
    everything = b.template("t", b.ask(allocationMode="All", capacity={"requests": {"memory": "20Gi"}}))
    for taken, fits in (("60Gi", True), ("61Gi", False)):
        holder = b.user("a", b.share("gpu-0", memory=taken))
        assert starts(node(), b.nvidia_class(), slice_, everything, *holder, templates=["t"]) is fits


def resizing(asked, granted, in_force, reason=None):
    status = {"name": "main", "allocatedResources": {"cpu": granted}, "resources": {"requests": {"cpu": in_force}}}
    conditions = [{"type": "PodResizePending", "status": "True", "reason": reason}] if reason else []
    return pod("p", limits={"cpu": asked}, status={"containerStatuses": [status], "conditions": conditions})


CLAIMED = "nodeAllocatableResourceClaimStatuses"
OVERHEAD = {"containers": ["a", "b"], "overhead": [{"name": "cpu", "perPod": "1", "perContainer": "2"}]}


@pytest.mark.parametrize(
    "holder, cpus",
    [
        (resizing(2, "12", "12"), 12),
        (resizing(2, "2", "12"), 12),
        (resizing(12, "2", "2", "Deferred"), 12),
        (resizing(99, "2", "2", "Infeasible"), 2),
        (pod("p", resources={"requests": {"cpu": "2"}}, status={"allocatedResources": {"cpu": "9"}}), 9),
        (pod("p", limits={"cpu": 1}, status={CLAIMED: [{"resources": {"cpu": "8"}}]}), 9),
        (pod("p", status={CLAIMED: [{"mapping": [{"name": "cpu", "quantity": "8"}]}, OVERHEAD]}), 13),
    ],
)
def test_a_pod_takes_the_cpus_that_its_status_shows(holder, cpus):
    assert [starts(node(), holder, limits={"cpu": 64 - cpus + more}) for more in (0, 1)] == [True, False]


@pytest.mark.parametrize("priority, fits", [(9, False), (10, False), (11, True)])
@pytest.mark.parametrize("through_dra", [False, True])
def test_room_is_kept_for_a_nominated_pod(priority, fits, through_dra):
    hardware = [node(), b.nvidia_class(), resource_slice("n1", b.gpus(1)), b.template("t")]
    hardware, asks = (hardware, {"templates": ["t"]}) if through_dra else ([node(units={GPU: 1})], {"limits": {GPU: 1}})
    cluster = *hardware, pod("urgent", None, priority=10, status={"nominatedNodeName": "n1"}, **asks)
    assert starts(*cluster, priority=priority, **asks) is fits
    assert ask_about("fit", [b.deployment(1, priority=priority, **asks)], *cluster).fits is fits
    assert b.ledger(*cluster).why("ml/urgent").schedulable


@pytest.mark.parametrize(
    "operator, value, fits", [("Gt", "900", True), ("Gt", "950", False), ("Lt", "951", True), ("Gt", "0900", False)]
)
def test_tolerations_compare_numbers(operator, value, fits):
    tolerations = [{"key": "sla", "operator": operator, "value": value}]
    assert starts(node(taints=[b.taint("sla", value="950")]), tolerations=tolerations) is fits


@pytest.mark.parametrize(
    "feature, spec",
    [
        ("UserNamespacesHostNetworkSupport", {"hostNetwork": True, "hostUsers": False}),
        (
            "RestartAllContainersOnContainerExits",
            {"containers": [b.container(restartPolicyRules=[{"action": "RestartAllContainers"}])]},
        ),
        ("VolumeBindMountOptions", {"containers": [b.container(volumeMounts=[{"bindMountOptions": ["noexec"]}])]}),
    ],
)
def test_a_pod_goes_only_on_nodes_that_declare_its_features(feature, spec):
    old, new, waiting = node("old"), node("new"), pod("next", None, **spec)
    assert b.ledger(old, new, waiting).why("ml/next").nodes == ["new", "old"]
    new["status"]["declaredFeatures"] = [feature]
    assert b.ledger(old, new, waiting).why("ml/next").nodes == ["new"]


def ill(name, device):
    health = [{"name": name, "resources": [{"resourceID": device, "health": "Unhealthy"}]}]
    return {"containerStatuses": [{"name": "main", "allocatedResourcesStatus": health}]}


@pytest.mark.parametrize("device", ["gpu.nvidia.com/n1/gpu-0", "k8s.gpu.nvidia.com/claim=1234-gpu-0"])
def test_the_rest_of_a_card_that_a_pods_status_calls_unhealthy_is_unavailable(device):
    holder = pod("a", claims=["a"], status=ill("claim:c0/r0", device)), b.claim("a", b.share("gpu-0", memory="20Gi"))
    cluster = node(), resource_slice("n1", [b.gpu(0, shared=True)]), *holder
    assert (b.books(*cluster), b.codes(*cluster)) == ((1, F(1, 4), 0, F(3, 4), 0), ["unhealthy-device"])


@pytest.mark.parametrize("resource, findings", [(GPU, ["unhealthy-device"]), ("example.com/nic", [])])
def test_a_plugins_device_is_reported_from_a_pods_status(resource, findings):
    assert b.codes(node(units={resource: 1}), pod("a", limits={resource: 1}, status=ill(resource, "GPU-0"))) == findings


def test_a_compute_domain_stands_for_the_template_that_its_controller_will_make():
    spec = {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": "imex"}}}
    domain = b.resource("resource.nvidia.com/v1beta1", "ComputeDomain", "d", "ml", spec=spec)
    manifest, hosts = [domain, b.deployment(2, {GPU: 1}, templates=["imex"])], [node(n, {GPU: 4}) for n in "ab"]
    assert ask_about("size", manifest).workloads[0].total_gpus == 2
    assert ask_about("fit", manifest, *hosts).fits is False
    channel = [b.device("channel-0", {"type": "channel"})]
    channels = [resource_slice(n, channel, driver="compute-domain.nvidia.com") for n in "ab"]
    assert ask_about("fit", manifest, *hosts, *channels).max_replicas == 2


@pytest.mark.parametrize("second_set, drawn_on", [("a", "a"), ("b", "c")])
def test_a_pool_whose_counter_sets_repeat_or_are_missing_is_invalid(second_set, drawn_on):
    sets = [resource_slice(name=f"s{at}", counters={name: {"m": 1}}, of=3) for at, name in enumerate(("a", second_set))]
    devices = resource_slice("n1", [b.gpu(0, counters={drawn_on: {}})], of=3)
    assert starts(node(), b.nvidia_class(), b.template("t"), *sets, devices, templates=["t"]) is False
