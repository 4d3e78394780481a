"""The `externalgrpc` provider against a server on loopback."""

import threading
from unittest import mock

import grpc
import pytest
import trustme

from gpuledger.catalog.catalog import Catalog
from gpuledger.errors import ClusterError
from gpuledger.nodes.decide import decide
from gpuledger.nodes.drain import Drainer
from gpuledger.nodes.memory import NodeMemory, Record
from gpuledger.nodes.provider import RefusedError
from gpuledger.nodes.providers.choice import ProviderChoice
from gpuledger.nodes.resizer import Resizer
from gpuledger.nodes.settings import NodeSettings
from gpuledger.nodes.situation import OutsideSources
from gpuledger.policy.node_groups import GroupOptions, node_groups
from tests import builders as b
from tests.control_plane.grpc_provider import grpc_provider
from tests.nodes import builders as n
from tests.nodes.test_scale_up import targets

FOUR = {b.GPU: 4}


@pytest.fixture
def cloud(tmp_path):
    with grpc_provider(tmp_path) as running:
        yield running


def provider(cloud):
    return ProviderChoice("externalgrpc", cloud.config_file, [], []).cloud(GroupOptions(), lambda: 60)


def read(cloud, *objects):
    snapshot = n.books_of(objects).snapshot
    return node_groups(snapshot, Catalog(), n.NOW, of_cloud=provider(cloud).groups(snapshot.nodes))


def aborting(code):
    return lambda context: context.abort(code, "as the test wanted")


@pytest.mark.parametrize("is_old", [False, True])
def test_templates_and_options_in_either_encoding(tmp_path, is_old):
    with grpc_provider(tmp_path, is_old=is_old, tls=False) as cloud:
        own = {"scaleDownUnneeded": 90, "scaleDownGpuUtilizationThreshold": 0.25, "ignoreDaemonSetsUtilization": True}
        cloud.add_group("a", n.plugin("amd.com/gpu", 8), taints=[b.taint("gpu", value="amd")], options=own)
        cloud.add_group("b", n.dra(count=2))
        cloud.groups["b"]["node"]["metadata"]["annotations"] = {"gpuledger/devices": '{"version": 1, "model": "L4"}'}
        cloud.add_group("c", n.plugin(), options={"zeroOrMaxNodeScaling": True})
        found = read(cloud)
    amd, nvidia = found.groups
    assert (amd.template.gpus, list(map(str, amd.template.node.spec.taints))) == (8, ["gpu=amd:NoSchedule"])
    assert (amd.options, nvidia.options) == (GroupOptions(0.5, 0.25, 90, 1200, 900, 900, True), GroupOptions())
    assert (nvidia.template.cards, len(nvidia.template.slices)) == ((("nvidia", "NVIDIA L4", 2),), 1)
    assert found.warnings == ["c is left alone: it has zeroOrMaxNodeScaling, which gpuledger does not implement"]


def test_a_provider_with_no_template_grows_from_a_live_node_and_its_gpu_label_counts(cloud, plan):
    cloud.add_group("a", n.plugin(), size=1)
    cloud.before["NodeGroupTemplateNodeInfo"] = [aborting(grpc.StatusCode.UNIMPLEMENTED)]
    node = b.node("x", FOUR, {"cloud.example/gpu": "big"}, providerID=next(iter(cloud.instances())))
    found = plan(node, *n.many(5, FOUR), flags=[*cloud.flags, "--gpu-total=big:0:12"])
    assert (targets(found), found["warnings"], cloud.calls[0]) == ({"a": 3}, [], "Refresh")


def test_nodes_whose_ids_are_not_those_of_their_instances_are_asked_about(cloud):
    cloud.add_group("a", n.plugin(), size=2)
    nodes = [b.node(f"x{at}", FOUR, providerID=f"{each}/node") for at, each in enumerate(cloud.instances())]
    (group,) = read(cloud, *nodes, b.node("control-plane")).groups
    assert [(each.name, each.state) for each in group.members] == [("x0", "ready"), ("x1", "ready")]
    member = group.members[1]
    provider(cloud).delete(group, [member.instance], {member.instance.name: member.node})
    assert list(cloud.instances()) == ["cloud://zone/vm-0"]


def test_an_instance_with_an_error_is_deleted_and_replicas_are_cancelled(cloud):
    cloud.stock["a"] = 1
    cloud.add_group("a", n.plugin(), size=2)
    cloud.groups["a"]["size"] = 4
    (group,) = read(cloud).groups
    assert [(each.state, each.instance.failure) for each in group.members] == [
        ("starting", ""),
        ("unready", "SOLD_OUT"),
    ]
    provider(cloud).delete(group, [group.members[1].instance], {})
    provider(cloud).cancel(group, 2)
    assert cloud.size("a") == 1
    with pytest.raises(RefusedError, match="existing nodes"):
        provider(cloud).cancel(group, 1)


class Processes:
    """Each pass is made by a new process, which has only the stored record."""

    def __init__(self, cloud):
        self._cloud, self._stored = cloud, Record().encode()

    def save_record(self, record):
        self._stored = record.encode()

    def __call__(self, *objects, at=0):
        using, books, settings = provider(self._cloud), n.books_of(objects), NodeSettings()
        sources = OutsideSources(*using.read(books.snapshot.nodes))
        decision = decide(books, sources, settings, NodeMemory(Record.decode(self._stored)), n.NOW + at)
        Resizer(using, self, mock.Mock(), settings, lambda: n.NOW + at).buy(decision.purchases, decision.memory.record)
        self.save_record(decision.memory.record)


