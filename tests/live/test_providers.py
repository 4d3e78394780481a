"""One suite for all providers: Cluster API's CRDs, moto's server for AWS, and a gRPC provider with mutual TLS."""

import json
import os
import random
import re
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import pytest
import yaml

from gpuledger.api import connect
from gpuledger.catalog.catalog import Catalog
from gpuledger.cluster import machines
from gpuledger.connect.api_objects import Writer
from gpuledger.connect.live import read_cluster, read_kinds
from gpuledger.connect.watching import Informer
from gpuledger.nodes.provider import RefusedError, TryAgainError
from gpuledger.nodes.providers.choice import ProviderChoice
from gpuledger.nodes.providers.cluster_api import ClusterApi
from gpuledger.nodes.situation import Mark
from gpuledger.policy.node_groups import GroupOptions, node_groups
from tests import builders as b
from tests.control_plane.admin import wait_for
from tests.control_plane.aws import ENABLED, aws
from tests.control_plane.chart import as_installed
from tests.control_plane.grpc_provider import grpc_provider
from tests.control_plane.machines import Machines, crds
from tests.live.test_scale_nodes import QUICK, app, autoscaler, passes, pods_on_nodes, tainted
from tests.nodes import builders as n
from tests.serving import serving

AMD = "amd.com/gpu"
CRDS = Path(__file__).parents[2] / "chart/files/crds"
OUR_CRDS = [yaml.safe_load(next(CRDS.glob(f"{name}.*")).read_text()) for name in ("provisioningrequests", "podgroups")]
PROVIDERS = ("clusterapi", "aws", "externalgrpc")


@pytest.fixture(scope="module", autouse=True)
def _crds(plane):
    """CLUSTER_API_CRDS may name a folder with Cluster API's own definitions, which check every field."""
    found = crds()
    if folder := os.environ.get("CLUSTER_API_CRDS"):
        found = [
            yaml.load(path.read_text(), yaml.CSafeLoader) for path in Path(folder).glob("cluster.x-k8s.io_machine*")
        ]
    plane.admin.install(*found, *OUR_CRDS)
    yield
    plane.admin.uninstall(*found, *OUR_CRDS)


@pytest.fixture
def cloud(request, admin, tmp_path):
    for path in ("ml/podtemplates", "kube-system/events"):
        admin.call("DELETE", f"/api/v1/namespaces/{path}")
    make = {
        "clusterapi": lambda: Machines(admin, {}, gpu_delay=0.2),
        "aws": lambda: aws(admin),
        "externalgrpc": lambda: grpc_provider(tmp_path, admin),
    }
    with make[request.param]() as made:
        made.provider = request.param
        yield made


def on(*providers, slow=()):
    marked = [pytest.param(each, marks=[pytest.mark.opt_in] if each in slow else []) for each in providers]
    return pytest.mark.parametrize("cloud", marked, indirect=True)


@contextmanager
def provider_for(cloud, plane):
    """Yields it, and a function that reads one of its groups."""
    lister = connect(plane.admin_kubeconfig, None, 60)
    with ExitStack() as stack:
        if cloud.provider == "clusterapi":
            stack.callback((informer := Informer(lister, read_kinds(lister, machines.SERVED_KINDS))).stop)
            provider = ClusterApi(informer, Writer(lister.client), time.time, is_separate=True)
        else:
            choice = ProviderChoice(cloud.provider, getattr(cloud, "config_file", None), [f"asg:tag={ENABLED}"], [])
            provider = choice.cloud(GroupOptions(), lambda: 60)

        def read(name):
            provider.catch_up()
            snapshot = read_cluster(lister).snapshot
            management, of_cloud = provider.read(snapshot.nodes)
            told = {"of_cloud": of_cloud.objects()} if of_cloud else {"management": management}
            found = node_groups(snapshot, Catalog(), time.time(), **told)
            assert found.warnings == []
            return next(group for group in found.groups if group.name == cloud.name_of(name))

        yield provider, read


def states(group):
    return [member.state for member in group.staying if member.node]


@on(*PROVIDERS)
def test_a_provider_describes_grows_and_shrinks_a_group(plane, cloud):
    cloud.add_group("a", n.dra(count=2), most=5)
    cloud.add_group("b", n.plugin(AMD, 8), size=1, least=1)
    with provider_for(cloud, plane) as (provider, read):
        group = read("a")
        assert (group.size, group.min_size, group.max_size, group.members) == (0, 0, 5, [])
        assert (group.template.gpus, b.GPU in group.template.node.allocatable) == (2, False)
        assert [each.spec.driver for each in group.template.slices] == [b.NVIDIA]
        assert (read("b").min_size, read("b").template.cards[0][::2]) == (1, ("amd", 8))

        provider.increase(group, 3)
        assert (cloud.size("a"), read("a").size) == (3, 3)
        wait_for(lambda: states(read("a")) == ["ready"] * 3, "three nodes")
        group = read("a")
        assert group.template.source == "node"

        # Left to itself, each would take the oldest or the newest.
        middle = [name for name in cloud.created if name.startswith("a")][1]
        provider.mark(next(each.instance for each in group.members if each.name == middle), Mark(0, 3))
        group = read("a")
        (member,) = (each for each in group.members if each.name == middle)
        provider.delete(group, [member.instance], {member.instance.name: member.node})
        wait_for(lambda: cloud.deleted, "the instance to go")
        assert (cloud.deleted, cloud.size("a"), cloud.size("b"), len(read("a").staying)) == ([middle], 2, 1, 2)

        with pytest.raises((TryAgainError, RefusedError), match=r"leaving|marked|not have"):
            provider.delete(read("a"), [member.instance], {member.instance.name: member.node})
        assert cloud.size("a") == 2


def gang(name, size, limits=None, **spec):
    """For `gpuledger schedule`."""
    made = app(name, size, limits, schedulerName="gpuledger", **spec)
    made["spec"]["template"]["metadata"]["annotations"] = {"pod-group-name": name}
    return b.resource("scheduling.run.ai/v2alpha2", "PodGroup", name, "ml", spec={"minMember": size}), made


def conditions(admin, request):
    return {
        each["type"]: (each["status"], each["reason"])
        for each in admin.get(request).get("status", {}).get("conditions", ())
    }


def scheduler(plane):
    words = "--kubeconfig", as_installed(plane, "schedule"), "--apply", "--no-leader-elect", "--allow-shared-nodes"
    return serving(*words, command="schedule")


def from_zero_to_gangs_and_back(plane, admin, cloud, *, requested, scheduled):
    """One gang asks as Kueue does, and is bound by kube-scheduler. The other waits for `gpuledger schedule`."""
    asks = {"nvidia": {"templates": ["two"]}, "amd": {"limits": {AMD: 2}}}
    cloud.add_group("nvidia", n.dra(count=2))
    cloud.add_group("amd", n.plugin(AMD, 2))
    admin.create(b.nvidia_class(), b.template("two", b.ask(2)))
    _, request = admin.create(*n.provisioning_request("train", 3, **asks[requested]))
    _, second = admin.create(*gang("serve", 2, **asks[scheduled]))
    with autoscaler(plane, *cloud.flags, "--enable-provisioning-requests") as server, scheduler(plane):
        wait_for(lambda: conditions(admin, request).get("Provisioned", "")[:1] == ("True",), "the request's nodes")
        assert conditions(admin, request) == {
            "Accepted": ("True", "Accepted"),
            "Provisioned": ("True", "CapacityIsProvisioned"),
        }
        assert passes(server)["unneeded"] == []
        consumers = app("train", 3, **asks[requested])
        consumers["spec"]["template"]["metadata"]["annotations"] = {n.CONSUMES: "train"}
        admin.create(consumers)
        wait_for(lambda: len(set(pods_on_nodes(admin))) == 5, "both gangs to run")
        wait_for(lambda: "BookingExpired" in conditions(admin, request), "the booking to be used up")
        for each in (consumers, second):
            admin.delete(each)
        wait_for(lambda: len(cloud.deleted) == 5, "both groups to return to zero")
        assert sorted(name.partition("-")[0] for name in cloud.created) == sorted([requested] * 3 + [scheduled] * 2)
        assert (cloud.size("nvidia"), cloud.size("amd"), cloud.deleted_in_use) == (0, 0, [])
        assert {group["template"] for group in passes(server)["groups"]} == {"remembered"}
        assert "error" not in server.log.lower()