def test_a_call_that_times_out_is_not_taken_for_refused(cloud):
    cloud.configure(grpc_timeout="50ms")
    may_answer = threading.Event()
    cloud.before["Refresh"] = [lambda _: may_answer.wait(60)]
    with pytest.raises(ClusterError, match="DEADLINE_EXCEEDED") as caught:
        provider(cloud).groups({})
    may_answer.set()
    assert caught.type is ClusterError


def test_a_read_that_is_turned_away_is_repeated_and_a_write_is_not(cloud):
    cloud.add_group("a", n.plugin())
    for method in ("NodeGroups", "NodeGroupNodes", "NodeGroupIncreaseSize"):
        cloud.before[method] = [aborting(grpc.StatusCode.UNAVAILABLE)] * 2
    with pytest.raises(ClusterError, match="NodeGroupIncreaseSize"):
        Processes(cloud)(*n.many(3, FOUR))
    assert (cloud.size("a"), cloud.calls.count("NodeGroupIncreaseSize")) == (0, 1)


def test_an_increase_that_timed_out_is_not_sent_again(cloud):
    cloud.add_group("a", n.plugin())
    one_pass, pods = Processes(cloud), n.many(3, FOUR)
    cloud.before["NodeGroupIncreaseSize"] = [aborting(grpc.StatusCode.DEADLINE_EXCEEDED)]
    with pytest.raises(ClusterError, match="DEADLINE_EXCEEDED"):
        one_pass(*pods)
    for seconds in (10, 60, 290):
        one_pass(*pods, at=seconds)
    cloud.grow("a", 3)
    one_pass(*pods, at=400)
    assert (cloud.size("a"), cloud.calls.count("NodeGroupIncreaseSize")) == (3, 1)


def test_a_group_that_refuses_is_passed_over_in_the_next_pass(cloud):
    cloud.add_group("a", n.plugin())
    cloud.add_group("b", n.plugin(cpu=96))
    cloud.stock["a"], cloud.lists_failures, one_pass = 0, False, Processes(cloud)
    for seconds in range(3):
        one_pass(*n.many(2, FOUR), at=seconds)
    assert (cloud.size("a"), cloud.size("b"), cloud.calls.count("NodeGroupIncreaseSize")) == (0, 2, 2)


def test_each_side_must_trust_the_other_and_renewed_files_are_read(cloud, tmp_path):
    good = (tmp_path / "cacert").read_bytes()
    trustme.CA().cert_pem.write_to_path(tmp_path / "cacert")
    using = provider(cloud)
    with pytest.raises(ClusterError, match="UNAVAILABLE"):
        using.groups({})
    (tmp_path / "cacert").write_bytes(good)
    assert using.groups({}) == []
    cloud.configure(cert=None, key=None)
    with pytest.raises(ClusterError, match="UNAVAILABLE"):
        provider(cloud).groups({})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("address: 127.0.0.1", "HOST:PORT"),
        ("{address: '127.0.0.1:1', cret: x}", "unknown field cret"),
        ("{address: '127.0.0.1:1', cert: x}", "needs all of"),
        ("{address: '127.0.0.1:1', grpc_timeout: 5}", "not a length of time"),
        ("{address: '127.0.0.1:1', cacert: /dev/null}", "not a PEM certificate"),
    ],
)
def test_a_bad_configuration_is_named(run, save, text, cause):
    words = "--cloud-provider=externalgrpc", f"--cloud-config={save(text, 'config.yaml')}"
    result = run("scale-nodes", "-f", save([b.node("x")]), *words)
    assert (result.exit_code, "config.yaml" in result.stderr, cause in result.stderr) == (2, True, True), result.stderr


def test_a_node_that_cannot_be_deleted_keeps_no_other(cloud):
    cloud.add_group("a", n.plugin(), size=3)
    taints = [b.taint(n.TAINT, value=str(int(n.NOW - 10)))]
    books = n.books_of(
        b.node(f"x{at}", FOUR, providerID=each, taints=taints) for at, each in enumerate(cloud.instances())
    )
    using, settings, loop = provider(cloud), NodeSettings(), mock.Mock(clock=lambda: n.NOW)
    decision = decide(books, OutsideSources(*using.read(books.snapshot.nodes)), settings, NodeMemory(), n.NOW)
    released, record = [], decision.memory.record

    class Recording(Drainer):
        def release(self, step):
            released.append((step.node.ref.name, step.failed))

        def _is_empty(self, step):
            return True

    cloud.before["NodeGroupDeleteNodes"] = [aborting(grpc.StatusCode.FAILED_PRECONDITION)]
    resizer = Resizer(using, mock.Mock(), mock.Mock(), settings, loop.clock)
    Recording(loop, using, resizer, mock.Mock(), settings).take(decision.steps, record)
    assert (list(cloud.instances()), released) == (["cloud://zone/vm-0"], [("x0", True)])
    assert (record.resizes["a"].after, len(record.deleted), record.failed_at) == (1, 2, n.NOW)


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("is_listed", [False, True])
def test_a_node_that_outlasts_its_instance_is_not_taken_for_the_next_one(cloud, is_restarted, is_listed):
    """Many providers tell a node's group from its labels, whether or not its instance exists."""
    cloud.add_group("a", n.plugin(), size=1)
    cloud.NodeGroupForNode = lambda request, context: {"nodeGroup": {"id": "a"}}
    (old,), using = cloud.instances(), provider(cloud)
    fields = {"ready": "False", "taints": [b.taint(n.TAINT, value="1")]} if is_restarted else {}
    nodes = n.books_of([b.node("old", FOUR, providerID=old, **fields)]).snapshot.nodes
    using.groups(nodes)
    cloud.groups["a"].update(size=int(not is_listed), instances={})
    cloud.grow("a", int(is_listed))
    (group,) = (provider(cloud) if is_restarted else using).groups(nodes)
    assert [each.provider_id for each in group.status.instances] == list(cloud.instances())