@on(*PROVIDERS, slow=["clusterapi"])
def test_from_zero_to_bound_gangs_and_back(plane, admin, cloud):
    from_zero_to_gangs_and_back(plane, admin, cloud, requested="nvidia", scheduled="amd")


@on(*PROVIDERS, slow=PROVIDERS)
def test_the_same_with_the_vendors_swapped(plane, admin, cloud):
    from_zero_to_gangs_and_back(plane, admin, cloud, requested="amd", scheduled="nvidia")


@on(*PROVIDERS, slow=["clusterapi", "externalgrpc"])
def test_half_a_gang_is_given_back_and_the_next_group_is_tried(plane, admin, cloud):
    cloud.add_group("scarce", n.plugin(units=2))
    cloud.stock["scarce"] = 2
    _, request = admin.create(*n.provisioning_request("train", 3, {b.GPU: 2}))
    waits = "--scale-down-unneeded-time=1h", "--scale-down-delay-after-add=1h"
    with autoscaler(plane, *cloud.flags, "--enable-provisioning-requests", *waits) as server:
        wanted = {"ScaledUpGroup", "FailedToScaleUpGroup", "DeleteUnregistered"}
        wait_for(lambda: wanted <= {each["reason"] for each in admin.list("Event", "kube-system")}, "the events")
        wait_for(lambda: cloud.size("scarce") == 0, "the nodes that came to be given back")
        wait_for(lambda: sorted(cloud.deleted) == sorted(cloud.created), "all of them to go")
        passes(server)
        assert conditions(admin, request)["Provisioned"] == ("False", "CapacityIsNotFound")
        status = yaml.safe_load(admin.get(n.config_map("cluster-autoscaler-status"))["data"]["status"])
        assert status["nodeGroups"][0]["scaleUp"]["status"] == "Backoff"

        cloud.add_group("plenty", n.plugin(units=4))
        wait_for(lambda: conditions(admin, request)["Provisioned"][0] == "True", "the other group's nodes")
        assert (cloud.size("scarce"), cloud.size("plenty")) == (0, 2)


@on(*PROVIDERS, slow=["clusterapi", "aws"])
def test_a_snapshot_replays_the_plan_without_the_provider(plane, admin, cloud, run, save, live):
    cloud.add_group("a", n.plugin(), size=2)
    cloud.add_group("b", n.dra())
    admin.create(b.nvidia_class(), b.template("t", b.ask(4)), *n.provisioning_request("train", 3, templates=["t"]))
    words = "scale-nodes", "--enable-provisioning-requests", f"--now={time.strftime('%FT%TZ', time.gmtime())}"
    wait_for(lambda: len(live(*words, "--once", *cloud.flags)["unneeded"]) == 2, "the nodes to be ready")
    text = json.dumps(live("snapshot", "--controllers", *cloud.flags))
    replayed = json.loads(run(*words, "-f", save(text), "-o", "json").stdout)
    assert replayed == live(*words, "--once", *cloud.flags)
    assert [group["target"] for group in replayed["groups"]] == [2, 3]
    assert not any(node["spec"]["providerID"] in text for node in admin.list("Node"))


@on("aws")
def test_a_throttled_purchase_is_tried_again_without_waiting_for_the_next_scan(plane, admin, cloud):
    cloud.add_group("a", n.plugin())
    cloud.errors["SetDesiredCapacity"] = [(400, "Throttling")] * 2
    admin.create(b.pod("p", None, {b.GPU: 1}))
    wait_for(lambda: admin.list("Pod")[0]["status"].get("conditions"), "the pod to be unschedulable")
    with autoscaler(plane, *cloud.flags, "--scan-interval=1h"):
        wait_for(lambda: cloud.size("a") == 1, "the group to grow")
    assert cloud.calls.count("SetDesiredCapacity") == 3


@on("externalgrpc", slow=["externalgrpc"])
def test_a_group_that_will_not_take_replicas_back_keeps_no_other_from_shrinking(plane, admin, cloud):
    cloud.add_group("stuck", n.plugin(), size=1, least=1)
    cloud.groups["stuck"]["size"] = 2
    cloud.before["NodeGroupDecreaseTargetSize"] = [lambda call: call.abort(grpc.StatusCode.UNIMPLEMENTED, "")] * 9
    admin.create(b.pod("keeper", None, {b.GPU: 4}))
    wait_for(lambda: pods_on_nodes(admin), "its node to be in use")
    with autoscaler(plane, *cloud.flags, "--max-node-provision-time=2s", "--scale-down-delay-after-failure=1h"):
        wait_for(lambda: "NodeGroupDecreaseTargetSize" in cloud.calls, "the refusal")
        cloud.add_group("idle", n.plugin(), size=1)
        wait_for(lambda: cloud.size("idle") == 0, "the other group to shrink")
    assert cloud.calls.count("NodeGroupDecreaseTargetSize") == 1


@on(*PROVIDERS, slow=PROVIDERS)
def test_two_hundred_empty_nodes_go_in_one_pass(plane, admin, cloud):
    cloud.add_group("a", n.plugin(), size=201, most=300)
    admin.create(b.pod("keeper", None, {b.GPU: 4}))

    def is_up():
        return sum(b.GPU in node["status"].get("capacity", {}) for node in admin.list("Node")) == 201

    wait_for(lambda: is_up() and pods_on_nodes(admin), "all nodes to be up", 120)
    with autoscaler(plane, *cloud.flags) as server:
        wait_for(lambda: cloud.size("a") == 1, "the group to shrink", 120)
        passes(server, 1)
        told = re.findall(r": (draining|removed)", server.log)
    wait_for(lambda: len(cloud.deleted) == 200, "the instances to go", 120)
    assert (told, cloud.deleted_in_use) == (["draining"] * 200 + ["removed"] * 200, [])


@on(*PROVIDERS, slow=PROVIDERS)
@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_bought_twice_leaked_or_wrongly_removed_under_faults(plane, admin, cloud, seed):
    """The best group is sold out in part, the next has a machine that never joins, and calls are throttled.

    Each process is killed before one of its first few writes.
    """
    rng, kills = random.Random(seed), 0
    for name, cpu in (("first", 16), ("second", 32), ("third", 64)):
        cloud.add_group(name, n.plugin(units=2, cpu=cpu))
    cloud.stock["first"], cloud.duds["second"], cloud.throttled, cloud.rng = (
        rng.randint(0, 2),
        1,
        0.03,
        random.Random(seed),
    )
    pods, kubeconfig = rng.randint(4, 6), as_installed(plane, "scale-nodes")
    flags = "--max-node-provision-time=6s", "--resize-wait-time=2s", "--bind-wait-time=10s"

    def until(is_done, what):
        nonlocal kills
        deadline = time.monotonic() + 150

        def look():
            assert time.monotonic() < deadline, f"still waiting for {what}"
            return is_done()

        while not look():
            program = sys.executable, "-m", "tests.control_plane.dying", str(rng.randint(2, 6))
            words = "--kubeconfig", kubeconfig, "--apply", *QUICK, *flags, *cloud.flags
            with serving(*words, command="scale-nodes", program=program) as server:
                wait_for(lambda: server.process.poll() is not None or look(), what, 150)
                kills += server.process.poll() == -9
                print(server.log)

    def is_settled(nodes):
        alive = len(cloud.created) - len(cloud.deleted)
        return len(pods_on_nodes(admin)) == sum(map(cloud.size, cloud.hardware)) == alive == nodes and not tainted(
            admin
        )

    (web,) = admin.create(app("web", pods, {b.GPU: 2, "cpu": 8}))
    until(lambda: is_settled(pods), "all pods to run, and what failed to be given back")
    joined = {node["metadata"]["name"] for node in admin.list("Node")}
    failed = 1 + (pods - cloud.stock["first"] if cloud.provider == "clusterapi" else 0)
    # So every machine that was ever bought runs a pod, but for those that could not.
    assert len(joined) == pods and len(cloud.created) <= pods + failed
    for replicas in (2, 0):
        admin.patch(web, {"spec": {"replicas": replicas}})
        until(lambda left=replicas: is_settled(left), f"all but {replicas} nodes to go")
    assert len(cloud.created) <= pods + failed and cloud.deleted_in_use == [] and kills >= 4
    print(f"{kills} kills, {len(cloud.created)} machines for {pods} pods")
